"""Reading a journal for a run's followers. Any number of them may stall at one very large message."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

from agentdock_checkpoint import Document, Store

from .codec import Commit, read_commits
from .entries import Deltas, Entry

_PAGE_BYTES = 1024 * 1024
_MAX_DELTAS = 256


@dataclass
class _Page:
    commits: list[Commit] = field(default_factory=list)
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)


class SharedReads:
    """Readers that are at the same place of the same journal share what was read there."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._in_use: WeakValueDictionary[tuple[str, str, int, int], _Page] = WeakValueDictionary()

    async def commits(self, session: Document, position: int) -> AsyncIterator[Commit]:
        """The commits from `position` on. Their entries must not be changed."""
        while position < session.length:
            place = (session.incarnation, session.version, session.length, position)
            page = self._in_use.setdefault(place, _Page())
            async with page.reading:
                page.commits = page.commits or await self._read(session, position)
            position = page.commits[-1].stop if page.commits else session.length
            for commit in page.commits:
                yield commit

    async def _read(self, session: Document, position: int) -> list[Commit]:
        commits, size = [], 0
        async for commit in read_commits(self._store, session, position):
            commits.append(
                commit._replace(entries=[part for each in commit.entries for part in _split(each)])
            )
            size += commit.size
            if size >= _PAGE_BYTES or commit.entries[-1].kind == "ended":
                break
        return commits


def _split(entry: Entry) -> Iterator[Entry]:
    """Each reader copies the text of the deltas that it is at, so those must be few."""
    if not isinstance(entry, Deltas) or len(entry.lengths) <= _MAX_DELTAS:
        yield entry
        return
    start = 0
    for first in range(0, len(entry.lengths), _MAX_DELTAS):
        lengths, delays = (each[first : first + _MAX_DELTAS] for each in (entry.lengths, entry.delays))
        stop = start + sum(lengths)
        yield replace(entry, text=entry.text[start:stop], lengths=lengths, delays=delays)
        start = stop

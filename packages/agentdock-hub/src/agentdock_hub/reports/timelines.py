"""The stored timelines of wrapped clients' sessions."""

from collections.abc import AsyncGenerator, Iterable, Iterator

from agentdock_checkpoint import Cursor, Store
from agentdock_checkpoint.coordination import Watcher

from ..changes import Change, Changes
from ..entries import Entry
from ..outcomes import Outcome
from ..records import Record, Records
from ..sessions import Session, Sessions
from ..waiting import pause

_CHUNK_BYTES = 256 * 1024
_CHUNKS_READ = 25
_CHANGES_WATCHED = 100


class Chunk(Record):
    """Consecutive entries, whose ids are their sequences. A repeated batch may store some of them twice."""

    collection = "hub-timelines"

    session_ref: str
    entries: list[Entry]

    def tags(self) -> Iterable[str]:
        return [self.session_ref]

    def sort(self) -> str:
        return self.entries[-1].id.zfill(16)


class Timelines:
    def __init__(self, store: Store, sessions: Sessions, changes: Changes, watcher: Watcher) -> None:
        self._chunks = Records(store, Chunk)
        self._sessions = sessions
        self._changes = changes
        self._watcher = watcher

    async def extend(self, ref: str, entries: list[Entry]) -> None:
        for some in _split(entries):
            await self._chunks.put(f"{ref}/{some[0].id}-{some[-1].id}", Chunk(session_ref=ref, entries=some))

    async def delete(self, ref: str) -> None:
        await self._chunks.delete_all(ref)

    async def follow(self, ref: str) -> AsyncGenerator[list[Entry]]:
        """Everything so far, then an empty list, then whatever comes."""
        sequence, seen = 0, None
        sent: dict[str, Change] = {}
        with self._watcher.watch((Session.collection, ref)) as written:
            while True:
                _, version = await self._sessions.get_versioned(ref) or (None, None)
                if version != seen:
                    while entries := await self._entries_after(ref, sequence):
                        sequence = int(entries[-1].id)
                        yield entries
                    changes = await self._changes_of(ref, everything=seen is None)
                    if changed := [change for change in changes if sent.get(change.ref) != change]:
                        sent |= {change.ref: change for change in changed}
                        yield list(map(_approval, changed))
                    if seen is None:
                        yield []
                    seen = version
                await pause(written)

    async def _entries_after(self, ref: str, sequence: int) -> list[Entry]:
        after = Cursor(str(sequence).zfill(16), "~")
        documents = await self._chunks.query([ref], after=after, limit=_CHUNKS_READ)
        entries = {
            int(entry.id): entry for each in documents for entry in self._chunks.codec.decode(each).entries
        }
        return [entries[number] for number in sorted(entries) if number > sequence]

    async def _changes_of(self, ref: str, *, everything: bool) -> list[Change]:
        if everything:
            return [change async for change in self._changes.scan(ref)]
        return (await self._changes.page([ref], limit=_CHANGES_WATCHED, descending=True))[0]


def _approval(change: Change) -> Entry:
    return Entry(
        id=change.ref,
        kind="approval",
        at=change.created_at,
        tool=change.tool,
        tool_call_id=change.tool_call_id,
        outcome=Outcome.of(change),
    )


def _split(entries: list[Entry]) -> Iterator[list[Entry]]:
    start = size = 0
    for end, entry in enumerate(entries, 1):
        size += len(entry.model_dump_json())
        if size >= _CHUNK_BYTES or end == len(entries):
            yield entries[start:end]
            start, size = end, 0

"""Wakes whoever waits on a document: at once for this process's writes, and by polling for others'."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from agentdock_checkpoint import Store

from ..records import get_many

Name = tuple[str, str]
"""A collection and a key."""


class Changes:
    """One poll reads every watched document, however many wait."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._bells: dict[Name, set[asyncio.Event]] = {}
        self._seen: dict[Name, tuple[str, int] | None] = {}

    @contextmanager
    def watch(self, *names: Name) -> Iterator[asyncio.Event]:
        """An event that is set when one of the documents may have changed. Clear it, then read."""
        bell = asyncio.Event()
        for name in names:
            self._bells.setdefault(name, set()).add(bell)
        try:
            yield bell
        finally:
            for name in names:
                self._bells[name].discard(bell)
                if not self._bells[name]:
                    del self._bells[name]
                    self._seen.pop(name, None)

    def announce(self, collection: str, key: str) -> None:
        for bell in self._bells.get((collection, key), ()):
            bell.set()

    def announce_all(self) -> None:
        for name in self._bells:
            self.announce(*name)

    async def poll(self) -> None:
        for collection in {collection for collection, _ in self._bells}:
            keys = [key for within, key in self._bells if within == collection]
            documents = await get_many(self._store, collection, keys)
            found = {document.key: (document.version, document.length) for document in documents}
            for key in keys:
                name = (collection, key)
                if name in self._bells and self._seen.get(name, ()) != found.get(key):
                    self._seen[name] = found.get(key)
                    self.announce(collection, key)

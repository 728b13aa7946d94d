"""What each check is given."""

import asyncio
from secrets import token_hex

from ..adapter import CheckpointAdapter
from ..documents import Content, Cursor, Document, Lease

LONG = 600.0
"""Seconds that no check outlasts."""
SHORT = 0.05
"""Seconds that a check waits out. None relies on acting within them, so a slow machine fails nothing."""


def expect(actual: object, expected: object, what: str) -> None:
    """An assertion that `python -O` leaves in."""
    if actual != expected:
        raise AssertionError(f"{what}: expected {expected!r:.300}, got {actual!r:.300}")


class Trial:
    """An empty collection. Its helpers write through one adapter and read through the other."""

    def __init__(self, adapter: CheckpointAdapter, peer: CheckpointAdapter) -> None:
        self.adapter = adapter
        self.store = adapter.store
        self.peer = peer.store
        self.stores = [self.store, self.peer] * 4
        """One for each contender in a race."""
        self.collection = f"conformance-{token_hex(6)}"

    async def create(self, key: str, content: Content | None = None) -> str:
        version = await self.store.put(self.collection, key, content or Content(), expected=None)
        if version is None:
            raise AssertionError(f"The absent document {key!r} couldn't be created.")
        return version

    async def lease(self, key: str, ttl: float = LONG) -> Lease:
        lease, acquisition = await self.store.acquire(self.collection, key, ttl)
        expect(acquisition.granted, True, f"the free lease on {key!r} is granted")
        return lease

    async def find(self, key: str) -> Document | None:
        return await self.peer.get(self.collection, key)

    async def get(self, key: str) -> Document:
        if (document := await self.find(key)) is None:
            raise AssertionError(f"The document {key!r} is missing.")
        return document

    async def log(self, key: str) -> list[bytes]:
        document = await self.get(key)
        return await self.peer.read(document, 0, document.length)

    async def listed(
        self, tag: str, *, after: Cursor | None = None, limit: int = 100, descending: bool = False
    ) -> list[str]:
        page = await self.peer.query(self.collection, tag, after=after, limit=limit, descending=descending)
        return [document.key for document in page]

    async def wait_out_short(self) -> None:
        await asyncio.sleep(SHORT * 1.5)

"""Stored work that falls due at a time, and that one process of many attends to."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import TYPE_CHECKING, Generic, TypeVar

from agentdock_checkpoint import time_key

from .encoding import now
from .records import Record, Records

if TYPE_CHECKING:
    from .server import Server

SCHEDULED = "scheduled"
_AT_ONCE = 50
_LOOK_INTERVAL = 1


class Scheduled(Record, frozen=True):
    """A record that is on the agenda while its tags include `SCHEDULED`."""

    due_at: datetime | None

    @property
    def sort(self) -> str:
        return time_key(self.due_at.timestamp()) if self.due_at else ""


S = TypeVar("S", bound=Scheduled)


class Agenda(Generic[S]):
    """Calls `attend` with each record that is due, which must then be deleted or given a later time.

    If it raises, or its process dies, the record is attended to again after `patience` seconds.
    """

    def __init__(
        self,
        server: "Server",
        collection: str,
        kind: type[S],
        attend: Callable[[S], Awaitable[None]],
        *,
        patience: float,
    ) -> None:
        self.records = Records(server.checkpoint.store, collection, kind)
        self._server = server
        self._store = server.checkpoint.store
        self._collection = collection
        self._attend = attend
        self._patience = patience
        self._in_hand: set[str] = set()
        server.every(_LOOK_INTERVAL, self._look)

    def take(self, key: str) -> None:
        """Attend to a record now if it is due, without waiting for the next look."""
        if key not in self._in_hand and len(self._in_hand) < _AT_ONCE:
            self._in_hand.add(key)
            self._server.tasks.spawn(self._hold(key)).add_done_callback(lambda _: self._in_hand.discard(key))

    async def _look(self) -> None:
        present = time_key(now().timestamp())
        first = await self._store.query(self._collection, SCHEDULED, limit=1)
        if not first or first[0].sort > present:
            return
        async for document in self._store.scan(self._collection, SCHEDULED):
            if document.sort > present or self._server.engine.draining:
                return
            if len(self._in_hand) < _AT_ONCE:
                self.take(document.key)
            else:
                await self._hold(document.key)

    async def _hold(self, key: str) -> None:
        # The lease has a document of its own, because acquiring one makes the document if it is gone.
        lease, outcome = await self._store.acquire(f"{self._collection}_held", key, self._patience)
        if not outcome.granted:
            return
        try:
            record = await self.records.get(key)
            if record and record.due_at and record.due_at <= now():
                await self._attend(record)
        except asyncio.CancelledError:
            # The process is shutting down, and the next one needn't wait for the lease to lapse.
            await self._store.release(lease)
            raise
        await self._store.delete(lease.collection, key, lease=lease)

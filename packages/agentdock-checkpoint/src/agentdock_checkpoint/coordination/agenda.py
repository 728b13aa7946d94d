"""Stored work that falls due at a time. Its sort key is `time_key` of that time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from ..documents import Document, time_key
from ..store import Store
from .records import Records
from .tasks import Tasks, pause

T = TypeVar("T")

_LEAST_PAUSE = 0.1


def due(
    store: Store, collection: str, tags: str | Sequence[str], now: float, *, order: str | None = None
) -> AsyncIterator[Document]:
    """The documents with `tags` that are due at `now`, earliest first. Later ones add nothing to the cost."""
    return store.scan(collection, tags, order=order, stop=time_key(now) + "~")


class Agenda(Generic[T]):
    """Has one process of many call `handle` with each record under `tag` that is due.

    `handle` must delete the record or give it a later time. If it raises, or its process dies, the record is
    handled again `retry_after` seconds after it began. `clock` is the database's by default.
    """

    def __init__(
        self,
        records: Records[T],
        tasks: Tasks,
        handle: Callable[[T], Awaitable[object]],
        *,
        tag: str,
        retry_after: float,
        concurrency: int = 50,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.records = records
        self.paused = False
        """While it is true, nothing more is started."""
        self._store = records.store
        self._tasks = tasks
        self._handle = handle
        self._tag = tag
        self._retry_after = retry_after
        self._concurrency = concurrency
        self._clock = clock
        self._running: dict[str, asyncio.Task[None]] = {}

    def keep_starting(self, *, interval: float) -> None:
        """Call `start_due` every `interval` seconds, and sooner when any process writes a record."""

        async def watch() -> None:
            written = asyncio.Event()
            with self._store.watch(self.records.collection, None, written.set):
                while True:
                    await self.start_due()
                    await pause(written, least=min(interval, _LEAST_PAUSE), most=interval)

        self._tasks.repeat(
            f"starting what is due in {self.records.collection}/{self._tag}", watch, seconds=interval
        )

    async def start_due(self) -> None:
        """Start every record that is due, waiting for room if there are many."""
        async for document in due(self._store, self.records.collection, self._tag, await self._now()):
            while len(self._running) >= self._concurrency:
                await asyncio.wait(self._running.values(), return_when=asyncio.FIRST_COMPLETED)
            if self.paused:
                return
            self.start(document.key)

    def start(self, key: str) -> None:
        """Start one record now, if it is due and there is room."""
        if not self.paused and key not in self._running and len(self._running) < self._concurrency:
            task = self._running[key] = self._tasks.spawn(self._run(key))
            task.add_done_callback(lambda _: self._running.pop(key))

    async def _run(self, key: str) -> None:
        store, collection = self._store, self.records.collection
        # The lease has a document of its own, because acquiring one makes the document if it is gone.
        lease, acquired = await store.acquire(f"{collection}_held", key, self._retry_after)
        if not acquired.granted:
            return
        try:
            document = await store.get(collection, key)
            now = self._clock() if self._clock else acquired.now
            if document and document.sort and document.sort <= time_key(now):
                await self._handle(self.records.codec.decode(document))
        except asyncio.CancelledError:
            # The process is shutting down, and the next one needn't wait for the lease to lapse.
            await store.release(lease)
            raise
        await store.delete(lease.collection, key, lease=lease)

    async def _now(self) -> float:
        return self._clock() if self._clock else await self._store.now()

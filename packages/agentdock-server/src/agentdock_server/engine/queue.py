"""How background runs get to a process that does them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol

from ..tasks import Tasks

Work = Callable[[str], Awaitable[None]]
"""Does the next run of the thread with this id, if there is one that no process holds."""


class RunQueue(Protocol):
    """Carries the ids of threads that have a run to do.

    Order, delays, cancels and retries are in the thread's record, so a job may be doubled or lost.
    """

    async def submit(self, thread_id: str) -> None:
        """Have some process call `work(thread_id)`. It is called again while the run waits."""

    def serve(self, work: Work) -> AbstractAsyncContextManager[object]:
        """Entered for the server's life. A process that only submits doesn't call `work`."""


class LocalQueue:
    """Does the work in this process. Other processes' sweeps take what it has no room for."""

    def __init__(self, concurrency: int) -> None:
        self._slots = asyncio.Semaphore(concurrency)
        self._waiting: set[str] = set()
        self._tasks = Tasks()

    async def submit(self, thread_id: str) -> None:
        if thread_id not in self._waiting:
            self._waiting.add(thread_id)
            self._tasks.spawn(self._do(thread_id))

    @asynccontextmanager
    async def serve(self, work: Work) -> AsyncIterator[None]:
        self._work = work
        try:
            yield
        finally:
            await self._tasks.close()
            self._waiting.clear()

    async def _do(self, thread_id: str) -> None:
        async with self._slots:
            self._waiting.discard(thread_id)
            await self._work(thread_id)

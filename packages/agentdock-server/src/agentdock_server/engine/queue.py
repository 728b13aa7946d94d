"""The queue of a server that was given none."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agentdock_checkpoint.coordination import Tasks, Work

from ..errors import logger


class LocalQueue:
    """Does the work in this process. Other processes' sweeps take what it has no room for."""

    def __init__(self, concurrency: int) -> None:
        self._slots = asyncio.Semaphore(concurrency)
        self._waiting: set[str] = set()
        self._tasks = Tasks(logger)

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
            await self._tasks.cancel(timeout=5)
            self._waiting.clear()

    async def _do(self, thread_id: str) -> None:
        async with self._slots:
            self._waiting.discard(thread_id)
            await self._work(thread_id)

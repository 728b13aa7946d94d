"""Work that outlasts the request that began it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from typing import TypeVar

logger = logging.getLogger("agentdock.hub")

_T = TypeVar("_T")


class Background:
    """Tasks by name."""

    def __init__(self) -> None:
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self.closing = False

    def start(self, name: str, work: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
        """Start `work` unless it is under way."""
        if name not in self._tasks or self._tasks[name].done():
            self._tasks = {other: task for other, task in self._tasks.items() if not task.done()}
            self._tasks[name] = detached(_logged(name, work))
        return self._tasks[name]

    def repeat(self, name: str, work: Callable[[], Awaitable[object]], *, seconds: float) -> None:
        """Do `work` now and then again after each pause, until the hub closes."""

        async def forever() -> None:
            while not self.closing:
                await _logged(name, work)
                await asyncio.sleep(seconds)

        self.start(name, forever)

    def deadline(self, seconds: float) -> Callable[[], bool]:
        """A test of whether a long poll is over, which it also is when the hub closes."""
        end = time.monotonic() + seconds
        return lambda: self.closing or time.monotonic() >= end

    async def close(self) -> None:
        self.closing = True
        unfinished = [task for task in self._tasks.values() if task.cancel()]
        await asyncio.gather(*unfinished, return_exceptions=True)


def detached(work: Coroutine[object, object, _T]) -> asyncio.Task[_T]:
    """A task without the request's context variables, in which a host may keep the reviewer's identity."""
    return asyncio.create_task(work, context=Context())


async def _logged(name: str, work: Callable[[], Awaitable[object]]) -> None:
    try:
        await work()
    except Exception:
        logger.exception("The hub failed at %s, and will try again.", name)

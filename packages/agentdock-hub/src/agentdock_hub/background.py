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
    """Tasks by name. They start on demand, because an app that is mounted gets no lifespan events."""

    def __init__(self) -> None:
        self._tasks: dict[str, asyncio.Task[bool]] = {}
        self.closing = False

    def start(self, name: str, work: Callable[[], Awaitable[None]]) -> asyncio.Task[bool]:
        """Start `work` unless it is under way. The task's result is whether it succeeded."""
        if name not in self._tasks or self._tasks[name].done():
            self._tasks[name] = detached(_logged(name, work))
        return self._tasks[name]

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


async def _logged(name: str, work: Callable[[], Awaitable[None]]) -> bool:
    try:
        await work()
    except Exception:
        logger.exception("The hub failed at %s, and will try again.", name)
        return False
    return True

"""Work that outlives the request that began it."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any

from starlette.concurrency import run_in_threadpool

logger = logging.getLogger("agentdock.server")


class Tasks:
    """Keeps background tasks alive, logs their failures, and cancels them at the end."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        # An empty context, so that nothing of one caller's request reaches another's run.
        task = asyncio.create_task(work, context=Context())
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running, timeout=5)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and task.exception():
            logger.error("A background task failed.", exc_info=task.exception())


async def ask(function: Callable[..., Any], /, *arguments: object, **named: object) -> Any:
    """Call one of the host's functions. A sync one may block, so it gets a thread."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments, **named)
    answer = await run_in_threadpool(function, *arguments, **named)
    return await answer if inspect.isawaitable(answer) else answer


async def repeat(seconds: float, job: Callable[[], Awaitable[object]]) -> None:
    while True:
        try:
            await job()
        except Exception:
            logger.exception("%s failed, and will be tried again.", getattr(job, "__qualname__", job))
        await asyncio.sleep(seconds)

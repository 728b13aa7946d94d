"""Work that outlives the call that began it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from contextvars import Context
from typing import Any, TypeVar

_T = TypeVar("_T")


class Tasks:
    """Keeps background tasks from the garbage collector, and cancels them at the end.

    Their failures go to `logger`. Without one they are dropped, for tasks whose owner reads the outcome.
    """

    def __init__(self, logger: logging.Logger | None = None) -> None:
        self._logger = logger
        self._running: dict[asyncio.Task[Any], Hashable] = {}
        self._named: dict[Hashable, asyncio.Task[None]] = {}

    def spawn(self, work: Coroutine[Any, Any, _T], *, context: Context | None = None) -> asyncio.Task[_T]:
        """Start `work` with no context variables, so that nothing of one request reaches another's work.

        To pass the caller's on, give `context=copy_context()`.
        """
        task = asyncio.create_task(work, context=Context() if context is None else context)
        self._running[task] = None
        task.add_done_callback(self._finished)
        return task

    def once(self, name: Hashable, job: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
        """Start `job` unless one of that name is running, and return its task, which never fails."""
        task = self._named.get(name)
        if task is None or task.done():
            task = self._named[name] = self.spawn(self._attempt(name, job))
            self._running[task] = name
        return task

    def repeat(self, name: Hashable, job: Callable[[], Awaitable[object]], *, seconds: float) -> None:
        """Like `once`, but do `job` again after each pause, even if it failed."""

        async def forever() -> None:
            await self._attempt(name, job)
            # The name is gone after `cancel`, even if the job swallowed its cancellation.
            while self._named.get(name) is asyncio.current_task():
                await asyncio.sleep(seconds)
                await self._attempt(name, job)

        self.once(name, forever)

    async def wait(self) -> None:
        """Wait for the tasks that are running now."""
        if self._running:
            await asyncio.wait(self._running)

    async def cancel(self, *, timeout: float | None = None) -> None:
        """Cancel every task, and wait up to `timeout` seconds for them to end. New ones may follow."""
        self._named.clear()
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running, timeout=timeout)

    async def _attempt(self, name: Hashable, job: Callable[[], Awaitable[object]]) -> None:
        try:
            await job()
        except Exception:
            if self._logger:
                self._logger.exception("A background job failed: %s.", name)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        name = self._running.pop(task)
        if self._named.get(name) is task:
            del self._named[name]
        # Reading the exception also keeps asyncio from logging it.
        if not task.cancelled() and (error := task.exception()) and self._logger:
            self._logger.error("A background task failed.", exc_info=error)


async def pause(wake: asyncio.Event, *, least: float, most: float) -> None:
    """Wait `most` seconds, or until `wake` is set, and clear it. `least` limits the rate of early wakes."""
    timer = asyncio.get_running_loop().call_later(most, wake.set)
    try:
        await asyncio.sleep(least)
        await wake.wait()
    finally:
        timer.cancel()
    wake.clear()


async def run_all(works: Sequence[Coroutine[Any, Any, _T]]) -> list[_T]:
    """Run all at once. If one fails or this is cancelled, the rest have ended by the time it raises."""
    if len(works) == 1:
        return [await works[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]

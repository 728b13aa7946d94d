"""Running the application's code so that it can't hold up the runtime."""

import asyncio
import contextvars
import inspect
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

_T = TypeVar("_T")


class Tasks:
    """Tasks that nobody awaits, kept from the garbage collector until they end."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(
        self, work: Coroutine[Any, Any, _T], *, context: contextvars.Context | None = None
    ) -> asyncio.Task[_T]:
        task = asyncio.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        # Whoever cared has read the outcome or given up on it; asyncio would log its text.
        if not task.cancelled():
            task.exception()

    async def wait(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def cancel(self, *, patience: float) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=patience)


class Turnstile:
    """Lets a few callers through in each turn of the event loop, in the order of their arrival.

    Without it, a burst of new runs would make every turn of the loop long, and stall all others' text.
    """

    def __init__(self, per_turn: int) -> None:
        self._per_turn = per_turn
        self._passed = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def enter(self) -> None:
        loop = asyncio.get_running_loop()
        if loop is not self._loop or not self._passed:
            self._loop, self._passed = loop, 0
            loop.call_soon(self._turn, loop)
        if self._passed < self._per_turn:
            self._passed += 1
        else:
            self._waiting.append(waiter := loop.create_future())
            await waiter

    def _turn(self, loop: asyncio.AbstractEventLoop) -> None:
        self._passed = 0
        while self._waiting and self._passed < self._per_turn:
            if not (waiter := self._waiting.popleft()).done():
                waiter.set_result(None)
                self._passed += 1
        if self._passed:
            loop.call_soon(self._turn, loop)


async def call(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Call an async function here, or a sync one in a thread."""
    try:
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        value = await _in_thread(lambda: function(*args, **kwargs))
        return await value if inspect.isawaitable(value) else value
    except SystemExit as error:
        # Left as it is, it would end the event loop and every other tenant's run.
        raise RuntimeError("The function called sys.exit().") from error


async def each(works: Sequence[Coroutine[Any, Any, _T]]) -> list[_T]:
    """Run all at once. If one fails or this is cancelled, the rest have ended by the time it raises."""
    if len(works) == 1:
        return [await works[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def _in_thread(function: Callable[[], _T]) -> _T:
    # A daemon thread for each call: a pool's stuck thread would starve other calls and hold the exit.
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def work() -> None:
        try:
            result: tuple[Any, BaseException | None] = (function(), None)
        except BaseException as error:
            result = (None, error)
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(lambda: None if outcome.done() else outcome.set_result(result))

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    value, error = await outcome
    if error is not None:
        raise error
    return value  # type: ignore[no-any-return]

"""Calling a function of the application's, which may be sync or async."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from threading import Thread
from typing import Any


async def called(function: Callable[..., Any], *arguments: object) -> Any:
    """The function's result. A sync one gets a daemon thread: stuck in a pool, it would hold up the exit."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function(*arguments))
        except (StopIteration, SystemExit) as error:
            # A future can't carry the first, and the second would end the event loop.
            outcome.set_exception(RuntimeError(f"The function raised {type(error).__name__}."))
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=copy_context().run, args=(work,), daemon=True).start()
    result = await asyncio.wrap_future(outcome)
    return await result if inspect.isawaitable(result) else result

"""Calling a function of the application's, which may be sync or async."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any


async def called(function: Callable[..., Any], *arguments: object) -> Any:
    """The function's result. A sync one runs in a thread, so that it can't hold up other runs."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    result = await asyncio.to_thread(function, *arguments)
    return await result if inspect.isawaitable(result) else result

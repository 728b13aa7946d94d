"""Calling the application's functions so that a sync one can't block the event loop."""

import asyncio
import inspect
import logging
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast

logger = logging.getLogger("agentdock")

_T = TypeVar("_T")
_P = ParamSpec("_P")
_Outcome: TypeAlias = tuple[Any, BaseException | None]
_Job: TypeAlias = tuple[Callable[[], object], asyncio.Future[_Outcome]]

_IDLE_SECONDS = 30

_idle: list[SimpleQueue[_Job]] = []
"""The queue of each thread that has no job. Whoever removes one from this list owns that thread."""

if hasattr(os, "register_at_fork"):
    # A forked process has none of its parent's threads.
    os.register_at_fork(after_in_child=_idle.clear)


async def call(function: Callable[..., _T | Awaitable[_T]], /, *args: object, **kwargs: object) -> _T:
    """Call an async function here, or a sync one with `in_thread`. An awaitable result is awaited."""
    try:
        if inspect.iscoroutinefunction(function):
            return cast(_T, await function(*args, **kwargs))
        value = await in_thread(function, *args, **kwargs)
        return cast(_T, await value if inspect.isawaitable(value) else value)
    except SystemExit as error:
        # Left as it is, it would end the event loop and every other tenant's run.
        raise RuntimeError("The function called sys.exit().") from error


async def in_thread(function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call a sync function in a daemon thread, with a copy of the caller's context variables.

    It takes the thread that became idle last, or starts one. So, unlike in a pool, a stuck call delays no
    other call and doesn't keep the process from exiting. Cancelling ends the wait, not the function.
    """
    future: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_serve, args=(jobs,), name="agentdock-call", daemon=True).start()
    jobs.put((partial(copy_context().run, function, *args, **kwargs), future))
    value, error = await future
    if isinstance(error, StopIteration):
        raise RuntimeError("The function raised StopIteration.") from error
    if error is not None:
        raise error
    return cast(_T, value)


def _serve(jobs: SimpleQueue[_Job]) -> None:
    while True:
        try:
            _run(jobs, *jobs.get(timeout=_IDLE_SECONDS))
        except Empty:
            # If the queue isn't in the list, a caller has just taken it and a job is on its way.
            with suppress(ValueError):
                _idle.remove(jobs)
                _release_django_connections(thread_ends=True)
                return


def _run(jobs: SimpleQueue[_Job], function: Callable[[], object], future: asyncio.Future[_Outcome]) -> None:
    # The error travels as a value, because a future refuses to hold a StopIteration.
    try:
        outcome: _Outcome = (function(), None)
    except BaseException as error:
        outcome = (None, error)
    _release_django_connections(thread_ends=False)
    # Before the caller wakes, so that its next call gets this thread and the connections that it keeps.
    _idle.append(jobs)
    with suppress(RuntimeError):  # The loop has closed.
        future.get_loop().call_soon_threadsafe(lambda: None if future.done() else future.set_result(outcome))


def _release_django_connections(*, thread_ends: bool) -> None:
    """Django gives each thread a connection until its request ends, and these threads serve no request.

    Without this, idle threads would hold all of a pool's connections, and one that ends would lose its own.
    """
    if (db := sys.modules.get("django.db")) is None:
        return
    try:
        if sys.modules["django.conf"].settings.configured:
            (db.connections.close_all if thread_ends else db.close_old_connections)()
    except Exception:
        logger.exception("Django's database connections couldn't be released.")

"""Keeps a run's checkpoints within its turn. A late one would hide later runs, or undo a rollback."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import wraps
from typing import Any

from agentdock_server import GraphRun

from .cloning import Saver
from .factories import Compiled
from .running import with_saver


@asynccontextmanager
async def fenced(graph: Compiled, saver: Saver, run: GraphRun) -> AsyncIterator[Compiled]:
    """The graph, writing only while this process holds the run, and only until the block has ended.

    LangGraph writes from background tasks, which it leaves running if it is cancelled as it exits.
    """
    owner, over = asyncio.current_task(), False
    writers: set[asyncio.Task[Any]] = set()

    def await_at_end(task: asyncio.Task[Any] | None) -> None:
        if task and task is not owner:
            writers.add(task)
            task.add_done_callback(writers.discard)

    def guard(write: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(write)
        async def guarded(*arguments: Any, **options: Any) -> Any:
            # The next checkpoint's task waits for this one, so it comes here before the end can.
            await_at_end(asyncio.current_task())
            if run.confirm:
                await run.confirm()
            if over:
                raise asyncio.CancelledError
            # A cancelled write could still reach the database, at a time that nobody knows.
            await_at_end(writing := asyncio.ensure_future(write(*arguments, **options)))
            return await asyncio.shield(writing)

        return guarded

    try:
        yield with_saver(graph, saver, aput=guard(saver.aput), aput_writes=guard(saver.aput_writes))
    finally:
        try:
            while writers:
                await asyncio.wait(writers)
        finally:
            over = True

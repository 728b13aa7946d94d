"""A run's way through the `wrap_run` of each middleware."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from typing import Any

from agentdock_contracts import AgentDockError, RunResult

from .run import Run, StoppedError
from .supervision import MiddlewareError, MiddlewareTimeout, raised

logger = logging.getLogger("agentdock")


async def wrap_run(run: Run, finish: Callable[[Run], Coroutine[Any, Any, RunResult]]) -> None:
    """Call `finish` exactly once, whatever the middleware does."""
    chain, timeout = run.agent.hooks.run, MiddlewareTimeout(run.settings.middleware_timeout)
    work: asyncio.Task[RunResult] | None = None
    over = False

    async def centre() -> RunResult:
        nonlocal work
        # From here on a stop is for the run's steps, and the middleware gets a cancelled result.
        run.stoppable = None
        work = run.storage.tasks.spawn(finish(run), context=copy_context())
        with timeout:
            return await asyncio.shield(work)

    async def layer(index: int) -> RunResult:
        middleware, called = chain[index], False

        async def call_next() -> RunResult:
            nonlocal called
            if called or over:
                raise MiddlewareError(middleware, "called on twice, or after it had returned")
            called = True
            try:
                return await (layer(index + 1) if index + 1 < len(chain) else centre())
            finally:
                timeout.hand_to(middleware)

        timeout.hand_to(middleware)
        try:
            await middleware.wrap_run(run.view, call_next)
        except (Exception, SystemExit) as error:
            raise raised(middleware, error)  # noqa: B904 (it has its cause)
        if run.result is None:
            raise MiddlewareError(middleware, "returned from wrap_run before the run had ended")
        return run.result

    async def outermost() -> None:
        async with timeout:
            await layer(0)

    try:
        await run.unless_stopped(outermost())
    except StoppedError:
        pass
    except AgentDockError as error:
        if run.state.handed_over:
            pass
        elif run.writer.sealed:
            logger.warning("Run %r had ended when its middleware failed with %s.", run.run_id, error.code)
        else:
            run.fail(error)
            run.stop("Its middleware failed.")
    finally:
        over = True
    await (work or finish(run))

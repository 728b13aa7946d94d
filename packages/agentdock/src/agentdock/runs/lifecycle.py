"""The life of a run in this process, from top to bottom: admit it, drive its loop, and store its end."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from contextvars import copy_context
from functools import partial
from typing import TypeAlias

from agentdock_contracts import AgentClosedError, AgentDockError, RunResult
from agentdock_models import ModelError

from ..errors import as_public
from ..journal.entries import Ended
from ..sessions.catalog import FoundRun
from ..sessions.deletion import sweep_if_due
from ..sessions.lines import look_item
from .admission import recover
from .following import result_of
from .handle import RunHandle
from .loop import run_loop
from .run import Run
from .run_chain import wrap_run
from .steering import steer_key, take_posted
from .stopping import STOPPED, stop, stop_key

logger = logging.getLogger("agentdock")

Admit: TypeAlias = Callable[[Run], Awaitable[None]]
"""One of the functions of `admission`."""

_LOOP_ENDED = (
    "The event loop ended before the run did. Start a run and read it inside one `asyncio.run`, or use "
    "BlockingAgentDock."
)


async def launch(run: Run, admit: Admit, launched: list[Run] | None = None) -> RunHandle:
    """Begin or join a run in a task of its own, which goes on whatever becomes of the caller."""
    run.active.add(run)
    sweep_if_due(run.storage)
    task = run.storage.tasks.spawn(_admit_and_drive(run, admit), context=copy_context())
    task.add_done_callback(lambda _: _clean_up(run))
    if launched is not None:
        launched.append(run)
    await run.admitted.wait()
    if run.error and not run.begun:
        raise run.error
    if run.joined and (host := run.joined.record.run_id) != run.run_id:
        # Its prompt has joined another run, and that is the one to recover.
        options = {
            "on_busy": "wait",
            **{name: run.options[name] for name in run.options.keys() & {"output_type"}},
        }
        return RunHandle(
            run, lambda: launch(Run(run.active, run.agent, run.address, host, run.context, options), recover)
        )
    return RunHandle(run, lambda: launch(run.again(), admit, launched))


async def complete(run: Run, admit: Admit) -> RunResult:
    """The same, up to its result. Cancelling this cancels the run, unless it only joined one."""
    launched: list[Run] = []
    try:
        return await (await launch(run, admit, launched)).result()
    except asyncio.CancelledError:
        launched[-1].stop("Its caller was cancelled.")
        # The end of the run is usually stored in a moment, and the program may be about to exit.
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                await launched[-1].done.wait()
        raise


async def _admit_and_drive(run: Run, admit: Admit) -> None:
    tasks, signal = run.storage.tasks, run.settings.abort_signal
    with ExitStack() as stack:
        if signal:
            stack.callback(tasks.spawn(_abort_on(signal, run)).cancel)
            await asyncio.sleep(0)
        try:
            await run.active.pacer.enter()
            await admit(run)
        except Exception as error:
            run.error = as_public(error)
        if run.begun:
            await _drive(run)
        elif signal and run.joined and run.joined.status in ("queued", "running"):
            tasks.spawn(_stop_joined_on(signal, run, run.joined))


async def _drive(run: Run) -> None:
    run.active.by_session[run.address.key] = run
    run.admitted.set()
    run.writer.lease.held.on_lost = partial(run.stop, "It can no longer be stored.")
    take_prompts = partial(run.storage.tasks.once, run, partial(take_posted, run))
    with (
        run.storage.stops.listen(steer_key(run.writer.record), take_prompts),
        run.storage.stops.listen(stop_key(run.writer.record), partial(run.stop, STOPPED)),
        suppress(AgentClosedError),
    ):
        await (wrap_run(run, _finish) if run.agent.hooks.run else _finish(run))
    if run.writer.record.agent and not run.writer.failure:
        run.storage.changes.spawn(_wake_line(run))
    if run.result and run.result.status == "failed":
        _log_failure(run.result)


async def _finish(run: Run) -> RunResult:
    """Take steps until the run ends or pauses, and store that."""
    run.variables = copy_context()
    try:
        await run_loop(run)
    except Exception as error:
        run.fail(as_public(error))
    try:
        await _store_outcome(run)
    except Exception as error:
        return _lose(run, as_public(error))
    if run.state.handed_over:
        raise run.writer.handed_over_error()
    run.result = run.state.result(run.address.session_id, output=run.answer, exception=run.error)
    return run.result


async def _store_outcome(run: Run) -> None:
    outcome = run.outcome
    if outcome and outcome.kind == "paused" and (run.stop_reason is None or run.is_leaving):
        deadlines = [each.expires_at.timestamp() for each in outcome.interrupt.actions if each.expires_at]
        if deadlines and (agent := run.writer.record.agent):
            await run.writer.confirm_lease()
            await run.storage.lines.change(
                run.address, lambda line: line.adding(look_item(agent, min(deadlines)))
            )
        await run.writer.pause(outcome)
    elif outcome and outcome.kind == "ended":
        await run.writer.end(outcome)
    elif run.is_leaving:
        await run.writer.hand_over()
    else:
        await run.writer.end(Ended(status="cancelled", message=run.stop_reason))


async def _wake_line(run: Run) -> None:
    """If this fails, workers find the session free a moment later."""
    agent, now = run.writer.record.agent, run.writer.now()
    look = [look_item(agent, now)] if agent and run.state.handed_over else []
    await run.storage.lines.wake(run.address, now, *look)


def _log_failure(result: RunResult) -> None:
    """A program that prints only `result.text` would otherwise show nothing for a wrong key or URL."""
    # Other messages may quote the model's answer. A provider's is escaped, as it may reach a terminal.
    cause = repr(result.error) if isinstance(result.exception, ModelError) else "`result.error` says why."
    logger.warning("Run %r failed with %s. %s", result.run_id, result.error_code, cause)


async def _abort_on(signal: asyncio.Event, run: Run) -> None:
    await signal.wait()
    run.stop("Its abort signal was set.")


async def _stop_joined_on(signal: asyncio.Event, run: Run, joined: FoundRun) -> None:
    tasks = run.storage.tasks
    waits = [tasks.spawn(signal.wait()), tasks.spawn(result_of(run.active, joined))]
    _, pending = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    if waits[1] in pending:
        await stop(run.active, run.key)


def _lose(run: Run, error: AgentDockError) -> RunResult:
    """The run's end or pause couldn't be stored, so whatever it was, the result is a failure."""
    run.writer.fail(error)
    unstored = run.state.result(run.address.session_id, exception=error)
    failure = {"status": "failed", "error": str(error), "error_code": error.code}
    run.result = unstored.model_copy(update={**failure, "output": None, "approval_requests": []})
    return run.result


def _clean_up(run: Run) -> None:
    """Runs however the task ended, also if it was cancelled before its first line."""
    if run.begun and run.result is None and not (run.state.handed_over and run.writer.feed.closed):
        closing = run.active.closing
        cause = "The agent was shut down before the run's end was stored." if closing else _LOOP_ENDED
        _lose(run, AgentClosedError(cause))
        run.active.cut_off.append(run.run_id)
    elif not (run.begun or run.result or run.joined or run.error):
        run.error = AgentClosedError("The agent was shut down before the run began.")
    run.active.remove(run)
    run.admitted.set()
    run.done.set()

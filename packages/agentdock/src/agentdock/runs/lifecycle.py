"""The life of a phase, in a task that the runtime owns: admission, the loop, and the last write."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from contextvars import Context, copy_context
from typing import TypeAlias

from agentdock_contracts import AgentClosedError, AgentDockError, RunResult

from ..errors import as_public
from ..journal.entries import Ended
from ..sessions.catalog import FoundRun
from .following import RunHandle, result_of
from .gate import Gate
from .phase import HaltedError, Order, Phase
from .stopping import STOPPED

Admit: TypeAlias = Callable[[Phase, Gate], Awaitable[FoundRun | None]]


async def launch(order: Order, admit: Admit) -> RunHandle:
    """Begin a phase. The run goes on whatever becomes of the caller."""
    return await _handle(_spawn(order, admit), lambda: launch(order, admit))


async def complete(order: Order, admit: Admit) -> RunResult:
    """The same, up to its result. Cancelling this cancels the run, unless it only joined one."""
    phase = _spawn(order, admit)

    async def again() -> RunHandle:
        nonlocal phase
        phase = _spawn(order, admit)
        return await _handle(phase, again)

    try:
        return await (await _handle(phase, again)).result()
    except asyncio.CancelledError:
        phase.halt("Its caller was cancelled.")
        # The end of the run is usually stored in a moment, and the program may be about to exit.
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                await phase.done.wait()
        raise


def _spawn(order: Order, admit: Admit) -> Phase:
    phase = Phase(order)
    order.runtime.enlist(phase)
    order.runtime.tasks.spawn(_live(phase, admit)).add_done_callback(lambda _: _bury(phase))
    return phase


async def _handle(phase: Phase, again: Callable[[], Awaitable[RunHandle]]) -> RunHandle:
    await phase.admitted.wait()
    if phase.error and not hasattr(phase, "writer"):
        raise phase.error
    return RunHandle(phase, again)


async def _live(phase: Phase, admit: Admit) -> None:
    order = phase.order
    with ExitStack() as stack:
        if signal := phase.settings.abort_signal:
            stack.callback(order.runtime.tasks.spawn(_abort_on(signal, phase)).cancel)
            await asyncio.sleep(0)
        if not await _admit(phase, admit):
            return
        writer = phase.writer
        order.runtime.live[order.address.key] = phase
        phase.admitted.set()
        writer.on_failure = writer.held.hold.on_lost = lambda: phase.halt("It can no longer be stored.")
        stack.callback(order.runtime.poller.on_stop(writer.listing, lambda: phase.halt(STOPPED)))
        stack.enter_context(order.blueprint.observer.around_phase(phase))
        phase.context = copy_context()
        try:
            await asyncio.create_task(order.runtime.graph.drive(phase), context=Context())
        except Exception as error:
            phase.fail(as_public(error))
        await _finish(phase)


async def _abort_on(signal: asyncio.Event, phase: Phase) -> None:
    await signal.wait()
    phase.halt("Its abort signal was set.")


async def _admit(phase: Phase, admit: Admit) -> bool:
    gate = Gate(phase)
    try:
        await phase.order.runtime.turnstile.enter()
        phase.joined = await admit(phase, gate)
        return phase.joined is None
    except HaltedError:
        phase.result = RunResult(
            run_id=phase.order.run_id, session_id=phase.order.address.session_id, status="cancelled"
        )
    except Exception as error:
        phase.error = as_public(error)
    finally:
        gate.leave()
    return False


async def _finish(phase: Phase) -> None:
    writer, outcome = phase.writer, phase.outcome
    try:
        if outcome and outcome.kind == "paused" and phase.halted is None:
            await writer.pause(outcome)
        elif outcome and outcome.kind == "ended":
            await writer.end(outcome)
        else:
            await writer.end(Ended(status="cancelled", message=phase.halted))
    except Exception as error:
        _lose(phase, as_public(error))
    else:
        phase.result = result_of(writer.run, phase, phase.error)


def _lose(phase: Phase, error: AgentDockError) -> None:
    """The end of the phase couldn't be stored, so whatever it was, the result is a failure."""
    phase.writer.abandon(error)
    unstored = phase.writer.run.result(phase.order.address.session_id)
    failure = {"status": "failed", "error": str(error), "error_code": error.code, "exception": error}
    phase.result = unstored.model_copy(update={**failure, "output": None, "approval_requests": []})


def _bury(phase: Phase) -> None:
    """Runs however the task ended, also if it was cancelled before its first line."""
    cut_off = phase.result is None and phase.joined is None
    if cut_off and hasattr(phase, "writer"):
        _lose(phase, AgentClosedError("The agent was shut down before the run's end was stored."))
        phase.order.runtime.cut_off.append(phase.order.run_id)
    elif cut_off:
        phase.error = phase.error or AgentClosedError("The agent was shut down before the run began.")
    phase.order.runtime.discharge(phase)
    phase.admitted.set()
    phase.done.set()

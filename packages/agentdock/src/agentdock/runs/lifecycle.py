"""The life of a ticket, in a task that the runtime owns: admission, the loop, and the last write."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from contextvars import Context, copy_context
from typing import TypeAlias

from agentdock_contracts import AgentClosedError, AgentDockError, RunResult
from agentdock_models import ModelError

from ..errors import as_public
from ..journal.entries import Ended
from ..sessions.catalog import FoundRun
from .following import final_state
from .gate import Gate
from .handle import RunHandle
from .phase import Phase
from .stopping import STOPPED, stop
from .ticket import Admission, Order, Ticket

logger = logging.getLogger("agentdock")

Admit: TypeAlias = Callable[[Ticket, Gate], Awaitable["Admission | None"]]

_LOOP_ENDED = (
    "The event loop ended before the run did. Start a run and read it inside one `asyncio.run`, or use "
    "BlockingAgentDock."
)


async def launch(order: Order, admit: Admit, tickets: list[Ticket] | None = None) -> RunHandle:
    """Begin a phase or join a run, which goes on whatever becomes of the caller."""
    ticket = Ticket(order)
    order.runtime.enlist(ticket)
    order.runtime.tasks.spawn(_live(ticket, admit)).add_done_callback(lambda _: _bury(ticket))
    if tickets is not None:
        tickets.append(ticket)
    await ticket.admitted.wait()
    if isinstance(ticket.admission, AgentDockError):
        raise ticket.admission
    return RunHandle(ticket, lambda: launch(order, admit, tickets))


async def complete(order: Order, admit: Admit) -> RunResult:
    """The same, up to its result. Cancelling this cancels the run, unless it only joined one."""
    tickets: list[Ticket] = []
    try:
        return await (await launch(order, admit, tickets)).result()
    except asyncio.CancelledError:
        tickets[-1].halt("Its caller was cancelled.")
        # The end of the run is usually stored in a moment, and the program may be about to exit.
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                await tickets[-1].done.wait()
        raise


async def _live(ticket: Ticket, admit: Admit) -> None:
    runtime, signal = ticket.order.runtime, ticket.order.settings.abort_signal
    with ExitStack() as stack:
        if signal:
            stack.callback(runtime.tasks.spawn(_abort_on(signal, ticket)).cancel)
            await asyncio.sleep(0)
        ticket.admission = admission = await _admit(ticket, admit)
        if isinstance(admission, Phase):
            await _drive(admission)
        elif signal and isinstance(admission, FoundRun) and admission.status == "running":
            runtime.tasks.spawn(_stop_joined_on(signal, ticket.order, admission))


async def _admit(ticket: Ticket, admit: Admit) -> "Admission | AgentDockError":
    gate = Gate(ticket)
    try:
        await ticket.order.runtime.turnstile.enter()
        while (admission := await admit(ticket, gate)) is None:
            pass
        return admission
    except Exception as error:
        return as_public(error)
    finally:
        gate.leave()


async def _drive(phase: Phase) -> None:
    ticket, writer, runtime = phase.ticket, phase.writer, phase.order.runtime
    runtime.live[phase.order.address.key] = phase
    ticket.admitted.set()
    writer.held.hold.on_lost = lambda: ticket.halt("It can no longer be stored.")
    with (
        runtime.poller.on_stop(writer.listing, lambda: ticket.halt(STOPPED)),
        phase.order.blueprint.observer.around_phase(phase),
    ):
        ticket.context = copy_context()
        try:
            await asyncio.create_task(runtime.graph.drive(phase), context=Context())
        except Exception as error:
            phase.fail(as_public(error))
        try:
            await _store_outcome(phase)
        except Exception as error:
            _lose(phase, as_public(error))
        else:
            result = writer.run.result(phase.order.address.session_id)
            phase.result = result.model_copy(update={"output": phase.answer, "exception": phase.error})
    if phase.result and phase.result.status == "failed":
        _log_failure(phase.result)


def _log_failure(result: RunResult) -> None:
    """A program that prints only `result.text` would otherwise show nothing for a wrong key or URL."""
    # Other messages may quote the model's answer. A provider's is escaped, as it may reach a terminal.
    cause = repr(result.error) if isinstance(result.exception, ModelError) else "`result.error` says why."
    logger.warning("Run %r failed with %s. %s", result.run_id, result.error_code, cause)


async def _store_outcome(phase: Phase) -> None:
    outcome, halted = phase.outcome, phase.ticket.halted
    if outcome and outcome.kind == "paused" and halted is None:
        await phase.writer.pause(outcome)
    elif outcome and outcome.kind == "ended":
        await phase.writer.end(outcome)
    else:
        await phase.writer.end(Ended(status="cancelled", message=halted))


async def _abort_on(signal: asyncio.Event, ticket: Ticket) -> None:
    await signal.wait()
    ticket.halt("Its abort signal was set.")


async def _stop_joined_on(signal: asyncio.Event, order: Order, run: FoundRun) -> None:
    tasks = order.runtime.tasks
    waits = [tasks.spawn(signal.wait()), tasks.spawn(final_state(order.runtime, run.listing))]
    _, pending = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    if waits[1] in pending:
        await stop(order.runtime, order.run_key)


def _lose(phase: Phase, error: AgentDockError) -> None:
    """The end of the phase couldn't be stored, so whatever it was, the result is a failure."""
    phase.writer.commits.fail(error)
    unstored = phase.writer.run.result(phase.order.address.session_id)
    failure = {"status": "failed", "error": str(error), "error_code": error.code, "exception": error}
    phase.result = unstored.model_copy(update={**failure, "output": None, "approval_requests": []})


def _bury(ticket: Ticket) -> None:
    """Runs however the task ended, also if it was cancelled before its first line."""
    runtime, admission = ticket.order.runtime, ticket.admission
    if admission is None:
        ticket.admission = AgentClosedError("The agent was shut down before the run began.")
    elif isinstance(admission, Phase) and admission.result is None:
        cause = "The agent was shut down before the run's end was stored." if runtime.closing else _LOOP_ENDED
        _lose(admission, AgentClosedError(cause))
        runtime.cut_off.append(ticket.order.run_id)
    runtime.discharge(ticket)
    ticket.admitted.set()
    ticket.done.set()

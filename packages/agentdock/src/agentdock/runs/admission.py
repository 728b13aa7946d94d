"""The three ways into a run. Each refuses a caller's mistake before anything is written.

Each is one attempt. It returns `None` once it has waited or has seen things change, and is then made again.
"""

from dataclasses import replace

from agentdock_checkpoint import Document
from agentdock_contracts import (
    ApprovalDecision,
    InvalidResumeError,
    Part,
    RunConflictError,
    RunNotFoundError,
    RunResult,
)

from ..screening import screened_prompt
from ..sessions.catalog import RUNS, SESSIONS, FoundRun, Listing, is_of, listing_of, look_up, open_run_of
from ..sessions.leases import ADMISSION_PATIENCE
from .decisions import resolve
from .gate import Gate
from .opening import continue_run, digest_of, open_run
from .phase import Phase
from .ticket import Admission, HaltedError, Order, Ticket

_TWIN_PATIENCE = 0.25
"""Seconds for a repeat of this request, which took the session in another process, to claim the run id."""


async def start(ticket: Ticket, gate: Gate, *, prompt: list[Part]) -> "Admission | None":
    try:
        return await _start(ticket, gate, prompt)
    except HaltedError:
        order = ticket.order
        return RunResult(run_id=order.run_id, session_id=order.address.session_id, status="cancelled")


async def resume(ticket: Ticket, gate: Gate, *, decisions: list[ApprovalDecision]) -> Phase | None:
    order = ticket.order
    async with order.runtime.holding(order.address) as held:
        session = held if isinstance(held, Document) else held.hold.document
        listing = _own_open_run(order, session)
        if listing is None or listing.status == "running":
            raise await _not_waiting(order)
        if not isinstance(held, Document):
            return await continue_run(ticket, held, listing, resolve(order, held, decisions))
    await gate.wait(session, patience=ADMISSION_PATIENCE)
    return None


async def recover(ticket: Ticket, gate: Gate) -> "Admission | None":
    order = ticket.order
    _, found = await look_up(order.runtime.store, order.run_key)
    if found is None or found.listing.address != order.address:
        raise RunNotFoundError(_no_such_run(order))
    if found.status == "running":
        await gate.wait(found.session, patience=0)
        return None
    return await _take_up(ticket) if found.status == "orphaned" else found


async def _start(ticket: Ticket, gate: Gate, prompt: list[Part]) -> "Admission | None":
    order, check, refusal = ticket.order, ticket.order.blueprint.screen.prompt, None
    # An id that we made up can't have been used.
    claim, found = (
        await look_up(order.runtime.store, order.run_key) if order.settings.run_id else (None, None)
    )
    # A prompt that is stored has passed, and a check may not say the same twice.
    if check and not (found and found.listing.prompt_digest == digest_of(prompt)):
        ticket.screened = ticket.screened or await ticket.attempt(screened_prompt(check, prompt))
        prompt, refusal = ticket.screened
    if claim:
        await _refuse_other_use(order, claim, found, prompt)
    if found:
        return await _take_up(ticket) if found.status == "orphaned" else found
    phase = await _start_new(ticket, gate, prompt, claim)
    if phase and refusal:
        phase.fail(refusal)
    return phase


async def _start_new(ticket: Ticket, gate: Gate, prompt: list[Part], claim: Document | None) -> Phase | None:
    order = ticket.order
    if await gate.line_up():
        return None
    async with order.runtime.holding(order.address) as held:
        session = held if isinstance(held, Document) else held.hold.document
        if listing := _own_open_run(order, session):
            # A repeat of this request began it just now. If it has no listing, the database lost that.
            content = replace(listing, status="running").content()
            await order.runtime.store.put(RUNS, order.run_key, content, expected=None)
            return None
        if not isinstance(held, Document):
            gate.refuse_if_overtaken(session)
            return await open_run(ticket, held, prompt, claim)
    await gate.wait(session, patience=_patience(order, session, claim))
    return None


def _patience(order: Order, session: Document, claim: Document | None) -> float:
    """How long the holder may still turn out to be a repeat of this request, or to want nothing."""
    other = open_run_of(session)
    if claim or other is None or other.status != "running":
        return ADMISSION_PATIENCE
    return _TWIN_PATIENCE if order.settings.run_id and not order.runtime.live_phase(other.listing) else 0


async def _take_up(ticket: Ticket) -> Phase | None:
    """Recover an orphan, unless someone else gets there first."""
    order = ticket.order
    async with order.runtime.holding(order.address) as held:
        listing = None if isinstance(held, Document) else _own_open_run(order, held.hold.document)
        if isinstance(held, Document) or listing is None or listing.status != "running":
            return None
        return await continue_run(ticket, held, listing, None)


def _own_open_run(order: Order, session: Document) -> Listing | None:
    run = open_run_of(session)
    return run.listing if run and run.listing.run_id == order.run_id else None


async def _refuse_other_use(
    order: Order, claim: Document, found: FoundRun | None, prompt: list[Part]
) -> None:
    listing, used = listing_of(claim), f"Run id {order.run_id!r} is already used"
    if listing.address != order.address:
        # Even if that run hasn't started, it may be about to.
        if found or is_of(await order.runtime.store.get(SESSIONS, listing.address.key), listing):
            raise RunConflictError(f"{used} in another session.")
    elif found and listing.prompt_digest != digest_of(prompt):
        raise RunConflictError(f"{used} with another prompt.")
    elif found and order.settings.principal not in (None, listing.principal):
        raise RunConflictError(f"{used} by another principal.")


async def _not_waiting(order: Order) -> InvalidResumeError:
    _, found = await look_up(order.runtime.store, order.run_key)
    if found is None or found.listing.address != order.address:
        return InvalidResumeError(_no_such_run(order))
    return InvalidResumeError(f"Run {order.run_id!r} was resumed or has ended: it is now {found.status}.")


def _no_such_run(order: Order) -> str:
    address = order.address
    return f"Session {address.session_id!r} of namespace {address.namespace!r} has no run {order.run_id!r}."

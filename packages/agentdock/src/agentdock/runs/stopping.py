"""Stopping a run, wherever it is."""

from typing import TYPE_CHECKING

from agentdock_checkpoint import Document

from ..journal.entries import Ended
from ..sessions.catalog import FoundRun, look_up, open_run_of
from ..sessions.held import HeldSession
from .writer import Writer

if TYPE_CHECKING:
    from ..runtime import Runtime

STOPPED = "It was stopped."


async def close_open_run(runtime: "Runtime", held: HeldSession, ending: Ended, *, release: bool) -> None:
    """End the session's run that is waiting or orphaned."""
    assert held.head is not None
    assert held.head.run is not None
    await Writer(runtime, held, held.head.run, closing=True).end(ending, release=release)
    held.kept = release


async def stop(runtime: "Runtime", run_key: str) -> bool:
    """Returns once the run has ended, with whether that was this call's doing."""
    # A request that is being admitted, or waits for its session, may have no journal yet.
    arriving = [ticket for ticket in runtime.tickets.get(run_key, ()) if not ticket.admitted.is_set()]
    _, found = await look_up(runtime.store, run_key)
    if found and found.status == "waiting_for_approval":
        return await _stop_waiting(runtime, run_key, found)
    mine = False
    if found is None and arriving:
        for ticket in arriving:
            mine |= ticket.halt(STOPPED)
        for ticket in arriving:
            await ticket.done.wait()
        _, found = await look_up(runtime.store, run_key)
        if found is None:
            return mine and not any(isinstance(ticket.admission, Exception) for ticket in arriving)
    while found and found.status in ("running", "orphaned", "waiting_for_approval"):
        mine |= await (_ask_owner(runtime, found) if found.session.leased else _close(runtime, found))
        _, found = await look_up(runtime.store, run_key)
    return mine and found is not None and found.status == "cancelled"


async def _ask_owner(runtime: "Runtime", found: FoundRun) -> bool:
    """Returns once the phase is over or its process is dead, with whether this was the first to ask."""
    if live := runtime.live_phase(found.listing):
        first = live.ticket.halt(STOPPED)
        await live.ticket.done.wait()
        return first
    first = await runtime.poller.request_stop(found.listing)
    current: FoundRun | None = found
    while current and current.session.leased and current.listing.phase_id == found.listing.phase_id:
        session = await runtime.poller.changed(current.session)
        current = open_run_of(session) if session else None
    await runtime.poller.withdraw_stop(found.listing)
    return first


async def _stop_waiting(runtime: "Runtime", run_key: str, found: FoundRun) -> bool:
    """If a resume gets in first, it has won, and its approved calls are left to finish."""
    while not await _close(runtime, found):
        _, current = await look_up(runtime.store, run_key)
        if current is None or current.status != "waiting_for_approval":
            return False
        found = current
        if found.session.leased:
            await runtime.poller.changed(found.session)
    return True


async def _close(runtime: "Runtime", found: FoundRun) -> bool:
    """End the run here, if its session is free and it hasn't moved on."""
    async with runtime.holding(found.listing.address) as held:
        if isinstance(held, Document) or held.head is None or held.head.run != found.listing:
            return False
        await close_open_run(runtime, held, Ended(status="cancelled", message=STOPPED), release=True)
        return True

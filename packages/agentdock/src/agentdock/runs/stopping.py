"""Stopping a run, wherever it is."""

from typing import TYPE_CHECKING

from agentdock_checkpoint import Document

from ..journal.entries import Ended
from ..sessions.catalog import FoundRun, look_up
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
    arriving = [phase for phase in runtime.phases.get(run_key, ()) if not phase.admitted.is_set()]
    _, found = await look_up(runtime.store, run_key)
    if found is None:
        # It has no journal yet: it is being admitted, or waits for its session.
        for phase in arriving:
            phase.halt(STOPPED)
            await phase.done.wait()
        return any(phase.result and phase.result.status == "cancelled" for phase in arriving)
    if found.status == "waiting_for_approval":
        return await _stop_waiting(runtime, run_key, found)
    asked = False
    listing = found.listing
    while found and found.status in ("running", "orphaned", "waiting_for_approval"):
        if (live := runtime.live_phase(listing)) and live.halted is None:
            live.halt(STOPPED)
            await live.done.wait()
        elif found.session.leased:
            await runtime.poller.request_stop(listing)
            await runtime.poller.changed(found.session)
        else:
            await _close(runtime, found)
        asked = True
        _, found = await look_up(runtime.store, run_key)
    if asked:
        await runtime.poller.withdraw_stop(listing)
    return asked and found is not None and found.status == "cancelled"


async def _stop_waiting(runtime: "Runtime", run_key: str, found: FoundRun) -> bool:
    """If a resume gets in first, it has won, and its approved calls are left to finish."""
    while not await _close(runtime, found):
        _, current = await look_up(runtime.store, run_key)
        if current is None or current.listing.pause_position is None:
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

"""Stopping a run, wherever it is."""

from agentdock_checkpoint import Document, make_key

from ..journal.entries import Ended
from ..sessions.catalog import SESSIONS, Address, FoundRun, RunRecord, check_owner, open_run_of
from ..sessions.finding import look_up
from ..sessions.lease import SessionLease
from ..sessions.storage import SessionStorage
from ..sessions.transcripts import read_session
from ..sessions.withdrawing import mark_cancelled, withdraw_run
from .run import ActiveRuns
from .writer import JournalWriter

STOPPED = "It was stopped."


def stop_key(record: RunRecord) -> str:
    """A request to stop is for one phase, so one that is left behind can't stop a later resume."""
    return make_key(record.phase_id or "")


async def end_open_run(storage: SessionStorage, lease: SessionLease, ending: Ended, *, release: bool) -> None:
    """End the session's run that is waiting or orphaned."""
    assert lease.head is not None
    assert lease.head.run is not None
    if lease.head.status == "waiting_for_approval":
        await storage.lines.end_pause(lease.address, lease.held.now())
    await JournalWriter(storage, lease, lease.head.run, closing=True).end(ending, release=release)
    lease.kept = release


async def stop(active: ActiveRuns, run_key: str) -> bool:
    """Returns once the run has ended, with whether that was this call's doing."""
    # A request that is being admitted, or waits for its session, may have no journal yet.
    arriving = [run for run in active.by_key.get(run_key, ()) if not run.admitted.is_set()]
    _, found = await look_up(active.storage.store, run_key)
    if found and found.status == "queued":
        if await withdraw_run(active.storage, found.record.address, found.record.run_id, STOPPED):
            return True
        _, found = await look_up(active.storage.store, run_key)
    elif found and found.status == "waiting_for_approval":
        return await _stop_waiting(active, run_key, found)
    mine = False
    if found is None and arriving:
        for run in arriving:
            mine |= run.stop(STOPPED)
        for run in arriving:
            await run.done.wait()
        _, found = await look_up(active.storage.store, run_key)
        if found is None:
            return mine and not any(run.error and not run.begun for run in arriving)
    while found and found.status in ("running", "orphaned", "waiting_for_approval"):
        mine |= await (_ask_owner(active, found) if found.session.leased else _close(active, found))
        _, found = await look_up(active.storage.store, run_key)
    return mine and found is not None and found.status == "cancelled"


async def cancel_call(active: ActiveRuns, address: Address, call_id: str, principal: str | None) -> bool:
    """Once the call's wait is over and a run has it again, that run is the one to stop."""
    storage = active.storage
    if principal:
        await check_owner(storage.store, await storage.store.get(SESSIONS, address.key), principal)

    async def still_waits() -> bool:
        session = await read_session(storage.store, address, None)
        return session is not None and any(each.tool_call_id == call_id for each in session.background_calls)

    return (await mark_cancelled(storage, address, "call", call_id, still_waits))[1]


async def _ask_owner(active: ActiveRuns, found: FoundRun) -> bool:
    """Returns once the phase is over or its process is dead, with whether this was the first to ask."""
    if live := active.writing(found.record):
        first = live.stop(STOPPED)
        await live.done.wait()
        return first
    first = await active.storage.stops.set(stop_key(found.record))
    current: FoundRun | None = found
    while current and current.session.leased and current.record.phase_id == found.record.phase_id:
        session = await active.storage.watcher.changed(current.session)
        current = open_run_of(session) if session else None
    await active.storage.stops.clear(stop_key(found.record))
    return first


async def _stop_waiting(active: ActiveRuns, run_key: str, found: FoundRun) -> bool:
    """If a resume gets in first, it has won, and its approved calls are left to finish."""
    while not await _close(active, found):
        _, current = await look_up(active.storage.store, run_key)
        if current is None or current.status != "waiting_for_approval":
            return False
        found = current
        if found.session.leased:
            await active.storage.watcher.changed(found.session)
    return True


async def _close(active: ActiveRuns, found: FoundRun) -> bool:
    """End the run here, if its session is free and it hasn't moved on."""
    async with active.storage.lease(found.record.address) as lease:
        if isinstance(lease, Document) or lease.head is None or lease.head.run != found.record:
            return False
        await end_open_run(active.storage, lease, Ended(status="cancelled", message=STOPPED), release=True)
        return True

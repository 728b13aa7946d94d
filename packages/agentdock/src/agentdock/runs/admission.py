"""The three ways into a run: start, resume and recover. Each refuses a mistake before it writes anything."""

from contextlib import suppress
from dataclasses import replace

from agentdock_checkpoint import Document
from agentdock_contracts import (
    ApprovalDecision,
    InvalidResumeError,
    Part,
    RefusedError,
    RunConflictError,
    RunNotFoundError,
    RunResult,
)

from ..sessions.catalog import (
    RUNS,
    SESSIONS,
    FoundRun,
    RunRecord,
    check_owner,
    is_of,
    open_run_of,
    record_of,
)
from ..sessions.finding import look_up
from ..sessions.lease import ADMISSION_PATIENCE, SessionLease
from .opening import OpenRunError, continue_run, digest_of, open_run
from .preparing import checked_prompt
from .run import Run, StoppedError
from .steering import host_for, steer
from .waiting import SessionWait

_TWIN_PATIENCE = 0.25
"""Seconds for a repeat of this request, which took the session in another process, to claim the run id."""


async def start(run: Run, *, prompt: list[Part]) -> None:
    try:
        with SessionWait(run, new=True) as waiting:
            await _start(run, waiting, prompt)
    except StoppedError:
        run.result = RunResult(run_id=run.run_id, session_id=run.address.session_id, status="cancelled")


async def resume(run: Run, *, decisions: list[ApprovalDecision]) -> None:
    waiting = SessionWait(run)
    while True:
        async with run.storage.lease(run.address) as lease:
            record = _own_open_run(run, session := _document(lease))
            if record is None or record.status == "running":
                raise await _not_waiting(run)
            if isinstance(lease, SessionLease):
                return await continue_run(run, lease, record, decisions)
        await waiting.wait(session, patience=ADMISSION_PATIENCE)


async def recover(run: Run) -> None:
    waiting = SessionWait(run)
    while not (run.begun or run.joined):
        _, found = await look_up(run.storage.store, run.key)
        if found is None or found.record.address != run.address:
            raise RunNotFoundError(_no_such_run(run))
        if found.status == "running":
            await waiting.wait(found.session, patience=0)
        else:
            await _join(run, found)


async def _start(run: Run, waiting: SessionWait, prompt: list[Part]) -> None:
    unchecked = bool(run.agent.hooks.prompt)
    refusal: RefusedError | None = None
    steers = run.settings.on_busy == "steer"
    while not (run.begun or run.joined):
        # Before the id is looked up, so that a run which has ended has had its chance to take the prompt.
        session = await run.storage.store.get(SESSIONS, run.address.key) if steers else None
        # An id that we made up can't have been used, unless this very call has steered with it.
        claim, found = (
            await look_up(run.storage.store, run.key) if run.settings.run_id or steers else (None, None)
        )
        # A prompt that is stored has passed, and a check may not say the same twice.
        if unchecked and not (found and found.record.prompt_digest == digest_of(run, prompt)):
            unchecked, (prompt, refusal) = False, await run.unless_stopped(checked_prompt(run, prompt))
        if claim:
            await refuse_other_use(run, claim, found, prompt)
        if found:
            await _join(run, found)
        elif session and not refusal and (host := host_for(run, session, claim)):
            await refuse_other_owner(run, session)
            await steer(run, host, prompt, digest_of(run, prompt), claim)
        elif await waiting.turn_has_come():
            await _try_to_open(run, waiting, prompt, claim)
            if run.begun and refusal:
                run.fail(refusal)


async def _try_to_open(run: Run, waiting: SessionWait, prompt: list[Part], claim: Document | None) -> None:
    async with run.storage.lease(run.address) as lease:
        await refuse_other_owner(run, session := _document(lease))
        if record := _own_open_run(run, session):
            # A repeat of this request began it just now. If it has no record, the database lost that.
            await run.storage.store.put(
                RUNS, run.key, replace(record, status="running").content(), expected=None
            )
            return
        if claim and record_of(claim).joins and (await look_up(run.storage.store, run.key))[1]:
            return  # A repeat of this request got its prompt into a run just now.
        if isinstance(lease, SessionLease):
            waiting.refuse_if_overtaken(session)
            with suppress(OpenRunError):
                await open_run(run, lease, prompt, claim)
                return
    if isinstance(lease, SessionLease):  # This caller's own lease is what the document shows.
        session = await run.storage.store.get(SESSIONS, session.key) or session
    await waiting.wait(session, patience=_patience(run, session, claim))


def _patience(run: Run, session: Document, claim: Document | None) -> float:
    """Seconds to wait before reporting a busy session. The lease may be held by a retry of this request."""
    other = open_run_of(session)
    if claim or other is None or other.status != "running":
        return ADMISSION_PATIENCE
    return _TWIN_PATIENCE if run.settings.run_id and not run.active.writing(other.record) else 0


async def _join(run: Run, found: FoundRun) -> None:
    """Follow a run that exists. If it is an orphan, recover it, unless someone else gets there first."""
    if found.status != "orphaned" or found.record.run_id != run.run_id:
        run.joined = found
        return
    async with run.storage.lease(run.address) as lease:
        record = _own_open_run(run, _document(lease))
        if isinstance(lease, SessionLease) and record and record.status == "running":
            await continue_run(run, lease, record, None)


def _document(lease: SessionLease | Document) -> Document:
    return lease if isinstance(lease, Document) else lease.held.document


def _own_open_run(run: Run, session: Document) -> RunRecord | None:
    found = open_run_of(session)
    return found.record if found and found.record.run_id == run.run_id else None


async def refuse_other_owner(run: Run, session: Document | None) -> None:
    if run.settings.on_other_owner == "refuse":
        await check_owner(run.storage.store, session, run.settings.principal)


async def refuse_other_use(run: Run, claim: Document, found: FoundRun | None, prompt: list[Part]) -> None:
    record, used = record_of(claim), f"Run id {run.run_id!r} is already used"
    if record.address != run.address:
        # Even if that run hasn't started, it may be about to.
        about_to = record.status == "queued" and await run.storage.store.now() < record.created_at + 60
        if found or about_to or is_of(await run.storage.store.get(SESSIONS, record.address.key), record):
            raise RunConflictError(f"{used} in another session.")
    elif found:
        await refuse_other_owner(run, found.session)
        # The principal comes first, so that nobody can test guesses at another's prompt.
        if run.settings.principal not in (None, record.principal):
            raise RunConflictError(f"{used} by another principal.")
        if record.prompt_digest != digest_of(run, prompt):
            raise RunConflictError(f"{used} with another prompt.")


async def _not_waiting(run: Run) -> InvalidResumeError:
    _, found = await look_up(run.storage.store, run.key)
    if found is None or found.record.address != run.address:
        return InvalidResumeError(_no_such_run(run))
    return InvalidResumeError(f"Run {run.run_id!r} was resumed or has ended: it is now {found.status}.")


def _no_such_run(run: Run) -> str:
    address = run.address
    return f"Session {address.session_id!r} of namespace {address.namespace!r} has no run {run.run_id!r}."

"""A run's first write in this process, once it has its session's lease."""

from dataclasses import replace
from datetime import UTC, datetime
from hashlib import sha256
from secrets import token_urlsafe

from pydantic_core import to_json

from agentdock_checkpoint import Document, Store
from agentdock_contracts import (
    AgentDockError,
    ApprovalDecision,
    ApprovalPendingError,
    Json,
    Part,
    SessionBusyError,
)

from ..journal.answers import discarded_reply
from ..journal.codec import read_commits
from ..journal.entries import Ended, Entry, Noted, RunOpened, WaitingCall, Woken
from ..options import settle
from ..sessions.catalog import RUNS, RunRecord, record_of
from ..sessions.deletion import remind
from ..sessions.lease import SessionLease
from .decisions import check_answers, has_expired, resolve
from .editing import plan_branch
from .preparing import prepare
from .run import Run, StoppedError
from .stopping import end_open_run
from .writer import JournalWriter

_MAX_CRASHES = 4


class OpenRunError(SessionBusyError):
    """The session's lease is free, but its run has been accepted and must not be abandoned."""


def digest_of(run: Run, prompt: list[Part]) -> str:
    """The same for a retry of a request, and for no other request."""
    place = run.settings.replacing or run.settings.after_run or ""
    return sha256(to_json(prompt, exclude_none=True) + place.encode()).hexdigest()[:24]


async def open_run(
    run: Run,
    lease: SessionLease,
    prompt: list[Part],
    claim: Document | None,
    *,
    submitted: bool = False,
) -> None:
    """Begin a new run, unless someone else claims its id first."""
    ending = _ending_for_open_run(run, lease)
    await prepare(run, lease.state.route)
    record = _new_record(run, lease, prompt)
    if submitted:
        record = replace(record, submitted=True)
    await _open(run, lease, record, prompt, claim.version if claim else None, ending, [])


async def open_follow_up(
    run: Run, lease: SessionLease, waiting: WaitingCall, woken: Woken, note: Noted
) -> None:
    """Begin the run that goes on with a call whose wait is over, with the options of its last run."""
    store, ending = run.storage.store, _ending_for_open_run(run, lease)
    earlier = await store.get(RUNS, run.address.key_of(waiting.run_id))
    await _restore(
        run, lease, await _opening_at(store, lease, waiting.position), record_of(earlier) if earlier else None
    )
    await prepare(run, waiting.route)
    await _open(
        run, lease, replace(_new_record(run, lease, []), follow_up=True), [], None, ending, [woken, note]
    )


async def continue_run(
    run: Run,
    lease: SessionLease,
    record: RunRecord,
    decisions: list[ApprovalDecision] | None,
    *,
    in_part: bool = False,
) -> None:
    """Resume a run with its decisions, or recover it if there are none."""
    state = lease.state.run
    assert state is not None
    resolved = None if decisions is None else resolve(state, decisions, lease.held.now(), in_part=in_part)
    await _restore(run, lease, state.opened, record)
    await prepare(run, lease.state.turn_route if state.unanswered else lease.state.route, state.usage)
    # A child's pause was already answered in its parent, so there a bad edit fails the call instead.
    if resolved and not run.parent:
        check_answers(state, resolved, run.tools, run.agent.outputs)
        await run.storage.lines.end_pause(run.address, lease.held.now())
    if record.agent is None and run.agent.context_for and not run.parent:
        # It began under an agent with no name, so nobody would take it up after a crash or a hand-over.
        record = replace(record, agent=run.agent.name, unattended=True)
    entries: list[Entry] = [resolved] if resolved else discarded_reply(state, handed_over=state.handed_over)
    await _begin(run, JournalWriter(run.storage, lease, record), entries)
    if not resolved and run.agent.context_for and not run.parent and state.crashes >= _MAX_CRASHES:
        run.fail(AgentDockError(f"The run's process died {state.crashes} times.", code="run_crashed"))


async def _open(
    run: Run,
    lease: SessionLease,
    record: RunRecord,
    prompt: list[Part],
    claimed: str | None,
    ending: Ended | None,
    entries: list[Entry],
) -> None:
    storage, session = run.storage, lease.state
    branches = prompt and (run.settings.replacing or run.settings.after_run)
    branch, earlier = await plan_branch(run, lease) if branches else (None, None)
    if run.parent:
        # A child that outlived its parent's session would never be deleted.
        await run.parent[0].writer.confirm_lease()
    if storage.session_ttl and lease.head is None and not run.address.owner:
        await remind(storage, lease.held.document, lease.held.now() + storage.session_ttl)
    version = await _claim(run, lease, record, claimed)
    if version and ending:
        # Only with the id secured is the earlier run ended. That moves this run's position.
        await end_open_run(storage, lease, ending, release=False)
        record = replace(record, position=session.position)
        branch, earlier = await plan_branch(run, lease) if branches else (None, None)
        version = await _claim(run, lease, record, version)
    if version is None:
        return
    options = _options_to_store(run)
    opened = RunOpened(
        run_id=run.run_id,
        uid=token_urlsafe(9),
        prompt=prompt,
        options=session.options[1] if session.options and session.options[0] == options else options,
        metadata=run.settings.metadata,
        branch=branch,
    )
    if earlier:
        session.return_to(earlier)
    await _begin(run, JournalWriter(storage, lease, record, opening=opened, record_version=version), entries)


async def _restore(run: Run, lease: SessionLease, opened: RunOpened, record: RunRecord | None) -> None:
    """Give the run the options that were stored, under those that its caller gave."""
    stored = dict(await _stored_options(run.storage.store, lease, opened))
    schema = stored.pop("output_schema")
    if "output_type" not in run.options:
        run.output = None if schema is None else run.agent.outputs.with_schema(schema)
    started_with = {**stored, "principal": record and record.principal, "metadata": opened.metadata}
    run.settings = settle({**run.agent.defaults, **started_with}, run.options)


async def _begin(run: Run, writer: JournalWriter, entries: list[Entry]) -> None:
    writer.on_usage = run.parent[0].writer.spend if run.parent else None
    writer.add(*entries)
    await writer.commit()
    run.writer, run.state = writer, writer.run
    run.begun = writer.lease.kept = True


def _new_record(run: Run, lease: SessionLease, prompt: list[Part]) -> RunRecord:
    now, top = lease.held.now(), run.parent is None
    return RunRecord(
        run_id=run.run_id,
        address=run.address,
        incarnation=lease.state.incarnation,
        position=lease.state.position,
        prompt_digest=digest_of(run, prompt),
        principal=run.settings.principal,
        model=run.model.name,
        metadata=run.settings.metadata,
        created_at=now,
        updated_at=now,
        agent=run.agent.name if top else None,
        unattended=(top and run.agent.context_for is not None) or None,
    )


async def _claim(run: Run, lease: SessionLease, record: RunRecord, expected: str | None) -> str | None:
    await lease.held.confirm()
    # A crash may leave the claim behind with no session, so it holds only ids. The head has the metadata.
    claim = (replace(record, metadata=None) if record.metadata and not record.submitted else record).content()
    return await run.storage.store.put(RUNS, run.key, claim, expected=expected)


def _ending_for_open_run(run: Run, lease: SessionLease) -> Ended | None:
    earlier = lease.state.run
    if earlier is None or earlier.ended:
        return None
    if run.stop_reason is not None:
        raise StoppedError("A prompt that is already cancelled displaces nothing.")
    if earlier.paused is None and lease.head and lease.head.run and run.active.continues(lease.head.run):
        raise OpenRunError(f"Session {lease.address.session_id!r} has a run that is about to be continued.")
    if earlier.paused is None:
        return Ended(status="failed", code="run_abandoned", message="Its process died, and a new run began.")
    now = datetime.fromtimestamp(lease.held.now(), UTC)
    if all(has_expired(request, now) for request in earlier.approval_requests):
        return Ended(status="cancelled", message="Its approval requests expired.")
    if run.settings.replacing:
        return Ended(status="cancelled", message="An edit replaced it.")
    if run.settings.on_pending_approval == "supersede":
        return Ended(status="cancelled", message="A new prompt superseded it.")
    raise ApprovalPendingError(
        f"Run {earlier.opened.run_id!r} in session {lease.address.session_id!r} waits for approval. "
        'Resume it, stop it, or pass on_pending_approval="supersede".',
        run_id=earlier.opened.run_id,
        approval_requests=earlier.approval_requests,
    )


def _options_to_store(run: Run) -> dict[str, Json]:
    options = run.settings.stored() | {"output_schema": run.output and run.output.schema}
    # Whoever continues the run has the agent's function, and calls it again. They don't have this caller's.
    prompt = run.settings.system_prompt
    if not (callable(prompt) and prompt is run.agent.defaults.get("system_prompt")):
        options["system_prompt"] = run.own_prompt
    return options


async def _stored_options(store: Store, lease: SessionLease, opened: RunOpened) -> dict[str, Json]:
    options = opened.options
    if not isinstance(options, int):
        return options
    if lease.state.options and lease.state.options[1] == options:
        return lease.state.options[0]
    in_full = (await _opening_at(store, lease, options)).options
    assert not isinstance(in_full, int)
    return in_full


async def _opening_at(store: Store, lease: SessionLease, position: int) -> RunOpened:
    opened = (await anext(read_commits(store, lease.held.document, position))).entries[0]
    assert opened.kind == "run"
    return opened

"""A run's first write in this process, once it has its session's lease."""

from dataclasses import replace
from datetime import UTC, datetime
from hashlib import sha256
from secrets import token_urlsafe

from pydantic_core import to_json

from agentdock_checkpoint import Document, Store
from agentdock_contracts import ApprovalDecision, ApprovalPendingError, Json, Part

from ..journal.answers import discarded_reply
from ..journal.codec import read_commits
from ..journal.entries import Ended, Entry, RunOpened
from ..journal.run_state import RunState
from ..options import settle
from ..sessions.catalog import RUNS, RunRecord
from ..sessions.deletion import remind
from ..sessions.lease import SessionLease
from .decisions import check_edits, has_expired, resolve
from .preparing import prepare
from .run import Run, StoppedError
from .stopping import end_open_run
from .writer import JournalWriter


def digest_of(prompt: list[Part]) -> str:
    return sha256(to_json(prompt, exclude_none=True)).hexdigest()[:24]


async def open_run(run: Run, lease: SessionLease, prompt: list[Part], claim: Document | None) -> None:
    """Begin a new run, unless someone else claims its id first."""
    storage, session = run.storage, lease.state
    ending = _ending_for_open_run(run, lease)
    await prepare(run, run.new_view(run.settings.metadata))
    if run.parent:
        # A child that outlived its parent's session would never be deleted.
        await run.parent[0].writer.confirm_lease()
    if storage.session_ttl and lease.head is None and not run.address.owner:
        await remind(storage, lease.held.document, lease.held.now() + storage.session_ttl)
    record, version = await _claim(run, lease, prompt, claim.version if claim else None)
    if version and ending:
        # Only with the id secured is the earlier run ended. That moves this run's position.
        await end_open_run(storage, lease, ending, release=False)
        record, version = await _claim(run, lease, prompt, version)
    if version is None:
        return
    options = _options_to_store(run)
    opened = RunOpened(
        run_id=run.run_id,
        uid=token_urlsafe(9),
        prompt=prompt,
        options=session.options[1] if session.options and session.options[0] == options else options,
        metadata=run.settings.metadata,
    )
    await _begin(run, JournalWriter(storage, lease, record, opening=opened, record_version=version), [])


async def continue_run(
    run: Run, lease: SessionLease, record: RunRecord, decisions: list[ApprovalDecision] | None
) -> None:
    """Resume a run with its decisions, or recover it if there are none."""
    state = lease.state.run
    assert state is not None
    resolved = None if decisions is None else resolve(state, decisions, lease.held.now())
    stored = dict(await _stored_options(run.storage.store, lease, state))
    schema = stored.pop("output_schema")
    if "output_type" not in run.options:
        run.output = None if schema is None else run.agent.outputs.with_schema(schema)
    started_with = {**stored, "principal": record.principal, "metadata": state.opened.metadata}
    run.settings = settle({**run.agent.defaults, **started_with}, run.options)
    await prepare(run, run.new_view(run.settings.metadata, state.usage))
    # A child's pause was already answered in its parent, so there a bad edit fails the call instead.
    if resolved and not run.parent:
        check_edits(state, resolved, run.tools)
    await _begin(
        run, JournalWriter(run.storage, lease, record), [resolved] if resolved else discarded_reply(state)
    )


async def _begin(run: Run, writer: JournalWriter, entries: list[Entry]) -> None:
    writer.on_usage = run.parent[0].writer.spend if run.parent else None
    writer.add(*entries)
    await writer.commit()
    run.writer, run.state = writer, writer.run
    run.begun = writer.lease.kept = True


async def _claim(
    run: Run, lease: SessionLease, prompt: list[Part], expected: str | None
) -> tuple[RunRecord, str | None]:
    now = lease.held.now()
    record = RunRecord(
        run_id=run.run_id,
        address=run.address,
        incarnation=lease.state.incarnation,
        position=lease.state.position,
        prompt_digest=digest_of(prompt),
        principal=run.settings.principal,
        model=run.model.name,
        metadata=run.settings.metadata,
        created_at=now,
        updated_at=now,
    )
    await lease.held.confirm()
    # A crash may leave the claim behind with no session, so it holds only ids. The head has the metadata.
    claim = (replace(record, metadata=None) if record.metadata else record).content()
    return record, await run.storage.store.put(RUNS, run.key, claim, expected=expected)


def _ending_for_open_run(run: Run, lease: SessionLease) -> Ended | None:
    earlier = lease.state.run
    if earlier is None or earlier.ended:
        return None
    if run.stop_reason is not None:
        raise StoppedError("A prompt that is already cancelled displaces nothing.")
    if earlier.paused is None:
        return Ended(status="failed", code="run_abandoned", message="Its process died, and a new run began.")
    now = datetime.fromtimestamp(lease.held.now(), UTC)
    if all(has_expired(request, now) for request in earlier.approval_requests):
        return Ended(status="cancelled", message="Its approval requests expired.")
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
        options["system_prompt"] = run.system_prompt
    return options


async def _stored_options(store: Store, lease: SessionLease, state: RunState) -> dict[str, Json]:
    options = state.opened.options
    if not isinstance(options, int):
        return options
    if lease.state.options and lease.state.options[1] == options:
        return lease.state.options[0]
    opened = (await anext(read_commits(store, lease.held.document, options))).entries[0]
    assert opened.kind == "run"
    assert not isinstance(opened.options, int)
    return opened.options

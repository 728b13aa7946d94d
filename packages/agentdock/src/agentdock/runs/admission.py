"""The three ways into a phase. Each refuses a caller's mistake before anything is written.

Each either gives the phase its writer, with the first entries stored, or returns the existing run to join.
"""

from datetime import UTC, datetime
from hashlib import sha256
from secrets import token_urlsafe

from pydantic_core import to_json

from agentdock_checkpoint import Document
from agentdock_contracts import (
    ApprovalDecision,
    ApprovalPendingError,
    InvalidResumeError,
    Json,
    Part,
    RunConflictError,
    RunNotFoundError,
)

from ..journal.codec import read_commits
from ..journal.entries import Ended, Entry, RunOpened
from ..options import settle
from ..sessions.catalog import RUNS, SESSIONS, FoundRun, Listing, head_of, is_of, listing_of, look_up
from ..sessions.deletion import remind
from ..sessions.held import HeldSession
from .answers import discarded_reply
from .decisions import has_expired, resolve
from .gate import Gate
from .phase import Order, Phase
from .stopping import close_open_run
from .writer import Writer


async def start(phase: Phase, gate: Gate, *, prompt: list[Part]) -> FoundRun | None:
    order = phase.order
    digest = sha256(to_json(prompt, exclude_none=True)).hexdigest()[:24]
    while True:
        # An id that we made up can't have been used.
        claim, found = await _look_up(order) if order.settings.run_id else (None, None)
        if claim:
            await _refuse_other_use(order, claim, found, digest)
        if found and found.status != "orphaned":
            return found
        if await gate.line_up():
            continue
        async with order.runtime.holding(order.address) as held:
            if isinstance(held, Document):
                if not _is_running(order, held):
                    await gate.wait(held)
            elif found or (held.head and held.head.run and held.head.run.run_id == order.run_id):
                if found and await _take_up_orphan(phase, held):
                    return None
            elif await _open(phase, held, prompt, digest, claim):
                return None


async def resume(phase: Phase, gate: Gate, *, decisions: list[ApprovalDecision]) -> None:
    order = phase.order
    while True:
        async with order.runtime.holding(order.address) as held:
            head = head_of(held) if isinstance(held, Document) else held.head
            if not (head and head.run and head.run.run_id == order.run_id and head.status != "running"):
                raise InvalidResumeError(
                    f"Run {order.run_id!r} is not waiting for approval in session "
                    f"{order.address.session_id!r}. It may have been resumed or stopped already."
                )
            if isinstance(held, Document):
                await gate.line_up()
                await gate.wait(held)
                continue
            resolved = resolve(phase, held, decisions)
            phase.resumed = True
            return await _continue(phase, held, head.run, [resolved])


async def recover(phase: Phase, gate: Gate) -> FoundRun | None:
    order = phase.order
    while True:
        _, found = await _look_up(order)
        if found is None or found.listing.address != order.address:
            raise RunNotFoundError(f"Session {order.address.session_id!r} has no run {order.run_id!r}.")
        if found.listing.status != "running":
            return found
        if await gate.line_up():
            continue
        async with order.runtime.holding(order.address) as held:
            if isinstance(held, Document):
                await gate.wait(held)
            elif await _take_up_orphan(phase, held):
                return None


async def _look_up(order: Order) -> tuple[Document | None, FoundRun | None]:
    return await look_up(order.runtime.store, order.run_key)


def _is_running(order: Order, session: Document) -> bool:
    head = head_of(session)
    return bool(head and head.run and head.run.run_id == order.run_id and head.status == "running")


async def _refuse_other_use(order: Order, claim: Document, found: FoundRun | None, digest: str) -> None:
    listing = listing_of(claim)
    if listing.address != order.address:
        # Even if that run hasn't started, it may be about to.
        if found or is_of(await order.runtime.store.get(SESSIONS, listing.address.key), listing):
            raise RunConflictError(f"Run id {order.run_id!r} is already used in another session.")
    elif found and listing.prompt_digest != digest:
        raise RunConflictError(f"Run id {order.run_id!r} is already used with another prompt.")


async def _open(
    phase: Phase, held: HeldSession, prompt: list[Part], digest: str, claim: Document | None
) -> bool:
    """Returns `False` if someone else claimed the run id first."""
    order, runtime, state = phase.order, phase.order.runtime, held.state
    ending = _ending_for_open_run(phase, held)
    if runtime.session_ttl and held.head is None and not order.address.owner:
        await remind(runtime, held.hold.document, held.hold.now() + runtime.session_ttl)
    version = claim.version if claim else None
    while True:
        now = held.hold.now()
        listing = Listing(
            run_id=order.run_id,
            address=order.address,
            incarnation=state.incarnation,
            position=state.position,
            prompt_digest=digest,
            principal=phase.settings.principal,
            created_at=now,
            updated_at=now,
        )
        await held.hold.confirm()
        version = await runtime.store.put(RUNS, order.run_key, listing.content(), expected=version)
        if version is None:
            return False
        if ending is None:
            break
        # Only with the id secured is the earlier run ended. That moves this run's position, so claim again.
        await close_open_run(runtime, held, ending, release=False)
        ending = None
    options = phase.settings.stored() | {"output_schema": phase.output and phase.output.schema}
    opened = RunOpened(
        run_id=order.run_id,
        uid=token_urlsafe(9),
        prompt=prompt,
        options=state.options[1] if state.options and state.options[0] == options else options,
    )
    await _begin(phase, Writer(runtime, held, listing, opening=opened, listing_version=version), [])
    return True


def _ending_for_open_run(phase: Phase, held: HeldSession) -> Ended | None:
    run = held.state.run
    if run is None or run.ended:
        return None
    if run.paused is None:
        return Ended(status="failed", code="run_abandoned", message="Its process died, and a new run began.")
    now = datetime.fromtimestamp(held.hold.now(), UTC)
    if all(has_expired(request, now) for request in run.approval_requests):
        return Ended(status="cancelled", message="Its approval requests expired.")
    if phase.settings.on_pending_approval == "supersede":
        return Ended(status="cancelled", message="A new prompt superseded it.")
    raise ApprovalPendingError(
        f"Run {run.opened.run_id!r} in session {held.address.session_id!r} waits for approval. "
        'Resume it, stop it, or pass on_pending_approval="supersede".',
        run_id=run.opened.run_id,
        approval_requests=run.approval_requests,
    )


async def _take_up_orphan(phase: Phase, held: HeldSession) -> bool:
    """Returns `False` if the run has moved on since it was seen."""
    head, run = held.head, held.state.run
    if not (head and head.run and run and head.run.run_id == phase.order.run_id and head.status == "running"):
        return False
    await _continue(phase, held, head.run, discarded_reply(run))
    return True


async def _continue(phase: Phase, held: HeldSession, listing: Listing, entries: list[Entry]) -> None:
    order = phase.order
    stored = dict(await _stored_options(order, held))
    schema = stored.pop("output_schema")
    phase.settings = settle(
        {**order.blueprint.defaults, **stored, "principal": listing.principal}, order.options
    )
    if "output_type" not in order.options:
        phase.output = None if schema is None else order.blueprint.outputs.with_schema(schema)
    await _begin(phase, Writer(order.runtime, held, listing), entries)


async def _stored_options(order: Order, held: HeldSession) -> dict[str, Json]:
    assert held.state.run is not None
    options = held.state.run.opened.options
    if not isinstance(options, int):
        return options
    if held.state.options and held.state.options[1] == options:
        return held.state.options[0]
    opened = (await anext(read_commits(order.runtime.store, held.hold.document, options))).entries[0]
    assert opened.kind == "run"
    assert not isinstance(opened.options, int)
    return opened.options


async def _begin(phase: Phase, writer: Writer, entries: list[Entry]) -> None:
    if phase.order.parent:
        writer.on_usage = phase.order.parent.writer.spend
    writer.add(*entries)
    await writer.commit()
    writer.held.kept = True
    phase.writer = writer

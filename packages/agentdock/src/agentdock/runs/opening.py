"""The first write of a phase, once its session is held."""

from datetime import UTC, datetime
from hashlib import sha256
from secrets import token_urlsafe

from pydantic_core import to_json

from agentdock_checkpoint import Document
from agentdock_contracts import ApprovalPendingError, Json, Part

from ..journal.codec import read_commits
from ..journal.entries import Ended, Entry, Resolved, RunOpened
from ..options import settle
from ..sessions.catalog import RUNS, Listing
from ..sessions.deletion import remind
from ..sessions.held import HeldSession
from .answers import discarded_reply
from .decisions import has_expired
from .phase import Phase
from .stopping import close_open_run
from .ticket import HaltedError, Order, Ticket
from .writer import Writer


def digest_of(prompt: list[Part]) -> str:
    return sha256(to_json(prompt, exclude_none=True)).hexdigest()[:24]


async def open_run(
    ticket: Ticket, held: HeldSession, prompt: list[Part], claim: Document | None
) -> Phase | None:
    """Begin a new run. Returns `None` if someone else claimed its id first."""
    order, runtime, state = ticket.order, ticket.order.runtime, held.state
    ending = _ending_for_open_run(ticket, held)
    if order.parent:
        # A child that outlived its parent's session would never be deleted.
        await order.parent[0].writer.held.hold.confirm()
    if runtime.session_ttl and held.head is None and not order.address.owner:
        await remind(runtime, held.hold.document, held.hold.now() + runtime.session_ttl)
    listing, version = await _claim(order, held, prompt, claim.version if claim else None)
    if version and ending:
        # Only with the id secured is the earlier run ended. That moves this run's position.
        await close_open_run(runtime, held, ending, release=False)
        listing, version = await _claim(order, held, prompt, version)
    if version is None:
        return None
    options = order.settings.stored() | {"output_schema": ticket.output and ticket.output.schema}
    opened = RunOpened(
        run_id=order.run_id,
        uid=token_urlsafe(9),
        prompt=prompt,
        options=state.options[1] if state.options and state.options[0] == options else options,
    )
    writer = Writer(runtime, held, listing, opening=opened, listing_version=version)
    return await _begin(
        Phase(ticket=ticket, writer=writer, settings=order.settings, output=ticket.output), []
    )


async def continue_run(
    ticket: Ticket, held: HeldSession, listing: Listing, resolved: Resolved | None
) -> Phase:
    """Resume a run with its decisions, or recover it if there are none."""
    order = ticket.order
    stored = dict(await _stored_options(order, held))
    schema, output = stored.pop("output_schema"), ticket.output
    if "output_type" not in order.options:
        output = None if schema is None else order.blueprint.outputs.with_schema(schema)
    settings = settle({**order.blueprint.defaults, **stored, "principal": listing.principal}, order.options)
    writer = Writer(order.runtime, held, listing)
    phase = Phase(ticket=ticket, writer=writer, settings=settings, output=output, resumed=bool(resolved))
    return await _begin(phase, [resolved] if resolved else discarded_reply(writer.run))


async def _begin(phase: Phase, entries: list[Entry]) -> Phase:
    writer, parent = phase.writer, phase.order.parent
    writer.on_usage = parent[0].writer.spend if parent else None
    writer.add(*entries)
    await writer.commits.wait()
    writer.held.kept = True
    return phase


async def _claim(
    order: Order, held: HeldSession, prompt: list[Part], expected: str | None
) -> tuple[Listing, str | None]:
    now = held.hold.now()
    listing = Listing(
        run_id=order.run_id,
        address=order.address,
        incarnation=held.state.incarnation,
        position=held.state.position,
        prompt_digest=digest_of(prompt),
        principal=order.settings.principal,
        model=order.blueprint.model.name,
        created_at=now,
        updated_at=now,
    )
    await held.hold.confirm()
    return listing, await order.runtime.store.put(RUNS, order.run_key, listing.content(), expected=expected)


def _ending_for_open_run(ticket: Ticket, held: HeldSession) -> Ended | None:
    run = held.state.run
    if run is None or run.ended:
        return None
    if ticket.halted is not None:
        raise HaltedError("A prompt that is already cancelled displaces nothing.")
    if run.paused is None:
        return Ended(status="failed", code="run_abandoned", message="Its process died, and a new run began.")
    now = datetime.fromtimestamp(held.hold.now(), UTC)
    if all(has_expired(request, now) for request in run.approval_requests):
        return Ended(status="cancelled", message="Its approval requests expired.")
    if ticket.order.settings.on_pending_approval == "supersede":
        return Ended(status="cancelled", message="A new prompt superseded it.")
    raise ApprovalPendingError(
        f"Run {run.opened.run_id!r} in session {held.address.session_id!r} waits for approval. "
        'Resume it, stop it, or pass on_pending_approval="supersede".',
        run_id=run.opened.run_id,
        approval_requests=run.approval_requests,
    )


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

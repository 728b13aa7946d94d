"""Reading a session's journal from its start: its messages, its history and the steps of a run."""

from datetime import UTC, datetime
from re import fullmatch
from typing import NamedTuple

from agentdock_checkpoint import Document, Store
from agentdock_contracts import (
    BackgroundCall,
    Message,
    RunNotFoundError,
    Session,
    SessionCheckpoint,
    SessionHistory,
    StepInfo,
    StorageError,
)

from ..journal.branches import Node, messages_before, state_at, transcript, walk
from ..journal.entries import Backgrounded, Ended, Paused
from ..journal.run_state import RunState
from .catalog import SESSIONS, Address, FoundRun, check_owner, head_of, with_owner
from .lines import Lines
from .lists import PAGE_BYTES, bad_cursor


class _Mark(NamedTuple):
    """A pause or an end of a run, with the run's messages as they then stood."""

    position: int
    parent: int | None
    size: int
    node: Node
    entry: Paused | Ended
    own: list[Message]


async def session_document(store: Store, address: Address, principal: str | None) -> Document | None:
    """`None` for a session that has no journal."""
    document = await store.get(SESSIONS, address.key)
    if principal:
        await check_owner(store, document, principal)
    return document if head_of(document) else None


async def read_session(
    store: Store, address: Address, principal: str | None, run_id: str | None = None
) -> Session | None:
    tip, background = None, dict[str, BackgroundCall]()
    try:
        document = await session_document(store, address, principal)
        if document is None or (head := head_of(document)) is None:
            return None
        owner = (await with_owner(store, document, head)).principal
        async for _, _, node, entry in walk(store, document):
            if entry.kind == "run" and run_id in (None, entry.run_id):
                tip = node
            elif entry.kind == "background":
                background[entry.call_id] = _background_call(node.run, entry)
            elif entry.kind == "woken":
                del background[entry.call.tool_call_id]
        if background and (line := await Lines(store).get(address.key)):
            for item in line.items:
                if item.kind == "call" and item.cancelled:
                    background.pop(item.id, None)
    except StorageError as error:
        if error.code != "session_deleted":
            raise
        return None
    if tip is None:
        raise RunNotFoundError(f"Session {address.session_id!r} has no run {run_id!r}.")
    path = tip.path()
    return Session(
        session_id=address.session_id,
        messages=transcript(path),
        pending_approvals=tip.run.approval_requests,
        open_run_id=None if tip.run.ended else tip.run.opened.run_id,
        active_agent=state_at(path).agent if any(node.run.switched for node, _ in path) else None,
        background_calls=list(background.values()),
        owner=owner or None,
    )


async def read_history(
    store: Store, address: Address, principal: str | None, limit: int, cursor: str | None
) -> SessionHistory:
    if cursor is not None and not fullmatch(r"[0-9]{1,18}", str(cursor)):
        raise bad_cursor()
    document = await session_document(store, address, principal)
    marks = await _marks(store, document, int(cursor or document.length)) if document else []
    checkpoints: list[SessionCheckpoint] = []
    room, known = PAGE_BYTES, {mark.node: mark.own for mark in marks}
    # Each checkpoint repeats the whole conversation before it.
    while marks and len(checkpoints) < limit and (marks[-1].size <= room or not checkpoints):
        room -= marks[-1].size
        checkpoints.append(_checkpoint(marks.pop(), known))
    next_cursor = checkpoints[-1].checkpoint_id if marks else None
    return SessionHistory(session_id=address.session_id, checkpoints=checkpoints, next_cursor=next_cursor)


async def read_steps(store: Store, found: FoundRun) -> list[StepInfo]:
    steps, sent = list[StepInfo](), None
    async for _, _, node, entry in walk(store, found.session):
        if (run := node.run).position > found.record.position:
            break
        if entry.kind == "reply" and entry.finish_reason:
            sent = entry.sent or sent
            if sent and run.position == found.record.position:
                request = {"model": sent.model, "system_prompt": sent.system_prompt, "tools": sent.tools}
                steps.append(
                    StepInfo.model_validate({"message_id": run.message_id, "usage": entry.usage, **request})
                )
    return steps


async def _marks(store: Store, session: Document, stop: int) -> list[_Mark]:
    marks: list[_Mark] = []
    latest: dict[Node | None, int] = {}
    async for position, size, node, entry in walk(store, session):
        if position >= stop:
            break
        if entry.kind == "paused" or entry.kind == "ended":
            above = node
            # A run that an edit cuts into has no checkpoint on this branch.
            while (branch := above.run.opened.branch) and branch.before and above.parent:
                above = above.parent
            parent = latest.get(node, latest.get(above.parent))
            marks.append(_Mark(position, parent, size, node, entry, node.run.messages()))
            latest[node] = position
    return marks


def _checkpoint(mark: _Mark, known: dict[Node, list[Message]]) -> SessionCheckpoint:
    earlier = [
        each for node, before in mark.node.path()[:-1] for each in messages_before(known[node], before)
    ]
    # Not validated, which would walk the whole transcript again for each checkpoint.
    return SessionCheckpoint.model_construct(
        checkpoint_id=str(mark.position),
        parent_checkpoint_id=None if mark.parent is None else str(mark.parent),
        timestamp=datetime.fromtimestamp(mark.entry.at / 1000, UTC),
        run_id=mark.node.run.opened.run_id,
        status=mark.entry.status if mark.entry.kind == "ended" else "waiting_for_approval",
        messages=earlier + mark.own,
    )


def _background_call(run: RunState, entry: Backgrounded) -> BackgroundCall:
    call, until = run.turn[entry.call_id].call, entry.wait.until
    return BackgroundCall(
        tool_call_id=call.tool_call_id,
        name=call.name,
        input=call.input,
        run_id=run.opened.run_id,
        waits_for=entry.wait.signal,
        until=None if until is None else datetime.fromtimestamp(until, UTC),
    )

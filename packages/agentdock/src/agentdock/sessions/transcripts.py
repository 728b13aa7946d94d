"""Reading a session's journal from its start: its messages, its history and the steps of a run."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime
from re import fullmatch
from typing import NamedTuple

from agentdock_checkpoint import Document, Store
from agentdock_contracts import (
    BackgroundCall,
    Message,
    Session,
    SessionCheckpoint,
    SessionHistory,
    StepInfo,
    StorageError,
)

from ..journal.codec import read_commits
from ..journal.entries import Backgrounded, Ended, Entry, Paused
from ..journal.run_state import RunState
from .catalog import SESSIONS, Address, FoundRun, check_owner, head_of, with_owner
from .lines import Lines
from .lists import PAGE_BYTES, bad_cursor


class _Read(NamedTuple):
    position: int
    size: int
    """Bytes of the journal up to here."""
    run: RunState
    """As it stands after the entry."""
    entry: Entry


class _Mark(NamedTuple):
    """A pause or an end, whose messages are the first `earlier` of ended runs and then its `own`."""

    position: int
    size: int
    run_id: str
    entry: Paused | Ended
    earlier: int
    own: list[Message]


async def read_session(store: Store, address: Address, principal: str | None) -> Session | None:
    messages: list[Message] = []
    open_run = None
    background: dict[str, BackgroundCall] = {}
    try:
        document = await _session(store, address, principal)
        if document is None or (head := head_of(document)) is None:
            return None
        owner = (await with_owner(store, document, head)).principal
        async for _, _, run, entry in _entries(store, document):
            if entry.kind == "background":
                background[entry.call_id] = _background_call(run, entry)
            elif entry.kind == "woken":
                del background[entry.call.tool_call_id]
            open_run = None if run.ended else run
            if run.ended:
                messages += run.messages()
        if background and (line := await Lines(store).get(address.key)):
            for item in line.items:
                if item.kind == "call" and item.cancelled:
                    background.pop(item.id, None)
    except StorageError as error:
        if error.code != "session_deleted":
            raise
        return None
    return Session(
        session_id=address.session_id,
        messages=messages + open_run.messages() if open_run else messages,
        pending_approvals=open_run.approval_requests if open_run else [],
        open_run_id=open_run.opened.run_id if open_run else None,
        background_calls=list(background.values()),
        owner=owner or None,
    )


async def read_history(
    store: Store, address: Address, principal: str | None, limit: int, cursor: str | None
) -> SessionHistory:
    if cursor is not None and not fullmatch(r"[0-9]{1,18}", str(cursor)):
        raise bad_cursor()
    earlier: list[Message] = []
    marks: list[_Mark] = []
    async for position, size, run, entry in _entries(store, await _session(store, address, principal)):
        if cursor is not None and position >= int(cursor):
            break
        if entry.kind == "paused" or entry.kind == "ended":
            own = run.messages()
            marks.append(_Mark(position, size, run.opened.run_id, entry, len(earlier), own))
            earlier += own if entry.kind == "ended" else []
    checkpoints: list[SessionCheckpoint] = []
    room = PAGE_BYTES
    # Each checkpoint repeats the whole conversation before it.
    while marks and len(checkpoints) < limit and (marks[-1].size <= room or not checkpoints):
        room -= marks[-1].size
        checkpoints.append(_checkpoint(marks.pop(), earlier))
    next_cursor = checkpoints[-1].checkpoint_id if marks else None
    return SessionHistory(session_id=address.session_id, checkpoints=checkpoints, next_cursor=next_cursor)


async def read_steps(store: Store, found: FoundRun) -> list[StepInfo]:
    steps, sent = list[StepInfo](), None
    async for _, _, run, entry in _entries(store, found.session):
        if run.position > found.record.position:
            break
        if entry.kind == "reply" and entry.finish_reason:
            sent = entry.sent or sent
            if sent and run.position == found.record.position:
                request = {"model": sent.model, "system_prompt": sent.system_prompt, "tools": sent.tools}
                steps.append(
                    StepInfo.model_validate({"message_id": run.message_id, "usage": entry.usage, **request})
                )
    return steps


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


def _checkpoint(mark: _Mark, earlier: list[Message]) -> SessionCheckpoint:
    # Not validated, which would walk the whole transcript again for each checkpoint.
    return SessionCheckpoint.model_construct(
        checkpoint_id=str(mark.position),
        timestamp=datetime.fromtimestamp(mark.entry.at / 1000, UTC),
        run_id=mark.run_id,
        status=mark.entry.status if mark.entry.kind == "ended" else "waiting_for_approval",
        messages=earlier[: mark.earlier] + mark.own,
    )


async def _session(store: Store, address: Address, principal: str | None) -> Document | None:
    document = await store.get(SESSIONS, address.key)
    if principal:
        await check_owner(store, document, principal)
    return document


async def _entries(store: Store, session: Document | None) -> AsyncIterator[_Read]:
    if session is None or head_of(session) is None:
        return
    run: RunState
    size = 0
    async for commit in read_commits(store, session, 0):
        size += commit.size
        for entry in commit.entries:
            if entry.kind == "run":
                run = RunState(entry, commit.start)
            run.apply(entry)
            yield _Read(commit.start, size, run, entry)

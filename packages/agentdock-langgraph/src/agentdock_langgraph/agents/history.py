"""A session's checkpoints as a thread's states."""

from collections.abc import AsyncIterator, Callable, Sequence

from agentdock_contracts import Agent, ApprovalRequest, Message, Session, SessionCheckpoint
from agentdock_contracts.langchain_format import interrupt_of, transcript
from agentdock_server import Json

from .checkpoints import NEXT_RUN, RUNNING, START, checkpoints, public_id
from .links import Link

_NEXT = {"waiting_for_approval": ["tools"], "running": ["model"]}


async def states(
    agent: Agent, link: Link, thread_id: str, *, page: int, before: str | None
) -> AsyncIterator[tuple[Json, Callable[[], Json]]]:
    """Newest first: each state without its values, and a function for those, since they are long."""
    marks = checkpoints(agent, link, page=page, before=before)
    mark = await anext(marks, None)
    session = await link.session(agent)

    def values(messages: Sequence[Message]) -> Callable[[], Json]:
        return lambda: {"messages": transcript(messages, link.client_ids)}

    pending = session.pending_approvals
    if before:
        pending = []
    elif session.open_run_id and not pending:
        parent = _address(thread_id, await _parent_of_open_run(agent, link, session))
        running = _state(_address(thread_id, RUNNING), parent, session.open_run_id, "running", ())
        yield running, values(session.messages)
    elif not mark or not _is_current(mark, session):
        # The run paused or ended between the two readings.
        marks = checkpoints(agent, link, page=page)
        mark = await anext(marks, None)
    while mark:
        older = await anext(marks, None)
        parent = _address(thread_id, public_id(mark.parent_checkpoint_id))
        if mark.parent_checkpoint_id != (older.checkpoint_id if older else None):
            parent["checkpoint_map"] = {NEXT_RUN: mark.run_id}
        own = _address(thread_id, public_id(mark.checkpoint_id))
        state = _state(own, parent, mark.run_id, mark.status, pending)
        yield state | {"created_at": mark.timestamp}, values(mark.messages)
        mark, pending = older, []


def start_state(thread_id: str) -> Json:
    """The parent of each first state. The history doesn't list it."""
    return {"values": {"messages": []}, "checkpoint": _address(thread_id, START)}


def _address(thread_id: str, checkpoint_id: str) -> Json:
    return {"thread_id": thread_id, "checkpoint_ns": "", "checkpoint_id": checkpoint_id}


async def _parent_of_open_run(agent: Agent, link: Link, session: Session) -> str:
    """Its own last pause, or else the end of the run before it on its branch."""
    runs = [message.run_id for message in session.messages if message.run_id != session.open_run_id]
    async for mark in checkpoints(agent, link, page=10):
        if mark.run_id in (session.open_run_id, *runs[-1:]):
            return public_id(mark.checkpoint_id)
    return START


def _is_current(mark: SessionCheckpoint, session: Session) -> bool:
    waits = mark.status == "waiting_for_approval"
    return mark.messages[-1:] == session.messages[-1:] and waits == bool(session.pending_approvals)


def _state(own: Json, parent: Json, run_id: str, status: str, pending: Sequence[ApprovalRequest]) -> Json:
    interrupts = [interrupt_of(pending)] if pending and status == "waiting_for_approval" else []
    blank = {"error": None, "checkpoint": None, "state": None, "result": None}
    nodes = _NEXT.get(status, [])
    return {
        "next": nodes,
        "tasks": [
            {"id": run_id, "name": node, "path": [], "interrupts": interrupts, **blank} for node in nodes
        ],
        "metadata": {"agent_run_id": run_id, "status": status},
        "checkpoint": own,
        "parent_checkpoint": parent,
        "interrupts": interrupts,
    }

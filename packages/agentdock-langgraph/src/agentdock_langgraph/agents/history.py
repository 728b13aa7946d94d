"""A session's checkpoints as a thread's states."""

from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

from agentdock_contracts import Agent, ApprovalRequest, InvalidArgumentError, Message, SessionCheckpoint
from agentdock_contracts.langchain_format import interrupt_of, transcript
from agentdock_server import ApiError, Json

from .links import Link

_RUNNING = "running"
"""The checkpoint id of the state during a run."""
_NEXT = {"waiting_for_approval": ["tools"], "running": ["model"]}


async def states(
    agent: Agent, link: Link, thread_id: str, *, page: int, before: str | None
) -> AsyncIterator[tuple[Json, Callable[[], Json]]]:
    """Newest first: each state without its values, and a function for those, since they are long."""
    read = partial(agent.get_session_history, link.session_id, limit=page, session_namespace=link.namespace)
    try:
        # A checkpoint's id is also the cursor of those before it.
        history = await read(cursor=None if before == _RUNNING else before)
    except InvalidArgumentError:
        raise ApiError(404, "before: The thread has no such checkpoint.") from None
    session = await link.session(agent)

    def values(messages: Sequence[Message]) -> Callable[[], Json]:
        return lambda: {"messages": transcript(messages, link.client_ids)}

    def address(checkpoint_id: str) -> Json:
        return {"thread_id": thread_id, "checkpoint_ns": "", "checkpoint_id": checkpoint_id}

    marks, pending = history.checkpoints, session.pending_approvals
    if before:
        pending = []
    elif session.open_run_id and not pending:
        parent = address(marks[0].checkpoint_id) if marks else None
        running = _state(address(_RUNNING), parent, session.open_run_id, "running", ())
        yield running, values(session.messages)
    elif not marks or len(marks[0].messages) != len(session.messages) or _waits(marks[0]) != bool(pending):
        # The run paused or ended between the two readings.
        history = await read()
        marks = history.checkpoints
    while marks:
        if len(marks) == 1 and history.next_cursor:
            history = await read(cursor=history.next_cursor)
            marks = [*marks, *history.checkpoints]
        mark, *marks = marks
        parent = address(marks[0].checkpoint_id) if marks else None
        state = _state(address(mark.checkpoint_id), parent, mark.run_id, mark.status, pending)
        yield state | {"created_at": mark.timestamp}, values(mark.messages)
        pending = []


def _waits(mark: SessionCheckpoint) -> bool:
    return mark.status == "waiting_for_approval"


def _state(
    own: Json, parent: Json | None, run_id: str, status: str, pending: Sequence[ApprovalRequest]
) -> Json:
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

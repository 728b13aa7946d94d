"""Folds a run's events into the state that a UI shows."""

from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from typing import Any, Literal

from pydantic import Field

from .approvals import Interrupt, RecordedDecision
from .base import Contract
from .errors import InvalidArgumentError
from .events import AgentEvent, MessageCompletedEvent
from .messages import Message, Role
from .parts import Part, ToolCall, ToolResult
from .results import FinishReason, ResultStatus, ToolFailure
from .usage import Usage


class AgentReducerState(Contract):
    """A run, as far as its events have told it."""

    run_id: str | None = None
    session_id: str | None = None
    logical_sequence: int = 0
    """The highest seen. Pass it as `after` to rejoin the stream."""
    status: Literal["idle", "running", ResultStatus] = "idle"
    messages: list[Message] = Field(default_factory=list)
    """The assistant's messages."""
    tool_calls: list[ToolCall] = Field(default_factory=list)
    tool_progress: dict[str, list[Part]] = Field(default_factory=dict)
    """By `tool_call_id`."""
    tool_results: list[ToolResult] = Field(default_factory=list)
    tool_errors: list[ToolFailure] = Field(default_factory=list)
    interrupt: Interrupt | None = None
    active_agent: str | None = None
    """Set once the run has handed the conversation to another agent."""
    usage: Usage = Usage()
    finish_reason: FinishReason | None = None
    error: str | None = None
    error_code: str | None = None


def create_agent_reducer_state() -> AgentReducerState:
    """The state before any event."""
    return AgentReducerState()


def reduce_agent_event(state: AgentReducerState, event: AgentEvent) -> AgentReducerState:
    """The state after one more event; `state` is left as it was.

    An event that was already seen changes nothing, a gap is accepted, and another run's event raises.
    """
    return reduce_agent_events((event,), state)


def reduce_agent_events(
    events: Iterable[AgentEvent], state: AgentReducerState | None = None
) -> AgentReducerState:
    """The state after all of `events`, in linear time."""
    draft = _Draft(state or create_agent_reducer_state())
    for event in events:
        draft.apply(event)
    return draft.finish()


class _Draft:
    """Changes to a state. Each collection is copied once, when an event first touches it."""

    def __init__(self, state: AgentReducerState) -> None:
        self.base = state
        self.run = (state.run_id, state.session_id)
        self.seen = state.logical_sequence
        self.interrupt = state.interrupt
        self.changes: dict[str, Any] = {}
        self.deltas: dict[str, list[Part]] = {}

    @cached_property
    def messages(self) -> dict[str, Message]:
        return {message.message_id: message for message in self.base.messages}

    @cached_property
    def tool_calls(self) -> dict[str, ToolCall]:
        return {call.tool_call_id: call for call in self.base.tool_calls}

    @cached_property
    def tool_progress(self) -> dict[str, list[Part]]:
        return {call_id: list(parts) for call_id, parts in self.base.tool_progress.items()}

    def apply(self, event: AgentEvent) -> None:
        if self.run[0] is None:
            self.run = (event.run_id, event.session_id)
        elif self.run != (event.run_id, event.session_id):
            raise InvalidArgumentError(
                f"This state is of run {self.run[0]!r} in session {self.run[1]!r}, but the event is of run "
                f"{event.run_id!r} in session {event.session_id!r}. Start a new state for each run."
            )
        if event.logical_sequence > self.seen:
            self.seen = event.logical_sequence
            self._change(event)

    def _change(self, event: AgentEvent) -> None:
        self.changes["status"] = _STATUS.get(event.type, "running")
        match event.type:
            case "message.part.delta" | "message.part.added":
                self._open(event.message_id, "assistant").append(event.part)
            case "message.started":
                self._open(event.message_id, event.role)
            case "message.completed":
                self._complete(event)
            case "tool.called":
                self.tool_calls[event.tool_call.tool_call_id] = event.tool_call
            case "tool.progress":
                self.tool_progress.setdefault(event.tool_call_id, []).extend(event.content)
            case "tool.completed":
                self._list("tool_results").append(event.result)
            case "tool.failed":
                self._list("tool_errors").append(event.error)
            case "interrupt.required":
                self.interrupt = event.interrupt
            case "interrupt.resolved":
                self._resolve(event.decisions)
            case "agent.changed":
                self.changes["active_agent"] = event.agent
            case "usage.updated":
                self.changes["usage"] = event.usage
            case "run.completed":
                self.changes.update(usage=event.usage, finish_reason=event.finish_reason)
            case "run.failed":
                self.interrupt = None
                self.changes.update(error=event.message, error_code=event.code)
            case "run.cancelled":
                self.interrupt = None

    def _list(self, name: str) -> list[Any]:
        if name not in self.changes:
            self.changes[name] = list(getattr(self.base, name))
        items: list[Any] = self.changes[name]
        return items

    def _open(self, message_id: str, role: Role) -> list[Part]:
        if message_id not in self.messages:
            self.messages[message_id] = Message(
                message_id=message_id, role=role, content=[], status="streaming"
            )
        return self.deltas.setdefault(message_id, [])

    def _complete(self, event: MessageCompletedEvent) -> None:
        self.deltas.pop(event.message_id, None)
        if event.status == "discarded":
            self.messages.pop(event.message_id, None)
        else:
            self.messages[event.message_id] = Message(
                message_id=event.message_id,
                role=event.role,
                content=event.content,
                status=event.status,
                created_at=event.timestamp,
                run_id=event.run_id,
            )

    def _resolve(self, decisions: list[RecordedDecision]) -> None:
        edits = {each.approval_id: each.input for each in decisions if each.approved}
        for request in self.interrupt.actions if self.interrupt else ():
            call, edit = request.tool_call, edits.get(request.approval_id)
            if edit is not None and self.tool_calls.get(call.tool_call_id) == call:
                self.tool_calls[call.tool_call_id] = call.model_copy(update={"input": edit})
        self.interrupt = None

    def finish(self) -> AgentReducerState:
        if self.seen == self.base.logical_sequence:
            return self.base
        for message_id, deltas in self.deltas.items():
            message = self.messages[message_id]
            self.messages[message_id] = message.model_copy(
                update={"content": _joined([*message.content, *deltas])}
            )
        touched = vars(self)
        self.changes.update(
            {name: list(touched[name].values()) for name in ("messages", "tool_calls") if name in touched},
            tool_progress=touched.get("tool_progress", self.base.tool_progress),
            run_id=self.run[0],
            session_id=self.run[1],
            logical_sequence=self.seen,
            interrupt=self.interrupt,
        )
        return self.base.model_copy(update=self.changes)


_STATUS = {
    "interrupt.required": "waiting_for_approval",
    "run.completed": "completed",
    "run.failed": "failed",
    "run.cancelled": "cancelled",
}


def _joined(parts: list[Any]) -> list[Part]:
    joined: list[Part] = []
    for kind, group in groupby(parts, key=lambda part: part.type):
        run = list(group)
        if kind in ("text", "reasoning"):
            joined.append(run[0].model_copy(update={"text": "".join([part.text for part in run])}))
        else:
            joined.extend(run)
    return joined

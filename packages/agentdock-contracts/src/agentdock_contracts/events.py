"""The events of a run."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, TypeAdapter

from .approvals import Interrupt, RecordedDecision
from .base import Contract
from .messages import Role
from .parts import Part, ToolCall, ToolResult
from .results import FinishReason, ToolFailure
from .usage import Usage


class AgentEventType(StrEnum):
    """The `type` of an event. Each member equals its string."""

    RUN_STARTED = "run.started"
    MESSAGE_STARTED = "message.started"
    MESSAGE_PART_DELTA = "message.part.delta"
    MESSAGE_PART_ADDED = "message.part.added"
    MESSAGE_COMPLETED = "message.completed"
    TOOL_CALLED = "tool.called"
    TOOL_PROGRESS = "tool.progress"
    TOOL_COMPLETED = "tool.completed"
    TOOL_FAILED = "tool.failed"
    INTERRUPT_REQUIRED = "interrupt.required"
    INTERRUPT_RESOLVED = "interrupt.resolved"
    AGENT_CHANGED = "agent.changed"
    USAGE_UPDATED = "usage.updated"
    RUN_COMPLETED = "run.completed"
    RUN_FAILED = "run.failed"
    RUN_CANCELLED = "run.cancelled"


class Event(Contract):
    """What every event carries."""

    protocol_version: Literal[1] = 1
    event_id: str
    run_id: str
    session_id: str
    phase_id: str
    """One for each stream, resume or recovery."""
    sequence: int
    """Counts from 1 in each phase."""
    logical_sequence: int
    """Rises through the whole run, and jumps after a crash. Rejoin a stream by it."""
    timestamp: datetime


class RunStartedEvent(Event):
    """A phase of the run began."""

    type: Literal["run.started"] = "run.started"


class MessageStartedEvent(Event):
    """The model began a message."""

    type: Literal["message.started"] = "message.started"
    message_id: str
    role: Role


class MessagePartDeltaEvent(Event):
    """More text or reasoning."""

    type: Literal["message.part.delta"] = "message.part.delta"
    message_id: str
    part: Part


class MessagePartAddedEvent(Event):
    """A whole part of a message that goes on: a citation, an image, or a step of the provider's own tool."""

    type: Literal["message.part.added"] = "message.part.added"
    message_id: str
    part: Part


class MessageCompletedEvent(Event):
    """A message ended. `content` replaces its deltas, and a `discarded` message is to be removed."""

    type: Literal["message.completed"] = "message.completed"
    message_id: str
    role: Role
    content: list[Part]
    status: Literal["complete", "incomplete", "discarded"]


class ToolCalledEvent(Event):
    """The model asked for a tool. The call has not been checked or started yet."""

    type: Literal["tool.called"] = "tool.called"
    tool_call: ToolCall


class ToolProgressEvent(Event):
    """A running tool reported progress."""

    type: Literal["tool.progress"] = "tool.progress"
    tool_call_id: str
    content: list[Part]


class ToolCompletedEvent(Event):
    """A call succeeded."""

    type: Literal["tool.completed"] = "tool.completed"
    result: ToolResult


class ToolFailedEvent(Event):
    """A call failed. The model is told, and the run goes on."""

    type: Literal["tool.failed"] = "tool.failed"
    error: ToolFailure


class InterruptRequiredEvent(Event):
    """The run paused. This ends the stream."""

    type: Literal["interrupt.required"] = "interrupt.required"
    interrupt: Interrupt


class InterruptResolvedEvent(Event):
    """A resume answered the pause."""

    type: Literal["interrupt.resolved"] = "interrupt.resolved"
    interrupt_id: str
    decisions: list[RecordedDecision]


class AgentChangedEvent(Event):
    """The conversation was handed to another agent, which takes the next step."""

    type: Literal["agent.changed"] = "agent.changed"
    agent: str | None
    """Its `name`, or else that of the tool. It is `None` for the first agent, if that has no name."""


class UsageUpdatedEvent(Event):
    """The run's total so far. It ends each step, and comes before a pause."""

    type: Literal["usage.updated"] = "usage.updated"
    usage: Usage


class RunCompletedEvent(Event):
    """The run ended with an answer."""

    type: Literal["run.completed"] = "run.completed"
    finish_reason: FinishReason
    content: list[Part]
    usage: Usage


class RunFailedEvent(Event):
    """The run ended with a fault."""

    type: Literal["run.failed"] = "run.failed"
    code: str
    message: str


class RunCancelledEvent(Event):
    """The run was stopped."""

    type: Literal["run.cancelled"] = "run.cancelled"
    reason: str


AgentEvent: TypeAlias = Annotated[
    RunStartedEvent
    | MessageStartedEvent
    | MessagePartDeltaEvent
    | MessagePartAddedEvent
    | MessageCompletedEvent
    | ToolCalledEvent
    | ToolProgressEvent
    | ToolCompletedEvent
    | ToolFailedEvent
    | InterruptRequiredEvent
    | InterruptResolvedEvent
    | AgentChangedEvent
    | UsageUpdatedEvent
    | RunCompletedEvent
    | RunFailedEvent
    | RunCancelledEvent,
    Field(discriminator="type"),
]
"""Any event of a run. Comparing its `type` narrows it for a type checker."""

_EVENT: TypeAdapter[AgentEvent] = TypeAdapter(AgentEvent)


def parse_agent_event(json: str | bytes | dict[str, Any]) -> AgentEvent:
    """Read one event from JSON text or its decoded object. Anything else raises a `ValueError`."""
    return _EVENT.validate_python(json) if isinstance(json, dict) else _EVENT.validate_json(json)

"""What runs and session reads return."""

from datetime import datetime
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from pydantic import ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema

from .approvals import ApprovalRequest, RecordedDecision
from .base import Contract, Json
from .messages import Message
from .parts import Part, ToolCall, ToolErrorCode, ToolResult, text_of
from .usage import Usage

ResultStatus: TypeAlias = Literal["completed", "waiting_for_approval", "failed", "cancelled"]
"""How a run ended or paused."""
RunStatus: TypeAlias = Literal[ResultStatus, "queued", "running", "orphaned"]
"""Where a listed run stands. An `orphaned` one has lost its process."""
FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "content_filter", "other"]
"""Why the model stopped writing. After `length` or `content_filter`, its reply is cut off."""

_Item = TypeVar("_Item")


class ToolFailure(Contract):
    """A call that failed, with what the model was told."""

    tool_call_id: str
    name: str
    code: ToolErrorCode
    message: str


class RunResult(Contract):
    """A run at its end, or at a pause."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    run_id: str
    session_id: str
    status: ResultStatus
    content: list[Part] = Field(default_factory=list)
    """The parts of the run's last assistant message."""
    output: Any = None
    """The validated answer of a run with an `output_type`."""
    messages: list[Message] = Field(default_factory=list)
    """The messages of this run, starting with its prompt."""
    tool_calls: list[ToolCall] = Field(default_factory=list)
    """Each call with the input that counted: a reviewer's edit replaces the model's."""
    tool_results: list[ToolResult] = Field(default_factory=list)
    tool_errors: list[ToolFailure] = Field(default_factory=list)
    approval_requests: list[ApprovalRequest] = Field(default_factory=list)
    decisions: list[RecordedDecision] = Field(default_factory=list)
    steps_completed: int = 0
    usage: Usage = Usage()
    finish_reason: FinishReason | None = None
    error: str | None = None
    error_code: str | None = None
    exception: SkipJsonSchema[BaseException | None] = Field(default=None, exclude=True, repr=False)
    """What failed the run, in the process that ran it. It is never stored or serialized."""

    @property
    def text(self) -> str:
        """The text of `content`."""
        return text_of(self.content)


class BackgroundCall(Contract):
    """A call that waits for a signal or a time, while its conversation goes on."""

    tool_call_id: str
    name: str
    input: dict[str, Json]
    run_id: str
    """The run that last worked on it."""
    waits_for: str | None = None
    """The key of the signal."""
    until: datetime | None = None
    """When its sleep ends, or its wait for the signal does."""


class Session(Contract):
    """A conversation's whole transcript."""

    session_id: str
    messages: list[Message]
    pending_approvals: list[ApprovalRequest]
    open_run_id: str | None = None
    """The run that has not ended, if there is one."""
    active_agent: str | None = None
    """The agent that the conversation was last handed to."""
    background_calls: list[BackgroundCall] = Field(default_factory=list)
    owner: str | None = None
    """The principal of its first run."""


class SessionCheckpoint(Contract):
    """A conversation as it stood when a run paused or ended."""

    checkpoint_id: str
    parent_checkpoint_id: str | None = None
    """The one before it on its branch."""
    timestamp: datetime
    run_id: str
    status: ResultStatus
    messages: list[Message]


class SessionHistory(Contract):
    """A page of checkpoints, newest first."""

    session_id: str
    checkpoints: list[SessionCheckpoint]
    next_cursor: str | None = None


class SessionInfo(Contract):
    """A session in a list."""

    session_id: str
    session_namespace: str | None
    status: Literal["idle", "running", "waiting_for_approval", "orphaned"]
    title: str = ""
    """By default, the start of its first prompt."""
    metadata: dict[str, Json] = Field(default_factory=dict)
    owner: str | None = None
    """The principal of its first run."""
    created_at: datetime
    updated_at: datetime


class RunInfo(Contract):
    """A run in a list."""

    run_id: str
    session_id: str
    session_namespace: str | None
    status: RunStatus
    principal: str | None = None
    session_owner: str | None = None
    model: str | None = None
    """The name of the agent's model when the run began."""
    created_at: datetime
    """When it began, or until then when it was submitted."""
    updated_at: datetime
    usage: Usage = Usage()
    """As of the run's last pause or its end."""
    error_code: str | None = None
    approval_requests: list[ApprovalRequest] = Field(default_factory=list)
    agent: str | None = None
    """The `name` of the agent that it belongs to."""
    has_begun: bool = True
    """False for a run that is queued, or ended while it was."""
    has_paused: bool = False
    """Whether it waits for approval, or has done so. A question to its user doesn't count."""
    metadata: dict[str, Json] = Field(default_factory=dict)


class StepInfo(Contract):
    """What one step of a run sent to its model, besides the messages."""

    message_id: str
    """Of the reply."""
    model: str | None
    """The model that answered, or `None` if a middleware did."""
    system_prompt: str | None
    tools: list[str]
    """The names of the tools that were offered."""
    usage: Usage


class Page(Contract, Generic[_Item]):
    """Part of a list. Pass `next_cursor` as `cursor` for the rest; it is `None` on the last page."""

    items: list[_Item]
    next_cursor: str | None = None

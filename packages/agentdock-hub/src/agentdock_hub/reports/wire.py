"""The bodies that a wrapped client sends and gets."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, AwareDatetime, BeforeValidator, Field

from agentdock_contracts import Contract, clean_json, clean_text

from ..outcomes import Decision, Release

ID = r"^[A-Za-z0-9_-]{1,64}$"


def _clean(value: Any) -> Any:
    return clean_text(value) if isinstance(value, str) else value


Id: TypeAlias = Annotated[str, Field(pattern=ID)]
Text: TypeAlias = Annotated[str, BeforeValidator(_clean)]
Label: TypeAlias = Annotated[Text, AfterValidator(lambda text: text[:200])]
"""Cut short and not refused, since a refusal would lose the rest of the batch."""
Input: TypeAlias = Annotated[Any, AfterValidator(lambda value: clean_json(value))]
Tokens: TypeAlias = Annotated[int, Field(ge=0, le=10**10)]
Wait: TypeAlias = Annotated[float, Field(ge=0, le=30)]


class _Event(Contract):
    sequence: int = Field(ge=1, le=2**53)
    """Rises through a session. An event at or below the highest stored is ignored."""
    at: AwareDatetime = Field(ge=datetime(2000, 1, 1, tzinfo=UTC))


class SessionStarted(_Event):
    type: Literal["session_started"]
    agent_type: Label | None = None
    name: Label | None = None
    model: Label | None = None


class Said(_Event):
    type: Literal["prompt", "text", "reasoning"]
    text: Text


class Call(Contract):
    tool_call_id: Label
    tool: Label
    input: Input


class ToolCalled(_Event, Call):
    type: Literal["tool_call", "file_write"]


class ChangeEnded(_Event):
    type: Literal["change_ended"]
    change_id: Id
    release: Release
    call: Call | None = None
    """For a change that may never have reached the hub."""


class ToolAnswered(_Event):
    type: Literal["tool_result"]
    tool_call_id: Label
    text: Text
    is_error: bool = False


class Counts(Contract):
    input_tokens: Tokens
    """Excludes both cache figures."""
    output_tokens: Tokens
    cache_read_tokens: Tokens = 0
    cache_write_tokens: Tokens = 0
    cache_write_hour_tokens: Tokens = 0
    """Those of `cache_write_tokens` that went to the one-hour cache."""
    web_searches: Tokens = 0


class CostRecorded(_Event, Counts):
    type: Literal["cost_recorded"]
    model: Label
    iterations: list[Counts] = Field(default=[], max_length=1000)
    """The same counts, split by each time that the model was run."""
    speed: Label | None = None
    service_tier: Label | None = None
    inference_geo: Label | None = None
    partial: bool = False
    """Whether the call cost more than these counts tell."""


class Failed(_Event):
    type: Literal["error"]
    message: Text


class SessionEnded(_Event):
    type: Literal["session_ended"]
    status: Literal["done", "failed", "terminated"]
    error: Text | None = None


Event: TypeAlias = Annotated[
    SessionStarted | Said | ToolCalled | ChangeEnded | ToolAnswered | CostRecorded | Failed | SessionEnded,
    Field(discriminator="type"),
]


class Batch(Contract):
    events: list[Event] = Field(max_length=500)


class Receipt(Contract):
    stopped: bool
    """Whether a reviewer has stopped the session."""


class Proposal(Call):
    id: Id
    timeout: float = Field(gt=0, le=366 * 86_400)
    """Seconds for which the change can be decided."""


class ChangeState(Decision):
    id: str
    session_id: str


class StopsQuery(Contract):
    session_ids: list[Id] = Field(max_length=1000)
    wait: Wait = 0


class Stopped(Contract):
    stopped: list[str]

"""What clients send and receive, beyond the contracts."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, StrictBool, computed_field
from pydantic.alias_generators import to_camel

from agentdock_contracts import Json, MediaPart, RunResult, TextPart, text_of

from ..failures import public_failure


def _fits_a_path(value: str) -> str:
    if "/" in value or value in (".", ".."):
        raise ValueError("an id is used as one segment of a path, so it can't have a / or be . or ..")
    return value


Id: TypeAlias = Annotated[str, Field(min_length=1, max_length=1000), AfterValidator(_fits_a_path)]


class Body(BaseModel):
    """An unknown field is refused, so a client learns that it can't set it."""

    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=to_camel, validate_by_name=True)


class PromptRequest(Body):
    """A prompt for a session."""

    session_id: Id
    prompt: str | list[Annotated[TextPart | MediaPart, Field(discriminator="type")]]
    run_id: Id | None = Field(None, description="Repeating it with the same prompt joins that run.")
    replacing: Id | None = Field(None, description="The id of the user's message that this one replaces.")
    after_run: Id | None = Field(None, description="The id of the run from whose end to go on.")


class SubmitRequest(PromptRequest):
    """A prompt to run in the background."""

    after: float | None = Field(None, ge=0, strict=True, description="Seconds before which it doesn't start.")
    at: AwareDatetime | None = Field(
        None, description="A time, with its zone, before which it doesn't start."
    )
    on_busy: Literal["steer"] | None = Field(None, description="Joins a run that is in progress.")


class RunRequest(PromptRequest):
    """A prompt to run now."""

    on_busy: Literal["reject", "wait", "steer"] | None = None
    on_pending_approval: Literal["refuse", "supersede"] | None = None


class Decision(Body):
    """The answer to one approval request, question or call of a client's tool."""

    approval_id: str
    approved: StrictBool
    reason: str | None = None
    input: dict[str, Any] | None = Field(None, description="Replaces the call's arguments.")
    output: Json = Field(None, description="The answer to a question, or the result of a client's tool.")


class ResumeRequest(Body):
    """One decision for each pending request."""

    decisions: list[Decision] = Field(min_length=1)


class SessionUpdate(Body):
    """A field that is left out stays as it is."""

    title: str | None = Field(None, description="An empty title restores the default.")
    metadata: dict[str, Any] | None = Field(None, description="Replaces all of the metadata.")


class ForkRequest(Body):
    """Where to put the copy, and where it ends."""

    new_session_id: Id
    before: Id | None = Field(None, description="The id of the first message of the user to leave out.")


class ImportRequest(Body):
    """Messages, oldest first, as this API returns them or in the Chat Completions format."""

    messages: list[dict[str, Any]]


class Stopped(BaseModel):
    """`stopped` is false if the run had already ended."""

    stopped: bool


class Cancelled(BaseModel):
    """`cancelled` is false if no such call waits in the background."""

    cancelled: bool


class RunResponse(RunResult):
    """A run at its end, or at a pause."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def text(self) -> str:
        """The text of `content`."""
        return text_of(self.content)

    @classmethod
    def of(cls, result: RunResult) -> "RunResponse":
        error = result.error_code and public_failure(result.run_id, result.error_code, result.error or "")
        return cls.model_construct(**{**dict(result), "error": error or result.error})

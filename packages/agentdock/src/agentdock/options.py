"""Checks the arguments of a run, and gives each option its default."""

import asyncio
from collections.abc import Callable, Mapping
from datetime import datetime
from difflib import get_close_matches
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)

from agentdock_contracts import (
    ApprovalDecision,
    Decisions,
    InvalidArgumentError,
    InvalidResumeError,
    InvalidValueError,
    Json,
    MediaPart,
    Part,
    Prompt,
    Seconds,
    TextPart,
    UsageLimits,
    clean_json,
    clean_text,
)

from .values import as_text, describe, normalize

_T = TypeVar("_T")

_MAX_METADATA_BYTES = 16 * 1024


def small_json(metadata: dict[str, Json]) -> Json:
    plain = clean_json(metadata, strict=True)
    if (size := len(as_text(plain).encode())) > _MAX_METADATA_BYTES:
        raise ValueError(f"it has {size:,} bytes as JSON, and the limit is {_MAX_METADATA_BYTES:,}")
    return plain


Count: TypeAlias = Annotated[int, Field(ge=1, strict=True)]
Id: TypeAlias = Annotated[str, Field(min_length=1, max_length=1000, strict=True)]
"""The length limit also makes pydantic refuse a lone surrogate; replacing it would merge two ids."""

ID: TypeAdapter[str] = TypeAdapter(Id)
TITLE: TypeAdapter[str] = TypeAdapter(Annotated[str, Field(max_length=1000, strict=True)])
METADATA: TypeAdapter[dict[str, Json]] = TypeAdapter(Annotated[dict[str, Json], AfterValidator(small_json)])
_DECISIONS = TypeAdapter(list[ApprovalDecision])
_PROMPT: TypeAdapter[list[Any]] = TypeAdapter(
    list[Annotated[TextPart | MediaPart, Field(discriminator="type")]]
)


class StoredSettings(BaseModel):
    """The options that a run stores at its start, and that apply again when it is continued."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    system_prompt: Annotated[str, AfterValidator(clean_text)] | Callable[..., object] | None = None
    max_steps: Count = 25
    tool_timeout: Seconds | None = 600
    authorization_timeout: Seconds = 30
    middleware_timeout: Seconds = 120
    approval_timeout: Seconds | None = None
    max_concurrent_tools: Count | None = None
    max_tool_result_chars: Count | None = 100_000
    usage_limits: UsageLimits | None = None


class Settings(StoredSettings):
    """`RunOptions`, checked and complete."""

    run_id: Id | None = None
    session_namespace: Id | None = None
    principal: Id | None = None
    metadata: Annotated[dict[str, Json], AfterValidator(small_json)] | None = None
    replacing: Id | None = None
    after_run: Id | None = None
    abort_signal: asyncio.Event | None = None
    output_type: Any = None
    on_busy: Literal["reject", "wait", "steer"] = "reject"
    on_pending_approval: Literal["refuse", "supersede"] = "refuse"
    on_other_owner: Literal["allow", "refuse"] = "allow"

    def stored(self) -> dict[str, Json]:
        """All that is stored but the system prompt, which may be a function."""
        return self.model_dump(include=_STORED)


_STORED = set(StoredSettings.model_fields) - {"system_prompt"}


def check_names(options: Mapping[str, object], known: frozenset[str]) -> None:
    """Refuse an option that isn't `known`."""
    for name in options.keys() - known:
        close = get_close_matches(str(name), known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(sorted(known))}."
        raise InvalidArgumentError(f"{name!r} is not an option here. {hint}")


def check_branching(settings: Settings) -> None:
    if settings.replacing and settings.after_run:
        raise InvalidArgumentError("Give replacing or after_run, not both.")
    if (settings.replacing or settings.after_run) and settings.on_busy == "steer":
        raise InvalidArgumentError('An edit can\'t join a run. Stop that run, or pass on_busy="wait".')


def settle(defaults: Mapping[str, object], given: Mapping[str, object]) -> Settings:
    """The settings in which `given` overrides `defaults`."""
    merged = {**defaults, **given}
    # `None` means "the default" on every method, so no caller leaves the default namespace by accident.
    if merged.get("session_namespace") is None:
        merged["session_namespace"] = defaults.get("session_namespace")
    try:
        return Settings.model_validate(merged)
    except ValidationError as error:
        raise InvalidArgumentError(f"Invalid option. {describe(error)}") from None


def checked(name: str, kind: TypeAdapter[_T], value: object) -> _T:
    """`value` as that kind, or an error that names the argument."""
    try:
        return kind.validate_python(value)
    except ValidationError as error:
        raise InvalidArgumentError(f"Invalid {name}. {describe(error)}") from None


def optional(name: str, kind: TypeAdapter[_T], value: object) -> _T | None:
    return None if value is None else checked(name, kind, value)


def timestamp_of(name: str, moment: object) -> float:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise InvalidArgumentError(f"{name} must be a datetime with a time zone, such as datetime.now(UTC).")
    return max(moment.timestamp(), 0)


def checked_json(name: str, kind: TypeAdapter[_T], value: object) -> _T:
    """The same for an argument that will be stored."""
    try:
        return checked(name, kind, normalize(value))
    except InvalidValueError as error:
        raise InvalidArgumentError(f"Invalid {name}: {error}.") from None


def prompt_parts(prompt: Prompt) -> list[Part]:
    """The content of the user's message."""
    items = [prompt] if isinstance(prompt, str) else prompt
    if not isinstance(items, list | tuple) or any(_is_message(item) for item in items):
        raise InvalidArgumentError(
            "The prompt is one message: text, or a list of text and media parts. The session holds the "
            "earlier messages, and system_prompt is an option."
        )
    parts = checked_json(
        "prompt",
        _PROMPT,
        [{"type": "text", "text": each} if isinstance(each, str) else each for each in items],
    )
    if all(part.type == "text" and not part.text.strip() for part in parts):
        raise InvalidArgumentError("The prompt is empty. Give it text or media.")
    return parts


def _is_message(item: object) -> bool:
    return "role" in item if isinstance(item, Mapping) else hasattr(item, "role")


def checked_decisions(approvals: Decisions) -> list[ApprovalDecision]:
    try:
        return checked_json("approvals", _DECISIONS, approvals)
    except InvalidArgumentError as error:
        raise InvalidResumeError(str(error)) from None

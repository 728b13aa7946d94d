"""The options of a model, declared once for every constructor."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, cast

from pydantic import ConfigDict, Field, StrictBool, StrictInt, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from agentdock_contracts import Duration, InvalidArgumentError, Json

_Options = TypeVar("_Options")
_FORMS: dict[object, str] = {
    "tool_choice": "It should be 'auto', 'none', 'required' or {'name': 'a_tool'}",
    "prompt_cache": "It should be True, False or '1h'",
}
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
"""How much a model may reason, from least to most."""


@with_config(ConfigDict(extra="forbid"))
class NamedTool(TypedDict):
    """The one tool that the model must call."""

    name: str


ToolChoice: TypeAlias = Literal["auto", "none", "required"] | NamedTool


@with_config(ConfigDict(extra="forbid"))
class CallOptions(TypedDict, total=False):
    """Options of every model."""

    context_window: Annotated[StrictInt, Field(gt=0)] | None
    """In tokens. Looked up by the model's name if it isn't given. Ollama is told to serve this window."""
    max_retries: Annotated[StrictInt, Field(ge=0)]
    """Further tries after a rate limit, an outage or a lost connection. 2 by default."""
    stall_timeout: Duration
    """How long the model may go without output; keep-alives don't count. 300 seconds by default."""


class RequestOptions(CallOptions, total=False):
    """Options that `from_langchain` shares with the other constructors."""

    tool_choice: ToolChoice | None
    """`"required"` or `{"name": ...}` makes the first reply of each run a call. `"none"` forbids calls."""
    prompt_cache: StrictBool | Literal["1h"] | None
    """Whether to ask the provider to cache each request, for five minutes or an hour. On by default."""


class ModelOptions(RequestOptions, total=False):
    """Options of the constructors that are named for a provider."""

    reasoning_effort: Effort | None
    """A level that the model lacks becomes the nearest one that it has."""
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)] | None
    max_tokens: Annotated[StrictInt, Field(gt=0)] | None
    """The most that one reply may use, under whichever name the provider has for it."""
    params: Mapping[str, Json]
    """More fields for each request's body, in the provider's own terms. `None` removes a default.

    For Azure, Gemini and Bedrock they are arguments of the LangChain class.
    """
    headers: Mapping[str, str]
    """More headers for each request."""


def call_options(options: CallOptions) -> CallOptions:
    """Those of the options that every model has."""
    return cast(
        CallOptions, {key: value for key, value in options.items() if key in CallOptions.__annotations__}
    )


def checked(name: object, options: _Options, kind: Any) -> _Options:
    """The options, or an error that names the wrong one. It never shows a value, which may be a key."""
    if not isinstance(name, str) or not name.strip():
        raise InvalidArgumentError("A model's name must be text, such as 'gpt-5.4-mini'.")
    try:
        valid: _Options = _adapter(kind).validate_python(options)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    else:
        return valid
    option = error["loc"][0]
    if error["type"] != "extra_forbidden":
        raise InvalidArgumentError(
            f"The model's option {option} is wrong. {_FORMS.get(option, error['msg'])}."
        )
    hint = f" A provider's own parameters go in params={{{option!r}: ...}}." if kind is ModelOptions else ""
    raise InvalidArgumentError(
        f"A model has no option {option!r}. It has {', '.join(kind.__annotations__)}.{hint}"
    )

"""The options of a model, declared once for every constructor."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, TypeVar, cast

from pydantic import ConfigDict, Field, StrictInt, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from agentdock_contracts import Duration, InvalidArgumentError, Json

_Options = TypeVar("_Options")
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


@with_config(ConfigDict(extra="forbid"))
class CallOptions(TypedDict, total=False):
    """Options of every model."""

    context_window: Annotated[StrictInt, Field(gt=0)] | None
    """In tokens. Looked up by the model's name if it isn't given. Ollama is told to serve this window."""
    max_retries: Annotated[StrictInt, Field(ge=0)]
    """Further tries after a rate limit, an outage or a lost connection, before any output. 2 by default."""
    stall_timeout: Duration
    """How long the model may go without output; keep-alives don't count. 300 seconds by default."""


class ModelOptions(CallOptions, total=False):
    """Options of the models that Agentdock connects to itself."""

    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)] | None
    max_tokens: Annotated[StrictInt, Field(gt=0)] | None
    """The most that one reply may use, under whichever name the provider has for it."""
    params: Mapping[str, Json]
    """More fields for each request's body, in the provider's own terms. `None` removes a default."""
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
        raise InvalidArgumentError(f"The model's option {option} is wrong. {error['msg']}.")
    hint = f" A provider's own parameters go in params={{{option!r}: ...}}." if kind is ModelOptions else ""
    raise InvalidArgumentError(
        f"A model has no option {option!r}. It has {', '.join(kind.__annotations__)}.{hint}"
    )

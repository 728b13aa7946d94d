"""Tools, from a function's signature or from a schema."""

import math
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypedDict, Unpack, overload

from pydantic import BaseModel
from typing_extensions import ParamSpec, TypeVar

from agentdock_checkpoint.coordination import call
from agentdock_contracts import Duration, InvalidArgumentError, Json, ToolCall, clean_text, to_seconds
from agentdock_models import ToolSchema

from ..options import check_names
from ..schemas import Shape, shape_of
from .context import ToolContext
from .signature import name_of, read_signature, signature_of

_P = ParamSpec("_P", default=...)
_R = TypeVar("_R", default=Any)


@dataclass(frozen=True)
class Authorization:
    """The verdict of `authorize`. The model is told the reason for a refusal."""

    allowed: bool
    reason: str | None = None


Predicate: TypeAlias = Callable[[ToolCall, Any], bool | Awaitable[bool]]
Authorizer: TypeAlias = Callable[[ToolCall, Any], bool | Authorization | Awaitable[bool | Authorization]]


class ToolOptions(TypedDict, total=False):
    """How the runtime guards a tool."""

    requires_approval: bool | Predicate
    """Whether a call waits for a decision: always, or when `predicate(call, context)` says so."""
    authorize: Authorizer | None
    """`authorize(call, context)` runs before approval is asked for, and again on resume."""
    timeout: Duration | None
    """Replaces the run's `tool_timeout`; `None` for no limit."""
    idempotent: bool
    """Whether a call that a crash cut off may run again, with the same `idempotency_key`."""
    read_only: bool
    """Whether it changes nothing, so that it may run again after a crash or an edit."""
    deferred: bool
    """Whether the model is offered it only after finding it with `search_tools`."""
    share_limits: bool
    """Whether a child agent that it runs has the calling run's limits, and draws on its `max_steps`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Tool(Generic[_P, _R]):
    """A tool, made by `@tool` or `define_tool`. Calling it calls its function with no checks."""

    schema: ToolSchema
    function: Callable[_P, _R]
    shape: Shape
    invoke: Callable[[Any, ToolContext], Awaitable[object]]
    """Runs the function on input that `shape` has parsed."""
    requires_approval: bool | Predicate
    authorize: Authorizer | None
    timeout: float | None
    idempotent: bool
    read_only: bool
    deferred: bool
    share_limits: bool
    hands_to: object = None
    """For a hand-off, the definition of the other agent."""

    @property
    def name(self) -> str:
        """What the model calls it by."""
        return self.schema.name

    @property
    def description(self) -> str:
        """What the model is told of it."""
        return self.schema.description

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self.function(*args, **kwargs)


@overload
def tool(
    function: Callable[_P, _R],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool[_P, _R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[_P, _R]], Tool[_P, _R]]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool of a typed function, sync or async. Its docstring describes it and its parameters."""
    if function is None:
        return lambda function: tool(function, name=name, description=description, **options)
    if not callable(function):
        raise InvalidArgumentError("@tool takes a function. To rename it, write @tool(name=...).")
    name = name or name_of(function)
    signature = read_signature(function, name)
    return _build(
        name,
        signature.description if description is None else description,
        signature.model,
        function,
        signature.invoke,
        options,
    )


def define_tool(
    *,
    name: str,
    description: str,
    input: type[BaseModel] | Mapping[str, Json],
    run: Callable[[Any, ToolContext], object],
    **options: Unpack[ToolOptions],
) -> Tool:
    """Make a tool that calls `run(input, ctx)`, with input checked by a pydantic model or a JSON Schema."""
    _check_arity(name, "run", run, "(input, ctx)")
    return _build(name, description, input, run, lambda parsed, ctx: call(run, parsed, ctx), options)


def _build(
    name: str,
    description: str,
    kind: object,
    function: Callable[..., Any],
    invoke: Callable[[Any, ToolContext], Awaitable[object]],
    options: ToolOptions,
) -> Tool:
    check_names(options, ToolOptions.__optional_keys__)
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise InvalidArgumentError(
            f"Providers refuse the tool name {name!r}. Use up to 64 ASCII letters, digits, '_' and '-'."
        )
    shape = shape_of(kind, subject=f"The input of tool {name!r}")
    if shape.schema.get("type") != "object":
        raise InvalidArgumentError(f'The input schema of tool {name!r} needs "type": "object" at its root.')
    requires_approval, authorize = options.get("requires_approval", False), options.get("authorize")
    if not isinstance(requires_approval, bool):
        _check_arity(name, "requires_approval", requires_approval, "(call, context)")
    if authorize is not None:
        _check_arity(name, "authorize", authorize, "(call, context)")
    for flag in ("idempotent", "read_only", "deferred", "share_limits"):
        if not isinstance(options.get(flag, False), bool):
            raise InvalidArgumentError(f"{flag} of tool {name!r} must be True or False.")
    return Tool(
        schema=ToolSchema(name=name, description=clean_text(description), parameters=shape.schema),
        function=function,
        shape=shape,
        invoke=invoke,
        requires_approval=requires_approval,
        authorize=authorize,
        timeout=_timeout(name, options["timeout"]) if "timeout" in options else None,
        idempotent=options.get("idempotent", False) or options.get("read_only", False),
        read_only=options.get("read_only", False),
        deferred=options.get("deferred", False),
        share_limits=options.get("share_limits", False),
    )


def _timeout(name: str, given: Duration | None) -> float:
    return math.inf if given is None else to_seconds(f"timeout of tool {name!r}", given)


def _check_arity(name: str, option: str, function: Callable[..., object], parameters: str) -> None:
    try:
        signature_of(function).bind(None, None)
    except TypeError:
        raise InvalidArgumentError(f"{option} of tool {name!r} must be a function of {parameters}.") from None

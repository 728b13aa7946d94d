"""Reads a function's parameters and docstring."""

import inspect
import re
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model

from agentdock_checkpoint.coordination import call
from agentdock_contracts import InvalidArgumentError

from .context import ToolContext
from .docstrings import read_docstring

_CONTEXT_BY_NAME = re.compile(r"(ForwardRef\(|Optional\[|['\"]|\w+\.)*ToolContext\b")
_UNTYPED = {
    "self": "Make a tool of a method once it is bound, as in `tool(service.find_order)`.",
    "ctx": "To be given the run's context, write `ctx: ToolContext`.",
}


@dataclass(frozen=True, kw_only=True)
class Signature:
    """A function, with a model of the parameters that a call supplies."""

    function: Callable[..., object]
    description: str
    model: type[BaseModel]
    fields: dict[str, str | None]
    """The model's field for each parameter, or `None` for the one that takes the `ToolContext`."""

    def invoke(self, parsed: BaseModel, ctx: ToolContext) -> Awaitable[object]:
        arguments = {name: getattr(parsed, field) if field else ctx for name, field in self.fields.items()}
        return call(self.function, **arguments)


def name_of(function: Callable[..., object]) -> str:
    return next(filter(None, [getattr(each, "__name__", "") for each in _layers(function)]), "")


def read_signature(function: Callable[..., object], name: str) -> Signature:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidArgumentError(
            f"Tool {name!r} yields. Return its result, and use ctx.progress on the way."
        )
    description, descriptions = read_docstring(_docstring(function))
    fields: dict[str, str | None] = {}
    definitions: dict[str, Any] = {}
    for parameter in _free_parameters(function):
        _check(parameter, name)
        if _is_context(kind := _type_of(parameter, function, name)):
            fields[parameter.name] = None
            continue
        # The name is only an alias, so `model_config`, `json` or `_id` can't collide with pydantic's own.
        fields[parameter.name] = field = f"field_{len(fields)}"
        about: dict[str, Any] = {"description": text} if (text := descriptions.get(parameter.name)) else {}
        default = ... if parameter.default is parameter.empty else parameter.default
        definitions[field] = (Annotated[kind, Field(alias=parameter.name, **about)], default)
    try:
        model = create_model(name, __config__=ConfigDict(extra="forbid"), **definitions)
    except PydanticUserError as error:
        raise InvalidArgumentError(
            f"A parameter of tool {name!r} has no JSON form: {error.message}"
        ) from error
    return Signature(function=function, description=description, model=model, fields=fields)


def _layers(function: Callable[..., object]) -> list[Callable[..., object]]:
    """The function, then each one that it passes its call on to as a partial or a decorator's wrapper."""
    inner = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
    if inner is None and not inspect.isroutine(function) and isinstance(function.__call__, partial):  # type: ignore[operator]
        inner = function.__call__  # type: ignore[operator]
    return [function, *(_layers(inner) if inner else [])]


def _free_parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    """What a partial has bound is the application's. Python would show it as a default to replace."""
    bound: set[str] = set()
    for layer in _layers(function):
        if isinstance(layer, partial):
            bound |= {*layer.keywords, *list(signature_of(layer.func).parameters)[: len(layer.args)]}
    return [each for each in signature_of(function).parameters.values() if each.name not in bound]


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    """With its types unread, since some may exist only for a type checker."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format  # deptry: ignore[DEP001]

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def _type_of(parameter: inspect.Parameter, function: Callable[..., object], name: str) -> Any:
    inner: Any = _layers(function)[-1]
    code = inner if inspect.isroutine(inner) else inner.__init__ if inspect.isclass(inner) else inner.__call__
    # A method's types may be defined in its class.
    owner = code.__self__ if inspect.ismethod(code) else None
    classes = reversed((owner if isinstance(owner, type) else type(owner)).__mro__)
    nearby = {key: value for each in classes for key, value in vars(each).items() if isinstance(value, type)}
    holder = SimpleNamespace(__annotations__={"type": parameter.annotation})
    try:
        module = getattr(inspect.unwrap(code), "__globals__", {})
        return get_type_hints(holder, module, nearby, include_extras=True)["type"]
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        if _CONTEXT_BY_NAME.match(str(parameter.annotation)):
            return ToolContext
        raise InvalidArgumentError(
            f"The type of parameter {parameter.name!r} of tool {name!r} can't be read: {error}. Define or "
            "import it at module level, and not under TYPE_CHECKING."
        ) from error


def _docstring(function: Callable[..., object]) -> str:
    """A partial has the docstring of its class, unless it was given one."""
    own = next(each for each in _layers(function) if each.__doc__ != partial.__doc__)
    return inspect.getdoc(own) or ""


def _check(parameter: inspect.Parameter, name: str) -> None:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise InvalidArgumentError(
            f"Parameter {parameter.name!r} of tool {name!r} can't be passed by name. Name each parameter, "
            "or use define_tool with a schema."
        )
    if parameter.annotation is parameter.empty:
        advice = _UNTYPED.get(parameter.name, f"The model needs one, such as `{parameter.name}: str`.")
        raise InvalidArgumentError(f"Parameter {parameter.name!r} of tool {name!r} has no type. {advice}")


def _is_context(annotation: object) -> bool:
    if get_origin(annotation) in (Union, UnionType, Annotated):
        return any(map(_is_context, get_args(annotation)))
    return ToolContext in (annotation, get_origin(annotation))

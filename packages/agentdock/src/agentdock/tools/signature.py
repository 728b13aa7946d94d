"""Reads a function's parameters and docstring."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model

from agentdock_contracts import InvalidArgumentError

from ..concurrency import call
from .context import ToolContext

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


def read_signature(function: Callable[..., object], name: str) -> Signature:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidArgumentError(
            f"Tool {name!r} yields. Return its result, and use ctx.progress on the way."
        )
    try:
        parameters = inspect.signature(function, eval_str=True).parameters.values()
    except NameError as error:
        raise InvalidArgumentError(f"Define the types of tool {name!r} at module level: {error}.") from error
    doc = docstring_parser.parse(inspect.getdoc(function) or "")
    descriptions = {parameter.arg_name: parameter.description for parameter in doc.params}
    fields: dict[str, str | None] = {}
    definitions: dict[str, Any] = {}
    for parameter in parameters:
        _check(parameter, name)
        if _is_context(parameter.annotation):
            fields[parameter.name] = None
            continue
        # The name is only an alias, so `model_config`, `json` or `_id` can't collide with pydantic's own.
        fields[parameter.name] = field = f"field_{len(fields)}"
        about: dict[str, Any] = {"description": text} if (text := descriptions.get(parameter.name)) else {}
        default = ... if parameter.default is parameter.empty else parameter.default
        definitions[field] = (Annotated[parameter.annotation, Field(alias=parameter.name, **about)], default)
    try:
        model = create_model(name, __config__=ConfigDict(extra="forbid"), **definitions)
    except PydanticUserError as error:
        raise InvalidArgumentError(
            f"A parameter of tool {name!r} has no JSON form: {error.message}"
        ) from error
    return Signature(
        function=function, description=(doc.description or "").strip(), model=model, fields=fields
    )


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
    if get_origin(annotation) in (Union, UnionType):
        return any(map(_is_context, get_args(annotation)))
    return ToolContext in (annotation, get_origin(annotation))

"""A LangChain tool as one of ours."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias, Unpack, get_args, get_origin, get_type_hints

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, StructuredTool, ToolException
from langchain_core.tools import Tool as SimpleTool
from langchain_core.tools.base import get_all_basemodel_annotations
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from pydantic import BaseModel, Field, ValidationError, create_model
from pydantic.json_schema import SkipJsonSchema

from agentdock_checkpoint.coordination import call
from agentdock_contracts import InvalidArgumentError, Json
from agentdock_contracts.langchain_format import parts_of

from ..schemas import Shape
from ..tools.context import ToolContext
from ..tools.definition import Tool, ToolOptions, define_tool
from ..values import normalize
from .failures import PartlyDoneError
from .isolation import outside_any_graph

_MARKS = (InjectedToolCallId, InjectedState, InjectedStore, ToolRuntime, InjectedToolArg)
_OPEN_ENDED = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "if", "$ref"}
_ABSENT = object()
_Hidden: TypeAlias = SkipJsonSchema[None]


def from_langchain_tool(tool: BaseTool, **options: Unpack[ToolOptions]) -> Tool:
    """A LangChain tool, under Agentdock's validation, authorization and approval.

    An `InjectedToolArg` is taken from the run's context by its name, and never from the model.
    """
    if not isinstance(tool, BaseTool):
        raise InvalidArgumentError(
            f"from_langchain_tool takes a LangChain tool, not a {type(tool).__name__}."
        )
    injected = _injected(tool)
    for name, mark in injected.items():
        if mark in (InjectedState, InjectedStore):
            raise InvalidArgumentError(
                f"Argument {name!r} of tool {tool.name!r} is an {mark.__name__}, which only a graph has. "
                "Make it an InjectedToolArg, or put the tool in a graph and use graph_tool."
            )

    async def run(checked: tuple[Json, object], ctx: ToolContext) -> object:
        known = {"idempotency_key": ctx.idempotency_key, "session_namespace": ctx.session_namespace}
        config: RunnableConfig = {"configurable": {**known, "user_id": ctx.principal}}
        arguments = {name: value for name, value in checked[0].items() if name not in injected}
        arguments |= _supplied(injected, ctx, config)
        request = {"type": "tool_call", "id": ctx.tool_call_id, "name": tool.name, "args": arguments}
        try:
            with outside_any_graph():
                return _result(await call(tool.ainvoke if _is_async(tool) else tool.invoke, request, config))
        except ToolException as error:
            raise PartlyDoneError(str(error)) from error

    made = define_tool(
        name=tool.name, description=tool.description, input=_input(tool, injected), run=run, **options
    )
    return replace(made, shape=_WithOriginal(made.shape))


class _WithOriginal(Shape):
    """Rules judge the parsed input. The tool parses for itself, and its validators must not apply twice."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self.schema = shape.schema

    def _parse(self, value: Json) -> tuple[Json, object]:
        return normalize(value), self._shape.parse(value)

    def dump(self, parsed: Any, *, minimal: bool = False) -> Any:
        return self._shape.dump(parsed[1], minimal=minimal)

    def defaults_for(self, value: dict[str, Json]) -> dict[str, Json]:
        return self._shape.defaults_for(value)


def _is_async(tool: BaseTool) -> bool:
    """LangChain would run a sync tool in a pool, where one that is stuck keeps the process alive."""
    if isinstance(tool, StructuredTool | SimpleTool):
        return tool.coroutine is not None
    return type(tool)._arun is not BaseTool._arun


def _injected(tool: BaseTool) -> dict[str, type]:
    """The mark of each argument that isn't the model's, whether it is in the schema or on the function."""
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
    function = function or (tool._arun if _is_async(tool) else tool._run)
    try:
        kinds = get_type_hints(function, include_extras=True)
    except (NameError, TypeError):
        kinds = {name: each.annotation for name, each in inspect.signature(function).parameters.items()}
    fields = get_all_basemodel_annotations(tool.args_schema) if isinstance(tool.args_schema, type) else {}
    return {name: mark for name, kind in [*kinds.items(), *fields.items()] if (mark := _mark_of(kind))}


def _mark_of(kind: object) -> type | None:
    classes = [
        each if isinstance(each, type) else type(each)
        for each in (get_origin(kind) or kind, *get_args(kind)[1:])
    ]
    return next((mark for mark in _MARKS if any(issubclass(each, mark) for each in classes)), None)


def _input(tool: BaseTool, injected: Mapping[str, type]) -> type[BaseModel] | dict[str, Json]:
    if isinstance(tool, SimpleTool) and tool.args_schema is None:
        return _closed({"type": "object", "properties": tool.args, "required": list(tool.args)}, injected)
    if isinstance(tool.args_schema, Mapping):
        return _closed(tool.args_schema, injected)
    model: Any = tool.get_input_schema()
    if not issubclass(model, BaseModel):
        return _closed(model.schema(), injected)
    # LangChain's own copy without the injected fields lacks the validators, whose results the rules judge.
    absent = (_Hidden, Field(default=None, exclude=True, validate_default=False))
    hidden: dict[str, Any] = dict.fromkeys(injected.keys() & model.model_fields.keys(), absent)
    return create_model(tool.name, __base__=model, **hidden)


def _closed(schema: Mapping[str, Json], injected: Mapping[str, type]) -> dict[str, Json]:
    """LangChain passes on any argument, also one that the function has and the schema doesn't show."""
    closed = {"type": "object", **schema}
    if "properties" in schema:
        closed["properties"] = {
            key: each for key, each in schema["properties"].items() if key not in injected
        }
    if "required" in schema:
        closed["required"] = [key for key in schema["required"] if key not in injected]
    if "properties" in schema and not _OPEN_ENDED & schema.keys():
        closed["additionalProperties"] = False
    return closed


def _supplied(injected: Mapping[str, type], ctx: ToolContext, config: RunnableConfig) -> dict[str, object]:
    supplied: dict[str, object] = {}
    for name, mark in injected.items():
        if mark is InjectedToolCallId:
            supplied[name] = ctx.tool_call_id
        elif mark is ToolRuntime:
            supplied[name] = ToolRuntime(
                state={},
                context=ctx.context,
                config=config,
                stream_writer=ctx.progress,
                tool_call_id=ctx.tool_call_id,
                store=None,
            )
        elif isinstance(ctx.context, Mapping):
            supplied[name] = ctx.context.get(name, _ABSENT)
        else:
            supplied[name] = getattr(ctx.context, name, _ABSENT)
    return {name: value for name, value in supplied.items() if value is not _ABSENT}


def _result(message: object) -> object:
    """The content alone: an artifact is by definition not for the model."""
    if not isinstance(message, ToolMessage):
        raise PartlyDoneError(f"The tool returned a {type(message).__name__}, which only a graph can follow.")
    if message.status == "error":
        raise PartlyDoneError(message.text)
    if isinstance(message.content, str):
        return message.content
    try:
        parts = parts_of(message.content_blocks)
    except ValidationError:
        return message.content
    text = "\n".join(part.text for part in parts if part.type == "text")
    return [text, *media] if (media := [part for part in parts if part.type != "text"]) else text

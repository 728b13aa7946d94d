"""An application's graph as a tool."""

import copy
from collections.abc import Awaitable, Callable, Container
from dataclasses import MISSING, fields, is_dataclass
from typing import (
    Annotated,
    Any,
    NotRequired,
    Required,
    TypeAlias,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
)

from langchain_core.messages import HumanMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langgraph.errors import is_invalid_resume
from langgraph.graph.state import CompiledStateGraph, StateGraph
from langgraph.types import Command, StateSnapshot
from pydantic import BaseModel, Field, PydanticUserError, ValidationError, create_model
from pydantic_core import to_json

from agentdock_checkpoint import Content
from agentdock_checkpoint.saver import CheckpointSaver, langgraph_serializer
from agentdock_contracts import InvalidArgumentError

from ..runs.run import Run
from ..sessions.catalog import belongs_tag
from ..sessions.deletion import GRAPH_THREADS
from ..tools.context import ToolContext, ToolError
from ..tools.definition import Tool, ToolOptions, define_tool
from ..values import describe
from .failures import PartlyDoneError
from .isolation import outside_any_graph
from .langgraph_internals import prepare_sync_durability
from .questions import BadAnswerError, InterruptKind, Questions

_Graph: TypeAlias = CompiledStateGraph[Any, Any, Any, Any]
_TASK = Annotated[
    str, Field(pattern=r"\S", description="What is to be done, with all that it needs to know.")
]


def graph_tool(
    graph: _Graph | StateGraph[Any, Any, Any, Any],
    *,
    name: str,
    description: str,
    interrupts: InterruptKind = "approval",
    **options: Unpack[ToolOptions],
) -> Tool:
    """A graph as a tool. It is checkpointed in the agent's database, and its interrupts reach the caller.

    The model fills in the graph's input schema, with a `task` in place of `messages`. `interrupts` says
    whether a node's `interrupt()` asks a reviewer for approval, or is a question for the run's user.
    """
    if interrupts not in get_args(InterruptKind):
        raise InvalidArgumentError(f'interrupts must be "approval" or "question", not {interrupts!r}.')
    compiled = graph.compile() if isinstance(graph, StateGraph) else graph
    if not isinstance(compiled, CompiledStateGraph):
        raise InvalidArgumentError(f"graph_tool takes a StateGraph, not a {type(graph).__name__}.")
    if compiled.interrupt_before_nodes or compiled.interrupt_after_nodes:
        raise InvalidArgumentError(f"The graph of tool {name!r} has breakpoints. Pause with interrupt().")
    model = _input_model(name, compiled.builder.input_schema, compiled.builder.managed)
    prepare_sync_durability()

    async def run(parsed: BaseModel, ctx: ToolContext) -> object:
        given = {key: value for key, value in parsed if value is not None or key in parsed.model_fields_set}
        if "messages" in given:
            given["messages"] = [HumanMessage(given["messages"])]
        with outside_any_graph():
            return await (await _GraphCall.open(compiled, name, ctx)).complete(given, interrupts)

    return define_tool(name=name, description=description, input=model, run=run, **options)


def _input_model(name: str, schema: type, managed: Container[str]) -> type[BaseModel]:
    is_model = issubclass(schema, BaseModel)
    declared = (
        {} if is_model else {key: each for key, each in _fields_of(schema).items() if key not in managed}
    )
    names = schema.model_fields if issubclass(schema, BaseModel) else declared
    if "messages" in names:
        if "task" in names:
            raise InvalidArgumentError(f"The input of tool {name!r} can't have both `messages` and `task`.")
        declared["messages"] = (_TASK, Field(alias="task"))
    try:
        return create_model(name, __base__=schema if is_model else None, **declared)
    except PydanticUserError as error:
        raise InvalidArgumentError(
            f"The input of tool {name!r} has no JSON form. Give the graph an input_schema. {error.message}"
        ) from error


def _fields_of(schema: type) -> dict[str, Any]:
    """Of a `TypedDict` or a dataclass. A field that is left out gets the graph's own default."""
    required = getattr(schema, "__required_keys__", ())
    if is_dataclass(schema):
        required = [each.name for each in fields(schema) if each.default is each.default_factory is MISSING]
    declared = {}
    for key, kind in get_type_hints(schema, include_extras=True).items():
        needed = key in required and get_origin(kind) is not NotRequired
        bare = get_args(kind)[0] if get_origin(kind) in (Required, NotRequired) else kind
        declared[key] = (bare, ... if needed else Field(default_factory=lambda: None))
    return declared


class _FencedSaver(CheckpointSaver):
    """A process that has lost its run stores no checkpoint, and so starts no further node."""

    confirm: Callable[[], Awaitable[None]]

    async def aput(self, *arguments: Any, **options: Any) -> RunnableConfig:
        await self.confirm()
        return await super().aput(*arguments, **options)


class _GraphCall:
    """One call. Its thread is named by the idempotency key, so a repeat goes on where the graph stopped."""

    def __init__(self, graph: _Graph, name: str, ctx: ToolContext) -> None:
        self._graph = graph
        self._name = name
        self._ctx = ctx
        known = {"user_id": ctx.principal, "session_namespace": ctx.session_namespace}
        self._thread = f"agentdock:{ctx.idempotency_key}"
        self._config: RunnableConfig = {
            "configurable": {"thread_id": self._thread, "idempotency_key": ctx.idempotency_key, **known}
        }

    @classmethod
    async def open(cls, graph: _Graph, name: str, ctx: ToolContext) -> "_GraphCall":
        run = ctx._run
        if not isinstance(run, Run):
            raise ToolError("A graph runs as a tool only inside a run.")
        saver = _FencedSaver(run.storage.store, serde=langgraph_serializer())
        saver.confirm = run.writer.confirm_lease
        graph = copy.copy(graph)
        graph.checkpointer = saver
        call = cls(graph, name, ctx)
        owner = Content(body=b"", tags=(belongs_tag(run.address.owner or run.writer.session.incarnation),))
        await run.storage.store.put(GRAPH_THREADS, call._thread, owner, expected=None)
        return call

    async def complete(self, given: dict[str, Any], kind: InterruptKind) -> object:
        state, warning = await self._graph.aget_state(self._config), None
        try:
            if state.created_at is None:
                state = await self._advance(given)
            elif answers := Questions(self._name, kind, state.interrupts, self._ctx).answers():
                state = await self._advance(Command(resume=answers))
            elif not state.interrupts:
                # `next` is also empty when a step's nodes had finished and its checkpoint wasn't yet stored.
                state = await self._advance(None)
        except BadAnswerError as error:
            state, warning = await self._graph.aget_state(self._config), str(error)
        if state.interrupts:
            self._ctx.suspend(*Questions(self._name, kind, state.interrupts, self._ctx).requests(warning))
        if state.next:
            raise PartlyDoneError("The graph stopped at a breakpoint, which nobody can pass.")
        return self._output(state)

    async def _advance(self, given: Any) -> StateSnapshot:
        # With "sync", a node starts only when all that came before it is stored.
        steps = self._graph.astream(
            given, self._config, context=self._ctx.context, stream_mode="custom", durability="sync"
        )
        try:
            async for written in steps:
                self._ctx.progress(
                    written if isinstance(written, str) else to_json(written, fallback=str).decode()
                )
        except ToolError as error:
            raise PartlyDoneError(str(error)) from error
        except ValidationError as error:
            if is_invalid_resume(error):
                raise BadAnswerError(f"The answer is invalid. {describe(error)}") from None
            raise
        return await self._graph.aget_state(self._config)

    def _output(self, state: StateSnapshot) -> object:
        channels = self._graph.output_channels
        output = {key: value for key, value in state.values.items() if key in channels}
        if "messages" not in output:
            return output
        last = convert_to_messages(output.pop("messages")[-1:])
        reply = str(last[0].text) if last else ""
        return {"reply": reply, **output} if output else reply

"""A LangGraph graph as the server's `AgentGraph`."""

import copy
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any

from langchain_core.utils.pydantic import create_model_v2 as create_model
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import InvalidUpdateError
from langgraph.pregel import Pregel
from langgraph.store.memory import InMemoryStore
from langgraph.types import StateUpdate

from agentdock_checkpoint import CheckpointError, MemoryCheckpoint
from agentdock_checkpoint.saver.durability import allow_unsaved_subgraphs
from agentdock_server import (
    AgentGraph,
    ApiError,
    Chunk,
    GraphRun,
    ItemStore,
    Json,
    Scope,
    Storage,
    public_error,
)

from . import cloning, running
from .commands import to_command
from .factories import Compiled, Factory, compiled
from .fencing import fenced
from .langgraph_internals import ExecutionRuntime, PregelLoop, ReadRuntime
from .overwrites import check_command, check_overwrites
from .running import config_of
from .saving import langgraph_saver
from .states import checkpoint_of, state_of
from .store import StoreBridge
from .validation import retract_if_invalid, unvalidated, validates


def langgraph_agent(graph: object) -> AgentGraph:
    """Present a compiled graph, a builder, or a factory of either. The server supplies its checkpointer."""
    return LangGraphAgent(Factory(graph) if callable(graph) else compiled(graph))


class LangGraphAgent:
    """See `agentdock_server.FullGraph` for what each method does."""

    _saver: cloning.Saver
    _store: Any
    _forgets_state: bool
    _forgets_items: bool

    def __init__(self, source: Compiled | Factory) -> None:
        self._source = source

    def attach(self, storage: Storage) -> AgentGraph:
        allow_unsaved_subgraphs(PregelLoop)
        agent = LangGraphAgent(self._source)
        # LangGraph's own serializer, so that a graph can store all that it can on LangGraph's server.
        agent._saver = storage.checkpointer
        if storage.checkpointer is None:
            agent._saver = langgraph_saver(storage.checkpoint)
        agent._store = StoreBridge(storage.store) if isinstance(storage.store, ItemStore) else storage.store
        in_memory = isinstance(storage.checkpoint, MemoryCheckpoint)
        agent._forgets_state = in_memory and storage.checkpointer is None
        agent._forgets_items = in_memory and isinstance(storage.store, ItemStore)
        if not isinstance(self._source, Factory):
            agent._source = agent._bind(self._source)
        for method, needs in (("rollback", "adelete_for_runs"), ("prune_thread", "aprune")):
            if not cloning.implements(agent._saver, needs):
                setattr(agent, method, None)
        return agent

    def check_run(self, run: GraphRun) -> None:
        if isinstance(self._source, Factory):
            return
        targets = [to if isinstance(to, str) else to["node"] for to in (run.command or {}).get("goto", ())]
        for field, nodes in (
            ("interrupt_before", run.interrupt_before),
            ("interrupt_after", run.interrupt_after),
            ("command.goto", targets),
        ):
            if unknown := set(nodes or ()) - {*self._source.nodes, "*", "__end__"}:
                raise ApiError(422, f"{field}: The graph has no node {min(unknown)[:80]!r}.")
        _check_input(self._source, run)

    async def stream(self, run: GraphRun) -> AsyncIterator[Chunk]:
        async with (
            self._open(run.scope, "threads.create_run", run) as graph,
            fenced(graph, self._saver, run) as writing,
            aclosing(running.stream(writing, self._saver, run)) as chunks,
        ):
            if isinstance(self._source, Factory):
                _check_input(graph, run)
            async for chunk in chunks:
                yield chunk

    async def get_state(self, scope: Scope, *, subgraphs: bool = False) -> Json:
        async with self._open(scope, "threads.read") as graph:
            try:
                return state_of(await graph.aget_state(config_of(scope), subgraphs=subgraphs))
            except CheckpointError:
                raise
            except Exception:
                # A write that a reducer refused stays pending. History shows the checkpoint without it.
                history = unvalidated(graph).aget_state_history(config_of(scope), limit=1)
                for state in [each async for each in history]:
                    return state_of(state)
                raise

    async def get_state_history(
        self, scope: Scope, *, limit: int, before: str | None, metadata: Json
    ) -> list[Json]:
        async with self._open(scope, "threads.read") as graph:
            states = unvalidated(graph).aget_state_history(
                config_of(scope),
                limit=limit,
                before={"configurable": {"checkpoint_id": before}} if before else None,
                filter=metadata or None,
            )
            return [state_of(state) async for state in states]

    async def update_state(self, scope: Scope, values: Any, *, as_node: str | None) -> Json:
        async with self._open(scope, "threads.update") as graph:
            config = config_of(scope)
            namespace = config["configurable"].setdefault("checkpoint_ns", "")
            check_overwrites(_addressed(graph, namespace), "values", values)
            with _refusing("values"):
                stored = await graph.aupdate_state(config, values, as_node)
                if validates(graph) and not namespace and (error := await retract_if_invalid(graph, stored)):
                    raise error
            return checkpoint_of(stored) or {}

    async def bulk_update_state(self, scope: Scope, supersteps: Sequence[Sequence[Json]]) -> None:
        def update(given: Json) -> StateUpdate:
            check_overwrites(graph, "supersteps", given.get("values"))
            check_command(graph, "supersteps", given.get("command"))
            values: Any = to_command(given["command"]) if given.get("command") else given.get("values")
            return StateUpdate(values, given["as_node"])

        async with self._open(scope, "threads.update") as graph:
            with _refusing("supersteps"):
                await graph.abulk_update_state(
                    config_of(scope), [[*map(update, step)] for step in supersteps]
                )
                if validates(graph):
                    await graph.aget_state(config_of(scope))

    async def rollback(self, scope: Scope, run_id: str) -> None:
        await self._saver.adelete_for_runs([run_id])

    async def copy_thread(self, scope: Scope, target: str) -> None:
        await cloning.copy_thread(self._saver, scope.thread_id, target)

    async def prune_thread(self, scope: Scope) -> None:
        await self._saver.aprune([scope.thread_id], strategy="keep_latest")

    async def delete_thread(self, scope: Scope) -> None:
        await self._saver.adelete_thread(scope.thread_id)

    async def has_state(self, thread_id: str) -> bool:
        return await self._saver.aget_tuple({"configurable": {"thread_id": thread_id}}) is not None

    async def get_graph(self, scope: Scope, *, xray: int | bool) -> Json:
        async with self._open(scope, "assistants.read") as graph:
            return (await graph.aget_graph(config_of(scope), xray=xray)).to_json()

    async def get_schemas(self, scope: Scope) -> Json:
        async with self._open(scope, "assistants.read") as graph:
            return _schemas(graph)

    async def get_subgraphs(self, scope: Scope, *, namespace: str | None, recurse: bool) -> dict[str, Json]:
        async with self._open(scope, "assistants.read") as graph:
            found = graph.get_subgraphs(namespace=namespace, recurse=recurse)
            return {name: {"graph_id": scope.graph_id, **_schemas(inner)} for name, inner in found}

    @asynccontextmanager
    async def _open(self, scope: Scope, access: Any, run: GraphRun | None = None) -> AsyncIterator[Compiled]:
        if not isinstance(self._source, Factory):
            yield self._source
            return
        known: Json = {"access_context": access, "user": scope.user, "store": self._store}
        runtime = ExecutionRuntime(**known, context=scope.context) if run else ReadRuntime(**known)
        async with self._source.open(config_of(scope, run), runtime) as graph:
            yield self._bind(graph)

    def _bind(self, graph: Compiled) -> Compiled:
        for name, forgets, own in (
            ("checkpointer", self._forgets_state, graph.checkpointer),
            ("store", self._forgets_items, graph.store),
        ):
            if forgets and not isinstance(own, InMemorySaver | InMemoryStore | bool | None):
                raise ValueError(
                    f"The graph was compiled with a {name}, which the server would replace with its memory. "
                    f"Give create_app a database as checkpoint=, or pass the graph's as {name}=."
                )
        bound = copy.copy(graph)
        bound.checkpointer = self._saver
        bound.store = graph.store if self._store is None else self._store
        return bound


def _check_input(graph: Compiled, run: GraphRun) -> None:
    check_overwrites(graph, "input", run.input)
    check_command(graph, "command.update", run.command)


def _addressed(graph: Compiled, namespace: str) -> Compiled:
    """The subgraph that a `checkpoint_ns` names, or else the graph."""
    path = "|".join(part.partition(":")[0] for part in namespace.split("|") if not part.isdigit())
    found = graph.get_subgraphs(namespace=path, recurse=True) if path else ()
    return next((inner for _, inner in found if isinstance(inner, Pregel)), graph)


@contextmanager
def _refusing(field: str) -> Iterator[None]:
    """What the graph's channels and reducers raise for an update that doesn't fit them."""
    try:
        yield
    except (InvalidUpdateError, ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise ApiError(
            422, f"{field}: The graph refused the update. {public_error(error)['message']}"
        ) from error


def _schemas(graph: Any) -> Json:
    def schema(make: Callable[[], Any]) -> Any:
        # A state may hold types that JSON Schema can't describe, and the other schemas are still of use.
        try:
            return make()
        except Exception:
            return None

    context = schema(lambda: graph.get_context_jsonschema())
    return {
        "input_schema": schema(lambda: graph.get_input_jsonschema()),
        "output_schema": schema(lambda: graph.get_output_jsonschema()),
        "state_schema": schema(lambda: _state_schema(graph)),
        "config_schema": context,
        "context_schema": context,
    }


def _state_schema(graph: Any) -> Json:
    # From the channels, since pydantic refuses `typing.TypedDict` before Python 3.12.
    fields: Json = {name: (graph.channels[name].UpdateType, None) for name in graph.stream_channels_list}
    return create_model("State", field_definitions=fields).model_json_schema()

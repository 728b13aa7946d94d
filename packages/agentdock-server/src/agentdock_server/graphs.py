"""The graphs being served, and what each can do."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace
from typing import Any

from .encoding import Json
from .errors import ApiError, not_found
from .graph import AgentGraph, Scope, Storage

_PURPOSES = {
    "bulk_update_state": "supersteps",
    "copy_thread": "copying a thread",
    "get_graph": "drawing",
    "get_schemas": "schemas",
    "get_state_history": "history or naming a checkpoint",
    "get_subgraphs": "listing subgraphs",
    "prune_thread": "keep_latest",
    "rollback": "rollback",
    "update_state": "state updates",
}


class Graphs:
    """Graphs by id."""

    def __init__(self, given: Mapping[str, AgentGraph]) -> None:
        for graph_id, graph in given.items():
            if not (
                hasattr(graph, "stream") and inspect.iscoroutinefunction(getattr(graph, "get_state", None))
            ):
                raise TypeError(
                    f"The graph {graph_id!r} is no AgentGraph. For LangGraph graphs and Agentdock agents, "
                    "pass graphs=agentdock_langgraph.langgraph_resolver({...})."
                )
        self.ids = list(given)
        self._given = given
        self._open: dict[str, AgentGraph] = {}

    async def open(self, storage: Storage, stack: AsyncExitStack) -> None:
        for graph_id, graph in self._given.items():
            attached = (
                graph.attach(replace(storage, graph_id=graph_id)) if hasattr(graph, "attach") else graph
            )
            self._open[graph_id] = attached
            if isinstance(attached, AbstractAsyncContextManager):
                await stack.enter_async_context(attached)

    def get(self, graph_id: str) -> AgentGraph:
        if graph_id not in self._open:
            raise ApiError(
                404, f"graph_id: {graph_id[:80]!r} isn't one of the graphs ({', '.join(self.ids)})."
            )
        return self._open[graph_id]

    def offers(self, graph_id: str, method: str) -> Callable[..., Any] | None:
        return getattr(self._open.get(graph_id), method, None)

    def require(self, graph_id: str, method: str) -> Callable[..., Any]:
        """One of `FullGraph`'s methods, or 422."""
        found: Callable[..., Any] | None = getattr(self.get(graph_id), method, None)
        if found is None:
            raise ApiError(422, f"The graph {graph_id!r} doesn't support {_PURPOSES[method]}.")
        return found

    async def state(self, scope: Scope | None, *, subgraphs: bool = False) -> Json:
        if scope is None:
            return whole_state({})
        if scope.checkpoint:
            self.require(scope.graph_id, "get_state_history")
        state = whole_state(await self.get(scope.graph_id).get_state(scope, subgraphs=subgraphs))
        if "checkpoint_id" in scope.checkpoint and state["checkpoint"] is None:
            raise not_found("Checkpoint", scope.checkpoint["checkpoint_id"])
        return state


def whole_state(state: Json) -> Json:
    """Clients index a state's fields directly, so each must be there."""
    return {
        "values": {},
        "next": [],
        "tasks": [],
        "metadata": {},
        "created_at": None,
        "checkpoint": None,
        "parent_checkpoint": None,
        "interrupts": [],
        "checkpoint_id": (state.get("checkpoint") or {}).get("checkpoint_id"),
        "parent_checkpoint_id": (state.get("parent_checkpoint") or {}).get("checkpoint_id"),
        **state,
    }

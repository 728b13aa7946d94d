"""A project's graphs, presented to the server."""

import inspect
from collections.abc import Iterator, Mapping
from typing import cast

from agentdock_contracts import Agent
from agentdock_server import AgentGraph

from .agent import langgraph_agent
from .agents import agentdock_graph


def langgraph_resolver(graphs: Mapping[str, object]) -> Mapping[str, AgentGraph]:
    """What `create_app` takes as `graphs`. Each graph is presented once, however many ids it has."""
    return _Resolver(graphs)


class _Resolver(Mapping[str, AgentGraph]):
    def __init__(self, graphs: Mapping[str, object]) -> None:
        self._graphs = dict(graphs)
        self._presented: dict[int, AgentGraph] = {}

    def __getitem__(self, graph_id: str) -> AgentGraph:
        graph = self._graphs[graph_id]
        if id(graph) not in self._presented:
            self._presented[id(graph)] = _present(graph)
        return self._presented[id(graph)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._graphs)

    def __len__(self) -> int:
        return len(self._graphs)


def _present(graph: object) -> AgentGraph:
    if inspect.iscoroutinefunction(getattr(graph, "get_state", None)):
        return cast(AgentGraph, graph)
    if hasattr(graph, "resume_stream"):
        return agentdock_graph(cast(Agent, graph))
    return langgraph_agent(graph)

"""Getting a compiled graph from whatever a project exports."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from .agents.graph import ServedAgent

Compiled = Pregel[Any, Any, Any, Any]


class Factory:
    """A function that takes any of a config and a `ServerRuntime`, and gives a graph or a context for one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:
            raise TypeError(f"Expected a LangGraph graph or a factory of one, not {function!r}.") from None
        self._takes_runtime = [
            "runtime" in f"{each.name} {each.annotation}".lower()
            for each in parameters
            if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
            and (each.default is each.empty or each.name in ("config", "runtime"))
        ]
        if len(set(self._takes_runtime)) < len(self._takes_runtime):
            raise TypeError(f"The graph factory {function!r} may take only a config and a ServerRuntime.")

    @asynccontextmanager
    async def open(self, config: RunnableConfig, runtime: object) -> AsyncIterator[Compiled]:
        made = self._function(*[runtime if wanted else config for wanted in self._takes_runtime])
        async with AsyncExitStack() as stack:
            if inspect.isawaitable(made):
                made = await made
            if isinstance(made, AbstractAsyncContextManager):
                made = await stack.enter_async_context(made)
            elif isinstance(made, AbstractContextManager):
                made = stack.enter_context(made)
            yield compiled(made)


def is_agent(graph: object) -> bool:
    return hasattr(graph, "resume_stream") or isinstance(graph, ServedAgent)


def compiled(graph: object) -> Compiled:
    if isinstance(graph, StateGraph):
        return graph.compile()
    if is_agent(graph):
        raise TypeError(
            "A graph factory can't return an Agentdock agent, whose runs outlive the factory's call. "
            "Serve the agent itself."
        )
    if not isinstance(graph, Pregel):
        raise TypeError(f"Expected a LangGraph graph or a factory of one, not {type(graph).__name__}.")
    return graph

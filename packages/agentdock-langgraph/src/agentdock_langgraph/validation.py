"""Keeps a thread usable when its state doesn't fit the graph's pydantic model or dataclass.

LangGraph builds the model only once the state is stored. It builds it again for every read, update and run
from that checkpoint, so all of them would fail for good.
"""

import copy
from collections.abc import Iterable

from langchain_core.runnables import RunnableConfig
from langgraph.constants import END

from agentdock_checkpoint import CheckpointError
from agentdock_server import Json

from .factories import Compiled


def validates(graph: Compiled) -> bool:
    """Whether any node takes its state as a model."""
    return any(node.mapper for node in graph.nodes.values())


def unvalidated(graph: Compiled) -> Compiled:
    """The graph, to read any checkpoint with. Its nodes must not run."""
    if validates(graph):
        graph = copy.copy(graph)
        graph.nodes = {name: node.copy({"mapper": None}) for name, node in graph.nodes.items()}
    return graph


def validate(graph: Compiled, values: Json, nodes: Iterable[str]) -> None:
    """Raises what building those nodes' models from the values would."""
    for node in filter(None, map(graph.nodes.get, nodes)):
        # A managed value, such as the steps that remain, exists only in a run.
        if node.mapper and all(name in graph.stream_channels_list for name in node.channels):
            node.mapper({name: values[name] for name in node.channels if name in values})


async def retract_if_invalid(graph: Compiled, config: RunnableConfig) -> Exception | None:
    """If the next nodes can't take that checkpoint, makes the one before it the latest, and says why."""
    try:
        # Unlike the state, history leaves out pending writes, which may fail for reasons of their own.
        async for _ in graph.aget_state_history(config, limit=1):
            pass
    except CheckpointError:
        raise
    except Exception as error:
        lenient = unvalidated(graph)
        if parent := (await lenient.aget_state(config)).parent_config:
            await lenient.aupdate_state({**config, "configurable": parent["configurable"]}, None, "__copy__")
        else:
            await lenient.aupdate_state(config, None, END)
        return error
    return None

"""Presents LangGraph graphs and Agentdock agents to agentdock-server."""

from .agent import langgraph_agent
from .agents import agentdock_graph
from .resolver import langgraph_resolver
from .saving import langgraph_saver
from .store import StoreBridge, semantic_index

__all__ = [
    "StoreBridge",
    "agentdock_graph",
    "langgraph_agent",
    "langgraph_resolver",
    "langgraph_saver",
    "semantic_index",
]

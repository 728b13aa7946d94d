"""Presents LangGraph graphs and Agentdock agents to agentdock-server."""

from .agent import langgraph_agent
from .resolver import langgraph_resolver

__all__ = ["langgraph_agent", "langgraph_resolver"]

"""Joins Agentdock to the rest of LangGraph. No other module shows a LangChain or LangGraph type."""

from .graph_tools import graph_tool
from .langchain_tools import from_langchain_tool
from .node import RunFailedError, as_node

__all__ = ["RunFailedError", "as_node", "from_langchain_tool", "graph_tool"]

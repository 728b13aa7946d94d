"""An Agentdock agent as a graph with `messages`."""

from .graph import agentdock_graph

__all__ = ["agentdock_graph"]

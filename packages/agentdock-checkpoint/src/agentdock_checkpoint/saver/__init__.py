"""A checkpointer for any LangGraph graph, written once for every adapter."""

try:
    import langgraph.checkpoint.base  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        "The LangGraph saver needs an extra. Install agentdock-checkpoint[langgraph] from the same path, "
        "wheel folder or git URL as this package."
    ) from error

from .langgraph_format import langgraph_serializer
from .saver import CheckpointSaver

__all__ = ["CheckpointSaver", "langgraph_serializer"]

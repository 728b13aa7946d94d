"""MongoDB storage for Agentdock."""

from .adapter import MongoDBCheckpoint

__all__ = ["MongoDBCheckpoint"]

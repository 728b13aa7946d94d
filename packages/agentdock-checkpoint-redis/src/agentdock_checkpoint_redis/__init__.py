"""Redis storage for Agentdock."""

from .adapter import RedisCheckpoint

__all__ = ["RedisCheckpoint"]

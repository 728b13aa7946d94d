"""SQLite storage for Agentdock."""

from .adapter import SqliteCheckpoint

__all__ = ["SqliteCheckpoint"]

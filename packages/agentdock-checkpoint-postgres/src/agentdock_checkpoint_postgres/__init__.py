"""PostgreSQL storage for Agentdock."""

from .adapter import PostgresCheckpoint

__all__ = ["PostgresCheckpoint"]

"""Agentdock's storage contract, and the adapter that keeps data in memory."""

from .adapter import CheckpointAdapter
from .documents import MAX_BYTES, Acquisition, Content, Cursor, Document, Lease, make_key, time_key
from .errors import CheckpointError, CheckpointUnavailableError
from .memory import MemoryCheckpoint
from .store import Store

__all__ = [
    "MAX_BYTES",
    "Acquisition",
    "CheckpointAdapter",
    "CheckpointError",
    "CheckpointUnavailableError",
    "Content",
    "Cursor",
    "Document",
    "Lease",
    "MemoryCheckpoint",
    "Store",
    "make_key",
    "time_key",
]

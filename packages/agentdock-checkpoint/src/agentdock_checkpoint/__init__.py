"""Agentdock's storage contract, and the adapter that keeps data in memory."""

from .adapter import CheckpointAdapter
from .documents import MAX_BYTES, Acquisition, Content, Cursor, Document, Lease, Selection, make_key, time_key
from .errors import CheckpointError, CheckpointUnavailableError, check_durability, check_schema_version
from .memory import MemoryCheckpoint
from .primitives import Primitives
from .store import Store
from .urls import open_checkpoint, take_url_flag, take_url_option
from .watched import Watched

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
    "Primitives",
    "Selection",
    "Store",
    "Watched",
    "check_durability",
    "check_schema_version",
    "make_key",
    "open_checkpoint",
    "take_url_flag",
    "take_url_option",
    "time_key",
]

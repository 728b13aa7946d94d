"""How Agentdock's processes share work through the database. Its own packages use this; it may change."""

from ..timeouts import Timeout
from .agenda import Agenda, due
from .calling import call, in_thread
from .flags import Flags
from .leases import HeldLease, LeaseLostError, Leases
from .queues import RunQueue, Work, WorkQueue
from .records import Codec, Records, Versioned, add_format, split_format
from .tasks import Tasks, pause, run_all
from .watching import Watcher

__all__ = [
    "Agenda",
    "Codec",
    "Flags",
    "HeldLease",
    "LeaseLostError",
    "Leases",
    "Records",
    "RunQueue",
    "Tasks",
    "Timeout",
    "Versioned",
    "Watcher",
    "Work",
    "WorkQueue",
    "add_format",
    "call",
    "due",
    "in_thread",
    "pause",
    "run_all",
    "split_format",
]

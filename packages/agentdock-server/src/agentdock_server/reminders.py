"""When to look at a thread's time to live. A run costs no write to postpone that."""

from collections.abc import Sequence

from agentdock_checkpoint import Store, time_key

from .records import Record, Records
from .threads import Thread

REMINDERS = "all"
"""The tag that they all have."""


class Reminder(Record, frozen=True):
    """A thread doesn't expire before `at`."""

    thread_id: str
    at: float

    @property
    def key(self) -> str:
        return f"{self.thread_id}/{self.sort}"

    @property
    def tags(self) -> Sequence[str]:
        return (REMINDERS,)

    @property
    def sort(self) -> str:
        return time_key(self.at)


def expires_at(thread: Thread) -> float | None:
    return thread.updated_at.timestamp() + thread.ttl.ttl * 60 if thread.ttl else None


class Reminders(Records[Reminder]):
    """All reminders."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, "server_reminders", Reminder)

    async def schedule(self, thread: Thread) -> None:
        """Call it before storing a thread with a new `ttl`. A reminder too many is harmless."""
        if at := expires_at(thread):
            await self.save(Reminder(thread_id=thread.thread_id, at=at))

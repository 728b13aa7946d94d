"""Threads' time to live. A reminder says when to look, so a run costs no write to postpone it."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from agentdock_checkpoint import time_key

from .errors import ApiError
from .records import Record, Records
from .tasks import logger
from .threads import Thread

if TYPE_CHECKING:
    from .server import Server

_ALL = "all"


class Reminder(Record, frozen=True):
    """A thread doesn't expire before `at`."""

    thread_id: str
    at: float

    @property
    def key(self) -> str:
        return f"{self.thread_id}/{self.sort}"

    @property
    def tags(self) -> Sequence[str]:
        return (_ALL,)

    @property
    def sort(self) -> str:
        return time_key(self.at)


def expires_at(thread: Thread) -> float | None:
    return thread.updated_at.timestamp() + thread.ttl.ttl * 60 if thread.ttl else None


class Expiry:
    """Deletes or prunes idle threads, and reclaims the space of expired events."""

    def __init__(self, server: "Server") -> None:
        self._server = server
        self._reminders = Records(server.checkpoint.store, "server_reminders", Reminder)

    async def schedule(self, thread: Thread) -> None:
        """Call it before storing a thread with a new `ttl`. A reminder too many is harmless."""
        if at := expires_at(thread):
            await self._reminders.save(Reminder(thread_id=thread.thread_id, at=at))

    async def sweep(self) -> None:
        started = time.time()
        async for reminder in self._reminders.scan(_ALL, skip_newer=True):
            if reminder.at > started:
                break
            try:
                thread = await self._server.threads.get(reminder.thread_id)
                if not thread or await self._attend(thread, reminder):
                    await self._reminders.delete(reminder.key)
            except Exception:
                logger.exception("Thread %s couldn't be expired.", reminder.thread_id)
        await self._server.checkpoint.store.purge()

    async def _attend(self, thread: Thread, reminder: Reminder) -> bool:
        """Whether the reminder is done with."""
        server, at = self._server, expires_at(thread)
        if thread.ttl is None or at is None or thread.deleted:
            return True
        if at > time.time():
            await self.schedule(thread)
            return True
        if thread.line or thread.held:
            return False
        if thread.ttl.strategy == "delete":
            # Only as it was read: a run that has just come keeps the thread.
            marked = await server.threads.save(thread.but(deleted=True))
            return marked is not None and await server.editor.erase(marked)
        try:
            await server.editor.prune(thread, None)
        except ApiError as refusal:
            logger.warning("Thread %s wasn't pruned: %s", thread.thread_id, refusal.detail)
        # From the stored time, so that every process that gets here writes the same reminder.
        period = thread.ttl.ttl * 60
        later = at + period * (1 + (time.time() - at) // period)
        await self._reminders.save(reminder.but(at=later, revision=None))
        return True

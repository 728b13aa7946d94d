"""Threads' time to live."""

import time

from .editor import Editor
from .engine.erasing import erase_thread
from .engine.services import Services
from .errors import ApiError, logger
from .reminders import REMINDERS, Reminder, expires_at
from .threads import Thread


class Expiry:
    """Deletes or prunes idle threads, and reclaims the space of expired events."""

    def __init__(self, services: Services, editor: Editor) -> None:
        self._services = services
        self._reminders = services.reminders
        self._editor = editor

    async def sweep(self) -> None:
        async for reminder in self._reminders.scan(REMINDERS, until=time.time(), skip_newer=True):
            try:
                thread = await self._services.threads.get(reminder.thread_id)
                if not thread or await self._expire(thread, reminder):
                    await self._reminders.delete(reminder.key)
            except Exception:
                logger.exception("Thread %s couldn't be expired.", reminder.thread_id)
        await self._services.checkpoint.store.purge()

    async def _expire(self, thread: Thread, reminder: Reminder) -> bool:
        """Whether the reminder is done with."""
        services, at = self._services, expires_at(thread)
        if thread.ttl is None or at is None or thread.deleted:
            return True
        if at > time.time():
            await self._reminders.schedule(thread)
            return True
        if thread.line or thread.held:
            return False
        if thread.ttl.strategy == "delete":
            # Only as it was read: a run that has just come keeps the thread.
            marked = await services.threads.save(thread.but(deleted=True))
            return marked is not None and await erase_thread(services, marked)
        try:
            await self._editor.prune(thread, None)
        except ApiError as refusal:
            logger.warning("Thread %s wasn't pruned: %s", thread.thread_id, refusal.detail)
        # From the stored time, so that every process that gets here writes the same reminder.
        period = thread.ttl.ttl * 60
        later = at + period * (1 + (time.time() - at) // period)
        await self._reminders.save(reminder.but(at=later, revision=None))
        return True

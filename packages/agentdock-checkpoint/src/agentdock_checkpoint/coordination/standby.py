"""A thread that renews leases when the event loop doesn't.

The loop may be blocked, or its renewal may be waiting for a connection that the application's queries have.
A process that is frozen or dead takes this thread with it, and so still loses its leases.
"""

import asyncio
import logging
import sys
import threading
import traceback
from collections.abc import Callable

from ..documents import Lease
from ..store import Store

logger = logging.getLogger("agentdock")

_LOOP_FILES = (asyncio.events.__file__, asyncio.runners.__file__)


class Standby(threading.Thread):
    """Runs for as long as `renewing`, the loop's own task for this, and uses no connection until needed."""

    def __init__(
        self,
        store: Store,
        renewing: asyncio.Task[None],
        *,
        ttl: float,
        max_stall: float,
        overdue: Callable[[], list[Lease]],
    ) -> None:
        super().__init__(name="agentdock-leases", daemon=True)
        self.renewing = renewing
        self._store, self._ttl, self._max_stall, self._overdue = store, ttl, max_stall, overdue
        self._loop, self._loop_thread = renewing.get_loop(), threading.get_ident()
        self._ended = threading.Event()
        self._answered = True
        renewing.add_done_callback(lambda _: self._ended.set())

    def run(self) -> None:
        interval, noteworthy = min(self._ttl / 10, 1), min(max(self._ttl / 3, 1), 5)
        asked_at = renewed_at = warned_at = -float("inf")
        while not self._ended.wait(interval) and not self._loop.is_closed():
            now = self._loop.time()
            if not self._loop.is_running():
                continue
            if self._answered:
                asked_at = now
                self._ask()
            elif now - asked_at > self._max_stall:
                if warned_at < asked_at + self._max_stall:
                    warned_at = now
                    self._report(logging.ERROR, now - asked_at, "This process gives up its leases.")
                continue
            elif now - asked_at >= noteworthy and warned_at < asked_at:
                warned_at = now
                self._report(logging.WARNING, now - asked_at, "Every run in this process is waiting.")
            if now - renewed_at >= self._ttl / 3 and (leases := self._overdue()) and self._renew(leases):
                renewed_at = now

    def _ask(self) -> None:
        self._answered = False
        try:
            self._loop.call_soon_threadsafe(setattr, self, "_answered", True)
        except RuntimeError:  # The loop has just closed.
            self._ended.set()

    def _renew(self, leases: list[Lease]) -> bool:
        try:
            asyncio.run(self._store.renew_separately(leases, self._ttl))
        except Exception:
            # An outage is reported by the loop's own renewal.
            logger.debug("Leases could not be renewed on a separate connection.", exc_info=True)
            return False
        return True

    def _report(self, level: int, seconds: float, consequence: str) -> None:
        stack = traceback.extract_stack(sys._current_frames().get(self._loop_thread))
        # What lies below the loop only started the program.
        below = [n for n, frame in enumerate(stack) if frame.filename in _LOOP_FILES]
        lines = traceback.format_list(stack[max(below, default=-1) + 1 :])
        logger.log(
            level,
            "The event loop has been blocked for %.0f s. %s Move this code to a sync function or thread:\n%s",
            seconds,
            consequence,
            "".join(lines).rstrip(),
        )

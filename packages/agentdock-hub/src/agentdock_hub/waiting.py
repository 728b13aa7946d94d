"""Requests that wait for a record to change."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from agentdock_checkpoint import Store
from agentdock_checkpoint.coordination import Tasks, Watcher

INTERVAL = 0.5
"""Seconds in which a request learns of another process's write."""


class Waiting(Watcher):
    """A watcher whose long polls all end when the hub stops."""

    def __init__(self, store: Store, tasks: Tasks) -> None:
        super().__init__(store, tasks, interval=INTERVAL)
        self.draining = False

    def drain(self) -> None:
        self.draining = True
        self.announce_all()

    def countdown(self, seconds: float) -> Callable[[], float]:
        """A function that gives the seconds that a long poll has left."""
        end = time.monotonic() + seconds
        return lambda: 0 if self.draining else max(end - time.monotonic(), 0)


async def pause(changed: asyncio.Event, seconds: float | None = None) -> None:
    """Wait until it is time to read again."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await changed.wait()
    changed.clear()

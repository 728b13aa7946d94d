"""How waiting work gets to a process that does it."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeAlias

Work: TypeAlias = Callable[[str], Awaitable[None]]
"""Does the work that waits under this key, if there is any that no process holds."""


class RunQueue(Protocol):
    """Carries the keys of threads or sessions that have a run to do.

    Order, delays, cancels and retries are in the database, so a job may be doubled or lost.
    """

    async def submit(self, key: str, /) -> None:
        """Have some process call `work(key)`. It is called again while the run waits."""

    def serve(self, work: Work, /) -> AbstractAsyncContextManager[object]:
        """Entered before the first `submit`. A process that only submits doesn't call `work`."""


class WorkQueue(RunQueue, Protocol):
    """A queue that a server and several agents can share, each on a channel of its own."""

    def channel(self, name: str, *, concurrency: int) -> "WorkQueue":
        """A separate line of jobs in this queue, under any name.

        Its workers do at most `concurrency` jobs at once, or the queue's own limit if that is smaller.
        """

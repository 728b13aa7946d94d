"""Holding a session's lease, and keeping every held lease alive."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context

from agentdock_checkpoint import Acquisition, CheckpointError, Document, Lease, Store
from agentdock_contracts import RunOrphanedError

from ..concurrency import Tasks
from .catalog import SESSIONS

logger = logging.getLogger("agentdock")

ADMISSION_PATIENCE = 2.0
"""Seconds to wait for a holder that runs nothing yet, and may be about to refuse its own caller."""
RETRY_INTERVAL = 0.02


class Hold:
    """A lease that this process holds."""

    def __init__(self, keeper: "LeaseKeeper", lease: Lease, acquired: Acquisition, asked_at: float) -> None:
        self.lease = lease
        self.document = acquired.document
        """The session as it was when the lease was granted."""
        self.on_lost: Callable[[], object] | None = None
        self.safe_until = asked_at + keeper.ttl
        self._keeper = keeper
        self._clock_offset = acquired.now - time.monotonic()

    def now(self) -> float:
        """The database's time, carried forward by a clock that never steps."""
        return time.monotonic() + self._clock_offset

    async def confirm(self, *, always: bool = False) -> None:
        """Call it before a write that the lease doesn't fence. It asks only if the lease may have lapsed."""
        if (always or time.monotonic() > self.safe_until) and not await self._keeper.renew([self]):
            raise taken_over()

    def forget(self) -> None:
        """Stop renewing."""
        self.on_lost = None
        self._keeper.holds.pop(self.lease, None)

    def lose(self) -> None:
        """The lease is gone, or of no more use."""
        self.safe_until, on_lost = 0, self.on_lost
        self.forget()
        if on_lost:
            on_lost()

    async def release(self) -> None:
        self.forget()
        store = self._keeper.store
        # If this fails the lease lapses, and the caller has a better error to raise.
        with suppress(CheckpointError):
            if self.document.length or not await store.delete(
                SESSIONS, self.lease.key, expected=self.document.version, lease=self.lease
            ):
                await store.release(self.lease)


class LeaseKeeper:
    """Renews all of an agent's leases in one batch, in a task that waits for no tool."""

    def __init__(self, store: Store, tasks: Tasks, ttl: float) -> None:
        self.store = store
        self.ttl = ttl
        self.holds: dict[Lease, Hold] = {}
        self._tasks = tasks
        self._renewing: asyncio.Task[None] | None = None

    async def acquire(self, key: str) -> Hold | Document:
        """The hold, or the session's document if someone else has it."""
        asked_at = time.monotonic()
        lease, acquired = await self.store.acquire(SESSIONS, key, self.ttl)
        if not acquired.granted:
            return acquired.document
        hold = self.holds[lease] = Hold(self, lease, acquired, asked_at)
        if self._renewing is None or self._renewing.done():
            self._renewing = self._tasks.spawn(self._keep_renewing(), context=Context())
        return hold

    async def renew(self, holds: list[Hold]) -> set[Lease]:
        asked_at = time.monotonic()
        kept = set(await self.store.renew([hold.lease for hold in holds], self.ttl))
        for hold in holds:
            if hold.lease in kept:
                hold.safe_until = asked_at + self.ttl
            else:
                hold.lose()
        return kept

    async def _keep_renewing(self) -> None:
        while self.holds:
            await asyncio.sleep(self.ttl / 3)
            try:
                if self.holds:
                    await self.renew(list(self.holds.values()))
            except CheckpointError as error:
                logger.warning("Leases could not be renewed: %s", error)


def taken_over() -> RunOrphanedError:
    return RunOrphanedError(
        "The run's lease lapsed, and the session was taken over or deleted. This process wrote nothing more.",
        code="run_lease_lost",
    )

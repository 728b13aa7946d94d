"""Holding leases, and keeping them alive."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from secrets import token_urlsafe

from ..documents import Acquisition, Document, Lease
from ..errors import CheckpointError
from ..store import Store
from .standby import Standby
from .tasks import Tasks

logger = logging.getLogger("agentdock")


class LeaseLostError(Exception):
    """Another process took the lease, or its document was deleted."""


class HeldLease:
    """A lease that this process holds. It is renewed until it is released, forgotten or lost."""

    __slots__ = ("_clock_offset", "_leases", "_renewed_at", "document", "failure", "lease", "lost", "on_lost")

    def __init__(self, leases: "Leases", lease: Lease, acquired: Acquisition, asked_at: float) -> None:
        self.lease = lease
        self.document = acquired.document
        """The document as it was when the lease was granted."""
        self.lost = False
        self.failure: Exception | None = None
        """What made the holder give the lease up, if nobody took it."""
        self.on_lost: Callable[[], object] | None = None
        self._leases = leases
        self._renewed_at = asked_at
        self._clock_offset = acquired.now - time.monotonic()

    def now(self) -> float:
        """The database's time, carried forward by a clock that never steps."""
        return time.monotonic() + self._clock_offset

    async def confirm(self, *, always: bool = False) -> None:
        """Raise if the lease is lost. Call it before a write that the lease doesn't fence.

        Unless `always`, it asks the database only if less than a third of the lease's time is left.
        """
        if not self.lost and (always or time.monotonic() - self._renewed_at > self._leases.ttl * 2 / 3):
            await self._leases.renew([self])
        if self.lost:
            raise self._leases.lost_error()

    def forget(self) -> None:
        """Stop renewing, with no write: the lease lapses, unless an append has released it."""
        self.on_lost = None
        self._leases.held.discard(self)

    def lose(self) -> None:
        """Note that the lease is gone or of no more use, and call `on_lost`."""
        self.lost, on_lost = True, self.on_lost
        self.forget()
        if on_lost:
            on_lost()

    async def release(self) -> None:
        """End the lease, so that another process needn't wait for it to lapse."""
        self.forget()
        await self._leases.store.release(self.lease)


class Leases:
    """Takes leases of `ttl` seconds. One task renews them in one batch, and runs only while any is held.

    If that task is late, a thread renews them. It gives up on a loop that is blocked for `max_stall` seconds.
    """

    def __init__(
        self,
        store: Store,
        tasks: Tasks,
        *,
        ttl: float,
        lost_error: Callable[[], Exception] = LeaseLostError,
        max_stall: float = 300,
    ) -> None:
        self.store = store
        self.ttl = ttl
        self.lost_error = lost_error
        """Makes the error that `HeldLease.confirm` raises."""
        self.held: set[HeldLease] = set()
        self._tasks, self._max_stall = tasks, max_stall
        self._asked: dict[str, tuple[str, str, float]] = {}
        """Requests by token. One may be granted just as the loop blocks, and then needs renewing too."""
        self._standby: Standby | None = None

    async def acquire(self, collection: str, key: str) -> HeldLease | Document:
        """The lease, or the document if someone else holds its lease."""
        token, asked_at = token_urlsafe(12), time.monotonic()
        self._start_renewing()
        self._asked[token] = collection, key, asked_at
        try:
            lease, acquired = await self.store.acquire(collection, key, self.ttl, token=token)
        finally:
            del self._asked[token]
        if not acquired.granted:
            return acquired.document
        self.held.add(held := HeldLease(self, lease, acquired, asked_at))
        return held

    async def renew(self, leases: Sequence[HeldLease]) -> None:
        """Renew these now. One that has lapsed goes on, unless someone has taken it."""
        asked_at = time.monotonic()
        kept = set(await self.store.renew([held.lease for held in leases], self.ttl))
        for held in leases:
            if held.lease in kept:
                held._renewed_at = asked_at
            else:
                held.lose()

    def _start_renewing(self) -> None:
        renewing = self._tasks.once(self, self._keep_renewing)
        if self._standby is None or self._standby.renewing is not renewing:
            self._standby = Standby(
                self.store, renewing, ttl=self.ttl, max_stall=self._max_stall, overdue=self._overdue
            )
            self._standby.start()

    def _overdue(self) -> list[Lease]:
        """Every lease, if the renewal of any is late. Another thread calls this, so it reads copies."""
        times = {
            Lease(collection=collection, key=key, token=token): asked_at
            for token, (collection, key, asked_at) in self._asked.copy().items()
        }
        times.update((held.lease, held._renewed_at) for held in self.held.copy())
        return list(times) if times and time.monotonic() - min(times.values()) > self.ttl * 0.4 else []

    async def _keep_renewing(self) -> None:
        # A driver may swallow a cancellation, and the leases of a closed agent must not be renewed for ever.
        while (task := asyncio.current_task()) and not task.cancelling():
            await asyncio.sleep(self.ttl / 3)
            try:
                await self.renew(list(self.held))
            except CheckpointError as error:
                logger.warning("Leases could not be renewed: %s", error)
            except Exception:
                logger.exception("The holder of a lost lease failed when it was told.")
            if not (self.held or self._asked):
                return

"""The right to work on a run, which is the lease on its event log."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from agentdock_checkpoint import Lease, Store

from .log import EVENTS


class ClaimLostError(Exception):
    """The run is no longer this process's to work on."""


@dataclass(slots=True, kw_only=True, eq=False)
class Claim:
    """A lease that this process holds."""

    run_id: str
    lease: Lease
    position: int
    """The length of the log."""
    sure_until: float
    """On the monotonic clock. Until then the lease can't have lapsed."""
    lost: bool = False
    on_lost: Callable[[], object] = lambda: None
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)

    def lose(self) -> None:
        self.lost = True
        self.on_lost()


class Claims:
    """Takes leases, and renews them all in one batch."""

    def __init__(self, store: Store, ttl: float) -> None:
        self._store = store
        self._ttl = ttl
        self._held: set[Claim] = set()

    async def take(self, run_id: str) -> Claim | None:
        sure_until = time.monotonic() + self._ttl
        lease, acquired = await self._store.acquire(EVENTS, run_id, self._ttl)
        if not acquired.granted:
            return None
        claim = Claim(run_id=run_id, lease=lease, position=acquired.document.length, sure_until=sure_until)
        self._held.add(claim)
        return claim

    def forget(self, claim: Claim) -> None:
        """Let the lease lapse, which costs no write."""
        self._held.discard(claim)

    async def release(self, claim: Claim) -> None:
        self.forget(claim)
        await self._store.release(claim.lease)

    async def confirm(self, claim: Claim) -> None:
        """Raises if the run may be another process's by now, as after this one was frozen."""
        if not claim.lost and time.monotonic() > claim.sure_until - self._ttl / 3:
            await self._renew([claim])
        if claim.lost:
            raise ClaimLostError

    async def renew(self) -> None:
        await self._renew(list(self._held))

    async def _renew(self, claims: list[Claim]) -> None:
        sure_until = time.monotonic() + self._ttl
        kept = set(await self._store.renew([claim.lease for claim in claims], self._ttl))
        for claim in claims:
            if claim.lease in kept:
                claim.sure_until = sure_until
            else:
                self.forget(claim)
                claim.lose()

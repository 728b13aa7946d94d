"""The right to work on a run, which is the lease on its event log."""

import asyncio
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
        lease, acquired = await self._store.acquire(EVENTS, run_id, self._ttl)
        if not acquired.granted:
            return None
        claim = Claim(run_id=run_id, lease=lease, position=acquired.document.length)
        self._held.add(claim)
        return claim

    def forget(self, claim: Claim) -> None:
        """Let the lease lapse, which costs no write."""
        self._held.discard(claim)

    async def release(self, claim: Claim) -> None:
        self.forget(claim)
        await self._store.release(claim.lease)

    async def renew(self) -> None:
        claims = list(self._held)
        kept = set(await self._store.renew([claim.lease for claim in claims], self._ttl))
        for claim in claims:
            if claim.lease not in kept:
                self.forget(claim)
                claim.lose()

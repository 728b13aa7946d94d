"""What all of an agent's runs share: the store, leases, caches and tasks."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import Context
from weakref import WeakValueDictionary

from agentdock_checkpoint import CheckpointAdapter, CheckpointError, Document
from agentdock_contracts import AgentClosedError

from .concurrency import Tasks, Turnstile
from .runs.graph import Graph
from .runs.phase import Phase
from .sessions.cache import SessionCache
from .sessions.catalog import Address, Listing, head_of
from .sessions.deletion import sweep
from .sessions.held import HeldSession
from .sessions.leases import LeaseKeeper
from .sessions.poller import Poller

logger = logging.getLogger("agentdock")

_SHUTDOWN_PATIENCE = 3.0
"""Seconds that cancelled runs get to store their end."""


class Runtime:
    def __init__(self, checkpoint: CheckpointAdapter, lease_ttl: float) -> None:
        self.store = checkpoint.store
        self.session_ttl = checkpoint.session_ttl
        self.tasks = Tasks()
        self.turnstile = Turnstile(2)
        self.leases = LeaseKeeper(self.store, self.tasks, lease_ttl)
        self.poller = Poller(self.store, self.tasks)
        self.cache = SessionCache(self.store)
        self.graph = Graph(checkpoint.saver)
        self.phases: dict[str, list[Phase]] = {}
        """By run key, from the call that asked for them."""
        self.live: dict[str, Phase] = {}
        """By session key, those that hold their session."""
        self.queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.cut_off: list[str] = []
        """Ids of runs whose end a shutdown kept from being stored."""
        self._shut_down = False
        self._next_sweep = 0.0

    @asynccontextmanager
    async def holding(self, address: Address) -> AsyncIterator[HeldSession | Document]:
        """The session with its lease, or its bare document if someone else has the lease."""
        hold = await self.leases.acquire(address.key)
        if isinstance(hold, Document):
            yield hold
            return
        held = None
        try:
            head = head_of(hold.document)
            held = HeldSession(
                address=address, hold=hold, head=head, state=await self.cache.take(hold.document, head)
            )
            yield held
        finally:
            if held and held.head and not held.written:
                self.cache.put(address.key, held.state)
            if not (held and held.kept):
                await hold.release()

    def enlist(self, phase: Phase) -> None:
        self.ensure_connected()
        self.phases.setdefault(phase.order.run_key, []).append(phase)
        if self.session_ttl and time.monotonic() > self._next_sweep:
            self._next_sweep = math.inf
            self.tasks.spawn(self._sweep(min(self.session_ttl, 60)), context=Context())

    def discharge(self, phase: Phase) -> None:
        order = phase.order
        self.phases[order.run_key].remove(phase)
        if not self.phases[order.run_key]:
            del self.phases[order.run_key]
        if self.live.get(order.address.key) is phase:
            del self.live[order.address.key]

    def live_phase(self, listing: Listing) -> Phase | None:
        """The phase in which this process is running that run."""
        phase = self.live.get(listing.address.key)
        if phase is None or phase.writer.feed.closed:
            return None
        own = phase.writer.listing
        return phase if (own.incarnation, own.position) == (listing.incarnation, listing.position) else None

    def unfinished(self) -> list[Phase]:
        return [phase for phases in self.phases.values() for phase in phases]

    def ensure_connected(self) -> None:
        if self._shut_down:
            raise AgentClosedError("The agent is closed.")

    async def shut_down(self, grace_period: float) -> None:
        reason = "The agent was closed."
        for phase in self.unfinished():
            if phase.queued:
                phase.halt(reason)
        await self._drain(grace_period)
        for phase in self.unfinished():
            phase.halt(reason)
        await self._drain(_SHUTDOWN_PATIENCE)
        self._shut_down = True
        self.poller.fail_followers(AgentClosedError("The agent is closed."))
        await self.tasks.cancel(patience=0.5)

    async def _drain(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                while phases := self.unfinished():
                    for phase in phases:
                        await phase.done.wait()
        except TimeoutError:
            return

    async def _sweep(self, interval: float) -> None:
        began = time.monotonic()
        try:
            await sweep(self)
        except CheckpointError as error:
            logger.warning("Expired sessions could not be swept: %s", error)
        finally:
            # A sweep of a large store takes seconds, so it gets a fiftieth of the time at most.
            self._next_sweep = began + max(interval, (time.monotonic() - began) * 50)

"""What all of an agent's runs share: the store, leases, caches and tasks."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from agentdock_checkpoint import CheckpointAdapter, CheckpointError, Document
from agentdock_contracts import AgentClosedError, AgentDockError

from .concurrency import Tasks, Turnstile
from .runs.graph import Graph
from .runs.phase import Phase
from .runs.ticket import Ticket
from .sessions.cache import SessionCache
from .sessions.catalog import Address, Listing, head_of
from .sessions.deletion import sweep
from .sessions.held import HeldSession
from .sessions.leases import LeaseKeeper
from .sessions.poller import Poller

logger = logging.getLogger("agentdock")

_T = TypeVar("_T")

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
        self.tickets: dict[str, list[Ticket]] = {}
        """By run key."""
        self.live: dict[str, Phase] = {}
        """By session key, the phases that hold their session."""
        self.queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.cut_off: list[str] = []
        """Ids of runs whose end a shutdown kept from being stored."""
        self.closing = False
        self._chores = Tasks()
        self._shut_down = False
        self._next_sweep = 0.0
        self._loop: asyncio.AbstractEventLoop | None = None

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

    def enlist(self, ticket: Ticket) -> None:
        # A run that is finishing within the grace period may still start children.
        if self._shut_down or (self.closing and not ticket.order.parent):
            raise AgentClosedError("The agent is closed.")
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._move_to(loop)
        self.tickets.setdefault(ticket.order.run_key, []).append(ticket)
        if self.session_ttl and time.monotonic() > self._next_sweep:
            self._next_sweep = math.inf
            self.tasks.spawn(self._sweep(min(self.session_ttl, 60)), context=Context())

    def discharge(self, ticket: Ticket) -> None:
        order = ticket.order
        self.tickets[order.run_key].remove(ticket)
        if not self.tickets[order.run_key]:
            del self.tickets[order.run_key]
        if (live := self.live.get(order.address.key)) and live.ticket is ticket:
            del self.live[order.address.key]

    async def see_through(self, chore: Coroutine[Any, Any, _T]) -> _T:
        """Do work that must not be left half done, even if its caller is cancelled."""
        task = self._chores.spawn(chore)
        await asyncio.wait([task])
        if task.cancelled():
            raise AgentClosedError("The agent was closed before this was done.")
        return task.result()

    def live_phase(self, listing: Listing) -> Phase | None:
        """The phase in which this process is running that run."""
        phase = self.live.get(listing.address.key)
        if phase is None or phase.writer.feed.closed:
            return None
        own = phase.writer.listing
        return phase if (own.incarnation, own.position) == (listing.incarnation, listing.position) else None

    def unfinished(self) -> list[Ticket]:
        return [ticket for tickets in self.tickets.values() for ticket in tickets]

    def refuse_if_shut_down(self) -> None:
        if self._shut_down:
            raise AgentClosedError("The agent is closed.")

    async def shut_down(self, grace_period: float) -> None:
        reason = "The agent was closed."
        for ticket in self.unfinished():
            if ticket.queued:
                ticket.halt(reason)
        await self._drain(grace_period)
        for ticket in self.unfinished():
            ticket.halt(reason)
        await self._drain(_SHUTDOWN_PATIENCE)
        self._shut_down = True
        self.poller.fail_followers(AgentClosedError("The agent is closed."))
        await self._chores.cancel(patience=0.5)
        await self.tasks.cancel(patience=0.5)

    def _move_to(self, loop: asyncio.AbstractEventLoop) -> None:
        """Leases are renewed by one task, which would end with its loop while the other's runs went on."""
        if self.tickets and self._loop and not self._loop.is_closed():
            raise AgentDockError(
                "This agent has a run in progress on another event loop. To share an agent among threads, "
                "wrap it in BlockingAgentDock."
            )
        self._loop = loop

    async def _drain(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while tickets := self.unfinished():
                    for ticket in tickets:
                        await ticket.done.wait()
                await self._chores.wait()

    async def _sweep(self, interval: float) -> None:
        began = time.monotonic()
        try:
            await sweep(self)
        except CheckpointError as error:
            logger.warning("Expired sessions could not be swept: %s", error)
        finally:
            # A sweep of a large store takes seconds, so it gets a fiftieth of the time at most.
            self._next_sweep = began + max(interval, (time.monotonic() - began) * 50)

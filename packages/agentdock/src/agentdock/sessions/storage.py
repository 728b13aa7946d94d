"""An agent's connection to its sessions: the store, leases, the cache, and word from other processes."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from contextvars import copy_context
from typing import Any, TypeVar

from agentdock_checkpoint import CheckpointAdapter, Document
from agentdock_checkpoint.coordination import Flags, Leases, Tasks, Watcher
from agentdock_contracts import AgentClosedError

from ..journal.shared_reads import SharedReads
from .cache import SessionCache
from .catalog import SESSIONS, Address, head_of, with_owner
from .lease import SessionLease, release, taken_over
from .lines import Lines

_T = TypeVar("_T")


class SessionStorage:
    def __init__(self, checkpoint: CheckpointAdapter, lease_ttl: float) -> None:
        self.checkpoint = checkpoint
        self.store = checkpoint.store
        self.session_ttl = checkpoint.session_ttl
        self.tasks = Tasks()
        self.changes = Tasks()
        """Stops, deletions and changes to lines that are in progress, which `close` waits for."""
        self.leases = Leases(self.store, self.tasks, ttl=lease_ttl, lost_error=taken_over)
        self.watcher = Watcher(self.store, self.tasks, interval=0.04)
        self.stops = Flags(self.store, self.tasks, "stops", ttl=600, interval=0.25)
        self.cache = SessionCache(self.store)
        self.shared_reads = SharedReads(self.store)
        self.lines = Lines(self.store)
        self.next_sweep = 0.0
        self.indexed: set[str | None] = set()
        """The namespaces whose lists by principal are known to have the sessions of 0.5.0 too."""
        self.closed = False

    @asynccontextmanager
    async def lease(self, address: Address) -> AsyncIterator[SessionLease | Document]:
        """The session with its lease, or its bare document if someone else has the lease."""
        held = await self.leases.acquire(SESSIONS, address.key)
        if isinstance(held, Document):
            yield held
            return
        lease = None
        try:
            if head := head_of(held.document):
                head = await with_owner(self.store, held.document, head)
            state = await self.cache.take(held.document, head)
            lease = SessionLease(address=address, held=held, head=head, state=state)
            yield lease
        finally:
            if lease and lease.head and not lease.written:
                self.cache.put(address.key, lease.state, held.document.body)
            if not (lease and lease.kept):
                await release(self.store, held)

    async def shielded(self, change: Coroutine[Any, Any, _T]) -> _T:
        """Do work that must not be left half done, even if its caller is cancelled."""
        task = self.changes.spawn(change, context=copy_context())
        await asyncio.wait([task])
        if task.cancelled():
            raise AgentClosedError("The agent was closed before this was done.")
        return task.result()

    def refuse_if_closed(self) -> None:
        if self.closed:
            raise AgentClosedError("The agent is closed.")

    async def close(self) -> None:
        self.closed = True
        self.watcher.fail(AgentClosedError("The agent is closed."))
        await self.changes.cancel(timeout=0.5)
        await self.tasks.cancel(timeout=0.5)

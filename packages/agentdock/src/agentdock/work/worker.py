"""Finds the sessions that have work for an agent, in every namespace, and takes turns at them."""

import asyncio
import logging
import math
import time
from collections import deque
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial

from agentdock_checkpoint import CheckpointError, Content, Document, time_key
from agentdock_checkpoint.coordination import Tasks, Versioned, WorkQueue, pause
from agentdock_contracts import AgentClosedError, StorageError

from ..definition import AgentDefinition
from ..runs.run import ActiveRuns
from ..sessions.catalog import SESSIONS, Address, head_of, running_tag
from ..sessions.lines import LINES, Line, later_tag, look_item, ready_order
from ..sessions.signals import deliver_left_signals
from .turns import Turn

logger = logging.getLogger("agentdock")

_POLL = 0.2
"""Seconds between looks at the database, if it sends no word of a change."""
_LEAST_PAUSE = 0.005
_RESUBMIT = 2
"""Seconds after which a line is given to the queue again, since a job may be lost."""
_BATCH = 32
_MAX_BACKOFF = 60


class Worker:
    """It takes one session of each namespace in turn, so that a tenant's backlog delays no other tenant.

    With a `queue`, each job lets the process that gets it take one turn.
    """

    def __init__(
        self, active: ActiveRuns, agent: AgentDefinition, concurrency: int, queue: WorkQueue | None
    ) -> None:
        assert agent.name is not None
        self._active = active
        self._agent = agent
        self._name = agent.name
        self._storage = active.storage
        self._store = active.storage.store
        self._concurrency = concurrency
        self._queue = queue and queue.channel(f"agent:{agent.name}", concurrency=concurrency)
        self._serving = False
        self._loops = Tasks(logger)
        self._turns = 0
        self._claiming: set[str] = set()
        self._next_timers = 0.0
        self._newest_first = True
        self._wake = asyncio.Event()
        self._last_tenant = ""
        self._submitted: dict[str, float] = {}
        self._clock = (0.0, -math.inf)
        """The database's time, and this machine's monotonic time when that was read."""

    def start(self) -> None:
        """It does nothing if the worker is running."""
        if self._concurrency or self._queue:
            self._loops.repeat("taking an agent's work", self._dispatch, seconds=1)
            seconds = min(self._storage.leases.ttl / 3, 5)
            self._loops.repeat("finding what crashes left", self._find_leftovers, seconds=seconds)

    async def stop(self) -> None:
        """Begin no more turns. The runs of those in progress are the agent's to close."""
        await self._loops.cancel(timeout=2)

    async def notify(self, line: Line) -> None:
        """Tell the queue of a line that may have work now. If that fails, a later look does it."""
        if self._queue and self._serving and line.due(line.at):
            self._submitted[line.address.key] = time.monotonic()
            try:
                await self._queue.submit(line.address.key)
            except Exception as error:
                logger.warning("A job couldn't be given to the queue: %s", type(error).__name__)

    async def _dispatch(self) -> None:
        self._wake = asyncio.Event()
        async with AsyncExitStack() as stack:
            stack.enter_context(self._store.watch(LINES, None, self._wake.set))
            if self._queue:
                await stack.enter_async_context(self._queue.serve(self._do_job))
                stack.callback(setattr, self, "_serving", False)
                self._serving = True
            while True:
                try:
                    await self._list_what_fell_due()
                    await (self._feed_queue() if self._queue else self._fill())
                except CheckpointError as error:
                    logger.warning("The work of agent %r could not be read: %s", self._name, error)
                await pause(self._wake, least=_POLL / 4 if self._queue else _LEAST_PAUSE, most=_POLL)

    async def _now(self) -> float:
        then, read_at = self._clock
        if time.monotonic() - read_at > _MAX_BACKOFF:
            self._clock = then, read_at = await self._store.now(), time.monotonic()
        return then + time.monotonic() - read_at

    async def _list_what_fell_due(self) -> None:
        if time.monotonic() < self._next_timers:
            return
        self._next_timers = time.monotonic() + _POLL / 4
        now = await self._now()
        # It takes from each end in turn, so that a tenant whose timers all end at once holds up no later one.
        self._newest_first = not self._newest_first
        documents = await self._store.query(
            LINES, later_tag(self._name), stop=time_key(now), limit=_BATCH * 4, descending=self._newest_first
        )
        for document in documents:
            if line := await self._decoded(document):
                await self._storage.lines.put(document.key, replace(line, at=now), expected=document.version)
        if len(documents) == _BATCH * 4:
            self._wake.set()

    async def _ready(self, wanted: int) -> list[Document]:
        """Up to `wanted` lines: the oldest of each namespace after the last one served, then the next."""
        query = partial(self._store.query, LINES, (), order=ready_order(self._name))
        tenants: dict[str, deque[Document]] = {}
        start, wrapped = self._last_tenant, not self._last_tenant
        while len(tenants) < wanted:
            size = wanted + len(self._claiming)
            page = await query(start=f"{start}~" if start else None, limit=size)
            seen = set(tenants)
            for document in page:
                if (tenant := document.sort[:8]) not in seen and document.key not in self._claiming:
                    tenants.setdefault(tenant, deque()).append(document)
            start = page[-1].sort[:8] if len(page) == size else ""
            if wrapped and (not start or "" < self._last_tenant <= start):
                break
            wrapped = wrapped or not start
        chosen: list[Document] = []
        while len(chosen) < wanted and any(tenants.values()):
            chosen += [documents.popleft() for documents in tenants.values() if documents]
        del chosen[wanted:]
        # With room left, every namespace was served.
        self._last_tenant = chosen[-1].sort[:8] if len(chosen) == wanted else ""
        return chosen

    def _room(self) -> int:
        """Turns outlive their jobs when the queue loses its database, so its own limit isn't enough."""
        return 0 if self._active.closing else self._concurrency - self._turns

    async def _fill(self) -> None:
        if room := self._room():
            for document in await self._ready(min(room, _BATCH)):
                self._begin(document)

    async def _feed_queue(self) -> None:
        recent = time.monotonic() - _RESUBMIT
        self._submitted = {key: at for key, at in self._submitted.items() if at > recent}
        for document in await self._store.query(LINES, (), order=ready_order(self._name), limit=100):
            if document.key not in self._submitted and self._queue:
                self._submitted[document.key] = time.monotonic()
                await self._queue.submit(document.key)

    async def _do_job(self, key: str) -> None:
        # Jobs come in order of arrival, so the line that this one names may not be the next in turn.
        while self._room() and (ready := await self._ready(1)):
            if self._room() and ready[0].key not in self._claiming:
                await asyncio.wait([self._begin(ready[0])])

    def _begin(self, document: Document) -> "asyncio.Task[None]":
        def finished(_: object) -> None:
            self._turns -= 1
            self._wake.set()

        self._turns += 1
        self._claiming.add(document.key)
        task = self._storage.changes.spawn(self._take_turn(document))
        task.add_done_callback(finished)
        return task

    async def _take_turn(self, document: Document) -> None:
        try:
            stored = await self._claim(document)
        finally:
            self._claiming.discard(document.key)
        if stored is None:
            return
        claimed, turn, failures = stored.record, Turn(self._active, self._agent, stored), 0
        try:
            delay = await turn.take()
        except AgentClosedError:
            delay = 0
        except Exception as error:
            failures = claimed.failures + 1
            delay = min(2 ** min(failures, 10) / 4, _MAX_BACKOFF)
            subject = (
                f"Work in session {claimed.address.session_id!r} of namespace {claimed.address.namespace!r}"
            )
            logger.error("%s couldn't begin, and is tried again in %g s. %s", subject, delay, error)
        now = max(await self._now(), claimed.at)

        def give_back(line: Line) -> Line:
            # A run that has ended meanwhile has cleared the claim, and the line is ready now.
            mine = failures or line.not_before == claimed.not_before
            return replace(line, not_before=now + delay if mine else line.not_before, failures=failures)

        if not turn.emptied:
            with suppress(CheckpointError):
                await self._storage.lines.change(claimed.address, give_back, now)
        if turn.run:
            await turn.run.done.wait()

    async def _claim(self, document: Document) -> Versioned[Line] | None:
        """Hide the line from other workers. If this process dies, it falls due again."""
        if self._active.closing or (line := await self._decoded(document)) is None:
            return None
        now = max(await self._now(), line.at)
        line = replace(line, at=now, not_before=now + self._storage.leases.ttl)
        return await self._storage.lines.put(document.key, line, expected=document.version)

    async def _decoded(self, document: Document) -> Line | None:
        try:
            return self._storage.lines.codec.decode(document)
        except StorageError as error:
            logger.error("A session's queued work can't be read: %s", error)
            # It stays as it is, and leaves the lists that every worker reads.
            await self._store.put(LINES, document.key, Content(body=document.body), expected=document.version)
            return None

    async def _find_leftovers(self) -> None:
        with suppress(CheckpointError):  # The dispatcher has logged it.
            async for session in self._store.scan(SESSIONS, running_tag(self._name)):
                with suppress(StorageError):
                    if not session.leased and (head := head_of(session)):
                        await self._look_at(head.address)
            await deliver_left_signals(self._storage.lines)

    async def _look_at(self, address: Address) -> None:
        now = await self._now()
        look = look_item(self._name, now)

        def add(line: Line) -> Line:
            known = line.find("look", self._name)
            return line if known and (known.due or 0) <= now else line.adding(look)

        await self._storage.lines.change(address, add, now)

"""Sees that every run in a line gets a process."""

import asyncio
import time
from typing import TYPE_CHECKING

from agentdock_checkpoint.coordination import RunQueue

from ..records import get_many
from ..tasks import logger
from ..threads import UNSETTLED, Thread, Ticket
from .claims import Claim, ClaimLostError, Claims
from .execution import Execution
from .log import EVENTS
from .run import Run

if TYPE_CHECKING:
    from ..server import Server


class Engine:
    """This process's part in doing runs."""

    def __init__(self, server: "Server", queue: RunQueue) -> None:
        self.queue = queue
        self.claims = Claims(server.checkpoint.store, server.settings.lease_ttl)
        self.draining = False
        self._server = server
        self._active: dict[Execution, asyncio.Task[None]] = {}
        self._trying: set[str] = set()
        self._timers: set[str] = set()
        self._foreground: set[str] = set()

    async def dispatch(self, thread: Thread, *, orphaned: bool = False) -> None:
        """Set going whatever the thread has to do. A run that has started is left alone unless `orphaned`."""
        if self.draining:
            return
        spawn, current = self._server.tasks.spawn, thread.current()
        if thread.deleted and not thread.line and not thread.held:
            spawn(self._server.editor.erase(thread))
        for ticket in thread.line:
            if self._has(ticket.run_id) or (ticket.turn and not orphaned):
                continue
            if ticket.cancel or (ticket is current and ticket.attached):
                spawn(self._take_up(thread, ticket))
            elif ticket is current:
                await self._submit(thread.thread_id)
            elif 0 < (wait := ticket.due - time.time()) < 2 * self._server.settings.sweep_interval:
                self._look_again(thread.thread_id, ticket.run_id, wait)

    async def work(self, thread_id: str) -> None:
        """Do the thread's next run, if no process holds it."""
        thread = await self._server.threads.get(thread_id)
        if thread and (ticket := thread.current()):
            await self._take_up(thread, ticket)

    def reserve(self, run_id: str) -> bool:
        """Count a run among those that passed the queue by, unless there are too many already."""
        if len(self._foreground) < self._server.settings.max_foreground_runs:
            self._foreground.add(run_id)
        return run_id in self._foreground

    def vacate(self, run_id: str) -> None:
        """Stop counting the run, unless this process has it in hand."""
        if not self._has(run_id):
            self._foreground.discard(run_id)

    def begin(self, thread: Thread, run: Run, claim: Claim) -> asyncio.Task[None]:
        execution = Execution(self._server, thread, run, claim)
        self._server.events.feeds[run.run_id] = execution.feed
        self._server.changes.announce(EVENTS, run.run_id)
        task = self._active[execution] = self._server.tasks.spawn(self._perform(execution, claim))
        return task

    async def sweep(self) -> None:
        """Find runs whose process died, whose job was lost, or whose time has come."""
        server = self._server
        threads = [thread async for thread in server.threads.scan(UNSETTLED, skip_newer=True)]
        started = [ticket.run_id for thread in threads for ticket in thread.line if ticket.turn]
        alive = {log.key for log in await get_many(server.checkpoint.store, EVENTS, started) if log.leased}
        for thread in threads:
            await self.dispatch(thread, orphaned=not any(ticket.run_id in alive for ticket in thread.line))

    async def drain(self, grace: float) -> None:
        """Start nothing more, let runs finish for `grace` seconds, and hand the rest over."""
        self.draining = True
        if self._active:
            await asyncio.wait(self._active.values(), timeout=grace)
        for execution in self._active:
            execution.leave()
        if self._active:
            await asyncio.wait(self._active.values(), timeout=self._server.settings.lease_ttl)

    def _has(self, run_id: str) -> bool:
        return run_id in self._trying or run_id in self._server.events.feeds

    async def _submit(self, thread_id: str) -> None:
        try:
            await self.queue.submit(thread_id)
        except Exception:
            # The run is stored, so its creator must not be told that it failed.
            logger.exception("The queue refused a job. A later sweep will submit it again.")

    async def _take_up(self, thread: Thread, ticket: Ticket) -> None:
        run_id = ticket.run_id
        if self.draining or self._has(run_id):
            return
        if ticket.attached and not ticket.cancel and not self.reserve(run_id):
            # A later sweep starts it, here or in a process that has room.
            return
        self._trying.add(run_id)
        claim = task = None
        try:
            if claim := await self.claims.take(run_id):
                task = await self._start(thread, claim)
        finally:
            self._trying.discard(run_id)
            self.vacate(run_id)
            if claim and not task:
                await self.claims.release(claim)
        if task:
            # Unlike awaiting the task, this leaves the run alone if the queue cancels its job.
            await asyncio.wait([task])

    async def _start(self, known: Thread, claim: Claim) -> asyncio.Task[None] | None:
        server, run_id = self._server, claim.run_id
        thread, run = await asyncio.gather(
            server.threads.change(known.thread_id, lambda thread: thread.start(run_id), known=known),
            server.runs.get(run_id),
        )
        ticket = thread.ticket(run_id) if thread else None
        if thread is None or ticket is None or not (ticket.turn or ticket.cancel):
            return None
        if run is None:
            logger.error("Run %s has no record, so it is taken out of its thread's line.", run_id)
            await server.threads.change(thread.thread_id, lambda thread: thread.without(run_id))
            return None
        return self.begin(thread, run, claim)

    async def _perform(self, execution: Execution, claim: Claim) -> None:
        thread = None
        try:
            thread = await execution.perform()
        except ClaimLostError:
            logger.warning("Run %s was taken over or deleted, so this process left it.", claim.run_id)
        finally:
            self.claims.forget(claim)
            del self._active[execution], self._server.events.feeds[claim.run_id]
            self.vacate(claim.run_id)
            execution.feed.close()
        if thread:
            await self.dispatch(thread)

    def _look_again(self, thread_id: str, run_id: str, wait: float) -> None:
        async def later() -> None:
            await asyncio.sleep(wait)
            self._timers.discard(run_id)
            if thread := await self._server.threads.get(thread_id):
                await self.dispatch(thread)

        if run_id not in self._timers:
            self._timers.add(run_id)
            self._server.tasks.spawn(later())

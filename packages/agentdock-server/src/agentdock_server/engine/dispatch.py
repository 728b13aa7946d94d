"""Sees that every run in a line gets a process."""

import asyncio
import time

from agentdock_checkpoint.coordination import HeldLease, LeaseLostError, Leases, RunQueue

from ..errors import logger
from ..threads import DUE, OpenRun, Thread
from .erasing import erase_thread
from .events import Events
from .execution import Execution
from .log import EVENTS
from .run import Run
from .services import Services

_CANCEL_PATIENCE = 1
"""Seconds in which a live process ends a cancelled run itself."""


class Engine:
    """This process's part in doing runs."""

    def __init__(self, services: Services, events: Events, queue: RunQueue) -> None:
        self.queue = queue
        self._leases = Leases(services.checkpoint.store, services.tasks, ttl=services.settings.lease_ttl)
        self._events = events
        self.draining = False
        self._services = services
        self._active: dict[Execution, asyncio.Task[None]] = {}
        self._trying: set[str] = set()
        self._foreground: set[str] = set()

    async def dispatch(self, thread: Thread, *, orphaned: bool = False) -> None:
        """Set going whatever the thread has to do. A run that has started is left alone unless `orphaned`."""
        if self.draining:
            return
        spawn, current = self._services.tasks.spawn, thread.current()
        if thread.deleted and not thread.line and not thread.held:
            spawn(erase_thread(self._services, thread))
        for open_run in thread.line:
            if self._has(open_run.run_id):
                continue
            if open_run.turn and not orphaned:
                if open_run.cancel:
                    self._stop_in_its_place(thread.thread_id, open_run.run_id)
            elif open_run.cancel or (open_run is current and open_run.attached):
                spawn(self._try_run(thread, open_run))
            elif open_run is current:
                await self._submit(thread.thread_id)
            elif 0 < (wait := open_run.due - time.time()) < 2 * self._services.settings.sweep_interval:
                self._look_again(thread.thread_id, open_run.run_id, wait)

    async def work(self, thread_id: str) -> None:
        """Do the thread's next run, if no process holds it."""
        thread = await self._services.threads.get(thread_id)
        if thread and (open_run := thread.current()):
            await self._try_run(thread, open_run)

    def reserve(self, run_id: str) -> bool:
        """Count a run among those that passed the queue by, unless there are too many already."""
        if len(self._foreground) < self._services.settings.max_foreground_runs:
            self._foreground.add(run_id)
        return run_id in self._foreground

    def unreserve(self, run_id: str) -> None:
        """Stop counting the run, unless this process has it in hand."""
        if not self._has(run_id):
            self._foreground.discard(run_id)

    async def acquire(self, run_id: str) -> HeldLease | None:
        """The right to work on a run, which is the lease on its event log."""
        held = await self._leases.acquire(EVENTS, run_id)
        return held if isinstance(held, HeldLease) else None

    def begin(self, thread: Thread, run: Run, held: HeldLease) -> asyncio.Task[None]:
        execution = Execution(self._services, thread, run, held)
        self._events.buffers[run.run_id] = execution.buffer
        self._services.watcher.announce(EVENTS, run.run_id)
        task = self._active[execution] = self._services.tasks.spawn(self._perform(execution, held))
        return task

    async def sweep(self) -> None:
        """Find runs whose process died, whose job was lost, or whose time has come."""
        services = self._services
        soon = time.time() + 2 * services.settings.sweep_interval
        threads = [each async for each in services.threads.scan((), order=DUE, until=soon, skip_newer=True)]
        started = [open_run.run_id for thread in threads for open_run in thread.line if open_run.turn]
        logs = await services.checkpoint.store.get_many(EVENTS, started)
        alive = {run_id for run_id, log in logs.items() if log.leased}
        for thread in threads:
            await self.dispatch(
                thread, orphaned=not any(open_run.run_id in alive for open_run in thread.line)
            )

    async def drain(self, grace: float) -> None:
        """Start nothing more, let runs finish for `grace` seconds, and hand the rest over."""
        self.draining = True
        if self._active:
            await asyncio.wait(self._active.values(), timeout=grace)
        for execution in self._active:
            execution.leave()
        if self._active:
            await asyncio.wait(self._active.values(), timeout=self._services.settings.lease_ttl)

    def _has(self, run_id: str) -> bool:
        return run_id in self._trying or run_id in self._events.buffers

    async def _submit(self, thread_id: str) -> None:
        try:
            await self.queue.submit(thread_id)
        except Exception:
            # The run is stored, so its creator must not be told that it failed.
            logger.exception("The queue refused a job. A later sweep will submit it again.")

    async def _try_run(self, thread: Thread, open_run: OpenRun) -> None:
        run_id = open_run.run_id
        if self.draining or self._has(run_id):
            return
        if open_run.attached and not open_run.cancel and not self.reserve(run_id):
            # A later sweep starts it, here or in a process that has room.
            return
        self._trying.add(run_id)
        held = task = None
        try:
            if held := await self.acquire(run_id):
                task = await self._start(thread, held)
        finally:
            self._trying.discard(run_id)
            self.unreserve(run_id)
            if held and not task:
                await held.release()
        if task:
            # Unlike awaiting the task, this leaves the run alone if the queue cancels its job.
            await asyncio.wait([task])

    async def _start(self, known: Thread, held: HeldLease) -> asyncio.Task[None] | None:
        services, run_id = self._services, held.lease.key
        thread, run = await asyncio.gather(
            services.threads.change(known, lambda thread: thread.start(run_id)),
            services.runs.get(run_id),
        )
        open_run = thread.open_run(run_id) if thread else None
        if thread is None or open_run is None or not (open_run.turn or open_run.cancel):
            return None
        if run is None:
            logger.error("Run %s has no record, so it is taken out of its thread's line.", run_id)
            await services.threads.update(thread.thread_id, lambda thread: thread.without(run_id))
            return None
        return self.begin(thread, run, held)

    async def _perform(self, execution: Execution, held: HeldLease) -> None:
        thread = None
        try:
            thread = await execution.perform()
        except LeaseLostError:
            cause = held.failure or "It was taken over or deleted."
            logger.warning("This process left run %s. %s", held.lease.key, cause)
        finally:
            held.forget()
            del self._active[execution], self._events.buffers[held.lease.key]
            self.unreserve(held.lease.key)
            execution.buffer.close()
        if thread:
            await self.dispatch(thread)

    def _stop_in_its_place(self, thread_id: str, run_id: str) -> None:
        """The run's process may be dead, and an agent might go on before this run's lease has lapsed."""
        services = self._services

        async def unless_it_ends() -> None:
            await asyncio.sleep(_CANCEL_PATIENCE)
            run = await services.runs.get(run_id)
            stop = services.graphs.offers(run.graph_id, "stop") if run else None
            if run and stop and (thread := await services.threads.get(thread_id)) and thread.open_run(run_id):
                await stop(run.graph_run())

        services.tasks.once(f"stopping run {run_id}", unless_it_ends)

    def _look_again(self, thread_id: str, run_id: str, wait: float) -> None:
        async def later() -> None:
            await asyncio.sleep(wait)
            if thread := await self._services.threads.get(thread_id):
                await self.dispatch(thread)

        self._services.tasks.once(f"starting run {run_id}", later)

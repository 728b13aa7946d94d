"""One attempt at a run, from its first event to its commit."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from agentdock_checkpoint import CheckpointUnavailableError
from agentdock_checkpoint.coordination import HeldLease, LeaseLostError, Timeout

from ..auth import identity_only
from ..encoding import Json, now
from ..errors import logger
from ..failures import public_error
from ..graphs import whole_state
from ..threads import THREADS, Thread, outcome_fields, state_fields
from .buffer import EventBuffer
from .events import ending
from .log import Event, Header
from .run import Run, RunStatus
from .services import Services

_STOP_SECONDS = 5
_MESSAGE_CHARACTERS = 10_000


class Execution:
    """Does a run under its lease. If it fails part way, the lease lapses and any process does the rest."""

    def __init__(self, services: Services, thread: Thread, run: Run, held: HeldLease) -> None:
        open_run = thread.open_run(run.run_id)
        assert open_run
        self._services, self._thread, self._run, self._held, self._open_run = (
            services,
            thread,
            run,
            held,
            open_run,
        )
        self._graph_run = replace(
            run.graph_run(),
            attempt=open_run.attempt,
            metadata=thread.metadata | run.metadata,
            is_leaving=lambda: self._leaving,
            pending_interrupts=thread.interrupt_ids,
            confirm=held.confirm,
        )
        self._latest = replace(self._graph_run.scope, checkpoint={})
        self._changed = asyncio.Event()
        self._leaving = False
        header = Header(
            thread_id=thread.thread_id,
            metadata=thread.metadata if thread.temporary else None,
            owner=thread.owner,
        )
        self.buffer = EventBuffer(services, held, header, turn=open_run.turn)

    def leave(self) -> None:
        """Stop the graph, and let another process continue the run."""
        self._leaving = True
        self._changed.set()

    async def perform(self) -> Thread | None:
        """Returns the thread once the run is out of its line."""
        # A run that has its end already lost its process just before the commit.
        if self._run.ended_at is None:
            self._run = self._run.but(started_at=now() if self._open_run.turn else None)
            if not await self._attempt():
                await self._hand_over()
                return None
        if self._open_run.cancel == "rollback":
            thread = None
        elif self._run.outcome:
            # The user's fields are gone, and a graph's factory may need them to read the state.
            thread = await self._commit(outcome_fields(*self._run.outcome), None)
        else:
            thread = await self._conclude()
        return thread or await self._roll_back()

    async def _attempt(self) -> bool:
        """Whether the run came to an end."""
        open_run, settings, cut_short = self._open_run, self._services.settings, True
        if open_run.cancel:
            self._end("interrupted")
        elif open_run.attempt - open_run.handovers > settings.max_attempts:
            message = f"The run's process died {settings.max_attempts} times."
            self._end("error", {"error": "RunAbandoned", "message": message})
        else:
            self.buffer.publish("metadata", {"run_id": self._run.run_id, "attempt": open_run.attempt})
            graph = asyncio.create_task(self._stream())
            try:
                await self._supervise(graph)
                cut_short = self._run.status in ("interrupted", "timeout")
            finally:
                await _stop(graph)
        stop = self._services.graphs.offers(self._run.graph_id, "stop")
        if stop and open_run.turn and self._run.ended_at and cut_short:
            await self._notify(stop, self._graph_run)
        return self._run.ended_at is not None

    async def _stream(self) -> None:
        chunks = self._services.graphs.get(self._run.graph_id).stream(self._graph_run)
        try:
            async for event, data, namespace in chunks:
                self.buffer.publish("|".join((event, *namespace)), data)
                await self.buffer.keep_pace()
        finally:
            if hasattr(chunks, "aclose"):
                await chunks.aclose()

    async def _supervise(self, graph: asyncio.Task[None]) -> None:
        services = self._services
        left = services.settings.run_timeout
        with services.watcher.watch((THREADS, self._run.thread_id)) as self._changed:
            graph.add_done_callback(lambda _: self._changed.set())
            self._held.on_lost = self._changed.set
            while not self._leaving:
                try:
                    with Timeout(left) as timeout:
                        await self._changed.wait()
                    left -= timeout.used()
                except TimeoutError:
                    message = f"The run took more than {services.settings.run_timeout:g} seconds."
                    return self._end("timeout", {"error": "TimeoutError", "message": message})
                self._changed.clear()
                if graph.done():
                    failure = asyncio.CancelledError() if graph.cancelled() else graph.exception()
                    return self._fail(failure) if failure else self._end("success")
                self._observe(await services.threads.get(self._run.thread_id))
                if self._open_run.cancel:
                    return self._end("interrupted")
        return None

    def _observe(self, thread: Thread | None) -> Thread:
        """Take in a newer reading of the thread, and make sure that the run is still this process's."""
        open_run = thread.open_run(self._run.run_id) if thread else None
        if self._held.lost or thread is None or open_run is None or open_run.turn != self._open_run.turn:
            raise LeaseLostError
        self._thread, self._open_run = thread, open_run
        return thread

    def _end(self, status: RunStatus, error: Json | None = None) -> None:
        reason = self._open_run.cancel_reason if status == "interrupted" else None
        self._run = self._run.but(status=status, error=error, ended_at=now(), cancel_reason=reason)

    def _fail(self, failure: BaseException) -> None:
        if isinstance(failure, CheckpointUnavailableError):
            # An outage isn't the run's fault. It continues when the database is back.
            raise failure
        logger.error("Run %s failed.", self._run.run_id, exc_info=failure)
        error = public_error(failure)
        self._end("error", error | {"message": error["message"][:_MESSAGE_CHARACTERS]})

    async def _notify(self, hook: Callable[..., Awaitable[object]], *arguments: object) -> None:
        """A hook that always fails must not keep the run from ending."""
        try:
            await hook(*arguments)
        except CheckpointUnavailableError:
            raise
        except Exception:
            logger.exception("A hook failed at the end of run %s.", self._run.run_id)

    async def _read_state(self) -> tuple[Json, Json]:
        """The state and the thread's fields for it. Empty if the run never started or that fails."""
        if self._open_run.turn:
            try:
                state = await self._services.graphs.state(self._latest)
                return state, state_fields(state)
            except Exception as failure:
                if self._run.status == "success" or isinstance(failure, CheckpointUnavailableError):
                    self._fail(failure)
        return whole_state({}), {}

    async def _conclude(self, *, whatever_is_asked: bool = False) -> Thread | None:
        """Store the end. Returns `None` if a rollback was asked for meanwhile."""
        state, fields = await self._read_state()
        run = self._run.but(turn=self._open_run.turn)
        end = await self.buffer.store_end(ending(run.run_id, run.status, run.error, state))
        for hook in self._services.on_run_end:
            await self._notify(hook, run, state["values"])
        outcome = (fields["outcome"], fields["interrupt_ids"]) if fields else None
        run = run.but(user=identity_only(run.user), outcome=outcome)
        await self._services.runs.change(run, lambda old: run.but(revision=old.revision))
        return await self._commit(fields, end, whatever_is_asked=whatever_is_asked)

    async def _commit(
        self, fields: Json, end: Event | None, *, whatever_is_asked: bool = False
    ) -> Thread | None:
        """Take the ended run out of its thread's line."""
        run = self._run

        def commit(thread: Thread) -> Thread:
            self._observe(thread)
            if self._open_run.cancel == "rollback" and not whatever_is_asked:
                return thread
            thread = self._without_run(thread, fields)
            if self._open_run.turn and run.error:
                thread = thread.but(outcome="error", error=run.error)
            return thread

        thread = await self._services.threads.change(self._thread, commit)
        if thread is None:
            raise LeaseLostError
        if thread.open_run(run.run_id):
            return None
        self.buffer.close(end)
        return thread

    async def _roll_back(self) -> Thread | None:
        services, run = self._services, self._run
        await self.buffer.flush()
        if self._open_run.turn:
            try:
                await services.graphs.require(run.graph_id, "rollback")(self._latest, run.run_id)
            except Exception as failure:
                self._fail(failure)
                return await self._conclude(whatever_is_asked=True)
        self._end("interrupted")
        _, fields = await self._read_state()
        # Without its end the record is hidden once its place in line goes, even if this process dies first.
        await services.runs.update(run.run_id, lambda old: old.but(ended_at=None) if old.ended_at else old)
        await self.buffer.store_end(ending(run.run_id, "interrupted", None, whole_state({})))
        thread = await services.threads.update(
            run.thread_id, lambda thread: self._without_run(self._observe(thread), fields)
        )
        await services.runs.erase(run.run_id)
        return thread

    def _without_run(self, thread: Thread, fields: Json) -> Thread:
        thread = thread.without(self._run.run_id)
        return thread.used_by(self._latest).but(**fields) if fields else thread

    async def _hand_over(self) -> None:
        def excuse(thread: Thread) -> Thread:
            return self._observe(thread).amend(self._run.run_id, handovers=self._open_run.handovers + 1)

        await self.buffer.flush()
        await self._services.threads.update(self._run.thread_id, excuse)
        await self._held.release()


async def _stop(graph: asyncio.Task[None]) -> None:
    """A graph that ignores being cancelled twice is left behind, so that its thread isn't stuck."""
    for _ in range(2):
        if graph.cancel():
            await asyncio.wait([graph], timeout=_STOP_SECONDS)
    if graph.done():
        with suppress(asyncio.CancelledError):
            graph.exception()
    else:
        logger.warning("A graph goes on although its run was stopped.")

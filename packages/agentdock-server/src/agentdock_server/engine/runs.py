"""Creating runs, cancelling them, and finding them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple
from uuid import UUID, uuid4, uuid5

from ..auth import Filter, User
from ..encoding import Json, now
from ..errors import ApiError, not_found
from ..records import Records
from ..threads import CancelAction, Thread, Ticket, visible
from .claims import Claim
from .drafts import draft, kwargs_of
from .log import EVENTS
from .requests import RunRequest
from .run import Run

if TYPE_CHECKING:
    from ..server import Server

MAX_LINE = 1000


class Prepared(NamedTuple):
    """A run that has passed its checks."""

    run: Run
    thread: Thread
    """As it was read, or one that is yet to be stored."""
    allowed: Filter
    delay: float
    still_wanted: Callable[[], Awaitable[bool]] | None = None
    """Asked once the record is stored, in case a run with this id has come and been erased meanwhile."""


class _EndedError(Exception):
    """Another caller created a run with this id, and it is over."""

    def __init__(self, run: Run) -> None:
        self.run = run


class Runs(Records[Run]):
    """All runs."""

    def __init__(self, server: "Server") -> None:
        super().__init__(server.checkpoint.store, "server_runs", Run)
        self._server = server

    async def create(
        self,
        request: RunRequest,
        *,
        thread_id: str | None = None,
        user: User | None = None,
        attached: bool = False,
        run_id: str | None = None,
        configurable: Json | None = None,
    ) -> Run:
        """Authorize a run as `user`, put it in its thread's line, and see that it gets done.

        An `attached` run passes the queue by. Repeating a `run_id` returns that run while its record exists.
        """
        prepared = await self.prepare(
            request, thread_id=thread_id, user=user, run_id=run_id, configurable=configurable
        )
        return await self.admit(prepared, attached=attached)

    async def prepare(
        self,
        request: RunRequest,
        *,
        thread_id: str | None,
        user: User | None,
        run_id: str | None = None,
        configurable: Json | None = None,
    ) -> Prepared:
        """Every check that can be made before the run is stored."""
        server, stateless, run_id = self._server, thread_id is None, run_id or str(uuid4())
        if thread_id is None:
            assistant, thread = await server.assistants.for_run(request.assistant_id, user), None
            thread_id = str(uuid5(UUID(run_id), "thread"))
        else:
            assistant, thread = await asyncio.gather(
                server.assistants.for_run(request.assistant_id, user), server.threads.get(thread_id)
            )
        if request.on_completion == "delete" and not stateless:
            raise ApiError(422, "on_completion: Only a stateless run's thread is deleted.")
        temporary = stateless and request.on_completion != "keep"
        value: Json = {
            "assistant_id": UUID(assistant.assistant_id),
            "thread_id": None if stateless else UUID(thread_id),
            "run_id": UUID(run_id),
            "status": "pending",
            "metadata": dict(request.metadata),
            "prevent_insert_if_inflight": request.multitask_strategy == "reject",
            "multitask_strategy": request.multitask_strategy,
            "if_not_exists": request.if_not_exists,
            "after_seconds": request.after_seconds,
            "kwargs": kwargs_of(request, assistant, user, temporary=temporary, added=configurable or {}),
        }
        allowed = await server.authority.authorize(user, "threads", "create_run", value)
        run = draft(value, assistant, user, run_id=run_id, thread_id=thread_id)
        await self._check(run)
        if (thread is None or thread.deleted) and (stateless or value["if_not_exists"] == "create"):
            # The run must be allowed on the thread that is made for it.
            metadata = {**run.metadata, **allowed.equalities}
            old = thread
            thread = await server.editor.draft(
                thread_id, user, metadata=metadata, temporary=temporary, named_by_client=not stateless
            )
            if old:
                # Erasing takes every run that has the thread's id, so it must be over before this is stored.
                await server.editor.finish_deleting(old)
        thread = visible(thread and thread.claimed_by(user.identity if user else None), thread_id, allowed)
        if not stateless:
            # A run is given the thread's content, and hands it on in its stream, its result and its webhook.
            allowed &= await server.authority.readable(user, "threads", thread_id)
            if thread.revision:
                visible(thread, thread_id, allowed)
        if "checkpoint_id" in run.kwargs["checkpoint"]:
            # A graph would take an unknown checkpoint for an empty thread, and start it afresh.
            await server.graphs.state(run.graph_run().scope)
        run = run.but(seen_interrupts=thread.interrupt_ids) if run.kwargs["command"] else run
        return Prepared(run=run, thread=thread, allowed=allowed, delay=value["after_seconds"])

    async def admit(self, prepared: Prepared, *, attached: bool) -> Run:
        """Store a prepared run, and set it going."""
        engine, run = self._server.engine, prepared.run
        if attached and not engine.reserve(run.run_id):
            limit = self._server.settings.max_foreground_runs
            detail = f"The server has its max_foreground_runs of {limit:,}. Retry, or make a background run."
            raise ApiError(429, detail, headers={"Retry-After": "1"})
        try:
            thread = await self._line_up(prepared, attached=attached)
        except _EndedError as ended:
            return ended.run
        finally:
            engine.vacate(run.run_id)
        await engine.dispatch(thread)
        return run

    async def find(self, thread: Thread, run_id: str) -> Run:
        """The thread's run, or 404."""
        stored = await self.get(run_id)
        if run := stored and stored.within(thread):
            return run
        raise not_found("Run", run_id)

    async def cancel(
        self,
        thread_id: str,
        run_ids: Sequence[str],
        action: CancelAction = "interrupt",
        reason: str | None = None,
    ) -> list[str]:
        """Tell the runs to stop, wherever they are. Returns those that had not ended."""
        thread, wanted = await self._server.threads.get(thread_id), set(run_ids)
        if thread is None or not any(ticket.run_id in wanted for ticket in thread.line):
            return []
        if action == "rollback":
            self._check_rollback([ticket for ticket in thread.line if ticket.run_id in wanted])
        thread = await self._server.threads.change(
            thread_id, lambda thread: thread.cancel(run_ids, action, reason), known=thread
        )
        if thread is None:
            return []
        await self._server.engine.dispatch(thread)
        return [ticket.run_id for ticket in thread.line if ticket.run_id in wanted]

    async def erase(self, run_id: str) -> None:
        await self._store.delete(EVENTS, run_id)
        await self.delete(run_id)

    async def _check(self, run: Run) -> None:
        server, graph_run = self._server, run.graph_run()
        server.graphs.get(run.graph_id)
        if graph_run.scope.checkpoint:
            server.graphs.require(run.graph_id, "get_state_history")
        if run.multitask_strategy == "rollback":
            server.graphs.require(run.graph_id, "rollback")
        if check := server.graphs.offers(run.graph_id, "check_run"):
            check(graph_run)
        if url := run.kwargs["webhook"]:
            if server.check_webhook is None:
                raise ApiError(422, "webhook: This server doesn't send webhooks.")
            await server.check_webhook(url)

    def _check_rollback(self, tickets: Sequence[Ticket]) -> None:
        for graph_id in {ticket.graph_id for ticket in tickets}:
            self._server.graphs.require(graph_id, "rollback")

    async def _line_up(self, prepared: Prepared, *, attached: bool) -> Thread:
        engine, (run, thread, allowed, delay, still_wanted) = self._server.engine, prepared
        due = time.time() + delay if delay else 0
        ticket = Ticket(run_id=run.run_id, graph_id=run.graph_id, attached=attached, due=due)
        # A run that can start here and now is claimed first, so that one write both admits and starts it.
        at_once = attached and not (delay or thread.line or engine.draining)
        saved, claim = await self._save_and_claim(run) if at_once else (await self.save(run), None)

        async def refuse_if_ended() -> None:
            # A run's end is stored before it leaves the line, so this must follow each reading of the thread.
            if (stored := await self.get(run.run_id)) and stored.ended_at:
                raise _EndedError(stored)

        def join(thread: Thread) -> Thread:
            joined = self._join(thread, run, ticket, allowed)
            # State can be read during a thread's first run, and that takes the run's config.
            joined = joined if joined.graph_id else joined.used_by(run.graph_run().scope)
            return joined.start(run.run_id) if claim else joined

        try:
            if saved is None:
                await refuse_if_ended()
            elif still_wanted and not await still_wanted():
                await self._withdraw(saved)
                raise _EndedError(saved)
            thread = await self._enter(thread, join, refuse_if_ended)
            if claim and saved and (mine := thread.ticket(run.run_id)) and mine.turn:
                engine.begin(thread, saved, claim)
                claim = None
        except ApiError:
            if saved:
                await self.delete(run.run_id)
            raise
        finally:
            if claim:
                await engine.claims.release(claim)
        return thread

    async def _withdraw(self, saved: Run) -> None:
        """Delete a new record, unless another caller with the same id has put it in line since."""
        thread = await self._server.threads.get(saved.thread_id)
        if thread is None or thread.ticket(saved.run_id) is None:
            await self.delete(saved.run_id, revision=saved.revision)

    async def _save_and_claim(self, run: Run) -> tuple[Run | None, Claim | None]:
        """Both at once, since a client is waiting for the first event."""
        claims, saved = self._server.engine.claims, None
        claiming = asyncio.create_task(claims.take(run.run_id))
        try:
            saved = await self.save(run)
        finally:
            if (claim := await claiming) and not saved:
                await claims.release(claim)
        return saved, claim if saved else None

    async def _enter(
        self, thread: Thread, join: Callable[[Thread], Thread], recheck: Callable[[], Awaitable[None]]
    ) -> Thread:
        server, entered = self._server, None
        if thread.revision is None:
            entered = await server.editor.create(join(thread))
        known = thread if thread.revision else None
        entered = entered or await server.threads.change(thread.thread_id, join, known=known, recheck=recheck)
        if entered is None:
            raise not_found("Thread", thread.thread_id)
        return entered

    def _join(self, thread: Thread, run: Run, ticket: Ticket, allowed: Filter) -> Thread:
        """The thread with the run in its line, as the run's strategy says."""
        if thread.revision:
            thread = visible(
                thread.claimed_by(run.user["identity"] if run.user else None), thread.thread_id, allowed
            )
        if thread.ticket(run.run_id):
            return thread
        strategy = run.multitask_strategy
        if thread.line and strategy == "reject":
            raise ApiError(409, "The thread is busy with another run, and multitask_strategy is reject.")
        if len(thread.line) >= MAX_LINE:
            raise ApiError(429, f"The thread already has {MAX_LINE:,} unfinished runs.")
        if strategy == "rollback" and thread.line:
            self._check_rollback(thread.line)
        if strategy in ("interrupt", "rollback"):
            thread = thread.cancel(None, strategy)
        stamps = {"graph_id": run.graph_id, "assistant_id": run.assistant_id}
        return thread.but(line=(*thread.line, ticket), metadata=thread.metadata | stamps, updated_at=now())

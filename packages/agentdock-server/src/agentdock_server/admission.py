"""Creating runs and cancelling them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple
from uuid import UUID, uuid4, uuid5

from agentdock_checkpoint.coordination import HeldLease

from .auth import Filter, User
from .editor import Editor
from .encoding import Json, now
from .engine.dispatch import Engine
from .engine.drafts import draft, kwargs_of
from .engine.requests import RunRequest
from .engine.run import UNFINISHED, Run
from .engine.services import Services
from .errors import ApiError, not_found
from .threads import CancelAction, OpenRun, Thread, visible

MAX_LINE = 1000
_STRAY_SECONDS = 300
"""Far longer than it takes to put a stored run in its line."""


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


class Admission:
    """Puts runs in their threads' lines, and tells them to stop."""

    def __init__(self, services: Services, editor: Editor, engine: Engine) -> None:
        self._services = services
        self._runs = services.runs
        self._editor = editor
        self._engine = engine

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
        services, stateless, run_id = self._services, thread_id is None, run_id or str(uuid4())
        if thread_id is None:
            assistant, thread = await services.assistants.for_run(request.assistant_id, user), None
            thread_id = str(uuid5(UUID(run_id), "thread"))
        else:
            assistant, thread = await asyncio.gather(
                services.assistants.for_run(request.assistant_id, user), services.threads.get(thread_id)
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
        allowed = await services.authority.authorize(user, "threads", "create_run", value)
        run = draft(value, assistant, user, run_id=run_id, thread_id=thread_id)
        await self._check(run)
        if (thread is None or thread.deleted) and (stateless or value["if_not_exists"] == "create"):
            # The run must be allowed on the thread that is made for it.
            metadata = {**run.metadata, **allowed.equalities}
            old = thread
            thread = await self._editor.draft(
                thread_id, user, metadata=metadata, temporary=temporary, named_by_client=not stateless
            )
            if old:
                # Erasing takes every run that has the thread's id, so it must be over before this is stored.
                await self._editor.finish_deleting(old)
        thread = visible(thread and thread.claimed_by(user.identity if user else None), thread_id, allowed)
        if not stateless:
            # A run is given the thread's content, and hands it on in its stream, its result and its webhook.
            allowed &= await services.authority.readable(user, "threads", thread_id)
            if thread.revision:
                visible(thread, thread_id, allowed)
        if "checkpoint_id" in run.kwargs["checkpoint"]:
            # A graph would take an unknown checkpoint for an empty thread, and start it afresh.
            await services.graphs.state(run.graph_run().scope)
        run = run.but(seen_interrupts=thread.interrupt_ids) if run.kwargs["command"] else run
        run = run.but(delayed=True) if value["after_seconds"] else run
        return Prepared(run=run, thread=thread, allowed=allowed, delay=value["after_seconds"])

    async def admit(self, prepared: Prepared, *, attached: bool) -> Run:
        """Store a prepared run, and set it going."""
        engine, run = self._engine, prepared.run
        if attached and not engine.reserve(run.run_id):
            limit = self._services.settings.max_foreground_runs
            detail = f"The server has its max_foreground_runs of {limit:,}. Retry, or make a background run."
            raise ApiError(429, detail, headers={"Retry-After": "1"})
        try:
            thread = await self._line_up(prepared, attached=attached)
        except _EndedError as ended:
            return ended.run
        finally:
            engine.unreserve(run.run_id)
        await engine.dispatch(thread)
        return run

    async def cancel(
        self,
        thread_id: str,
        run_ids: Sequence[str],
        action: CancelAction = "interrupt",
        reason: str | None = None,
    ) -> list[str]:
        """Tell the runs to stop, wherever they are. Returns those that had not ended."""
        thread, wanted = await self._services.threads.get(thread_id), set(run_ids)
        if thread is None or not any(open_run.run_id in wanted for open_run in thread.line):
            return []
        if action == "rollback":
            self._check_rollback([open_run for open_run in thread.line if open_run.run_id in wanted])
        thread = await self._services.threads.change(
            thread, lambda thread: thread.cancel(run_ids, action, reason)
        )
        if thread is None:
            return []
        await self._engine.dispatch(thread)
        return [open_run.run_id for open_run in thread.line if open_run.run_id in wanted]

    async def erase_strays(self) -> None:
        """Remove runs that a crash left in no line, during admission or a rollback. They hold credentials."""
        until = time.time() - _STRAY_SECONDS
        async for run in self._runs.scan((), order=UNFINISHED, until=until, skip_newer=True):
            thread = await self._services.threads.get(run.thread_id)
            if thread and (open_run := thread.open_run(run.run_id)):
                await self._runs.save(run.but(wanted_at=max(time.time(), open_run.due)))
            else:
                # Only as it was read: its end is stored before it leaves the line.
                await self._runs.delete(run.run_id, expected=run.revision)

    async def _want_again(self, run_id: str) -> bool:
        """Keep an earlier caller's record from being erased as a stray. Says if it is still there."""
        stored = await self._runs.update(
            run_id, lambda old: None if old.ended_at else old.but(wanted_at=time.time())
        )
        if stored and stored.ended_at:
            raise _EndedError(stored)
        return stored is not None

    async def _check(self, run: Run) -> None:
        services, graph_run = self._services, run.graph_run()
        services.graphs.get(run.graph_id)
        if graph_run.scope.checkpoint:
            services.graphs.require(run.graph_id, "get_state_history")
        if run.multitask_strategy == "rollback":
            services.graphs.require(run.graph_id, "rollback")
        if check := services.graphs.offers(run.graph_id, "check_run"):
            check(graph_run)
        if url := run.kwargs["webhook"]:
            if services.check_webhook is None:
                raise ApiError(422, "webhook: This server doesn't send webhooks.")
            await services.check_webhook(url)

    def _check_rollback(self, open_runs: Sequence[OpenRun]) -> None:
        for graph_id in {open_run.graph_id for open_run in open_runs}:
            self._services.graphs.require(graph_id, "rollback")

    async def _line_up(self, prepared: Prepared, *, attached: bool) -> Thread:
        engine, (run, thread, allowed, delay, still_wanted) = self._engine, prepared
        due = time.time() + delay if delay else 0
        open_run = OpenRun(run_id=run.run_id, graph_id=run.graph_id, attached=attached, due=due)
        # A run that can start here and now gets its lease first, so that one write both admits and starts it.
        at_once = attached and not (delay or thread.line or engine.draining)
        saved, held = await self._save_and_acquire(run) if at_once else (await self._runs.save(run), None)

        async def refuse_if_ended() -> None:
            # A run's end is stored before it leaves the line, so this must follow each reading of the thread.
            if (stored := await self._runs.get(run.run_id)) and stored.ended_at:
                raise _EndedError(stored)

        def join(thread: Thread) -> Thread:
            joined = self._join(thread, run, open_run, allowed)
            # State can be read during a thread's first run, and that takes the run's config.
            joined = joined if joined.graph_id else joined.used_by(run.graph_run().scope)
            return joined.start(run.run_id) if held else joined

        try:
            while saved is None and not await self._want_again(run.run_id):
                saved = await self._runs.save(run)
            if saved and still_wanted and not await still_wanted():
                await self._withdraw(saved)
                raise _EndedError(saved)
            thread = await self._enter(thread, join, refuse_if_ended)
            if held and saved and (mine := thread.open_run(run.run_id)) and mine.turn:
                engine.begin(thread, saved, held)
                held = None
        except ApiError:
            if saved:
                await self._runs.delete(run.run_id)
            raise
        finally:
            if held:
                await held.release()
        return thread

    async def _withdraw(self, saved: Run) -> None:
        """Delete a new record, unless another caller with the same id has put it in line since."""
        thread = await self._services.threads.get(saved.thread_id)
        if thread is None or thread.open_run(saved.run_id) is None:
            await self._runs.delete(saved.run_id, expected=saved.revision)

    async def _save_and_acquire(self, run: Run) -> tuple[Run | None, HeldLease | None]:
        """Both at once, since a client is waiting for the first event."""
        engine, saved = self._engine, None
        acquiring = asyncio.create_task(engine.acquire(run.run_id))
        try:
            saved = await self._runs.save(run)
        finally:
            if (held := await acquiring) and not saved:
                await held.release()
        return saved, held if saved else None

    async def _enter(
        self, thread: Thread, join: Callable[[Thread], Thread], recheck: Callable[[], Awaitable[None]]
    ) -> Thread:
        async def checked_join(current: Thread) -> Thread:
            if current is not thread:
                await recheck()
            return join(current)

        entered = await self._editor.create(join(thread)) if thread.revision is None else None
        entered = entered or await self._services.threads.change(thread, checked_join)
        if entered is None:
            raise not_found("Thread", thread.thread_id)
        return entered

    def _join(self, thread: Thread, run: Run, open_run: OpenRun, allowed: Filter) -> Thread:
        """The thread with the run in its line, as the run's strategy says."""
        if thread.revision:
            thread = visible(
                thread.claimed_by(run.user["identity"] if run.user else None), thread.thread_id, allowed
            )
        if thread.open_run(run.run_id):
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
        return thread.but(line=(*thread.line, open_run), metadata=thread.metadata | stamps, updated_at=now())

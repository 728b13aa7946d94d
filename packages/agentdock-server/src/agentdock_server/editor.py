"""Changes to a thread outside its runs: making it, editing its state, pruning it and deleting it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Literal
from uuid import UUID

from .auth import User
from .bodies import parse
from .encoding import Json, now
from .engine.dispatch import Engine
from .engine.erasing import erase_thread
from .engine.services import Services
from .errors import ApiError, not_found
from .graph import Scope
from .settings import Ttl
from .threads import EDIT_SECONDS, THREADS, Thread, state_fields


class Editor:
    """Keeps edits and runs from overlapping, in any process."""

    def __init__(self, services: Services, engine: Engine) -> None:
        self._services = services
        self._engine = engine

    async def draft(
        self,
        thread_id: str,
        user: User | None,
        *,
        metadata: Json,
        ttl: Ttl | None = None,
        if_exists: Literal["raise", "do_nothing"] = "do_nothing",
        temporary: bool = False,
        named_by_client: bool = False,
    ) -> Thread:
        """A thread that `user` may create, as the auth handler left it."""
        value: Json = {"thread_id": UUID(thread_id), "metadata": dict(metadata), "if_exists": if_exists}
        if ttl:
            value["ttl"] = ttl.model_dump()
        allowed = await self._services.authority.authorize(user, "threads", "create", value)
        allowed.require(value["metadata"])
        if user and named_by_client:
            await self._refuse_others_state(thread_id)
        at, default = now(), None if temporary else self._services.settings.thread_ttl
        return Thread(
            thread_id=thread_id,
            owner=user.identity if user else None,
            created_at=at,
            updated_at=at,
            state_updated_at=at,
            metadata=value["metadata"],
            ttl=parse(Ttl, value["ttl"]) if value.get("ttl") else default,
            temporary=temporary,
        )

    async def create(self, thread: Thread) -> Thread | None:
        """`None` if the id is taken."""
        threads = self._services.threads
        await self._services.reminders.schedule(thread)
        if saved := await threads.save(thread):
            return saved
        existing = await threads.get(thread.thread_id)
        if existing and not existing.deleted:
            return None
        if existing:
            await self.finish_deleting(existing)
        return await threads.save(thread)

    @asynccontextmanager
    async def editing(self, thread: Thread, scope: Scope, *, visibly: bool = True) -> AsyncIterator[None]:
        """Lets the body change the graph's state while no run can start. 409 if the thread is busy.

        An edit that isn't made `visibly` leaves the latest state as it is, and doesn't count as activity.
        """
        services = self._services
        fields: Json = {}
        held = await self._hold(thread, scope)
        if held is None:
            raise not_found("Thread", thread.thread_id)

        def release(thread: Thread) -> Thread:
            thread = thread.but(**fields)
            return thread.but(holder=None, held_until=0) if thread.holder == held.holder else thread

        try:
            async with asyncio.timeout(EDIT_SECONDS):
                yield
                if visibly:
                    fields = state_fields(await services.graphs.state(held.scope(scope.user)))
        finally:
            if released := await services.threads.change(held, release):
                await self._engine.dispatch(released)

    async def prune(self, thread: Thread, user: User | None) -> None:
        if thread.graph_id and (scope := thread.scope(user)):
            prune = self._services.graphs.require(scope.graph_id, "prune_thread")
            async with self.editing(thread, scope, visibly=False):
                await prune(scope)

    async def delete(self, thread: Thread) -> None:
        """The thread is hidden at once. If this process dies, another erases what is left."""

        def mark(current: Thread) -> Thread:
            same = current.created_at == thread.created_at
            return current.cancel(None, "interrupt").but(deleted=True) if same else current

        marked = await self._services.threads.change(thread, mark)
        if marked and marked.deleted:
            if marked.line:
                await self._engine.dispatch(marked)
            await self.finish_deleting(marked)

    async def finish_deleting(self, deleted: Thread) -> None:
        """Returns once the thread is erased, by this process or another."""
        thread: Thread | None = deleted
        with self._services.watcher.watch((THREADS, deleted.thread_id)) as changed:
            while thread and thread.deleted and not await erase_thread(self._services, thread):
                await _wait_for_change(changed)
                thread = await self._services.threads.get(deleted.thread_id)

    async def _refuse_others_state(self, thread_id: str) -> None:
        """The application may keep threads of its own in the same saver."""
        graphs = self._services.graphs
        # Graphs share a saver, so one answers for all.
        has_state = next(filter(None, (graphs.offers(each, "has_state") for each in graphs.ids)), None)
        if not has_state or not await has_state(thread_id) or await self._services.threads.get(thread_id):
            return
        # Asked again, since the thread may have been the server's own, and erased just now.
        if await has_state(thread_id):
            raise ApiError(
                409, f"Thread {thread_id} has state that this server didn't store. Use another id."
            )

    async def _hold(self, known: Thread, scope: Scope) -> Thread | None:
        thread: Thread | None = known
        with self._services.watcher.watch((THREADS, known.thread_id)) as changed:
            while thread and not thread.deleted and thread.created_at == known.created_at:
                if thread.line:
                    raise ApiError(409, "The thread is busy with a run. Wait for it, or cancel it.")
                if thread.held:
                    await _wait_for_change(changed)
                elif held := await self._services.threads.save(thread.used_by(scope).hold()):
                    return held
                thread = await self._services.threads.get(known.thread_id)
        return None


async def _wait_for_change(changed: asyncio.Event) -> None:
    # A dead holder's time runs out without a write, so nothing would wake this.
    with suppress(TimeoutError):
        await asyncio.wait_for(changed.wait(), 1)
    changed.clear()

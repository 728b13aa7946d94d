"""Waiting for one's turn in a session, or refusing to."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from secrets import token_urlsafe
from typing import Any, Self

from agentdock_checkpoint import CheckpointError, Document
from agentdock_checkpoint.coordination import HeldLease
from agentdock_contracts import QueueFullError, SessionBusyError

from ..sessions.catalog import SESSIONS, check_owner, open_run_of
from ..sessions.lease import RETRY_INTERVAL
from ..sessions.lines import CALLERS, LINES, MAX_QUEUED, Item, Line, has_left
from .run import Run


class SessionWait:
    """One caller's attempts to take a session. Leaving its `with` block lets the next in line go.

    A new prompt that waits takes a place in the session's stored line. Its prompt and context stay with its
    caller, so a lease shows others that the caller is still there.
    """

    def __init__(self, run: Run, *, new: bool = False) -> None:
        self._run = run
        # A child always waits: a dead process's lease on it can outlast the lease on its parent.
        self._waits = run.settings.on_busy != "reject" or run.parent is not None
        self._lines_up = new and run.parent is None
        self._place: tuple[Item, HeldLease] | None = None
        self._locks: dict[str, asyncio.Lock] = {}
        self._first_refusal: tuple[float, Document] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for lock in self._locks.values():
            lock.release()
        if self._place:
            self._run.storage.changes.spawn(self._leave(*self._place))

    async def turn_has_come(self) -> bool:
        """Whether a new prompt may try to take the session. If not, this has waited: ask again."""
        run, lines = self._run, self._run.storage.lines
        if not self._lines_up or not (self._waits or run.agent.context_for):
            return True
        # Callers in one process enter the line in the order of their arrival, and only the first watches it.
        if self._waits and await self._take_lock("front" if self._place else "entry"):
            return False
        document = await lines.store.get(LINES, run.address.key)
        line = lines.codec.decode(document) if document else Line(address=run.address)
        if self._place and not line.find("caller", self._place[0].id):  # The session was deleted.
            await lines.change(run.address, lambda line: line.adding(self._place[0]) if self._place else line)
            return False
        ahead = await self._ahead_in(line) if line.items else []
        if document is None or not ahead or line.paused or (line.failures and not self._waits):
            return True
        if run.settings.on_other_owner == "refuse":
            await check_owner(
                lines.store, await lines.store.get(SESSIONS, run.address.key), run.settings.principal
            )
        if not self._waits and any(item.kind != "call" for item in ahead):
            raise self._busy()
        if not self._place:
            await self._enter_line()
        elif await has_left(lines.store, ahead[0]):
            await lines.remove(run.address, ahead[0])
        else:
            await self._queue(self._line_changed(document))
        return False

    async def wait(self, session: Document, *, patience: float) -> None:
        """Return when it is worth trying again. A caller that doesn't queue gives up after `patience`."""
        holder = self._run.active.by_session.get(session.key)
        # Nobody asked for the run that brings a background call's result, so it turns nobody away.
        follow_up = (found := open_run_of(session)) and found.record.follow_up
        if self._lines_up and not self._place and (self._waits or follow_up):
            await self._enter_line()
        elif self._lines_up and self._run.settings.on_busy == "steer":  # It may be able to join the holder.
            await self._queue(self._run.storage.watcher.changed(session))
        elif holder and (self._waits or holder.stop_reason is not None):
            await self._queue(holder.done.wait())
        elif self._waits:
            await self._queue(self._run.storage.watcher.changed(session))
        else:
            self._first_refusal = self._first_refusal or (time.monotonic(), session)
            if time.monotonic() >= self._first_refusal[0] + patience:
                raise self._busy()
            await asyncio.sleep(RETRY_INTERVAL)

    def refuse_if_overtaken(self, session: Document) -> None:
        """If the holder that was waited for has run something, the session was busy after all."""
        if not self._waits and self._first_refusal and self._first_refusal[1].length != session.length:
            raise self._busy()

    async def _ahead_in(self, line: Line) -> list[Item]:
        own = self._place[0] if self._place else None
        due = line.due(own.due or 0 if own else await self._run.storage.store.now())
        return due[: due.index(own)] if own in due else due

    async def _enter_line(self) -> None:
        run, storage = self._run, self._run.storage
        self._waits = True
        held = await storage.leases.acquire(CALLERS, token_urlsafe(12))
        assert isinstance(held, HeldLease)
        item = Item(kind="caller", id=held.lease.key, due=await storage.store.now())
        self._place = item, held

        def enter(line: Line) -> Line:
            if len(line.items) >= MAX_QUEUED:
                raise QueueFullError(f"Session {run.address.session_id!r} has {MAX_QUEUED:,} runs queued.")
            return line.adding(item)

        await storage.lines.change(run.address, enter)
        if entry := self._locks.pop("entry", None):
            entry.release()
        await self._take_lock("front")

    async def _leave(self, item: Item, held: HeldLease) -> None:
        storage = self._run.storage
        held.forget()
        # If this fails the lease lapses, and the next in line removes the item.
        with suppress(CheckpointError):
            await storage.lines.remove(self._run.address, item)
            await storage.store.delete(CALLERS, item.id)

    async def _take_lock(self, name: str) -> bool:
        """Returns whether it had to wait."""
        if name in self._locks:
            return False
        lock = self._run.active.queues.setdefault((self._run.address.key, name), asyncio.Lock())
        contended = lock.locked()
        await self._queue(self._acquire(name, lock))
        return contended

    async def _acquire(self, name: str, lock: asyncio.Lock) -> None:
        await lock.acquire()
        self._locks[name] = lock

    async def _line_changed(self, seen: Document) -> None:
        """It returns now and then anyway, since a caller that dies changes nothing."""
        storage = self._run.storage
        with suppress(TimeoutError):
            async with asyncio.timeout(storage.leases.ttl / 3):
                await storage.watcher.changed(seen)

    async def _queue(self, waiting: Coroutine[Any, Any, object]) -> None:
        self._run.queued = True
        try:
            await self._run.unless_stopped(waiting)
        finally:
            self._run.queued = False

    def _busy(self) -> SessionBusyError:
        return SessionBusyError(
            f'Session {self._run.address.session_id!r} has a run in progress. Pass on_busy="wait" to queue '
            "behind it."
        )

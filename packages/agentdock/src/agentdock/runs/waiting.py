"""Waiting for a session that someone else holds, or refusing to."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any, Self

from agentdock_checkpoint import Document
from agentdock_contracts import SessionBusyError

from ..sessions.lease import RETRY_INTERVAL
from .run import Run


class SessionWait:
    """One caller's attempts to take a session. Leaving its `with` block lets the next in line go."""

    def __init__(self, run: Run) -> None:
        self._run = run
        # A child always waits: a dead process's lease on it can outlast the lease on its parent.
        self._waits = run.settings.on_busy == "wait" or run.parent is not None
        self._turn: asyncio.Lock | None = None
        self._first_refusal: tuple[float, Document] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._turn:
            self._turn.release()

    async def line_up(self) -> bool:
        """Waiters in one process take turns in order of arrival. Returns whether this one had to wait."""
        if not self._waits or self._turn:
            return False
        turn = self._run.active.queues.setdefault(self._run.address.key, asyncio.Lock())
        contended = turn.locked()
        await self._queue(turn.acquire())
        self._turn = turn
        return contended

    async def wait(self, session: Document, *, patience: float) -> None:
        """Return when it is worth trying again. A caller that doesn't queue gives up after `patience`."""
        holder = self._run.active.by_session.get(session.key)
        if holder and (self._waits or holder.stop_reason is not None):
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
        if self._first_refusal and self._first_refusal[1].length != session.length:
            raise self._busy()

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

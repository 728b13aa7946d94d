"""Waiting for a session that someone else holds, or refusing to."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from agentdock_checkpoint import Document
from agentdock_contracts import SessionBusyError

from ..sessions.leases import RETRY_INTERVAL
from .ticket import Ticket


class Gate:
    """One caller's attempts to take a session."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        # A child always waits: a dead process's lease on it can outlast the lease on its parent.
        self._waits = ticket.order.settings.on_busy == "wait" or ticket.order.parent is not None
        self._turn: asyncio.Lock | None = None
        self._first_refusal: tuple[float, Document] | None = None

    async def line_up(self) -> bool:
        """Waiters in one process take turns in order of arrival. Returns whether this one had to wait."""
        if not self._waits or self._turn:
            return False
        order = self._ticket.order
        turn = order.runtime.queues.setdefault(order.address.key, asyncio.Lock())
        contended = turn.locked()
        await self._queue(turn.acquire())
        self._turn = turn
        return contended

    async def wait(self, session: Document, *, patience: float) -> None:
        """Return when it is worth trying again. A caller that doesn't queue gives up after `patience`."""
        runtime = self._ticket.order.runtime
        live = runtime.live.get(session.key)
        if live and (self._waits or live.ticket.halted is not None):
            await self._queue(live.ticket.done.wait())
        elif self._waits:
            await self._queue(runtime.poller.changed(session))
        else:
            self._first_refusal = self._first_refusal or (time.monotonic(), session)
            if time.monotonic() >= self._first_refusal[0] + patience:
                raise self._busy()
            await asyncio.sleep(RETRY_INTERVAL)

    def refuse_if_overtaken(self, session: Document) -> None:
        """If the holder that was waited for has run something, the session was busy after all."""
        if self._first_refusal and self._first_refusal[1].length != session.length:
            raise self._busy()

    def leave(self) -> None:
        if self._turn:
            self._turn.release()

    async def _queue(self, waiting: Coroutine[Any, Any, object]) -> None:
        self._ticket.queued = True
        try:
            await self._ticket.attempt(waiting)
        finally:
            self._ticket.queued = False

    def _busy(self) -> SessionBusyError:
        return SessionBusyError(
            f'Session {self._ticket.order.address.session_id!r} has a run in progress. Pass on_busy="wait" '
            "to queue behind it."
        )

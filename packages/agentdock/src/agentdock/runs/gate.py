"""Waiting for a session that someone else holds, or refusing to."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from agentdock_checkpoint import Document
from agentdock_contracts import SessionBusyError

from ..sessions.catalog import head_of
from .phase import Phase

_PATIENCE = 2.0
"""Seconds to wait for a holder that has written nothing yet, and may be about to refuse its caller."""


class Gate:
    """One caller's attempts to take a session."""

    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._waits = phase.settings.on_busy == "wait"
        self._turn: asyncio.Lock | None = None
        self._deadline = time.monotonic() + _PATIENCE
        self._lost = False

    async def line_up(self) -> bool:
        """Call it before each attempt. Returns whether time has passed, so that the caller looks again."""
        if self._lost:
            raise self._busy()
        if not self._waits or self._turn:
            return False
        # Waiters in one process take turns in the order of their arrival.
        turn = self._phase.order.runtime.queues.setdefault(self._phase.order.address.key, asyncio.Lock())
        contended = turn.locked()
        await self._queue(turn.acquire())
        self._turn = turn
        return contended

    async def wait(self, session: Document) -> None:
        """Return when it is worth trying again, or raise `SessionBusyError`."""
        order, head = self._phase.order, head_of(session)
        live = order.runtime.live.get(session.key)
        if live and (self._waits or live.halted is not None):
            await self._queue(live.done.wait())
        elif self._waits:
            await self._queue(order.runtime.poller.changed(session))
        elif head and head.status == "running":
            raise self._busy()
        else:
            changed: Document | None = session
            with suppress(TimeoutError):
                async with asyncio.timeout(self._deadline - time.monotonic()):
                    changed = await order.runtime.poller.changed(session)
            self._lost = changed is session or (changed is not None and changed.length != session.length)

    def leave(self) -> None:
        if self._turn:
            self._turn.release()

    async def _queue(self, waiting: Coroutine[Any, Any, object]) -> None:
        self._phase.queued = True
        try:
            await self._phase.attempt(waiting)
        finally:
            self._phase.queued = False

    def _busy(self) -> SessionBusyError:
        return SessionBusyError(
            f'Session {self._phase.order.address.session_id!r} has a run in progress. Pass on_busy="wait" to '
            "queue behind it."
        )

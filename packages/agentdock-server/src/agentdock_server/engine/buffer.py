"""The events of a run that this process is doing: given to local readers at once, and stored in batches."""

import asyncio
from contextlib import suppress
from typing import Any

from agentdock_checkpoint import CheckpointError, Content
from agentdock_checkpoint.coordination import HeldLease, LeaseLostError

from ..encoding import dumps
from ..formats import with_format
from .log import END, Event, Header, first_id, gap, last_id, pack
from .services import Services

_FLUSH_SECONDS = 0.1
_KEPT_BYTES = 1024 * 1024
"""Past this, stored events leave memory, and a reader that is behind gets them from the store."""
_BACKLOG_BYTES = 8 * 1024 * 1024


class EventBuffer:
    """One attempt's events."""

    def __init__(self, services: Services, held: HeldLease, header: Header, *, turn: int) -> None:
        self.first = self.last = first_id(turn)
        """Its events have the ids past `first`, up to `last`."""
        self.floor = self.last if held.document.length else -1
        """Events up to this id are only in the store."""
        self.end: Event | None = None
        self.closed = False
        self._services = services
        self._held = held
        self._position = held.document.length
        self._writing = asyncio.Lock()
        self._header = header
        self._turn = turn
        self._events: list[Event] = []
        self._stored = self.last
        self._kept_bytes = self._backlog_bytes = self._stored_bytes = 0
        self._grown = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def publish(self, name: str, data: Any) -> None:
        if self.closed:
            return
        # A name is a line of the stream and of the log, and a node's name can be any text.
        event = Event(self.last + 1, " ".join(name.splitlines()), dumps(data))
        self.last = event.id
        self._events.append(event)
        self._kept_bytes += len(event.data)
        self._backlog_bytes += len(event.data)
        self._wake()
        if self._timer is None:
            # The first write is prompt, since until then the log would vanish if its lease lapsed.
            delay = _FLUSH_SECONDS if self.last > self.first + 1 else 0
            self._timer = asyncio.get_running_loop().call_later(delay, self._flush_soon)

    async def keep_pace(self) -> None:
        """Hold back a graph that is faster than the database."""
        if self._backlog_bytes > _BACKLOG_BYTES:
            await asyncio.shield(self._flush_soon())

    def since(self, after: int) -> list[Event]:
        return self._events[max(0, len(self._events) - (self.last - after)) :]

    async def wait(self) -> None:
        await self._grown.wait()

    async def store_end(self, ending: Any) -> Event:
        """Local readers get the event only at `close`, once the run is committed."""
        end = Event(last_id(self._turn), END, dumps(ending))
        await self.flush(end)
        return end

    def close(self, end: Event | None = None) -> None:
        if not self.closed:
            self.closed, self.end = True, end
            self._stop_timer()
            self._wake()

    async def flush(self, end: Event | None = None) -> None:
        async with self._writing:
            if self._held.lost:
                raise LeaseLostError
            self._stop_timer()
            batch, through, self._backlog_bytes = self.since(self._stored), self.last, 0
            if batch and self._stored_bytes > self._services.settings.event_bytes:
                batch = [gap(through, "too_large")]
            if not batch and end is None:
                return
            records = pack([*batch, end] if end else batch)
            store, written = self._services.checkpoint.store, False
            try:
                written = await store.append(
                    self._held.lease, self._position, records, content=self._content(end)
                )
            except CheckpointError as error:
                self._held.failure = error
                raise
            finally:
                if not written:
                    self._held.lose()
            if not written:
                raise LeaseLostError
            self._position += len(records)
            self._stored_bytes += sum(map(len, records))
            self._trim(self._stored)
            self._stored = through

    def _content(self, end: Event | None) -> Content | None:
        if end:
            header = self._header.model_copy(update={"last_batch": self._position})
            return Content(body=with_format(dumps(header)), ttl=self._services.settings.event_ttl)
        return None if self._stored_bytes else Content(body=with_format(dumps(self._header)))

    def _trim(self, through: int) -> None:
        """The newest batch always stays, so that a reader who keeps up never goes to the store."""
        if self._kept_bytes > _KEPT_BYTES:
            self._events, self.floor = self.since(through), through
            self._kept_bytes = sum(len(event.data) for event in self._events)

    def _flush_soon(self) -> asyncio.Task[None]:
        async def flush() -> None:
            with suppress(LeaseLostError):
                await self.flush()

        return self._services.tasks.spawn(flush())

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _wake(self) -> None:
        self._grown.set()
        self._grown.clear()

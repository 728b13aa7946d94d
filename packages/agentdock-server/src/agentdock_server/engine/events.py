"""Reading runs' events, wherever the runs are."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass

from ..auth import User
from ..encoding import Json, dumps
from ..errors import ClosingError
from ..threads import THREADS, Thread
from .buffer import EventBuffer
from .log import END, EVENTS, Event, Unpacker, batches, first_id, gap, header_of, last_id
from .services import Services


@dataclass(slots=True, kw_only=True)
class _ReadPosition:
    """How far a reader has come."""

    after: int | None
    position: int = 0
    incarnation: str = ""
    end: Event | None = None


def ending(run_id: str, status: str, error: Json | None, state: Json) -> Json:
    """The data of an `end` event."""
    return {
        "run_id": run_id,
        "status": status,
        "error": error,
        "output": state["values"],
        "interrupts": state["interrupts"],
        "next": state["next"],
    }


class Events:
    """Follows a local run in memory, and any other in the store."""

    def __init__(self, services: Services) -> None:
        self.buffers: dict[str, EventBuffer] = {}
        self.closing = False
        self._services = services
        self._unpacker = Unpacker(services.checkpoint.store)

    def close(self) -> None:
        self.closing = True
        self._services.watcher.announce_all()

    async def follow(
        self, thread_id: str, run_id: str, after: int | None = 0, *, reader: User | None
    ) -> AsyncGenerator[list[Event], None]:
        """Batches of the events past the id `after`, or from now on if that is `None`.

        The last is always one `end` event, which comes once the run and its thread are committed.
        """
        place = _ReadPosition(after=after)
        while True:
            buffer = self.buffers.get(run_id)
            if buffer:
                async for batch in self._from_buffer(buffer, run_id, place):
                    yield batch
                if buffer.end:
                    yield [buffer.end]
                    return
            with self._services.watcher.watch((THREADS, thread_id), (EVENTS, run_id)) as changed:
                while self.buffers.get(run_id) in (None, buffer):
                    changed.clear()
                    thread = await self._services.threads.get(thread_id)
                    async for batch in self._from_store(run_id, place):
                        yield batch
                    if thread is None or thread.open_run(run_id) is None:
                        last = [place.end] if place.end else await self._recall(thread, run_id, after, reader)
                        for event in last:
                            yield [event]
                        return
                    if self.closing:
                        raise ClosingError
                    await changed.wait()

    async def follow_thread(
        self, thread_id: str, after: int | None = 0, *, reader: User | None
    ) -> AsyncGenerator[list[Event], None]:
        """The same for one run after another. It waits for the thread to exist, and ends when it is gone."""
        born = None
        with self._services.watcher.watch((THREADS, thread_id)) as changed:
            while not self.closing:
                changed.clear()
                thread = await self._services.threads.get(thread_id)
                if born and (thread is None or thread.created_at != born):
                    return
                born = thread.created_at if thread else None
                turns, recent = (thread.turns, thread.recent) if thread else (0, ())
                if after is None:
                    running = thread and recent and thread.open_run(recent[-1][1])
                    run_ids, done = [recent[-1][1]] if running else [], last_id(turns)
                else:
                    run_ids, done = [run_id for turn, run_id in recent if last_id(turn) > after], after
                    if recent and 0 < after < first_id(recent[0][0] - 1) and len(run_ids) > 1:
                        yield [gap(after, "expired")]
                for run_id in run_ids:
                    async with aclosing(self.follow(thread_id, run_id, after, reader=reader)) as following:
                        async for batch in following:
                            done = max(done, batch[-1].id, last_id(turns) if run_id == run_ids[-1] else 0)
                            yield batch
                after = done
                if not run_ids:
                    await changed.wait()
        raise ClosingError

    async def _from_buffer(
        self, buffer: EventBuffer, run_id: str, place: _ReadPosition
    ) -> AsyncIterator[list[Event]]:
        if place.after is None:
            place.after = buffer.last
        while True:
            if (floor := buffer.floor) > place.after:
                async for batch in self._from_store(run_id, place):
                    yield batch
                if floor > max(place.after, buffer.first):
                    # The reader stalled until the run's log had expired.
                    yield [gap(floor, "expired")]
                place.after = max(place.after, floor)
            elif batch := next(batches(buffer.since(place.after)), []):
                place.after = batch[-1].id
                yield batch
            elif buffer.closed:
                return
            else:
                await buffer.wait()

    async def _from_store(self, run_id: str, place: _ReadPosition) -> AsyncIterator[list[Event]]:
        log = await self._services.checkpoint.store.get(EVENTS, run_id)
        if log and log.incarnation != place.incarnation:
            place.incarnation, place.position = log.incarnation, 0
        live_only, place.after = place.after is None, place.after or 0
        if log is None:
            return
        if live_only:
            header = header_of(log)
            place.position = log.length if header is None or header.last_batch is None else header.last_batch
        async for batch in self._unpacker.read(log, place.position):
            # An end counts only once the run is committed: after a crash, more may follow it.
            place.end = batch[-1] if batch[-1].name == END else None
            if fresh := [event for event in batch if event.id > place.after and event is not place.end]:
                place.after = fresh[-1].id
                if not live_only:
                    yield fresh
        place.position = log.length

    async def _recall(
        self, thread: Thread | None, run_id: str, after: int | None, reader: User | None
    ) -> list[Event]:
        """The end of a run whose log has expired, or that was rolled back or deleted."""
        services, run = self._services, await self._services.runs.get(run_id)
        if run is None or thread is None:
            turn = next((turn for turn, each in (thread.recent if thread else ()) if each == run_id), 0)
            data = ending(run_id, "interrupted", None, await services.graphs.state(None))
            return [Event(last_id(turn), END, dumps(data))]
        state = await services.graphs.state(thread.scope(reader))
        end = Event(last_id(run.turn), END, dumps(ending(run_id, run.status, run.error, state)))
        return [end] if after is None or after >= end.id else [gap(end.id - 1, "expired"), end]

"""Following a run: from its live feed if it runs here, and from its journal otherwise."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing

from agentdock_checkpoint import Document
from agentdock_contracts import AgentEvent, RunNotFoundError, RunOrphanedError

from ..errors import storage_errors
from ..journal.entries import Entry
from ..journal.feed import BATCH, Feed
from ..journal.narrator import Narrator, Told
from ..journal.run_state import RunState
from ..sessions.catalog import SESSIONS, RunRecord, is_of
from ..sessions.storage import SessionStorage
from .run import ActiveRuns


async def follow(
    active: ActiveRuns, record: RunRecord, after: int, feed: Feed | None = None
) -> AsyncGenerator[list[AgentEvent], None]:
    """Events past `after`, a few at a time, until the run ends or waits."""
    async with aclosing(_stored_entries(active.storage, record)) as entries:
        replay = _Replay(entries, record.address.session_id)
        while True:
            if feed is None and (live := active.writing(record)):
                feed = live.writer.feed
            if not (feed and feed.covers(after)):
                events = await replay.since(after)
            elif not (events := feed.since(after)) and not feed.closed:
                await feed.changed()
                continue
            if not events:
                break
            yield events
            after = events[-1].logical_sequence
    if feed and feed.error:
        raise feed.error


async def one_by_one(batches: AsyncGenerator[list[AgentEvent], None]) -> AsyncIterator[AgentEvent]:
    async with aclosing(batches):
        async for events in batches:
            for event in events:
                yield event


async def final_state(active: ActiveRuns, record: RunRecord) -> RunState:
    """The run, once it has ended or waits."""
    if live := active.writing(record):
        await live.done.wait()
    (run,) = {run async for run, _ in _stored_entries(active.storage, record)}
    return run


class _Replay:
    """Reads forward only, so a reader that comes back to it from the feed doesn't start over."""

    def __init__(self, entries: AsyncIterator[tuple[RunState, Entry]], session_id: str) -> None:
        self._entries = entries
        self._session_id = session_id
        self._narrator: Narrator | None = None
        self._told: Sequence[Told] = ()

    async def since(self, after: int) -> list[AgentEvent]:
        """The next events past `after`, or none at the run's end or pause."""
        while not (self._narrator and self._told and self._narrator.next_sequence > after + 1):
            if (step := await anext(self._entries, None)) is None:
                return []
            run, entry = step
            if entry.kind == "phase":
                self._narrator = Narrator(run, self._session_id, entry)
            self._told = self._narrator.tell(entry) if self._narrator else ()
            run.forget_transcript()
        start = max(after + 1 - (self._narrator.next_sequence - len(self._told)), 0)
        return list(map(self._narrator.build, self._told[start : start + BATCH]))


async def _stored_entries(
    storage: SessionStorage, record: RunRecord
) -> AsyncGenerator[tuple[RunState, Entry], None]:
    """The run's entries as they are stored, each with the run as it then stands."""
    run: RunState
    position = record.position
    with storage_errors():
        session = await _session_now(storage, record)
        while session and is_of(session, record):
            async for commit in storage.shared_reads.commits(session, position):
                for entry in commit.entries:
                    if entry.kind == "run":
                        run = RunState(entry, commit.start)
                    run.apply(entry)
                    yield run, entry
                if run.ended:
                    return
                position = commit.stop
                storage.refuse_if_closed()
            if session.leased and not run.paused:
                session = await storage.watcher.changed(session)
                continue
            # The reader may have been slow, and the run resumed or recovered meanwhile.
            session = await _session_now(storage, record)
            if session and is_of(session, record) and session.length == position:
                if run.paused:
                    return
                if not session.leased:
                    raise RunOrphanedError(
                        f"The process of run {record.run_id!r} died. `recover` continues it."
                    )
    raise RunNotFoundError(f"The session of run {record.run_id!r} was deleted.")


async def _session_now(storage: SessionStorage, record: RunRecord) -> Document | None:
    storage.refuse_if_closed()
    return await storage.store.get(SESSIONS, record.address.key)

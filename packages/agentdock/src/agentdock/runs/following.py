"""Following a run: from its live feed if it runs here, and from its journal otherwise."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from datetime import UTC, datetime

from agentdock_checkpoint import Document
from agentdock_contracts import AgentEvent, RunNotFoundError, RunOrphanedError, RunResult, parse_agent_event

from ..errors import storage_errors
from ..journal.entries import Entry
from ..journal.feed import BATCH, Feed
from ..journal.narrator import Narrator, Told
from ..journal.run_state import RunState
from ..sessions.catalog import SESSIONS, FoundRun, RunRecord, is_of
from ..sessions.finding import look_up
from ..sessions.storage import SessionStorage
from .run import ActiveRuns


async def follow(
    active: ActiveRuns, record: RunRecord, after: int, feed: Feed | None = None
) -> AsyncGenerator[list[AgentEvent], None]:
    """Events past `after`, a few at a time, until the run ends or waits."""
    async with aclosing(_stored_entries(active, record)) as entries:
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


async def follow_found(
    active: ActiveRuns, found: FoundRun, after: int
) -> AsyncGenerator[list[AgentEvent], None]:
    """The same for a run that may be queued, or may have ended without beginning."""
    record = await _once_begun(active.storage, found)
    if record.incarnation:
        async with aclosing(follow(active, record, after)) as batches:
            async for events in batches:
                yield events
    elif after < 1:
        yield [_unstarted_end(record)]


async def result_of(active: ActiveRuns, found: FoundRun) -> RunResult:
    """The run's result, once it has ended or waits."""
    record = await _once_begun(active.storage, found)
    ids = {"run_id": record.run_id, "session_id": record.address.session_id}
    if not record.incarnation:
        error = {"error_code": record.error_code, "error": record.error_code and record.message}
        return RunResult.model_validate({**ids, **error, "status": record.status})
    if live := active.writing(record):
        await live.done.wait()
    (run,) = {run async for run, _ in _stored_entries(active, record)}
    return run.result(record.address.session_id)


async def _once_begun(storage: SessionStorage, found: FoundRun) -> RunRecord:
    with storage_errors():
        while found.status == "queued":
            storage.refuse_if_closed()
            await storage.watcher.changed(found.session)
            _, now = await look_up(storage.store, found.record.address.key_of(found.record.run_id))
            if now is None:
                raise RunNotFoundError(f"The session of run {found.record.run_id!r} was deleted.")
            found = now
    return found.record


def _unstarted_end(record: RunRecord) -> AgentEvent:
    failed = {"type": "run.failed", "code": record.error_code, "message": record.message}
    return parse_agent_event(
        {
            **(failed if record.error_code else {"type": "run.cancelled", "reason": record.message}),
            "event_id": f"{record.run_id}-1",
            "run_id": record.run_id,
            "session_id": record.address.session_id,
            "phase_id": record.run_id,
            "sequence": 1,
            "logical_sequence": 1,
            "timestamp": datetime.fromtimestamp(record.updated_at, UTC),
        }
    )


async def one_by_one(batches: AsyncGenerator[list[AgentEvent], None]) -> AsyncIterator[AgentEvent]:
    async with aclosing(batches):
        async for events in batches:
            for event in events:
                yield event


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
    active: ActiveRuns, record: RunRecord
) -> AsyncGenerator[tuple[RunState, Entry], None]:
    """The run's entries as they are stored, each with the run as it then stands."""
    run: RunState
    storage, position = active.storage, record.position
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
            if (session.leased or active.continues(record)) and not run.paused:
                session = await storage.watcher.changed(session)
                continue
            # The reader may have been slow, and the run resumed or recovered meanwhile.
            session = await _session_now(storage, record)
            if session and is_of(session, record) and session.length == position:
                if run.paused:
                    return
                if not session.leased and not active.continues(record):
                    raise RunOrphanedError(
                        f"The process of run {record.run_id!r} died. `recover` continues it."
                    )
    raise RunNotFoundError(f"The session of run {record.run_id!r} was deleted.")


async def _session_now(storage: SessionStorage, record: RunRecord) -> Document | None:
    storage.refuse_if_closed()
    return await storage.store.get(SESSIONS, record.address.key)

"""Keeps the hub's summaries of attached agents' sessions up to date. Transcripts stay with the agent.

A session's runs follow one another. They are read oldest first, and the session remembers how much of the
latest it has counted, so any number of processes may read the same runs, any number of times.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial

from agentdock_checkpoint.coordination import Tasks
from agentdock_contracts import RunInfo, RunStatus

from ..changes import Changes, Stop
from ..errors import HubError
from ..ledgers import Ledgers
from ..projects import Project, Projects
from ..records import ref_of
from ..sessions import Filters, LatestRun, Session, Sessions, Status
from ..tally import DailyUsage, Tally, tally_of
from .approvals import Approvals, refs_of
from .sources import Source

_STATUSES: dict[RunStatus, Status] = {
    "running": "running",
    "waiting_for_approval": "waiting",
    "orphaned": "orphaned",
    "completed": "done",
    "failed": "failed",
    "cancelled": "stopped",
}
OVERLAP = timedelta(minutes=1)
"""How much is read again, for writes that were under way."""
_INTERVAL, _LONG_INTERVAL, _THOROUGH_INTERVAL = 1, 10, 60
_WAIT_SECONDS = 1
_FIRST_PAGE, _PAGE = 10, 200


@dataclass(slots=True, kw_only=True)
class _Progress:
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)
    next_at: float = 0
    thorough_at: float = 0
    failed: bool = False
    lag: timedelta | None = None
    """The most by which the agent's clock can be behind the hub's."""
    copied: set[tuple[str, str, datetime]] = field(default_factory=set)
    """The recent runs of the last reading, which the overlap brings up again."""


class Mirror:
    def __init__(
        self,
        projects: Projects,
        sessions: Sessions,
        changes: Changes,
        ledgers: Ledgers,
        tasks: Tasks,
    ) -> None:
        self.approvals = Approvals(changes)
        self._projects = projects
        self._sessions = sessions
        self._changes = changes
        self._ledgers = ledgers
        self._tasks = tasks
        self._progress: defaultdict[str, _Progress] = defaultdict(_Progress)

    async def refresh(self, sources: Iterable[Source]) -> None:
        """Catch up with those that are due. What takes longer than a moment goes on in the background."""
        due = [source for source in sources if self._progress[source.project].next_at <= time.monotonic()]
        tasks = [self._tasks.once(f"reading {each.project}", partial(self.sync, each)) for each in due]
        if tasks:
            await asyncio.wait(tasks, timeout=_WAIT_SECONDS)

    def is_behind(self, project: str) -> bool:
        progress = self._progress[project]
        return progress.reading.locked() and progress.next_at <= time.monotonic() - _WAIT_SECONDS / 2

    def has_failed(self, project: str) -> bool:
        return self._progress[project].failed

    async def sync(self, source: Source, *, thorough: bool = False) -> None:
        """A deletion leaves no trace in the lists. Now and then, or if `thorough`, this looks for any."""
        progress = self._progress[source.project]
        async with progress.reading:
            progress.next_at, failed = time.monotonic(), True
            try:
                await self._read(source, progress)
                if thorough or time.monotonic() > progress.thorough_at:
                    await self._recheck_all(source, "waiting", "orphaned")
                    progress.thorough_at = time.monotonic() + _THOROUGH_INTERVAL
                failed = False
            finally:
                progress.failed = failed
                # A busy agent takes longer to read, and is read less often so that its process stays free.
                rest = max(_INTERVAL, 5 * (time.monotonic() - progress.next_at))
                progress.next_at = time.monotonic() + (
                    _LONG_INTERVAL if failed else min(rest, _LONG_INTERVAL)
                )

    async def recheck(self, source: Source, session: Session | None) -> None:
        """Bring a session up to date with its run, if that had not ended."""
        if not (session and session.run and session.run.open):
            return
        run = await source.run(session.run.id)
        if run and run.created_at == session.started_at:
            await self._copy(source, run)
            return
        await self.approvals.settle(source, session.waiting)
        deleted = {
            "status": "terminated",
            "waiting": (),
            "run": session.run.model_copy(update={"open": False}),
        }
        await self._sessions.update(
            session.ref, lambda now: now.but(**deleted) if now.run == session.run else now
        )

    async def stop(self, source: Source, session: Session, *, by: str) -> None:
        """Stop the run that the session has now, which may be later than the one last read."""
        transcript = await source.agent.get_session(session.id, session_namespace=source.namespace)
        run = await source.run(transcript.open_run_id) if transcript and transcript.open_run_id else None
        if not (run and await source.agent.stop(run.run_id, session_namespace=source.namespace)):
            await self.recheck(source, session)
            raise HubError(409, "not_running", "The session has no run to stop.")
        stop = Stop(by=by, at=await self._sessions.now())
        await self.approvals.settle(source, refs_of(source, run), stop=stop)
        await self.sync(source)
        await self.recheck(source, await self._sessions.get(session.ref))
        await self._sessions.update(
            session.ref, lambda now: now.but(stopped_by=by) if now.run and now.run.id == run.run_id else now
        )

    async def _read(self, source: Source, progress: _Progress) -> None:
        key, began = ref_of(source.project), await self._sessions.now()
        project = await self._projects.records.get(key) or Project(name=source.project)
        since = project.read_until - OVERLAP if project.read_until else datetime.fromtimestamp(0, UTC)

        async def mark(until: datetime) -> None:
            """`until` is by the agent's clock, as the times of its runs are."""
            if until > since + 1.5 * OVERLAP:
                await self._projects.records.update(
                    key, lambda now: now.but(read_until=until), default=project
                )

        # A run whose process dies is orphaned without a write.
        await self._recheck_all(source, "running")
        if project.read_until:
            async for session in self._updated_since(source, since):
                await self.recheck(source, session)
        copied: set[tuple[str, str, datetime]] = set()
        async for runs in _runs_since(source, since):
            age = max(await self._sessions.now() - runs[-1].created_at, timedelta())
            progress.lag = age if progress.lag is None else min(progress.lag, age)
            await self._copy_all(source, [run for run in runs if _state(run) not in progress.copied])
            copied = {
                each for each in copied | {*map(_state, runs)} if each[2] > began - progress.lag - 2 * OVERLAP
            }
            await mark(min(runs[-1].created_at, began - progress.lag))
        progress.copied = copied
        if progress.lag is not None:
            await mark(began - progress.lag)

    async def _recheck_all(self, source: Source, *statuses: Status) -> None:
        for status in statuses:
            async for session in self._sessions.scan(Filters(status=status).tag(source.project)):
                await self.recheck(source, session)

    async def _updated_since(self, source: Source, since: datetime) -> AsyncIterator[Session]:
        """Sessions that were at rest when last read, and have been written to since."""
        cursor, limit = None, _FIRST_PAGE
        while True:
            page = await source.agent.list_sessions(
                limit=limit, cursor=cursor, session_namespace=source.namespace
            )
            refs = [
                ref_of(source.project, each.session_id) for each in page.items if each.updated_at >= since
            ]
            for session in (await self._sessions.get_many(refs)).values():
                if session.status != "running":
                    yield session
            if len(refs) < len(page.items) or page.next_cursor is None:
                return
            cursor, limit = page.next_cursor, _PAGE

    async def _copy_all(self, source: Source, runs: list[RunInfo]) -> None:
        async def in_turn(own: list[RunInfo]) -> None:
            for run in own:
                known = await self._sessions.get(ref_of(source.project, run.session_id))
                if known and known.started_at < run.created_at:
                    await self.recheck(source, known)
                await self._copy(source, run)

        by_session = defaultdict(list)
        for run in runs:
            by_session[run.session_id].append(run)
        for model in {run.model for run in runs}:
            await self._projects.note(source.project, agent_type=source.name, model=model)
        async with asyncio.TaskGroup() as group:
            for own in by_session.values():
                group.create_task(in_turn(own))

    async def _copy(self, source: Source, run: RunInfo) -> None:
        blank = Session.new(source.project, run.session_id, run.created_at)
        known, refs = await self._sessions.get(blank.ref) or blank, set(refs_of(source, run))
        if _after(source, run, known) == known:
            return
        # The session is written last, so that a crash leaves all of this to be done again.
        await self.approvals.file(source, run)
        await self.approvals.settle(source, set(known.waiting) - refs)
        session = await self._sessions.update(blank.ref, partial(_after, source, run), default=blank)
        await self.approvals.settle(source, refs - set(session.waiting))
        if session.unposted:
            self._ledgers.post_soon()


async def _runs_since(source: Source, since: datetime) -> AsyncIterator[list[RunInfo]]:
    """Pages of runs, oldest first. The list runs the other way, so each is found and then read again."""
    read = partial(source.agent.list_runs, session_namespace=source.namespace)
    newest = page = await read(limit=_FIRST_PAGE)
    cursors = []
    while page.next_cursor and all(run.created_at >= since for run in page.items):
        cursors.append(page.next_cursor)
        page = await read(limit=_PAGE, cursor=page.next_cursor)
    while True:
        # A queued run is listed again when it begins, and until then must not displace the session's latest.
        if runs := [run for run in reversed(page.items) if run.has_begun and run.created_at >= since]:
            yield runs
        if not cursors:
            return
        cursors.pop()
        page = await read(limit=_PAGE, cursor=cursors[-1]) if cursors else newest


def _state(run: RunInfo) -> tuple[str, str, datetime]:
    return run.run_id, run.status, run.updated_at


def _after(source: Source, run: RunInfo, session: Session) -> Session:
    """The session with this reading of a run, unless it already has a later one."""
    same = session.run if run.created_at == session.started_at else None
    if run.created_at < session.started_at or (
        same and (not same.open or run.updated_at < session.updated_at)
    ):
        return session
    total, status = tally_of(run.usage), _STATUSES[run.status]
    counted = same.counted if same else Tally()
    if total.calls > counted.calls:
        charge = DailyUsage(day=run.updated_at.date(), model=run.model or "(unknown)", usage=total - counted)
        session, counted = session.charged([charge]), total
    return session.but(
        agent_type=source.name,
        model=run.model,
        status=status,
        error=run.error_code,
        stopped_by=session.stopped_by if same else None,
        started_at=run.created_at,
        updated_at=run.updated_at,
        waiting=tuple(refs_of(source, run)),
        run=LatestRun(id=run.run_id, open=status in ("running", "waiting", "orphaned"), counted=counted),
    )

"""What the hub does unasked. Any number of hubs may do it at once."""

from datetime import datetime, timedelta
from functools import partial

from .attached.mirror import OVERLAP
from .attached.sources import Source, source_of
from .changes import tags_for
from .projects import EVERY, Project, is_attached
from .records import ALL
from .services import Services
from .sessions import Filters, Session

_DELIVERY_SECONDS, _IDLE_SECONDS, _DELETION_SECONDS = 5, 60, 3600
_SILENCE = timedelta(minutes=30)
"""Longer than any one model call."""


class Maintenance:
    def __init__(self, hub: Services, retention: timedelta | None) -> None:
        self._hub = hub
        self._retention = retention

    def start(self) -> None:
        """Does nothing if it has started, or the hub is stopping."""
        if self._hub.waiting.draining:
            return
        repeat = self._hub.tasks.repeat
        if self._hub.agents:
            repeat("starting agents", self._hub.resumer.start_workers, seconds=_DELIVERY_SECONDS)
            repeat("delivering decisions", self._hub.resumer.resume_decided, seconds=_DELIVERY_SECONDS)
        repeat("looking for silent clients", self._mark_idle, seconds=_IDLE_SECONDS)
        repeat("deleting old sessions", self._clean_up, seconds=_DELETION_SECONDS)

    async def _mark_idle(self) -> None:
        """A client that has died looks the same as one that waits for its user."""
        since = await self._hub.sessions.now() - _SILENCE

        def rest(session: Session) -> Session:
            silent = session.status == "running" and session.updated_at < since
            return session.but(status="idle") if silent else session

        await self._hub.changes.expire_and_count([EVERY])
        async for session in self._hub.sessions.scan(Filters(status="running").tag(EVERY)):
            if session.started_at >= since:
                break
            if session.updated_at < since:
                await self._hub.sessions.update(session.ref, rest)

    async def _clean_up(self) -> None:
        hub = self._hub
        await hub.ledgers.post()
        async for project in hub.projects.records.scan(ALL):
            if source := source_of(project.name, hub.agents):
                await hub.tasks.once(f"checking {project.name}", partial(self._check, source))
            if self._retention:
                await self._delete_before(await hub.sessions.now() - self._retention, project)
        await hub.store.purge()

    async def _check(self, source: Source) -> None:
        """Read a namespace that nobody may be looking at, and find the sessions that its host deleted."""
        await self._hub.mirror.sync(source)
        (decided,) = tags_for([source.project], "decided")
        async for change in self._hub.changes.scan(decided):
            await self._hub.mirror.approvals.erase_if_deleted(source, change)

    async def _delete_before(self, cutoff: datetime, project: Project) -> None:
        hub, started_before = self._hub, cutoff
        if is_attached(project.name):
            # Without its session, a run that is read again would be counted again.
            if project.read_until is None:
                return
            started_before = min(cutoff, project.read_until - OVERLAP)
        async for session in hub.sessions.scan(Filters().tag(project.name)):
            if session.started_at >= started_before:
                break
            if session.updated_at < cutoff and not (session.changing or session.status == "orphaned"):
                # The session goes last, so that a crash leaves the rest to be found again.
                await hub.timelines.delete(session.ref)
                await hub.changes.delete_those_of(session.ref)
                await hub.sessions.delete(session.ref)

"""Where wrapped clients' events and changes come in. Every step can be repeated harmlessly."""

import asyncio
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from agentdock_checkpoint.coordination import in_thread

from ..changes import Change, Changes, Stop, change_ref
from ..errors import HubError
from ..ledgers import Ledgers
from ..outcomes import ended
from ..previews import preview_of
from ..projects import Projects
from ..records import ref_of
from ..sessions import Session, Sessions
from ..waiting import Waiting, pause
from .reading import counted, read
from .timelines import Timelines
from .wire import Call, ChangeEnded, Event, Proposal

MAX_PENDING = 100


@dataclass(frozen=True, slots=True, kw_only=True)
class Reports:
    projects: Projects
    sessions: Sessions
    changes: Changes
    ledgers: Ledgers
    timelines: Timelines
    waiting: Waiting

    async def record(self, project: str, session_id: str, events: list[Event]) -> bool:
        """Returns whether the session is stopped."""
        ref = ref_of(project, session_id)
        known, now = await self.sessions.get(ref), await self.sessions.now()
        if fresh := [event for event in events if known is None or event.sequence > known.sequence]:
            reports = await in_thread(read, fresh, now)
            known = known or Session.new(project, session_id, reports[0].entry.at)
            # The summary is written last, since that is what makes the hub ignore a repeat.
            await self.timelines.extend(ref, [entry for _, entry in reports if entry.kind != "approval"])
            for event, entry in reports:
                if event.type == "change_ended":
                    await self._end(known, event, entry.at)
            if any(event.type == "session_started" for event in fresh) or not known.model:
                expected = counted(known, reports)
                await self.projects.note(project, agent_type=expected.agent_type, model=expected.model)
            session = await self.sessions.update(ref, lambda each: counted(each, reports), default=known)
            if session.unposted:
                self.ledgers.post_soon()
        return await self.changes.stops.get(ref) is not None

    async def propose(self, project: str, session_id: str, proposal: Proposal) -> Change:
        ref, now = change_ref(project, proposal.id), await self.sessions.now()
        if (change := await self.changes.get(ref)) is None:
            session = Session.new(project, session_id, now)
            session = await self.sessions.update(session.ref, lambda stored: stored, default=session)
            await self._check_room(session)
            expiry = now + timedelta(seconds=proposal.timeout)
            change = await self._file(session, proposal.id, proposal, created_at=now, expires_at=expiry)
        await self.changes.update_session(change)
        return await self.outcome(project, proposal.id, wait=0)

    async def outcome(self, project: str, change_id: str, *, wait: float) -> Change:
        change = await self.changes.current(change_ref(project, change_id))
        if change.status == "pending" and wait:
            change = await self._await_decision(change, wait)
        if change.status != "pending":
            # The process that stored the decision may have died before it told the session.
            await self.changes.update_session(change)
        return change

    async def withdraw(self, project: str, change_id: str) -> Change:
        change = await self.changes.current(change_ref(project, change_id))
        return await self.changes.expire(change, at=await self.changes.now())

    async def stopped_among(self, project: str, session_ids: list[str], *, wait: float) -> list[str]:
        refs, left = {ref_of(project, id): id for id in session_ids}, self.waiting.countdown(wait)
        with self.waiting.watch(*[(Stop.collection, ref) for ref in refs]) as written:
            while not (found := await self.changes.stops.get_many(refs)) and left():
                await pause(written, left())
        return [id for ref, id in refs.items() if ref in found]

    async def stop(self, session: Session, *, by: str) -> None:
        if not session.live:
            raise HubError(409, "not_running", "The session has already ended.")
        stop = Stop(by=by, at=await self.sessions.now())
        stop = await self.changes.stops.update(session.ref, lambda first: first, default=stop)
        stopped = await self.sessions.update(
            session.ref, lambda stored: stored.but(status="stopped", stopped_by=stop.by), default=session
        )
        for change in (await self.changes.get_many(stopped.waiting)).values():
            await self.changes.stop(change, stop)

    async def _await_decision(self, change: Change, seconds: float) -> Change:
        left = self.waiting.countdown(seconds)
        names = (Change.collection, change.ref), (Stop.collection, change.session_ref)
        with self.waiting.watch(*names) as written:
            while (change := await self.changes.current(change.ref)).status == "pending" and left():
                assert change.expires_at
                until_expiry = change.expires_at - await self.changes.now()
                await pause(written, min(left(), until_expiry.total_seconds()))
        return change

    async def _end(self, session: Session, event: ChangeEnded, at: datetime) -> None:
        change = await self.changes.get(change_ref(session.project, event.change_id))
        if change is None and event.call:
            change = await self._file(session, event.change_id, event.call, created_at=at, expires_at=at)
        if change:
            await self.changes.advance(change, partial(ended, release=event.release, at=at))

    async def _file(
        self, session: Session, id: str, call: Call, *, created_at: datetime, expires_at: datetime
    ) -> Change:
        preview = await in_thread(preview_of, call.input)
        change = Change(
            ref=change_ref(session.project, id),
            project=session.project,
            id=id,
            session_id=session.id,
            session_ref=session.ref,
            tool=call.tool,
            tool_call_id=call.tool_call_id,
            summary=preview.summary,
            created_at=created_at,
            expires_at=expires_at,
        )
        return await self.changes.file(change, preview)

    async def _check_room(self, session: Session) -> None:
        if len(session.waiting) >= MAX_PENDING:
            changes = await asyncio.gather(*map(self.changes.current, session.waiting))
            if sum(change.status == "pending" for change in changes) >= MAX_PENDING:
                raise HubError(409, "too_many_changes", f"A session can have {MAX_PENDING} pending changes.")

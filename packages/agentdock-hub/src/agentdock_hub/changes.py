"""Changes: tool calls that wait for a reviewer, and the decisions on them."""

import asyncio
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from typing import Literal

from agentdock_checkpoint import MAX_BYTES, Store, make_key, time_key
from agentdock_checkpoint.coordination import Watcher

from .errors import HubError, not_found
from .outcomes import Outcome, stopped
from .previews import Block, Preview
from .projects import scopes_of
from .records import Record, Records, ref_of
from .sessions import Sessions

OWED = "owed"
_MAX_PREVIEW_BYTES = MAX_BYTES - 1024
_MAX_COUNTED = 20
_NEVER = timedelta(days=36_500)


class ChangeSummary(Outcome):
    """A change in a list."""

    ref: str
    """Names the change in the reviewers' routes. `id` is unique only in its project."""
    project: str
    id: str
    session_id: str
    session_ref: str
    tool: str
    summary: str
    created_at: datetime
    expires_at: datetime | None = None


class Change(ChangeSummary, Record):
    collection = "hub-changes"

    tool_call_id: str
    run_id: str | None = None
    """Set if an attached agent asks, as are the rest."""
    principal: str | None = None
    warning: str | None = None
    settled: bool = False
    """Whether the run has moved on, so that `release` says what it did."""
    owed: bool = False
    """Whether it was decided here, and its run has yet to act on that and end or pause."""
    erased: bool = False
    """Whether its arguments have gone with its session."""

    def tags(self) -> Iterable[str]:
        state = "pending" if self.status == "pending" else "decided"
        tags = [make_key(scope, state) for scope in scopes_of(self.project)]
        return [*tags, self.session_ref, *([OWED] if self.owed else [])]

    def sort(self) -> str:
        """Pending changes are in order of urgency, and the others in order of decision."""
        return time_key((self.decided_at or self.expires_at or self.created_at + _NEVER).timestamp())

    def after(self, step: Callable[[Outcome], Outcome]) -> "Change":
        return self.but(**dict(step(Outcome.of(self))))

    def is_overdue(self, now: datetime) -> bool:
        return self.status == "pending" and self.expires_at is not None and self.expires_at <= now


class Arguments(Record):
    """Stored apart from their change, so that lists and polls stay small."""

    collection = "hub-arguments"

    preview: Preview


class Stop(Record):
    """Exists for each wrapped client's session that a reviewer has stopped."""

    collection = "hub-stops"

    by: str
    at: datetime


class Changes(Records[Change]):
    def __init__(self, store: Store, sessions: Sessions, watcher: Watcher) -> None:
        super().__init__(store, Change, watcher)
        self.stops = Records(store, Stop, watcher)
        self._arguments = Records(store, Arguments)
        self._sessions = sessions

    async def file(self, change: Change, preview: Preview) -> Change:
        """Store a change. If its id is taken, the earlier one stands."""
        arguments = Arguments(preview=preview)
        if (size := len(arguments.model_dump_json().encode())) > _MAX_PREVIEW_BYTES:
            message = f"The call takes {size:,} bytes to show; the limit is {_MAX_PREVIEW_BYTES:,}."
            raise HubError(413, "too_large", message)
        if not await self._arguments.put(change.ref, arguments):
            earlier = await self._arguments.get(change.ref) or arguments
            change = change.but(summary=earlier.preview.summary)
        return await self.update(change.ref, lambda stored: stored, default=change)

    async def blocks_of(self, change: Change) -> list[Block]:
        if change.erased:
            return []
        if (arguments := await self._arguments.get(change.ref)) is None:
            raise not_found("change")
        return arguments.preview.blocks

    async def erase(self, change: Change) -> Change:
        """Drop what came from its session, and keep who decided, when and why."""
        await self._arguments.delete(change.ref)
        warning = "The application deleted this session, and the call's arguments with it."
        blank = {"erased": True, "summary": "(deleted)", "principal": None, "warning": warning}
        return await self.update(change.ref, lambda stored: stored.but(**blank)) or change

    async def delete_those_of(self, session_ref: str) -> None:
        async for change in self.scan(session_ref):
            await self._arguments.delete(change.ref)
            await self.delete(change.ref)
        await self.stops.delete(session_ref)

    async def current(self, ref: str) -> Change:
        """The change as it now stands, given its timeout and any stop."""
        if (change := await self.get(ref)) is None:
            raise not_found("change")
        if change.status != "pending":
            return change
        if change.is_overdue(await self.now()):
            return await self.expire(change, at=change.expires_at)
        if stop := await self.stops.get(change.session_ref):
            return await self.stop(change, stop)
        return change

    async def decide(self, ref: str, *, approved: bool, reason: str | None, by: str) -> Change:
        """Of any number of decisions, one is stored and the others raise."""
        status: Literal["approved", "rejected"] = "approved" if approved else "rejected"
        outcome = Outcome(status=status, reason=reason or None, decided_by=by, decided_at=await self.now())

        def edit(stored: Change) -> Change:
            if stored.status != "pending":
                raise already_decided(stored)
            return stored.but(**dict(outcome), owed=stored.run_id is not None)

        decided = await self.update(ref, edit, default=await self.current(ref))
        await self.update_session(decided)
        return decided

    async def expire(self, change: Change, *, at: datetime | None) -> Change:
        expired = Outcome(status="expired", decided_at=at)
        return await self.advance(change, lambda now: expired if now.status == "pending" else now)

    async def stop(self, change: Change, stop: Stop) -> Change:
        """Reject a wrapped client's change if it is pending. Only the client can say what it released."""

        def reject(now: Outcome) -> Outcome:
            if now.status != "pending":
                return now
            return stopped(now, by=stop.by, at=stop.at).model_copy(update={"release": None})

        return await self.advance(change, reject)

    async def advance(self, change: Change, step: Callable[[Outcome], Outcome]) -> Change:
        """Store what `step` makes of the change's outcome."""
        change = await self.update(change.ref, lambda stored: stored.after(step), default=change)
        await self.update_session(change)
        return change

    async def update_session(self, change: Change) -> None:
        """Make a wrapped client's session show whether it waits for this change."""
        if change.run_id is None:
            own = {change.ref} if change.status == "pending" else set()
            await self._sessions.update(
                change.session_ref,
                lambda session: session.waiting_for({*session.waiting} - {change.ref} | own),
            )

    async def expire_and_count(self, scopes: list[str]) -> tuple[int, bool]:
        """Expire what is overdue. Returns the number of pending changes, and whether there are even more."""
        while True:
            now = time_key((await self.now()).timestamp())
            pending = await self.query(tags_for(scopes, "pending"), limit=_MAX_COUNTED + 1)
            if not (overdue := [document.key for document in pending if document.sort <= now]):
                return min(len(pending), _MAX_COUNTED), len(pending) > _MAX_COUNTED
            await asyncio.gather(*map(self.current, overdue))


def change_ref(project: str, *ids: str) -> str:
    return ref_of("change", project, *ids)


def tags_for(scopes: list[str], state: Literal["pending", "decided"]) -> list[str]:
    return [make_key(scope, state) for scope in scopes]


def already_decided(change: Change) -> HubError:
    if change.status == "expired":
        return HubError(409, "expired", "This change has expired: its agent no longer waits for it.")
    by = f" by {change.decided_by}" if change.decided_by else ""
    return HubError(409, "already_decided", f"This change was already {change.status}{by}.")

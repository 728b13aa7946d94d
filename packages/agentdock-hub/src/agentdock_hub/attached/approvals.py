"""A run's approval requests as changes.

A run resumes only with a decision for each of its requests, so the hub stores decisions until it has them
all. Only the run's own events say whether a call was released: it may also be resumed or stopped elsewhere.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from contextvars import Context
from functools import partial

from agentdock_checkpoint.coordination import in_thread
from agentdock_contracts import (
    AgentEvent,
    ApprovalDecision,
    ApprovalRequest,
    InvalidResumeError,
    RecordedDecision,
    RunInfo,
    RunNotFoundError,
    RunOrphanedError,
)

from ..changes import Change, Changes, Stop, already_decided, change_ref
from ..errors import HubError
from ..outcomes import Outcome, Release, abandoned, resumed, stopped
from ..previews import Preview, preview_of
from ..records import ref_of
from .sources import Source

logger = logging.getLogger("agentdock.hub")

_TOO_LARGE = "The call is too large to show."


class Approvals:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes

    async def file(self, source: Source, run: RunInfo) -> None:
        """Put the run's requests in the inbox."""
        known = await self._changes.get_many(refs_of(source, run))
        for ref, request in zip(refs_of(source, run), for_reviewers(run.approval_requests), strict=True):
            if ref in known:
                continue
            preview = await in_thread(preview_of, request.tool_call.input, request.defaults)
            change = _change(source, run, request, ref, preview.summary)
            try:
                await self._changes.file(change, preview)
            except HubError as error:
                # Nobody may approve what they can't read, and the history should say why.
                refused = change.but(
                    status="expired",
                    reason=str(error),
                    warning=_TOO_LARGE,
                    decided_at=run.updated_at,
                    release=Release(released=False, cause="too_large"),
                )
                await self._changes.file(refused, Preview(summary=preview.summary, blocks=[]))

    async def decide(
        self, source: Source, change: Change, *, approved: bool, reason: str | None, by: str
    ) -> Change:
        assert change.run_id
        run = await source.run(change.run_id)
        if run is None or change.ref not in refs_of(source, run):
            await self.settle(source, [change.ref])
            raise already_decided(await self._changes.current(change.ref))
        await self._changes.decide(change.ref, approved=approved, reason=reason, by=by)
        try:
            await self.deliver(source, run)
        except Exception:
            logger.exception("Run %r of %s couldn't be resumed.", run.run_id, source.project)
            message = "The decision is stored, but the run couldn't be resumed. The hub will try again."
            raise HubError(502, "resume_failed", message) from None
        change = await self._changes.current(change.ref)
        if change.release and change.release.cause in ("decided_elsewhere", "edited"):
            message = "The run was resumed elsewhere first, so this decision had no effect."
            raise HubError(409, "already_decided", message)
        return change

    async def deliver(self, source: Source, run: RunInfo) -> None:
        """Resume the run as its requester, if each request has an outcome. The runtime admits one resume."""
        await self.file(source, run)
        changes = [await self._changes.current(ref) for ref in refs_of(source, run)]
        if not changes or any(change.status == "pending" for change in changes):
            return
        # A host may keep the reviewer's identity in context variables, which the run must not inherit.
        await asyncio.create_task(_resume(source, run, list(map(_decision, changes))), context=Context())
        await self.settle(source, refs_of(source, run))

    async def settle(self, source: Source, refs: Iterable[str], *, stop: Stop | None = None) -> None:
        """Record what the run did with each change that it has left behind."""
        by_run: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for change in (await self._changes.get_many(refs)).values():
            # A reading may have seen the run end just before the reviewer who stopped it says so.
            if change.run_id and (stop or not change.settled):
                by_run[change.run_id, change.session_id][change.id] = change.ref
        for (run_id, session_id), own in by_run.items():
            answers, waiting = await _answers(source.events(run_id, session_id), set(own))
            now = await self._changes.now()
            ended = partial(stopped, by=stop.by, at=stop.at) if stop else partial(abandoned, at=now)
            for id, ref in own.items():
                if id in answers:
                    await self._changes.update(ref, partial(_settled, partial(resumed, used=answers[id])))
                elif not waiting:
                    await self._changes.update(ref, partial(_settled, ended))

    async def erase_if_deleted(self, source: Source, change: Change) -> Change:
        """A deleted session takes its changes' arguments along."""
        if change.erased or change.run_id is None:
            return change
        # A later run may have the id of a deleted one.
        if (run := await source.run(change.run_id)) and run.created_at <= change.created_at:
            return change
        await self.settle(source, [change.ref])
        return await self._changes.erase(change)


async def _resume(source: Source, run: RunInfo, decisions: list[ApprovalDecision]) -> None:
    agent = source.attached.hosted(source.name)
    with suppress(InvalidResumeError):
        await agent.resume_stream(
            run.run_id, decisions, session_id=run.session_id, session_namespace=source.namespace
        )


async def _answers(
    events: AsyncIterator[AgentEvent], ids: set[str]
) -> tuple[dict[str, RecordedDecision], bool]:
    """A run's decisions, read as far as those on `ids`, and whether it is waiting for some."""
    found: dict[str, RecordedDecision] = {}
    waiting = False
    with suppress(RunNotFoundError, RunOrphanedError):
        async for event in events:
            waiting = event.type == "interrupt.required"
            if event.type == "interrupt.resolved":
                found |= {each.approval_id: each for each in event.decisions}
                if ids <= found.keys():
                    break
    return found, waiting


def for_reviewers(requests: list[ApprovalRequest]) -> list[ApprovalRequest]:
    """A resume answers all of a pause, so one that asks the user anything is not the hub's."""
    return requests if all(each.kind == "approval" for each in requests) else []


def refs_of(source: Source, run: RunInfo) -> list[str]:
    requests = for_reviewers(run.approval_requests)
    return [change_ref(source.project, run.run_id, each.approval_id) for each in requests]


def _change(source: Source, run: RunInfo, request: ApprovalRequest, ref: str, summary: str) -> Change:
    return Change(
        ref=ref,
        project=source.project,
        id=request.approval_id,
        session_id=run.session_id,
        session_ref=ref_of(source.project, run.session_id),
        tool=request.tool_call.name,
        tool_call_id=request.tool_call.tool_call_id,
        summary=summary,
        created_at=run.updated_at,
        expires_at=request.expires_at,
        run_id=run.run_id,
        principal=run.principal,
        warning=request.warning,
    )


def _decision(change: Change) -> ApprovalDecision:
    return ApprovalDecision(
        approval_id=change.id,
        approved=change.status == "approved",
        reason=change.reason or ("The request expired." if change.status == "expired" else None),
        decided_by=change.decided_by,
    )


def _settled(step: Callable[[Outcome], Outcome], change: Change) -> Change:
    return change.after(step).but(settled=True)

"""Drives the agent for a caller. The routes and AG-UI share it, so each rule has one place."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from agentdock_checkpoint.coordination import Tasks, call
from agentdock_contracts import (
    Agent,
    AgentDockError,
    AgentEvent,
    InvalidResumeError,
    Page,
    RecordedDecision,
    RunConflictError,
    RunInfo,
    RunNotFoundError,
    RunOptions,
    RunOrphanedError,
    RunResult,
    RunStatus,
    RunStream,
    SessionNotFoundError,
)

from .bodies import Decision, RunRequest
from .callers import Caller, ContextFor
from .streams import Streams

_T = TypeVar("_T")

_REPLAY_SECONDS = 5
"""How long to look through a run's events for a decision. A running run's events have no end to reach."""


class Service:
    """One agent, under the rules of who may start, decide and continue its runs."""

    def __init__(self, agent: Agent, context_for: ContextFor | None) -> None:
        self.agent = agent
        self.streams = Streams()
        self._context_for = context_for
        self._tasks = Tasks()

    async def find(self, caller: Caller, run_id: str) -> RunInfo:
        run = await self.agent.get_run(run_id, session_namespace=caller.namespace)
        if run and caller.may_see(run):
            return run
        raise RunNotFoundError(f"There is no run {run_id!r}.")

    async def list_runs(self, caller: Caller, status: RunStatus | None, **paging: Any) -> Page[RunInfo]:
        principal = None if "any" in (caller.sees, caller.approves) else caller.principal
        page = await self.agent.list_runs(
            status=status, principal=principal, session_namespace=caller.namespace, **paging
        )
        return Page[RunInfo](items=list(filter(caller.may_see, page.items)), next_cursor=page.next_cursor)

    async def list_approvals(self, caller: Caller, **paging: Any) -> Page[RunInfo]:
        if caller.approves == "none":
            return Page[RunInfo](items=[])
        principal = caller.principal if caller.approves == "own" else None
        return await self.agent.list_runs(
            status="waiting_for_approval", principal=principal, session_namespace=caller.namespace, **paging
        )

    async def stop(self, caller: Caller, run_id: str) -> bool:
        run = await self.find(caller, run_id)
        if not caller.owns(run) and run.status in ("running", "orphaned"):
            raise AgentDockError("You may stop another caller's run only while it waits.", code="forbidden")
        return await self.agent.stop(run_id, session_namespace=caller.namespace)

    def events(self, run: RunInfo, after: int = 0) -> AsyncIterator[AgentEvent]:
        return self.agent.events(
            run.run_id, session_id=run.session_id, after=after, session_namespace=run.session_namespace
        )

    async def start(self, caller: Caller, request: RunRequest) -> RunStream:
        if request.run_id:
            # Joining an orphaned run recovers it, and its tools would then run with this caller's context.
            earlier = await self.agent.get_run(request.run_id, session_namespace=caller.namespace)
            if earlier and earlier.principal != caller.principal:
                if earlier.session_id == request.session_id and not caller.owns(earlier):
                    raise SessionNotFoundError(f"There is no session {request.session_id!r}.")
                raise RunConflictError(f"Run id {request.run_id!r} is already used by another caller.")
        asked = request.model_dump(exclude={"prompt", "session_id"}, exclude_none=True)
        options = cast(RunOptions, asked) | caller.options
        options |= {"principal": caller.principal, "session_namespace": caller.namespace}
        options["on_other_owner"] = "allow" if caller.sees == "any" else "refuse"
        return await self._detached(
            self.agent.stream(request.prompt, caller.context, session_id=request.session_id, **options)
        )

    async def resume(self, caller: Caller, run_id: str, decisions: Sequence[Decision]) -> RunStream:
        run = await self.find(caller, run_id)
        if not caller.may_decide(run):
            raise AgentDockError("You may not decide this run's approval requests.", code="forbidden")
        context = await self._requesters_context(caller, run)
        signed = [{**dict(decision), "decided_by": caller.principal} for decision in decisions]
        try:
            return await self._detached(
                self.agent.resume_stream(
                    run_id, signed, context, session_id=run.session_id, session_namespace=caller.namespace
                )
            )
        except InvalidResumeError:
            after = await self._resumed_after(run, caller, decisions)
            if after is None:
                raise
            return _Rejoined(
                run_id=run_id,
                events=lambda: self.events(run, after),
                outcome=lambda: self._outcome(run, after, context),
            )

    async def recover(self, caller: Caller, run_id: str) -> RunResult:
        run = await self.find(caller, run_id)
        if run.principal != caller.principal and not caller.may_decide(run):
            raise AgentDockError("You may not continue another caller's run.", code="forbidden")
        return await self._recover(run, await self._requesters_context(caller, run))

    async def _requesters_context(self, caller: Caller, run: RunInfo) -> Any:
        if run.principal == caller.principal:
            return caller.context
        if self._context_for is None:
            raise RuntimeError("To continue another caller's run, agent_api needs context_for.")
        return await call(self._context_for, run.principal, run.session_namespace)

    async def _resumed_after(self, run: RunInfo, caller: Caller, decisions: Sequence[Decision]) -> int | None:
        """If the caller has sent these very decisions before, the position from which they took effect."""
        if len(sent := {each.approval_id: each for each in decisions}) < len(decisions):
            return None
        began = 0
        with suppress(TimeoutError, RunOrphanedError):
            async with asyncio.timeout(_REPLAY_SECONDS):
                async for event in self.events(run):
                    if event.type == "run.started":
                        began = event.logical_sequence - 1
                    elif event.type == "interrupt.resolved" and event.decisions[0].approval_id in sent:
                        return began if _are_recorded(sent, caller, event.decisions) else None
        return None

    async def _outcome(self, run: RunInfo, after: int, context: Any) -> RunResult:
        with suppress(RunOrphanedError):
            async for _ in self.events(run, after):
                pass
        return await self._recover(run, context, on_busy="wait")

    async def _recover(self, run: RunInfo, context: Any, **options: Any) -> RunResult:
        options |= {"session_id": run.session_id, "session_namespace": run.session_namespace}
        return await self._detached(self.agent.recover(run.run_id, context, **options))

    async def _detached(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Some servers and middleware cancel a request whose client has left. The run must not feel that."""
        return await asyncio.shield(self._tasks.spawn(work, context=copy_context()))


def _are_recorded(sent: dict[str, Decision], caller: Caller, recorded: list[RecordedDecision]) -> bool:
    return len(sent) == len(recorded) and all(
        each.decided_by == caller.principal
        and each.approval_id in sent
        and (sent[each.approval_id].approved, sent[each.approval_id].input) == (each.approved, each.input)
        for each in recorded
    )


@dataclass(frozen=True, kw_only=True)
class _Rejoined:
    """The stream of a resume that an earlier request made."""

    run_id: str
    events: Callable[[], AsyncIterator[AgentEvent]]
    outcome: Callable[[], Awaitable[RunResult]]

    def __aiter__(self) -> AsyncIterator[AgentEvent]:
        return self.events()

    async def result(self) -> RunResult:
        return await self.outcome()

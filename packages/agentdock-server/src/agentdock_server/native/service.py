"""Drives the agent for a caller. The routes and AG-UI share it, so each rule has one place."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from agentdock_checkpoint.coordination import Tasks, call
from agentdock_contracts import (
    Agent,
    AgentDockError,
    AgentEvent,
    ApprovalPendingError,
    InvalidArgumentError,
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
    SessionExistsError,
    SessionInfo,
    SessionNotFoundError,
    SubmitOptions,
)

from .bodies import Decision, ForkRequest, PromptRequest, RunRequest, SubmitRequest
from .callers import Caller, ContextFor
from .errors import HandedOverError
from .streams import Streams

_T = TypeVar("_T")

_ENDED = ("completed", "failed", "cancelled")
_VERDICT = ("approved", "input", "output")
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
        page = await self.agent.list_runs(
            status="waiting_for_approval", principal=principal, session_namespace=caller.namespace, **paging
        )
        items = [run for run in page.items if _awaits_approval(run) and caller.may_answer(run)]
        return Page[RunInfo](items=items, next_cursor=page.next_cursor)

    async def stop(self, caller: Caller, run_id: str) -> bool:
        run = await self.find(caller, run_id)
        if not (caller.owns(run) or _awaits_approval(run) or run.status in _ENDED):
            raise _forbidden("You may stop another caller's run only while it waits for approval.")
        return await self.agent.stop(run_id, session_namespace=caller.namespace)

    def events(self, run: RunInfo, after: int = 0) -> AsyncIterator[AgentEvent]:
        return self.agent.events(
            run.run_id, session_id=run.session_id, after=after, session_namespace=run.session_namespace
        )

    async def start(self, caller: Caller, request: RunRequest | SubmitRequest) -> RunStream:
        options = cast(RunOptions, await self._options(caller, request))
        return await self._detached(
            self.agent.stream(request.prompt, caller.context, session_id=request.session_id, **options)
        )

    async def submit(self, caller: Caller, request: SubmitRequest) -> RunInfo:
        if request.on_busy == "steer":
            if request.after is not None or request.at:
                raise InvalidArgumentError("A prompt that steers can't have after or at.")
            # A paused run takes no prompt, so that one is queued like any other.
            with suppress(ApprovalPendingError):
                return await self.find(caller, (await self.start(caller, request)).run_id)
        # The rest of a caller's options say how to wait for a session, and a submitted run always waits.
        known = SubmitOptions.__optional_keys__ | {"after", "at"}
        options = {
            name: each for name, each in (await self._options(caller, request)).items() if name in known
        }
        submitting = self.agent.submit(request.prompt, session_id=request.session_id, **options)
        return await self.find(caller, await self._detached(submitting))

    async def result(self, stream: RunStream) -> RunResult:
        with _naming_a_hand_over(stream.run_id):
            return await stream.result()

    async def resume(self, caller: Caller, run_id: str, decisions: Sequence[Decision]) -> RunStream:
        run = await self.find(caller, run_id)
        refusal: AgentDockError = InvalidResumeError(
            f"These requests of run {run_id!r} are not pending. It is now {run.status}."
        )
        if run.approval_requests and not caller.may_answer(run):
            refusal = _forbidden("You may not answer what this run waits for.")
        elif run.principal != caller.principal and not caller.reviews(run):
            raise _forbidden("You may not answer this run's requests.")
        # Only the requests that were checked may be answered, though the run may have paused again since.
        elif {each.approval_id for each in decisions} <= {each.approval_id for each in run.approval_requests}:
            try:
                return await self._resume(caller, run, decisions)
            except InvalidResumeError as error:
                refusal = error
        if (after := await self._resumed_after(run, caller, decisions)) is None:
            raise refusal
        return _Rejoined(
            run_id=run_id,
            events=lambda: self.events(run, after),
            outcome=lambda: self._outcome(caller, run, after),
        )

    async def recover(self, caller: Caller, run_id: str) -> RunResult:
        run = await self.find(caller, run_id)
        if run.principal != caller.principal and not caller.reviews(run):
            raise _forbidden("You may not continue another caller's run.")
        if run.status == "queued":
            raise AgentDockError(f"Run {run_id!r} hasn't begun. Follow its events.", code="run_queued")
        with _naming_a_hand_over(run_id):
            return await self._recover(caller, run)

    async def fork(self, caller: Caller, session_id: str, request: ForkRequest) -> SessionInfo:
        new_id = request.new_session_id
        forking = self.agent.fork_session(session_id, new_id, before=request.before, **caller.scope)
        return await self._created(caller, new_id, forking)

    async def import_session(
        self, caller: Caller, session_id: str, messages: list[dict[str, Any]]
    ) -> SessionInfo:
        if caller.imports == "none":
            raise _forbidden("You may not import a session.")
        if caller.imports == "text":
            _check_only_text(messages)
        importing = self.agent.import_session(
            session_id, messages, principal=caller.principal, session_namespace=caller.namespace
        )
        return await self._created(caller, session_id, importing)

    async def _created(self, caller: Caller, session_id: str, work: Awaitable[SessionInfo]) -> SessionInfo:
        try:
            return await work
        except SessionExistsError:
            # For someone else's session this raises that there is none.
            await self.agent.get_messages(session_id, limit=1, **caller.scope)
            raise

    async def _options(self, caller: Caller, request: PromptRequest) -> dict[str, Any]:
        if request.run_id:
            # Joining an orphaned run recovers it, and its tools would then run with this caller's context.
            earlier = await self.agent.get_run(request.run_id, session_namespace=caller.namespace)
            if earlier and earlier.principal != caller.principal:
                if earlier.session_id == request.session_id and not caller.owns(earlier):
                    raise SessionNotFoundError(f"There is no session {request.session_id!r}.")
                raise RunConflictError(f"Run id {request.run_id!r} is already used by another caller.")
        return {
            **request.model_dump(exclude={"prompt", "session_id"}, exclude_none=True),
            **caller.options,
            "principal": caller.principal,
            "session_namespace": caller.namespace,
            "on_other_owner": "allow" if caller.sees == "any" else "refuse",
        }

    async def _resume(self, caller: Caller, run: RunInfo, decisions: Sequence[Decision]) -> RunStream:
        context = await self._requesters_context(caller, run)
        signed = [{**dict(decision), "decided_by": caller.principal} for decision in decisions]
        return await self._detached(
            self.agent.resume_stream(
                run.run_id, signed, context, session_id=run.session_id, session_namespace=caller.namespace
            )
        )

    async def _requesters_context(self, caller: Caller, run: RunInfo) -> Any:
        if run.principal == caller.principal:
            return caller.context
        if self._context_for:
            return await call(self._context_for, run.principal, run.session_namespace)
        if not self.agent.continues_runs:
            raise RuntimeError("To continue another caller's run, the agent or agent_api needs context_for.")
        return None

    async def _resumed_after(self, run: RunInfo, caller: Caller, decisions: Sequence[Decision]) -> int | None:
        """If the caller has sent these very decisions before, the position from which they took effect."""
        if len(sent := {each.approval_id: each for each in decisions}) < len(decisions):
            return None
        if run.status == "queued":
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

    async def _outcome(self, caller: Caller, run: RunInfo, after: int) -> RunResult:
        with suppress(RunOrphanedError):
            async for _ in self.events(run, after):
                pass
        return await self._recover(caller, run, on_busy="wait")

    async def _recover(self, caller: Caller, run: RunInfo, **options: Any) -> RunResult:
        context = await self._requesters_context(caller, run)
        options |= {"session_id": run.session_id, "session_namespace": run.session_namespace}
        return await self._detached(self.agent.recover(run.run_id, context, **options))

    async def _detached(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Some servers and middleware cancel a request whose client has left. The run must not feel that."""
        return await asyncio.shield(self._tasks.spawn(work, context=copy_context()))


def _check_only_text(messages: list[dict[str, Any]]) -> None:
    """The model takes a system message as the application's word, and a tool's result as a fact."""
    for index, message in enumerate(messages):
        if not (
            message.keys() == {"role", "content"}
            and message["role"] in ("user", "assistant")
            and isinstance(message["content"], str)
        ):
            raise _forbidden(
                f"messages[{index}]: You may import only a role, user or assistant, with a string as content."
            )


def _forbidden(why: str) -> AgentDockError:
    return AgentDockError(why, code="forbidden")


def _awaits_approval(run: RunInfo) -> bool:
    return any(request.kind == "approval" for request in run.approval_requests)


@contextmanager
def _naming_a_hand_over(run_id: str) -> Iterator[None]:
    try:
        yield
    except AgentDockError as error:
        if error.code == HandedOverError.code:
            raise HandedOverError(run_id) from error
        raise


def _are_recorded(sent: dict[str, Decision], caller: Caller, recorded: list[RecordedDecision]) -> bool:
    return len(sent) == len(recorded) and all(
        each.decided_by == caller.principal
        and each.approval_id in sent
        and all(getattr(sent[each.approval_id], name) == getattr(each, name) for name in _VERDICT)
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

"""Finds the hooks that wait in an agent's runs, answers them, and fires their timeouts."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from datetime import UTC, datetime
from typing import Any, Protocol, Self, TypeAlias

from pydantic_core import PydanticSerializationError, to_jsonable_python

from agentdock import (
    AgentClosedError,
    AgentDock,
    AgentDockError,
    ApprovalDecision,
    ApprovalRequest,
    InvalidArgumentError,
    InvalidResumeError,
    RunHandle,
    RunResult,
    SessionBusyError,
)
from agentdock_checkpoint.coordination import Tasks, call
from agentdock_contracts import RunInfo

from .durations import DurationLike, positive_duration
from .hooks import CALL_PREFIX, UNANSWERED, PendingHook, question_of

logger = logging.getLogger("agentdock.toolkit")

ContextFor: TypeAlias = Callable[[str | None, str | None], Any]


class HookNotWaitingError(InvalidResumeError):
    """No hook with that id waits: it was answered, its time ran out, or its run ended."""

    code = "hook_not_waiting"


class _HasHooks(Protocol):
    @property
    def hooks(self) -> "HookRegistry": ...


class HookRegistry:
    """The hooks of one agent and namespace.

    An agent with its own `context_for` fires timeouts by itself. For others, this does in `async with`.
    """

    def __init__(
        self,
        dock: AgentDock,
        context_for: ContextFor | None = None,
        namespace: str | None = None,
        poll_interval: float = 1,
    ) -> None:
        if not (context_for is None or callable(context_for)):
            raise InvalidArgumentError("context_for must be a function of (principal, namespace).")
        self._dock = dock
        self._context_for = context_for
        self._namespace = namespace
        # Agents that share a database may be kept apart by their default namespaces alone.
        self._fires_everywhere = namespace is None and dock.session_namespace is None
        self._poll_interval = poll_interval
        self._tasks = Tasks(logger)
        self._watchers: list[asyncio.Task[None]] = []
        self._firing = asyncio.Lock()
        self._fired: dict[tuple[str | None, str], asyncio.Task[RunResult]] = {}
        """By namespace and session, the runs that a timeout has continued here, until they end or wait."""

    async def resume(
        self,
        hook_id: str,
        answer: object,
        *,
        decided_by: str | None = None,
        others: Sequence[ApprovalDecision] = (),
    ) -> RunResult:
        """Answer a hook, and continue its run here until that ends or waits again.

        An answer of the wrong type raises `InvalidArgumentError`, and the hook still waits. If the run also
        waits for approvals that are no hooks, `others` decides them.
        """
        try:
            data = to_jsonable_python(answer)
        except (PydanticSerializationError, ValueError):
            raise InvalidArgumentError(
                f"An answer can't be this {type(answer).__name__}: it has no JSON form."
            ) from None
        result = await self._decide(
            hook_id, others, approved=True, input={"answer": data}, decided_by=decided_by
        )
        if (again := _request_for(hook_id, result.approval_requests)) and again.warning:
            raise InvalidArgumentError(f"{again.warning} The hook still waits.")
        return result

    async def reject(
        self,
        hook_id: str,
        reason: str | None = None,
        *,
        decided_by: str | None = None,
        others: Sequence[ApprovalDecision] = (),
    ) -> RunResult:
        """Make the hook's `wait` raise `HookRejectedError`, and continue its run here."""
        return await self._decide(hook_id, others, approved=False, reason=reason, decided_by=decided_by)

    async def expire(self) -> list[RunResult]:
        """Fire every timeout that is due, and return the results of the runs that this continued."""
        runs, _ = await self._fire_due()
        return [await asyncio.shield(run) for run in runs]

    async def wait_for_timeouts(self, session_id: str) -> None:
        """Wait for a look at the timeouts that has begun, and for this session's run if one continued it."""
        await asyncio.sleep(0)  # A watcher that was just made takes the lock.
        async with self._firing:
            run = self._fired.get((self._namespace or self._dock.session_namespace, session_id))
        if run:
            await asyncio.wait([run])

    async def list(self, name: str | None = None) -> "Sequence[PendingHook]":
        """The hooks that wait, newest first: all, or those with this name."""
        hooks = [
            _pending(run, request)
            async for run in self._waiting_runs()
            for request in run.approval_requests
            if question_of(request.approval_id)
        ]
        return [hook for hook in hooks if name in (None, hook.name)]

    async def __aenter__(self) -> Self:
        self._watchers.append(self._tasks.spawn(self._watch()))
        return self

    async def __aexit__(self, *_: object) -> None:
        watcher = self._watchers.pop()
        watcher.cancel()
        if not watcher.done():
            await asyncio.wait([watcher])

    async def _decide(self, hook_id: str, others: Sequence[ApprovalDecision], **verdict: Any) -> RunResult:
        while True:
            run, request = await self._find(hook_id)
            decision = ApprovalDecision(approval_id=request.approval_id, **verdict)
            if handle := await self._continue(run, [decision, *others]):
                break
        result = await handle.result()
        outcomes = {each.approval_id: each.outcome for each in result.decisions}
        if outcomes.get(request.approval_id) == "expired":
            raise HookNotWaitingError(
                f"The time of hook {hook_id!r} ran out, so its run went on without this."
            )
        return result

    async def _find(self, hook_id: str) -> tuple[RunInfo, ApprovalRequest]:
        run_id = str(hook_id).rpartition(":")[0]
        while run_id and (run := await self._dock.get_run(run_id, session_namespace=self._namespace)):
            if request := _request_for(hook_id, run.approval_requests):
                return run, request
            if run.status != "running":
                break
            # The run may be taking the answer to another of its hooks, and then asks this one again.
            async for _ in self._dock.events(
                run_id, session_id=run.session_id, session_namespace=self._namespace
            ):
                pass
        raise HookNotWaitingError(f"No hook {hook_id!r} waits. It may have been answered, or have timed out.")

    async def _continue(self, run: RunInfo, decisions: Sequence[ApprovalDecision]) -> RunHandle | None:
        """Resume the run, or return `None` if someone else did first. Its other hooks expire or ask again."""
        decided = {decision.approval_id for decision in decisions}
        rest = [
            ApprovalDecision(approval_id=request.approval_id, approved=False, input=UNANSWERED)
            for request in run.approval_requests
            if question_of(request.approval_id) and request.approval_id not in decided
        ]
        context = self._context_for and await call(self._context_for, run.principal, run.session_namespace)
        try:
            return await self._dock.resume_stream(
                run.run_id,
                [*decisions, *rest],
                context,
                session_id=run.session_id,
                session_namespace=run.session_namespace,
            )
        except SessionBusyError:
            return None
        except InvalidResumeError:
            now = await self._dock.get_run(run.run_id, session_namespace=run.session_namespace)
            if now and now.approval_requests == run.approval_requests:
                raise
            return None

    async def _fire_due(self) -> "tuple[Sequence[asyncio.Task[RunResult]], float | None]":
        """The runs that were continued, and the seconds until the next look, unless none is needed."""
        fired, began = [], time.monotonic()
        async with self._firing:
            waiting = self._waiting_runs(everywhere=self._fires_everywhere)
            runs = [run async for run in waiting if _can_time_out(run)]
            due = {id(run) for run in runs if any(map(_is_due, run.approval_requests))}
            for run in runs:
                if id(run) in due and await self._is_own(run) and (task := await self._fire(run)):
                    fired.append(task)
        if self._dock.continues_runs and all(run.agent for run in runs):
            return fired, None
        requests = [request for run in runs if id(run) not in due for request in run.approval_requests]
        deadlines = [each.expires_at.timestamp() - time.time() for each in requests if each.expires_at]
        # However many runs wait, looking for new hooks takes a tenth of the time at most.
        return fired, min([max(self._poll_interval, (time.monotonic() - began) * 10), *deadlines])

    async def _is_own(self, run: RunInfo) -> bool:
        """Another namespace may be another agent's, whose calls this one would only fail."""
        if not self._fires_everywhere or run.session_namespace is None:
            return True
        session = await self._dock.get_session(run.session_id, session_namespace=run.session_namespace)
        replies = [each for each in session.messages if each.role == "assistant"] if session else []
        calls = [part for reply in replies[-1:] for part in reply.content if part.type == "tool-call"]
        return any(self._dock.get_tool(each.name) for each in calls)

    async def _fire(self, run: RunInfo) -> asyncio.Task[RunResult] | None:
        try:
            if (handle := await self._continue(run, [])) is None:
                return None
        except AgentClosedError:
            raise
        except Exception:
            logger.exception("A hook of run %r timed out, but the run couldn't be continued.", run.run_id)
            return None
        key = run.session_namespace, run.session_id
        task = self._fired[key] = self._tasks.spawn(handle.result())
        task.add_done_callback(lambda _: self._fired.pop(key, None))
        return task

    async def _watch(self) -> None:
        while True:
            try:
                _, pause = await self._fire_due()
            except AgentClosedError:
                return
            except AgentDockError as error:
                logger.warning("Waiting hooks couldn't be read: %s", error)
                pause = self._poll_interval
            if pause is None:
                return
            await asyncio.sleep(pause)

    async def _waiting_runs(self, *, everywhere: bool = False) -> AsyncIterator[RunInfo]:
        cursor = None
        while True:
            page = await self._dock.list_runs(
                status="waiting_for_approval",
                limit=1000,
                cursor=cursor,
                session_namespace=self._namespace,
                all_namespaces=everywhere,
            )
            for run in page.items:
                yield run
            if (cursor := page.next_cursor) is None:
                return


def get_hook_registry(
    agent: AgentDock | _HasHooks,
    *,
    context_for: ContextFor | None = None,
    session_namespace: str | None = None,
    poll_interval: DurationLike = 1,
) -> HookRegistry:
    """The hooks that wait in the agent's database, whichever process asked them.

    A run's context is never stored, so `context_for(principal, namespace)`, sync or async, builds it again.
    An agent that has its own needs none here.
    """
    if isinstance(own := getattr(agent, "hooks", None), HookRegistry):
        agent = own._dock
    if not isinstance(agent, AgentDock):
        raise InvalidArgumentError("get_hook_registry takes an AgentDock, or an agent from create_agent.")
    seconds = positive_duration("poll_interval", poll_interval).total_seconds()
    return HookRegistry(agent, context_for, session_namespace, seconds)


def _can_time_out(run: RunInfo) -> bool:
    """A timeout decides nobody's approval, so a run that also waits for one stays until that is decided."""
    requests = run.approval_requests
    return all(question_of(each.approval_id) for each in requests) and any(
        each.expires_at for each in requests
    )


def _is_due(request: ApprovalRequest) -> bool:
    return request.expires_at is not None and request.expires_at <= datetime.now(UTC)


def _request_for(hook_id: str, requests: Sequence[ApprovalRequest]) -> ApprovalRequest | None:
    question = hook_id.rpartition(":")[2]
    return next((request for request in requests if question_of(request.approval_id) == question), None)


def _pending(run: RunInfo, request: ApprovalRequest) -> PendingHook:
    asked = request.tool_call
    return PendingHook(
        id=f"{run.run_id}:{question_of(request.approval_id)}",
        name=asked.name.removeprefix(CALL_PREFIX),
        description=asked.input["description"],
        payload=asked.input["payload"],
        answer_schema=asked.input["answerSchema"],
        expires_at=request.expires_at,
        run_id=run.run_id,
        session_id=run.session_id,
        principal=run.principal,
    )

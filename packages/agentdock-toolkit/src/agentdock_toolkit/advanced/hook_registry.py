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
    """The hooks of one agent and namespace. Within `async with`, it also fires timeouts as they fall due."""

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
        self._poll_interval = poll_interval
        self._tasks = Tasks(logger)
        self._watchers: list[asyncio.Task[None]] = []
        self._firing = asyncio.Lock()
        self._fired: dict[str, asyncio.Task[RunResult]] = {}
        """By session, the runs that a timeout has continued here, until they end or wait."""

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
            run = self._fired.get(session_id)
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
                session_namespace=self._namespace,
            )
        except SessionBusyError:
            return None
        except InvalidResumeError:
            now = await self._dock.get_run(run.run_id, session_namespace=self._namespace)
            if now and now.approval_requests == run.approval_requests:
                raise
            return None

    async def _fire_due(self) -> "tuple[Sequence[asyncio.Task[RunResult]], float]":
        """The runs that were continued, and the seconds until it is time to look again."""
        fired, deadlines, began = [], [], time.monotonic()
        async with self._firing:
            for run in [run async for run in self._waiting_runs()]:
                requests = run.approval_requests
                # A timeout decides nobody's approval, so such a run stays until that is decided.
                if not all(question_of(request.approval_id) for request in requests):
                    continue
                if not any(map(_is_due, requests)):
                    deadlines += [
                        request.expires_at.timestamp() for request in requests if request.expires_at
                    ]
                elif task := await self._fire(run):
                    fired.append(task)
        # However many runs wait, looking for new hooks takes a tenth of the time at most.
        poll = max(self._poll_interval, (time.monotonic() - began) * 10)
        return fired, min([poll, *[deadline - time.time() for deadline in deadlines]])

    async def _fire(self, run: RunInfo) -> asyncio.Task[RunResult] | None:
        try:
            if (handle := await self._continue(run, [])) is None:
                return None
        except AgentClosedError:
            raise
        except Exception:
            logger.exception("A hook of run %r timed out, but the run couldn't be continued.", run.run_id)
            return None
        task = self._fired[run.session_id] = self._tasks.spawn(handle.result())
        task.add_done_callback(lambda _: self._fired.pop(run.session_id, None))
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
            await asyncio.sleep(pause)

    async def _waiting_runs(self) -> AsyncIterator[RunInfo]:
        cursor = None
        while True:
            page = await self._dock.list_runs(
                status="waiting_for_approval", limit=1000, cursor=cursor, session_namespace=self._namespace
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
    An agent from `create_agent` may have its own.
    """
    if isinstance(own := getattr(agent, "hooks", None), HookRegistry):
        agent, context_for = own._dock, context_for or own._context_for
    if not isinstance(agent, AgentDock):
        raise InvalidArgumentError("get_hook_registry takes an AgentDock, or an agent from create_agent.")
    seconds = positive_duration("poll_interval", poll_interval).total_seconds()
    return HookRegistry(agent, context_for, session_namespace, seconds)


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

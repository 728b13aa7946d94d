"""Running one call: its start is stored first, and whatever it and the middleware do becomes an entry."""

import asyncio
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from contextvars import copy_context
from secrets import token_hex
from typing import Any

from pydantic import TypeAdapter

from agentdock_checkpoint.coordination import Timeout
from agentdock_contracts import (
    ApprovalRequest,
    InvalidValueError,
    TextPart,
    ToolCall,
    ToolResult,
)

from ..journal.answers import failure
from ..journal.entries import CallAnswered, CallStarted, CallSuspended, Entry, Noted
from ..journal.run_state import detached
from ..tools.context import CallError, Suspension, ToolContext, ToolError
from ..values import MEDIA, normalize
from .backgrounding import to_background
from .call_scope import Background, CallScope
from .checks import CheckedCall
from .repeats import choose_key, note_settled, note_start
from .run import Run
from .supervision import MiddlewareError, MiddlewareTimeout, raised, ungrouped

logger = logging.getLogger("agentdock")

_REQUESTS = TypeAdapter(list[ApprovalRequest])


class LeftRunning(BaseException):
    """Raised by a child agent's tool when the child has been handed over. The call gets no answer here."""


def new_request(call: ToolCall, **details: Any) -> ApprovalRequest:
    return ApprovalRequest(approval_id=f"apr_{token_hex(12)}", tool_call=call, **details)


async def execute(run: Run, call: CheckedCall) -> None:
    writer, state = run.writer, call.state
    execution = _Execution(run, call)
    started = CallStarted(
        call_id=state.call.tool_call_id,
        key=execution.key,
        fingerprints=call.fingerprints,
        read_only=call.tool.read_only or None,
    )
    writer.add(started)
    await note_start(run, started)
    await writer.commit()
    writer.add(*await execution.outcome())
    writer.flush()
    # In Python 3.11, `cancelling` also stays true after a middleware's task group has failed.
    task = asyncio.current_task()
    if task and task.cancelling() and (execution.cancelled or run.stop_reason is not None):
        raise asyncio.CancelledError
    # A repeat that fails says nothing of the call that it repeated.
    answer = state.answer
    if (
        answer
        and not state.backgrounded
        and not answer.uncertain
        and not (answer.result.error_code and call.earlier_keys)
    ):
        note_settled(run, started, answer.result)


class _Execution:
    """Whatever the middleware makes of the result, this knows whether the tool may have taken effect."""

    def __init__(self, run: Run, call: CheckedCall) -> None:
        state = self._state = call.state
        self.key = state.started.key if state.started else choose_key(run, call.earlier_keys)
        self._run = run
        self._call = call
        self._timeout = call.tool.timeout or run.settings.tool_timeout or math.inf
        self._elapsed = state.elapsed
        self._no_effect = state.started is None
        self._succeeded = self._over = self.cancelled = False

    async def outcome(self) -> list[Entry]:
        state, shown = self._state, self._run.settings.max_tool_result_chars
        try:
            try:
                result = await (self._through_middleware() if self._run.hooks.tool else self._invoke())
            except Suspension as suspension:
                requests = _requests(state.call, suspension.questions)
                return [
                    CallSuspended(call_id=state.call.tool_call_id, requests=requests, elapsed=self._elapsed)
                ]
            except Background as background:
                return await to_background(self._run, state, background.wait, self._elapsed)
            except LeftRunning:
                return []
        except ToolError as error:
            certain = self._no_effect and not error.outcome_unknown
            return [
                failure(state, error.error_code, str(error) or "It failed.", shown=shown, certain=certain)
            ]
        # A middleware that answers in the tool's place doesn't settle what the tool did, now or earlier.
        settled = self._succeeded or (self._no_effect and not self._call.earlier_keys)
        return [CallAnswered(result=result, shown=shown, uncertain=None if settled else True)]

    async def _through_middleware(self) -> ToolResult:
        try:
            async with MiddlewareTimeout(
                min(self._run.settings.middleware_timeout, self._timeout)
            ) as timeout:
                value = await self._layer(0, detached([self._state.call])[0], timeout)
        except MiddlewareError as error:
            raise CallError("tool_execution_failed", str(error)) from None
        finally:
            self._over = True
        return _result(self._state.call, value)

    async def _layer(self, index: int, call: ToolCall, timeout: MiddlewareTimeout) -> object:
        chain, called = self._run.hooks.tool, False
        middleware = chain[index]

        async def call_next() -> object:
            nonlocal called
            if called or self._over:
                raise MiddlewareError(middleware, "called on twice, or after it had returned")
            called = True
            try:
                if index + 1 < len(chain):
                    return await self._layer(index + 1, call, timeout)
                with timeout:
                    result = await self._invoke()
                return [result.output, *result.media] if result.media else result.output
            finally:
                timeout.hand_to(middleware)

        timeout.hand_to(middleware)
        try:
            return await middleware.wrap_tool(call, self._run.view, call_next)
        except (Exception, SystemExit, BaseExceptionGroup) as caught:
            if isinstance(error := ungrouped(caught), ToolError | Suspension | Background | LeftRunning):
                raise error from error.__cause__
            raise CallError("tool_execution_failed", str(raised(middleware, error))) from error

    async def _invoke(self) -> ToolResult:
        call, ctx, timeout = self._call, self._context(), Timeout(self._timeout - self._elapsed)
        self._no_effect = False
        task = self._run.storage.tasks.spawn(_enter(call, ctx), context=copy_context())
        try:
            # Not `wait_for`, which would hang on a tool that ignores its cancellation.
            with suppress(TimeoutError), timeout:
                await asyncio.wait([task])
        except asyncio.CancelledError:
            # A result that exists is kept, also when the run is cancelled at this moment.
            if not task.done():
                raise
            self.cancelled = True
        finally:
            self._elapsed += timeout.used()
            if not task.done():
                ctx.signal.set()
                task.cancel()
        if not task.done():
            raise CallError("tool_timeout", f"The call took more than {self._timeout:g} s.")
        result = _result(self._state.call, self._value_of(task))
        self._succeeded = True
        return result

    def _value_of(self, task: "asyncio.Task[object]") -> object:
        try:
            return task.result()
        except (Suspension, Background, LeftRunning):
            raise
        except ToolError as error:
            self._no_effect = not error.outcome_unknown and not any(
                map(_took_effect, self._state.notes.values())
            )
            raise
        except BaseException as error:
            # The exception's text may hold secrets, so only the log gets it.
            logger.error("Tool %r failed.", self._state.call.name, exc_info=error)
            raise CallError("tool_execution_failed", f"The tool raised {type(error).__name__}.") from error

    def _context(self) -> ToolContext:
        run, state = self._run, self._state
        return ToolContext(
            context=run.context,
            tool_call_id=state.call.tool_call_id,
            idempotency_key=self.key,
            run_id=run.run_id,
            session_id=run.address.session_id,
            session_namespace=run.address.namespace,
            principal=run.settings.principal,
            metadata=run.view.metadata,
            decisions=tuple(state.decisions),
            all_decisions=tuple(state.all_decisions),
            _scope=CallScope(run, state),
            _run=run,
        )


async def _enter(call: CheckedCall, ctx: ToolContext) -> object:
    try:
        return await call.tool.invoke(call.parsed, ctx)
    except BaseExceptionGroup as group:
        # The tool waited inside a `TaskGroup`.
        if all(isinstance(each, Suspension | Background) for each in group.exceptions):
            raise group.exceptions[0] from None
        raise


def _took_effect(note: Noted) -> bool:
    return note.name.startswith("step:") and note.outcome != "failed"


def _requests(call: ToolCall, questions: Sequence[ToolCall | ApprovalRequest]) -> list[ApprovalRequest]:
    try:
        requests = [each if isinstance(each, ApprovalRequest) else new_request(each) for each in questions]
        return _REQUESTS.validate_python(normalize(requests))
    except Exception as error:
        raise _unusable(call, error) from None


def _result(call: ToolCall, value: object) -> ToolResult:
    """A media part, or a list that has some, gives media. All else is the output."""
    try:
        items: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
        if media := [item for item in items if type(item) in MEDIA]:
            rest = [
                item.text if type(item) is TextPart else item for item in items if type(item) not in MEDIA
            ]
            value = rest[0] if len(rest) == 1 else rest or ""
        output = normalize(value)
        return ToolResult(
            tool_call_id=call.tool_call_id, name=call.name, output=output, media=media and normalize(media)
        )
    except Exception as error:
        raise _unusable(call, error) from None


def _unusable(call: ToolCall, error: Exception) -> CallError:
    logger.error("The result of tool %r can't be stored.", call.name, exc_info=error)
    cause = error if isinstance(error, InvalidValueError) else f"reading it raised {type(error).__name__}"
    return CallError("tool_output_invalid", f"The tool's result can't be used: {cause}.")

"""Running one call: its start is stored first, and whatever it does becomes an entry."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from secrets import token_hex
from typing import Any

from pydantic import TypeAdapter

from agentdock_contracts import (
    ApprovalRequest,
    AudioPart,
    FilePart,
    ImagePart,
    InvalidValueError,
    TextPart,
    ToolCall,
    ToolErrorCode,
    ToolResult,
    VideoPart,
    clean_text,
)

from ..journal.entries import CallAnswered, CallStarted, CallSuspended
from ..journal.run_state import CallState
from ..tools.context import Suspension, ToolContext, ToolError
from ..values import normalize
from .answers import failure
from .checks import CheckedCall
from .phase import Phase
from .repeats import choose_key, note_settled, note_start

logger = logging.getLogger("agentdock")

_MEDIA = (ImagePart, AudioPart, VideoPart, FilePart)
_MAX_PROGRESS_CHARS = 100_000
_REQUESTS = TypeAdapter(list[ApprovalRequest])


def new_request(call: ToolCall, **details: Any) -> ApprovalRequest:
    return ApprovalRequest(approval_id=f"apr_{token_hex(12)}", tool_call=call, **details)


async def execute(phase: Phase, call: CheckedCall) -> None:
    writer, state = phase.writer, call.state
    key = state.started.key if state.started else choose_key(phase, call.earlier_keys)
    started = CallStarted(call_id=state.call.tool_call_id, key=key, fingerprints=call.fingerprints)
    writer.add(started)
    await note_start(phase, started)
    await writer.commits.wait()
    with phase.order.blueprint.observer.around_call(phase, state):
        await _run(phase, call, key)
    writer.commits.now()
    # A repeat that fails says nothing of the call that it repeated.
    if (
        (answer := state.answer)
        and not answer.uncertain
        and not (answer.result.error_code and call.earlier_keys)
    ):
        note_settled(phase, started)


async def _run(phase: Phase, call: CheckedCall, key: str) -> None:
    state, ctx = call.state, _context(phase, call, key)
    timeout = call.tool.timeout or phase.settings.tool_timeout or math.inf
    began = time.monotonic() - (state.suspended.elapsed if state.suspended else 0)
    task = phase.order.runtime.tasks.spawn(_invoke(call, ctx))
    try:
        # Not `wait_for`, which would hang on a tool that ignores its cancellation.
        await asyncio.wait(
            [task], timeout=None if timeout == math.inf else began + timeout - time.monotonic()
        )
        if not task.done():
            phase.writer.add(failure(state, "tool_timeout", f"The call took more than {timeout:g} s."))
    finally:
        # Also when the run is cancelled at this moment: a result that exists is kept.
        if task.done():
            phase.writer.add(_outcome(phase, state, task, time.monotonic() - began))
        else:
            ctx.signal.set()
            task.cancel()


async def _invoke(call: CheckedCall, ctx: ToolContext) -> object:
    return await call.tool.invoke(call.parsed, ctx)


def _context(phase: Phase, call: CheckedCall, key: str) -> ToolContext:
    order = phase.order
    return ToolContext(
        context=order.context,
        tool_call_id=call.state.call.tool_call_id,
        idempotency_key=key,
        run_id=order.run_id,
        session_id=order.address.session_id,
        session_namespace=order.address.namespace,
        decisions=tuple(call.state.decisions),
        all_decisions=tuple(call.state.all_decisions),
        _report=_reporter(phase, call.state),
        _phase=phase,
    )


def _reporter(phase: Phase, state: CallState) -> Callable[[str], None]:
    loop, thread = asyncio.get_running_loop(), threading.get_ident()

    def report(text: str) -> None:
        if threading.get_ident() != thread:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(report, text)
        elif state.running and state.answer is None:
            phase.writer.progress(state.call.tool_call_id, clean_text(text[:_MAX_PROGRESS_CHARS]))

    return report


def _outcome(
    phase: Phase, state: CallState, task: "asyncio.Task[object]", elapsed: float
) -> CallAnswered | CallSuspended:
    shown, call = phase.settings.max_tool_result_chars, state.call
    questions: Sequence[ToolCall | ApprovalRequest] = ()
    try:
        value = task.result()
    except Suspension as suspension:
        questions = suspension.questions
    except ToolError as error:
        code: ToolErrorCode = "tool_outcome_unknown" if error.outcome_unknown else "tool_execution_failed"
        return failure(
            state, code, str(error) or "It failed.", shown=shown, certain=not error.outcome_unknown
        )
    except BaseException as error:
        # The exception's text may hold secrets, so only the log gets it.
        logger.error("Tool %r failed.", call.name, exc_info=error)
        return failure(state, "tool_execution_failed", f"The tool raised {type(error).__name__}.")
    try:
        if questions:
            requests = [
                each if isinstance(each, ApprovalRequest) else new_request(each) for each in questions
            ]
            requests = _REQUESTS.validate_python(normalize(requests))
            return CallSuspended(call_id=call.tool_call_id, requests=requests, elapsed=elapsed)
        return CallAnswered(result=_result(call, value), shown=shown)
    except Exception as error:
        logger.error("The result of tool %r can't be stored.", call.name, exc_info=error)
        cause = error if isinstance(error, InvalidValueError) else f"reading it raised {type(error).__name__}"
        return failure(state, "tool_output_invalid", f"The tool's result can't be used: {cause}.")


def _result(call: ToolCall, value: object) -> ToolResult:
    """A media part, or a list that has some, gives media. All else is the output."""
    items: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    media = [item for item in items if type(item) in _MEDIA]
    if media:
        rest = [item.text if type(item) is TextPart else item for item in items if type(item) not in _MEDIA]
        value = rest[0] if len(rest) == 1 else rest or ""
    return ToolResult(
        tool_call_id=call.tool_call_id,
        name=call.name,
        output=normalize(value),
        media=media and normalize(media),
    )

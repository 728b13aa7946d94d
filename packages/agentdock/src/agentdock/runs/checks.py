"""What a call must pass before it may start: validation, authorization and the approval rule."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from agentdock_checkpoint.coordination import Timeout, call
from agentdock_contracts import InvalidValueError, ToolCall, ToolErrorCode

from ..journal.answers import failure, outcome_unknown
from ..journal.run_state import CallState
from ..tools.definition import Authorization, Tool
from .editing import reuse
from .repeats import earlier_keys, fingerprint
from .run import Run

logger = logging.getLogger("agentdock")


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckedCall:
    """A call that is valid and authorized."""

    state: CallState
    tool: Tool
    parsed: Any
    needs_approval: bool
    fingerprints: list[str]
    earlier_keys: list[str]
    """Of calls with the same tool and input that may have taken effect."""


class RefusalError(Exception):
    def __init__(self, code: ToolErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code


async def check(run: Run, state: CallState) -> CheckedCall | None:
    """The checked call, or `None` once it has been answered without running."""
    try:
        checked = await _check(run, state)
    except RefusalError as refusal:
        shown = run.settings.max_tool_result_chars
        answer = (
            outcome_unknown(state)
            if state.running
            else failure(state, refusal.code, str(refusal), shown=shown)
        )
        run.writer.add(answer)
        return None
    return None if not state.started and await reuse(run, state, checked.fingerprints[0]) else checked


async def _check(run: Run, state: CallState) -> CheckedCall:
    asked, approval = state.call, state.approval
    if approval and not approval.approved:
        reason = f" Reason: {approval.reason}" if approval.reason else ""
        raise RefusalError("tool_rejected", f"The call was rejected, and didn't run.{reason}")
    tool, reply = run.tools.get_tool(asked.name), run.state.last_reply
    if state.woken and state.woken.cancelled:
        raise RefusalError("tool_cancelled", "The call was cancelled while it waited.")
    if tool is None or (reply and asked.tool_call_id in (reply.not_offered or ())):
        raise RefusalError("tool_unknown", f"There is no tool named {asked.name[:100]!r}.")
    if state.running and not tool.idempotent:
        raise RefusalError("tool_outcome_unknown", "")
    if asked.malformed_input is not None:
        message = f"The arguments are not one complete JSON object: {asked.malformed_input[:200]}"
        raise RefusalError("tool_input_invalid", message)
    # `ModelReply` drops such calls, but 0.5.0 stored them, and its runs can still be recovered.
    if reply and reply.finish_reason != "tool_calls" and not (approval or state.started):
        message = f"The call didn't run, because its reply was cut off or blocked ({reply.finish_reason})."
        raise RefusalError("tool_input_invalid", message)
    try:
        parsed = tool.shape.parse(asked.input)
    except InvalidValueError as error:
        raise RefusalError("tool_input_invalid", f"Invalid arguments. {error}") from None
    needs_approval = await _apply_rules(run, state, tool, parsed)
    own = fingerprint(tool, parsed)
    return CheckedCall(
        state=state,
        tool=tool,
        parsed=parsed,
        needs_approval=needs_approval,
        fingerprints=[own, *_fingerprint_before_edit(state, tool)],
        earlier_keys=earlier_keys(run, own),
    )


async def _apply_rules(run: Run, state: CallState, tool: Tool, parsed: object) -> bool:
    """Authorize the call, and return whether it needs approval."""
    rule = tool.requires_approval
    if state.started:
        rule = False
    elif state.request:
        # A default that has changed since the request is something that nobody approved.
        shown, now = state.request.defaults, tool.shape.defaults_for(state.call.input)
        rule = any(shown[name] != now[name] for name in shown.keys() & now.keys())
    if tool.authorize or callable(rule):
        # The rules judge what the tool will get: defaults filled in, and validators applied.
        judged = state.call.model_copy(update={"input": tool.shape.dump(parsed)})
        if tool.authorize:
            await _authorize(run, tool.authorize, judged)
        if callable(rule):
            rule = await _consult(run, rule, judged, "The approval rule")
    if not isinstance(rule, bool):
        raise RefusalError("authorization_failed", "The approval rule gave no verdict.")
    return rule


def _fingerprint_before_edit(state: CallState, tool: Tool) -> list[str]:
    """The model may repeat what it asked for, and not what the reviewer made of it."""
    if state.edited and state.request:
        with suppress(InvalidValueError):
            return [fingerprint(tool, tool.shape.parse(state.request.tool_call.input))]
    return []


async def _authorize(run: Run, authorize: Callable[..., object], judged: ToolCall) -> None:
    verdict = await _consult(run, authorize, judged, "Authorization")
    allowed, reason = (
        (verdict.allowed, verdict.reason) if isinstance(verdict, Authorization) else (verdict, None)
    )
    if not isinstance(allowed, bool):
        logger.error("authorize of tool %r returned %s, not a bool.", judged.name, type(allowed).__name__)
        raise RefusalError("authorization_failed", "Authorization gave no verdict.")
    if not allowed:
        raise RefusalError("authorization_denied", f"The call is not allowed. {reason or ''}".strip())


async def _consult(run: Run, rule: Callable[..., object], judged: ToolCall, subject: str) -> Any:
    timeout = run.settings.authorization_timeout
    task = run.storage.tasks.spawn(call(rule, judged, run.context), context=copy_context())
    try:
        # Not `wait_for`, which would hang on a rule that ignores its cancellation.
        with suppress(TimeoutError), Timeout(timeout):
            await asyncio.wait([task])
    finally:
        task.cancel()
    if not task.done():
        raise RefusalError("authorization_timeout", f"{subject} took more than {timeout:g} s.")
    try:
        return task.result()
    except BaseException as error:
        logger.error("%s of tool %r failed.", subject, judged.name, exc_info=error)
        raise RefusalError("authorization_failed", f"{subject} raised {type(error).__name__}.") from None

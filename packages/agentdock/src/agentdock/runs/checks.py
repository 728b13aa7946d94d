"""What a call must pass before it may start: validation, authorization and the approval rule."""

import asyncio
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from secrets import token_hex
from typing import Any

from agentdock_contracts import Json, ToolCall, ToolErrorCode

from ..concurrency import call
from ..journal.run_state import CallState
from ..tools.definition import Authorization, Tool
from ..values import InvalidValueError
from .answers import failure, outcome_unknown
from .phase import Phase

logger = logging.getLogger("agentdock")


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckedCall:
    """A call that is valid and authorized."""

    state: CallState
    tool: Tool
    parsed: Any
    needs_approval: bool
    fingerprint: str
    key: str
    repeats: bool
    """An earlier call with the same tool and input may have taken effect."""


class RefusalError(Exception):
    def __init__(self, code: ToolErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code


async def check(phase: Phase, state: CallState) -> CheckedCall | None:
    """The checked call, or `None` once it has been answered with the reason why it can't run."""
    try:
        return await _check(phase, state)
    except RefusalError as refusal:
        shown = phase.settings.max_tool_result_chars
        answer = (
            outcome_unknown(state)
            if state.running
            else failure(state, refusal.code, str(refusal), shown=shown)
        )
        phase.writer.add(answer)
        return None


def parse_input(tool: Tool, value: Json) -> Any:
    try:
        return tool.shape.parse(value)
    except InvalidValueError as error:
        raise RefusalError("tool_input_invalid", f"Invalid arguments. {error}") from None
    except Exception as error:
        logger.error("Validating the input of tool %r failed.", tool.name, exc_info=error)
        raise RefusalError(
            "tool_input_invalid", f"Checking the arguments raised {type(error).__name__}."
        ) from None


async def _check(phase: Phase, state: CallState) -> CheckedCall:
    asked, approval = state.call, state.approval
    if approval and not approval.approved:
        reason = f" Reason: {approval.reason}" if approval.reason else ""
        raise RefusalError("tool_rejected", f"The call was rejected, and didn't run.{reason}")
    tool = phase.order.blueprint.registry.get_tool(asked.name)
    if tool is None:
        raise RefusalError("tool_unknown", f"There is no tool named {asked.name[:100]!r}.")
    if state.running and not tool.idempotent:
        raise RefusalError("tool_outcome_unknown", "")
    if asked.malformed_input is not None:
        message = f"The arguments are not one complete JSON object: {asked.malformed_input[:200]}"
        raise RefusalError("tool_input_invalid", message)
    parsed = parse_input(tool, asked.input)
    rule = False if approval or state.started else tool.requires_approval
    if tool.authorize or callable(rule):
        # The rules judge what the tool will get: defaults filled in, and validators applied.
        judged = asked.model_copy(update={"input": tool.shape.dump(parsed)})
        if tool.authorize:
            await _authorize(phase, tool.authorize, judged)
        if callable(rule):
            rule = await _consult(phase, rule, judged, "The approval rule")
    if not isinstance(rule, bool):
        raise RefusalError("authorization_failed", "The approval rule gave no verdict.")
    fingerprint = _digest(tool.name, tool.shape.dump(parsed, minimal=True))[:16]
    earlier = phase.writer.state.uncertain.get(fingerprint)
    return CheckedCall(
        state=state,
        tool=tool,
        parsed=parsed,
        needs_approval=rule,
        fingerprint=fingerprint,
        key=state.started.key if state.started else earlier or _new_key(phase, state, fingerprint),
        repeats=earlier is not None,
    )


async def _authorize(phase: Phase, authorize: Callable[..., object], judged: ToolCall) -> None:
    verdict = await _consult(phase, authorize, judged, "Authorization")
    allowed, reason = (
        (verdict.allowed, verdict.reason) if isinstance(verdict, Authorization) else (verdict, None)
    )
    if not isinstance(allowed, bool):
        logger.error("authorize of tool %r returned %s, not a bool.", judged.name, type(allowed).__name__)
        raise RefusalError("authorization_failed", "Authorization gave no verdict.")
    if not allowed:
        raise RefusalError("authorization_denied", f"The call is not allowed. {reason or ''}".strip())


async def _consult(phase: Phase, rule: Callable[..., object], judged: ToolCall, subject: str) -> Any:
    timeout = phase.settings.authorization_timeout
    task = phase.order.runtime.tasks.spawn(call(rule, judged, phase.order.context))
    try:
        # Not `wait_for`, which would hang on a rule that ignores its cancellation.
        done, _ = await asyncio.wait([task], timeout=timeout)
    finally:
        task.cancel()
    if not done:
        raise RefusalError("authorization_timeout", f"{subject} took more than {timeout:g} s.")
    try:
        return task.result()
    except BaseException as error:
        logger.error("%s of tool %r failed.", subject, judged.name, exc_info=error)
        raise RefusalError("authorization_failed", f"{subject} raised {type(error).__name__}.") from None


def _new_key(phase: Phase, state: CallState, fingerprint: str) -> str:
    if phase.order.parent_key is None:
        return token_hex(16)
    # A child that is started again for a call of uncertain outcome gives its own calls the same keys again.
    twins = [
        item.message_id
        for item in phase.writer.run.timeline
        if isinstance(item, CallState)
        and (item.call.name, item.call.input) == (state.call.name, state.call.input)
    ]
    return _digest(phase.order.parent_key, fingerprint, twins.index(state.message_id))[:32]


def _digest(*values: Json) -> str:
    """The same for equal JSON, whatever its keys' order, and whether 25 is written as 25.0."""
    return sha256(json.dumps(_canonical(list(values)), sort_keys=True).encode()).hexdigest()


def _canonical(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value

"""Matching a resume's decisions to the pending requests."""

from collections import Counter
from datetime import UTC, datetime

from agentdock_contracts import (
    ApprovalDecision,
    ApprovalRequest,
    InvalidResumeError,
    InvalidValueError,
    RecordedDecision,
)

from ..journal.entries import Resolved
from ..journal.run_state import RunState
from ..tools.registry import ToolRegistry


def has_expired(request: ApprovalRequest, now: datetime) -> bool:
    return request.expires_at is not None and request.expires_at <= now


def resolve(run: RunState, decisions: list[ApprovalDecision], at: float) -> Resolved:
    """The entry that answers the pause. Raises unless there is exactly one decision for each request."""
    assert run.paused is not None
    requests = run.approval_requests
    given, pending = Counter(each.approval_id for each in decisions), {each.approval_id for each in requests}
    problems = {
        "not pending": given.keys() - pending,
        "decided twice": {approval_id for approval_id, count in given.items() if count > 1},
        "not decided": pending - given.keys(),
    }
    if found := [f"{name}: {', '.join(sorted(ids)[:10])}" for name, ids in problems.items() if ids]:
        raise InvalidResumeError(f"Give one decision for each pending request ({'; '.join(found)}).")
    now = datetime.fromtimestamp(at, UTC)
    by_id = {decision.approval_id: decision for decision in decisions}
    recorded = [_record(request, by_id[request.approval_id], now) for request in requests]
    return Resolved(interrupt_id=run.paused.interrupt.interrupt_id, decisions=recorded)


def _record(request: ApprovalRequest, decision: ApprovalDecision, now: datetime) -> RecordedDecision:
    late = {"approved": False, "reason": "The request expired before it was approved."}
    fields = {**dict(decision), "decided_at": now, "outcome": "answered" if decision.approved else "rejected"}
    if has_expired(request, now):
        fields |= {**(late if decision.approved else {}), "outcome": "expired"}
    return RecordedDecision.model_validate(fields)


def check_edits(run: RunState, resolved: Resolved, tools: ToolRegistry) -> None:
    """A reviewer's typo shouldn't use up the approval."""
    assert run.paused is not None
    for call_id, decision in zip(run.paused.call_ids, resolved.decisions, strict=True):
        state = run.turn[call_id]
        tool = tools.get_tool(state.call.name)
        if tool and not state.suspended and decision.approved and decision.input is not None:
            try:
                tool.shape.parse(decision.input)
            except InvalidValueError as error:
                message = f"The edit of {tool.name!r} is invalid. {error}"
                raise InvalidResumeError(message, code="tool_input_invalid") from None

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
from ..output import OutputTypes
from ..tools.registry import ToolRegistry


def has_expired(request: ApprovalRequest, now: datetime) -> bool:
    return request.expires_at is not None and request.expires_at <= now


def resolve(run: RunState, decisions: list[ApprovalDecision], at: float, *, in_part: bool) -> Resolved:
    """The entry that answers the pause. Raises unless there is exactly one decision for each request."""
    assert run.paused is not None
    requests = run.approval_requests
    given, pending = Counter(each.approval_id for each in decisions), {each.approval_id for each in requests}
    problems = {
        "not pending": given.keys() - pending,
        "decided twice": {approval_id for approval_id, count in given.items() if count > 1},
        "not decided": set() if in_part else pending - given.keys(),
    }
    if found := [f"{name}: {', '.join(sorted(ids)[:10])}" for name, ids in problems.items() if ids]:
        raise InvalidResumeError(f"Give one decision for each pending request ({'; '.join(found)}).")
    now = datetime.fromtimestamp(at, UTC)
    by_id = {decision.approval_id: decision for decision in decisions}
    recorded = [
        _record(request, by_id[request.approval_id], now)
        for request in requests
        if request.approval_id in by_id
    ]
    return Resolved(interrupt_id=run.paused.interrupt.interrupt_id, decisions=recorded)


def _record(request: ApprovalRequest, decision: ApprovalDecision, now: datetime) -> RecordedDecision:
    # A child agent is given the decisions as its parent recorded them, and doesn't judge their time again.
    if isinstance(decision, RecordedDecision):
        return decision
    late = {"approved": False, "reason": "The request expired before it was approved."}
    fields = {**dict(decision), "decided_at": now, "outcome": "answered" if decision.approved else "rejected"}
    if has_expired(request, now):
        fields |= {**(late if decision.approved else {}), "outcome": "expired"}
    return RecordedDecision.model_validate(fields)


def check_answers(run: RunState, resolved: Resolved, tools: ToolRegistry, outputs: OutputTypes) -> None:
    """A typo in an edit or in an answer shouldn't use up the request."""
    assert run.paused is not None
    approved = {each.approval_id: each for each in resolved.decisions if each.approved}
    for call_id, request in zip(run.paused.call_ids, run.paused.interrupt.actions, strict=True):
        if (decision := approved.get(request.approval_id)) is None:
            continue
        state, name = run.turn[call_id], request.tool_call.name
        if request.kind != "approval" and decision.input is not None:
            raise InvalidResumeError(
                f"A request of the kind {request.kind!r} is answered with output, not input."
            )
        if not state.suspended and decision.output is not None:
            raise InvalidResumeError("An approval takes no output. To change the arguments, give input.")
        try:
            if request.output_schema is not None:
                outputs.of(request.output_schema).typed(decision.output)
            elif not state.suspended and decision.input is not None and (tool := tools.get_tool(name)):
                tool.shape.parse(decision.input)
        except InvalidValueError as error:
            what = "edit of" if request.kind == "approval" else "answer to"
            raise InvalidResumeError(
                f"The {what} {name!r} is invalid. {error}", code="tool_input_invalid"
            ) from None

"""A pause as an interrupt, in the shape of LangChain's human-in-the-loop middleware, which UIs know."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, StrictBool, TypeAdapter, ValidationError, model_validator

from ..approvals import ApprovalDecision, ApprovalRequest
from ..errors import InvalidResumeError


class _Action(BaseModel, extra="forbid"):
    name: str
    args: dict[str, Any]


class _Decision(BaseModel, extra="forbid"):
    type: Literal["approve", "edit", "reject", "respond"]
    message: str | None = None
    output: Any = None
    edited_action: _Action | None = None
    # The JS SDK sends an edit under both spellings.
    camel: _Action | None = Field(default=None, alias="editedAction")

    @model_validator(mode="after")
    def _edits_when_it_says_so(self) -> Self:
        self.edited_action = self.edited_action or self.camel
        if (self.type == "edit") != bool(self.edited_action) or self.camel not in (None, self.edited_action):
            raise ValueError("an edit, and only an edit, has one edited_action")
        if self.type != "respond" and self.output is not None:
            raise ValueError("only a response has an output")
        return self


class _Decisions(BaseModel, extra="forbid"):
    decisions: list[_Decision]


_DESCRIPTION = "The tool {} needs approval."
_FOR_REVIEWERS, _FOR_USERS = ("approve", "edit", "reject"), ("respond", "reject")

Answer = StrictBool | _Decisions
_ANSWER: TypeAdapter[Answer] = TypeAdapter(Answer)


def interrupt_of(requests: Sequence[ApprovalRequest]) -> dict[str, Any]:
    """The `id` and the `value` of the interrupt that asks about these requests."""
    actions = [
        {
            "name": request.tool_call.name,
            "args": request.tool_call.input,
            "description": request.warning or _DESCRIPTION.format(request.tool_call.name),
            "tool_call_id": request.tool_call.tool_call_id,
            "approval_id": request.approval_id,
            "expires_at": request.expires_at,
            **_for_the_user(request),
        }
        for request in requests
    ]
    reviews = [
        {"action_name": request.tool_call.name, "allowed_decisions": list(_allowed(request))}
        for request in requests
    ]
    return {
        "id": sha256(requests[0].approval_id.encode()).hexdigest()[:32],
        "value": {"action_requests": actions, "review_configs": reviews},
    }


def warning_of(action: dict[str, Any]) -> str | None:
    """The warning of the request from which `interrupt_of` made this action."""
    if "kind" in action:
        return action.get("warning")
    described = action.get("description") if "approval_id" in action else None
    return None if described == _DESCRIPTION.format(action["name"]) else described


def read_answer(answer: object) -> Answer:
    """The answer to an approval's interrupt, or an `InvalidResumeError`."""
    try:
        return _ANSWER.validate_python(answer)
    except ValidationError:
        raise InvalidResumeError(
            'The answer must be true, false or {"decisions": [...]}, alone or under the interrupt\'s id. '
            'A decision has the type approve, reject (with a "message"), edit (with an "edited_action") '
            'or respond (with an "output").'
        ) from None


def decide(requests: Sequence[ApprovalRequest], answer: Answer, by: str | None) -> list[ApprovalDecision]:
    """One decision for each request, or an `InvalidResumeError`."""
    if isinstance(answer, bool):
        answer = _Decisions(decisions=[_Decision(type="approve" if answer else "reject")] * len(requests))
    if len(answer.decisions) != len(requests):
        raise InvalidResumeError(f"Give {len(requests)} decisions, one for each action request, in order.")
    decisions = []
    for request, given in zip(requests, answer.decisions, strict=True):
        if given.type not in _allowed(request):
            types = " or ".join(_allowed(request))
            raise InvalidResumeError(f"A request of the kind {request.kind!r} takes the decision {types}.")
        # Clients of LangChain's middleware respond with a message.
        output = given.message if given.type == "respond" and given.output is None else given.output
        edit = given.edited_action
        if edit and edit.name != request.tool_call.name:
            raise InvalidResumeError("An edit can change a call's arguments, but not its tool.")
        decisions.append(
            ApprovalDecision(
                approval_id=request.approval_id,
                approved=given.type != "reject",
                reason=None if given.type == "respond" else given.message,
                output=output,
                input=edit.args if edit else None,
                decided_by=by,
            )
        )
    return decisions


def check_answerer(requests: Sequence[ApprovalRequest], by: str | None, requester: str | None) -> None:
    """Raises `InvalidResumeError` if a server's authenticated user isn't whom the requests are meant for."""
    if by is None or requester is None:
        return
    if by != requester and any(each.kind != "approval" for each in requests):
        raise InvalidResumeError("Only the user who sent the prompt may answer this.", code="forbidden")
    if by == requester and any(each.is_hook for each in requests):
        raise InvalidResumeError("The user who sent the prompt may not answer its hook.", code="forbidden")


def _allowed(request: ApprovalRequest) -> tuple[str, ...]:
    return _FOR_REVIEWERS if request.kind == "approval" else _FOR_USERS


def _for_the_user(request: ApprovalRequest) -> dict[str, Any]:
    if request.kind == "approval":
        return {}
    return {
        "kind": request.kind,
        "description": request.prompt or f"Run the tool {request.tool_call.name}.",
        "output_schema": request.output_schema,
        "warning": request.warning,
    }

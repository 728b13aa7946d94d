"""A graph's interrupts as requests to an agent's caller, and the caller's decisions as their answers."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from langgraph.types import Interrupt

from agentdock_contracts import ApprovalRequest, Json, RecordedDecision, ToolCall
from agentdock_contracts.langchain_format import warning_of

from ..tools.context import ToolContext
from ..values import as_text, normalize
from .failures import PartlyDoneError
from .node_sessions import digest

InterruptKind: TypeAlias = Literal["approval", "question"]


class BadAnswerError(Exception):
    """The question has to be asked again."""


class Questions:
    """The interrupts that one call's graph waits on."""

    def __init__(
        self, tool_name: str, kind: InterruptKind, interrupts: Sequence[Interrupt], ctx: ToolContext
    ) -> None:
        self._name = tool_name
        self._kind = kind
        self._interrupts = interrupts
        self._ctx = ctx

    def requests(self, warning: str | None = None) -> list[ApprovalRequest]:
        """Approvals come first and alone, since one caller answers all of a pause."""
        asked = len(self._ctx.all_decisions)
        requests = [
            request.model_copy(update={"warning": warning or request.warning})
            for interrupt in self._interrupts
            for request in self._requests_of(interrupt, asked)
        ]
        return [each for each in requests if each.kind == "approval"] or requests

    def answers(self) -> dict[str, Json]:
        """By interrupt id. After a crash, the decisions may be for interrupts that have been passed."""
        given = {decision.approval_id: decision for decision in self._ctx.decisions}
        asked, answers = len(self._ctx.all_decisions) - len(given), {}
        for interrupt in self._interrupts:
            requests = self._requests_of(interrupt, asked)
            decided = [(given[each.approval_id], each) for each in requests if each.approval_id in given]
            if decided and _actions(interrupt):
                answers[interrupt.id] = {"decisions": [_review(*pair) for pair in decided]}
            elif decided:
                answers[interrupt.id] = _answer(*decided[0])
        return answers

    def _requests_of(self, interrupt: Interrupt, asked: int) -> list[ApprovalRequest]:
        """`asked` counts earlier decisions, so that a question which is asked again has a new id."""
        ctx, requests = self._ctx, []
        for index, action in enumerate(_actions(interrupt) or [self._action_of(interrupt)]):
            name = digest(ctx.run_id, ctx.tool_call_id, interrupt.id, index, asked)
            call = ToolCall(tool_call_id=f"call_{name}", name=action["name"], input=normalize(action["args"]))
            kind = action.get("kind", "approval")
            requests.append(
                ApprovalRequest(
                    kind=kind,
                    approval_id=f"apr_{name}",
                    tool_call=call,
                    warning=warning_of(action),
                    prompt=action.get("description") if kind == "question" else None,
                    output_schema=action.get("output_schema"),
                )
            )
        return requests

    def _action_of(self, interrupt: Interrupt) -> dict[str, Json]:
        value, schema = normalize(interrupt.value), interrupt.response_schema
        args = {"question": value, **({"answer_schema": schema} if schema else {})}
        action = {"name": self._name, "args": args, "kind": self._kind, "description": as_text(value)}
        # An approval may come with no output, which stands for `True`.
        return action | {"output_schema": schema} if self._kind == "question" else action


def _actions(interrupt: Interrupt) -> list[Json]:
    """The calls in an approval of `as_node`, or of LangChain's human-in-the-loop middleware."""
    match interrupt.value:
        case {"action_requests": [*actions], "review_configs": _}:
            return actions
    return []


def _review(decision: RecordedDecision, request: ApprovalRequest) -> Json:
    if not decision.approved:
        return {"type": "reject", **({"message": decision.reason} if decision.reason else {})}
    if request.kind != "approval":
        return {"type": "respond", "output": decision.output}
    if decision.input is None:
        return {"type": "approve"}
    return {"type": "edit", "edited_action": {"name": request.tool_call.name, "args": decision.input}}


def _answer(decision: RecordedDecision, request: ApprovalRequest) -> Json:
    if not decision.approved:
        # A node may take any answer for a yes, so a refusal isn't passed to it.
        reason = f" Reason: {decision.reason}" if decision.reason else ""
        raise PartlyDoneError(f"Its question was {decision.outcome}, so it stopped there.{reason}")
    if decision.input is not None:
        raise BadAnswerError("Give the answer as output, not input.")
    return True if decision.output is None and request.kind == "approval" else decision.output

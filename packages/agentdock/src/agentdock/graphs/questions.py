"""A graph's interrupts as requests to an agent's caller, and the caller's decisions as their answers."""

from collections.abc import Sequence

from langgraph.types import Interrupt

from agentdock_contracts import ApprovalRequest, Json, RecordedDecision, ToolCall
from agentdock_contracts.langchain_format import warning_of

from ..tools.context import ToolContext
from ..values import normalize
from .failures import PartlyDoneError
from .node_sessions import digest


class BadAnswerError(Exception):
    """The question has to be asked again."""


class Questions:
    """The interrupts that one call's graph waits on."""

    def __init__(self, tool_name: str, interrupts: Sequence[Interrupt], ctx: ToolContext) -> None:
        self._name = tool_name
        self._interrupts = interrupts
        self._ctx = ctx

    def requests(self, warning: str | None = None) -> list[ApprovalRequest]:
        asked = len(self._ctx.all_decisions)
        return [
            ApprovalRequest(approval_id=approval_id, tool_call=call, warning=warning or note)
            for interrupt in self._interrupts
            for approval_id, call, note in self._calls(interrupt, asked)
        ]

    def answers(self) -> dict[str, Json]:
        """By interrupt id. After a crash, the decisions may be for interrupts that have been passed."""
        given = {decision.approval_id: decision for decision in self._ctx.decisions}
        asked, answers = len(self._ctx.all_decisions) - len(given), {}
        for interrupt in self._interrupts:
            calls = [(given.get(each), call) for each, call, _ in self._calls(interrupt, asked)]
            decided = [(decision, call) for decision, call in calls if decision]
            if decided and _actions(interrupt):
                answers[interrupt.id] = {"decisions": [_review(*pair) for pair in decided]}
            elif decided:
                answers[interrupt.id] = _answer(decided[0][0])
        return answers

    def _calls(self, interrupt: Interrupt, asked: int) -> list[tuple[str, ToolCall, str | None]]:
        """`asked` counts earlier decisions, so that a question which is asked again has a new id."""
        schema = {"answer_schema": interrupt.response_schema} if interrupt.response_schema else {}
        actions = _actions(interrupt) or [
            {"name": self._name, "args": {"question": interrupt.value, **schema}}
        ]
        ctx, calls = self._ctx, []
        for index, action in enumerate(actions):
            name = digest(ctx.run_id, ctx.tool_call_id, interrupt.id, index, asked)
            call = ToolCall(tool_call_id=f"call_{name}", name=action["name"], input=normalize(action["args"]))
            calls.append((f"apr_{name}", call, warning_of(action)))
        return calls


def _actions(interrupt: Interrupt) -> list[Json]:
    """The calls in an approval of `as_node`, or of LangChain's human-in-the-loop middleware."""
    match interrupt.value:
        case {"action_requests": [*actions], "review_configs": _}:
            return actions
    return []


def _review(decision: RecordedDecision, call: ToolCall) -> Json:
    if not decision.approved:
        return {"type": "reject", **({"message": decision.reason} if decision.reason else {})}
    if decision.input is None:
        return {"type": "approve"}
    return {"type": "edit", "edited_action": {"name": call.name, "args": decision.input}}


def _answer(decision: RecordedDecision) -> Json:
    if not decision.approved:
        # A node may take any answer for a yes, so a refusal isn't passed to it.
        reason = f" Reason: {decision.reason}" if decision.reason else ""
        raise PartlyDoneError(f"Its question was {decision.outcome}, so it stopped there.{reason}")
    if decision.input is None:
        return True
    if decision.input.keys() != {"answer"}:
        raise BadAnswerError('Give the answer as input={"answer": ...}.')
    return decision.input["answer"]

"""The `tools` node: check all the calls of one reply, then either ask for approval or run them."""

from collections.abc import Iterator
from datetime import UTC, datetime
from secrets import token_hex

from agentdock_checkpoint.coordination import run_all
from agentdock_contracts import ApprovalRequest, Interrupt

from ..journal.entries import Paused
from .call_scope import WAIT
from .checks import CheckedCall, check
from .editing import edit_warning
from .execution import execute, new_request
from .run import Run

_REPEAT_WARNING = "An earlier call of this tool with the same input may already have taken effect."


async def take_tool_step(run: Run) -> None:
    checked = await run_all([check(run, state) for state in run.state.open_calls() if not state.questions])
    ready = [call for call in checked if call]
    requests = [(call.state.call.tool_call_id, _request(run, call)) for call in ready if call.needs_approval]
    if not requests:
        queue = iter(ready)
        workers = min(len(ready), run.settings.max_concurrent_tools or len(ready))
        await run_all([_work_through(run, queue) for _ in range(workers)])
    requests += [
        (state.call.tool_call_id, asked) for state in run.state.open_calls() for asked in state.questions
    ]
    # A call that was handed over half way is still running, and whoever continues the run settles it first.
    if requests and not any(state.running for state in run.state.open_calls() if run.is_leaving):
        run.outcome = _pause(run, _for_one_audience(requests))


def _for_one_audience(requests: list[tuple[str, ApprovalRequest]]) -> list[tuple[str, ApprovalRequest]]:
    """A resume answers all of a pause, so reviewers are asked first, then the user, and then waits begin."""

    def rank(request: ApprovalRequest) -> int:
        return 2 if request.tool_call.name == WAIT else request.kind != "approval"

    first = min(rank(request) for _, request in requests)
    calls = {call_id for call_id, request in requests if rank(request) == first}
    return [(call_id, request) for call_id, request in requests if call_id in calls]


def _request(run: Run, call: CheckedCall) -> ApprovalRequest:
    waiting = run.writer.session.background.values()
    repeats = call.earlier_keys or any(call.fingerprints[0] in each.started.fingerprints for each in waiting)
    asked, warning = call.state.call, _REPEAT_WARNING if repeats else edit_warning(run, call.tool.name)
    return new_request(asked, defaults=call.tool.shape.defaults_for(asked.input), warning=warning)


async def _work_through(run: Run, queue: Iterator[CheckedCall]) -> None:
    for call in queue:
        if run.is_leaving:
            return
        await execute(run, call)
        # A suspended call keeps its place, so the calls behind it stay behind it.
        if call.state.answer is None:
            return


def _pause(run: Run, requests: list[tuple[str, ApprovalRequest]]) -> Paused:
    actions = [request for _, request in requests]
    if (timeout := run.settings.approval_timeout) and actions[0].tool_call.name != WAIT:
        deadline = datetime.fromtimestamp(run.writer.now() + timeout, UTC)
        actions = [
            action.model_copy(update={"expires_at": min(action.expires_at or deadline, deadline)})
            for action in actions
        ]
    names = ", ".join(dict.fromkeys(action.tool_call.name for action in actions))
    prompt = actions[0].prompt or f"{'Approve' if actions[0].kind == 'approval' else 'Run'} {names}?"
    interrupt = Interrupt(interrupt_id=f"int_{token_hex(12)}", prompt=prompt, actions=actions)
    return Paused(interrupt=interrupt, call_ids=[call_id for call_id, _ in requests])

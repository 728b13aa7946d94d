"""Moving a call that waits out of its run, so that the conversation can go on."""

from dataclasses import replace

from agentdock_contracts import ToolResult

from ..journal.background import IN_PROGRESS
from ..journal.entries import Backgrounded, CallAnswered, Entry, Wait
from ..journal.run_state import CallState
from ..sessions.lines import MAX_BACKGROUND_CALLS, Item, Line, signal_key
from ..sessions.signals import read_signal, wake_calls
from ..tools.context import ToolError
from .run import Run


async def to_background(run: Run, state: CallState, wait: Wait, elapsed: float) -> list[Entry]:
    """The entries that say so. The line learns of the wait first, so that a stored wait always ends."""
    call, lines, address = state.call, run.storage.lines, run.address
    signal = signal_key(address.namespace, wait.signal) if wait.signal else None
    item = Item(
        kind="call", id=call.tool_call_id, agent=run.agent.name, due=wait.until, wait=wait.name, signal=signal
    )

    def enter(line: Line) -> Line:
        # What a crash left behind, of calls that never got to the background, doesn't count.
        live = {*run.writer.session.background, *run.state.turn}
        if (
            sum(each.kind == "call" and each.id in live and each.id != item.id for each in line.items)
            >= MAX_BACKGROUND_CALLS
        ):
            raise ToolError(
                f"A session has at most {MAX_BACKGROUND_CALLS} calls in the background.", outcome_unknown=True
            )
        return replace(
            line, items=tuple(each for each in line.items if each.kind != "call" or each.id in live)
        ).adding(item)

    await lines.change(address, enter, run.writer.now(), under=run.writer.lease.held)
    if signal and (payload := await read_signal(lines.store, signal)) is not None:
        await wake_calls(lines, address, signal, payload)
    result = ToolResult(
        tool_call_id=call.tool_call_id, name=call.name, output=IN_PROGRESS, in_background=True
    )
    return [Backgrounded(call_id=call.tool_call_id, wait=wait, elapsed=elapsed), CallAnswered(result=result)]

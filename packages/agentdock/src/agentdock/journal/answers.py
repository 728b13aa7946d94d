"""The entries that answer a failed call, and that close whatever a run leaves open."""

from agentdock_contracts import ToolErrorCode, ToolResult, Usage, clean_text

from .entries import CallAnswered, Ended, Entry, Replied
from .run_state import CallState, RunState

CUT_OFF = Usage(requests=1, unreported_requests=1)
"""The usage of a call that ended before the provider reported any."""


def failure(
    state: CallState, code: ToolErrorCode, message: str, *, shown: int | None = None, certain: bool = False
) -> CallAnswered:
    """Once a call has started, only the tool itself can be `certain` that it had no effect."""
    uncertain = state.started is not None and not state.started.read_only and not certain
    if uncertain:
        message += " The call had started, so it may have taken effect. Check before you repeat it."
    call = state.call
    result = ToolResult(
        tool_call_id=call.tool_call_id, name=call.name, output=clean_text(message), error_code=code
    )
    return CallAnswered(result=result, shown=shown, uncertain=uncertain or None)


def outcome_unknown(state: CallState) -> CallAnswered:
    return failure(state, "tool_outcome_unknown", "The process stopped, and the outcome is unknown.")


def discarded_reply(run: RunState, *, handed_over: bool = False) -> list[Entry]:
    """After a crash, withdraws the reply that may have been streaming, even if none of it was stored."""
    if run.unanswered or run.answered or run.paused or (handed_over and run.draft is None):
        return []
    return [Replied(content=[], status="discarded", usage=Usage() if run.draft is None else CUT_OFF)]


def closing_entries(run: RunState, ending: Ended, *, crashed: bool) -> list[Entry]:
    """What makes the conversation valid again: the unfinished text is kept, and every call is answered."""
    if parts := run.drafted():
        return [Replied(content=parts, status="incomplete", usage=CUT_OFF)]
    cause = f"The run {'was cancelled' if ending.status == 'cancelled' else 'failed'} before the call"
    answers: list[Entry] = [
        outcome_unknown(state)
        if crashed and state.running
        else failure(state, "tool_cancelled", f"{cause} {'finished' if state.started else 'started'}.")
        for state in run.open_calls()
    ]
    return answers or (discarded_reply(run) if crashed else [])

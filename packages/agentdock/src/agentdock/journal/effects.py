"""What tools have done in runs that the conversation has left behind. It has happened all the same."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from agentdock_contracts import ToolCall, ToolResult

from ..values import as_text
from .entries import Effect
from .run_state import CallState, RunState

_MAX_LISTED = 100
_MAX_SHOWN = 1000
_HEADER = (
    "[The conversation was edited at this point. These tool calls were made in the part that was replaced, "
    "and what they did has happened. Calling one again with the same input only returns its result.]\n"
)


def effects_of(run: RunState) -> Iterator[Effect]:
    """Those of its own calls and of its child agents', with their results."""
    yield from run.copied_effects
    for state in run.timeline:
        if isinstance(state, CallState):
            shown_in = run.prompt.message_id if state.woken else state.message_id
            yield from [
                replace(each, shown_in=shown_in) for each in (*state.reused, *_effects_of_call(state))
            ]


def left_behind(
    runs: Iterable[RunState], kept: set[str], known: Iterable[Effect], is_harmless: Callable[[str], bool]
) -> list[Effect]:
    """The effects in `runs`, with those `known` before, that no message among `kept` shows.

    The result of each that is found here is the position of the run that has it.
    """
    found, shown = {each.key: each for each in known}, set[str]()
    for run in runs:
        for effect in effects_of(run):
            if not isinstance(effect.result, int):
                found[effect.key] = replace(effect, result=run.position)
                # A later result, as of a call that was in the background, is news again.
                shown.discard(effect.key)
            found.setdefault(effect.key, effect)
            if effect.shown_in in kept:
                shown.add(effect.key)
    return [each for each in found.values() if each.key not in shown and not is_harmless(each.name)]


def result_in(run: RunState, key: str) -> ToolResult:
    results = [each.result for each in effects_of(run) if each.key == key]
    return [result for result in results if not isinstance(result, int)][-1]


def notice_of(effects: Iterable[Effect]) -> tuple[str, str] | None:
    """What the model is told. The calls of child agents are part of the call that started them."""
    lines = [each.summary for each in effects if each.summary]
    more = [f"And {len(lines) - _MAX_LISTED} earlier calls."] if len(lines) > _MAX_LISTED else []
    return (_HEADER, "\n".join([*lines[-_MAX_LISTED:], *more])) if lines else None


def summary_of(call: ToolCall, result: ToolResult, shown: int | None = None) -> str:
    outcome = f"failed with {result.error_code}" if result.error_code else "returned"
    return f"{call.name} {_brief(call.input)} {outcome}: {_brief(result.output, shown)}"


def _effects_of_call(state: CallState) -> Iterator[Effect]:
    for made in state.delegated.values():
        if not made.harmless:
            call = ToolCall(tool_call_id="", name=made.result.name if made.result else "", input={})
            result = made.result or _unknown(call)
            yield Effect(key=made.key, name=call.name, fingerprints=made.fingerprints, result=result)
    started, answer, call = state.started, state.answer, state.call
    # The failure of a call that was in the background takes the place of its earlier result.
    did_nothing = answer and answer.result.error_code and not (answer.uncertain or state.woken)
    if started and not started.read_only and not did_nothing:
        result = answer.result if answer else _unknown(call)
        summary = summary_of(call, result, answer.shown if answer else None)
        yield Effect(
            key=started.key, name=call.name, fingerprints=started.fingerprints, result=result, summary=summary
        )


def _unknown(call: ToolCall) -> ToolResult:
    text = "The same call was made earlier, and may have taken effect. Check before you repeat it."
    return ToolResult(
        tool_call_id=call.tool_call_id, name=call.name, output=text, error_code="tool_outcome_unknown"
    )


def _brief(value: object, limit: int | None = None) -> str:
    text, most = as_text(value), min(limit or _MAX_SHOWN, _MAX_SHOWN)
    return text if len(text) <= most else f"{text[:most]}…"

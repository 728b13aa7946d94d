"""What a case expects of its run."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from agentdock_checkpoint.coordination import call
from agentdock_contracts import InvalidArgumentError, Json, RunResult, ToolCall, Usage
from agentdock_models import Model

_T = TypeVar("_T")
Test: TypeAlias = Callable[[RunResult], bool | str | Awaitable[bool | str]]

_TEXT: TypeAdapter[str] = TypeAdapter(Annotated[str, Field(min_length=1)])
_COUNT: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=1)])
_DOLLARS: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(ge=0, allow_inf_nan=False)])
_FLAG = TypeAdapter(bool)
_INPUT = TypeAdapter(dict[str, Any])


@dataclass(kw_only=True)
class Trial:
    """A finished run, as its checks get it."""

    result: RunResult
    judge: Model | None
    judge_usage: Usage


@dataclass(frozen=True, kw_only=True)
class Check:
    """One expectation. `test` gives `True`, or says what is wrong."""

    name: str
    test: Callable[[Trial], Awaitable[bool | str]]
    tools: tuple[str, ...] = ()
    """The tools that it names. The agent must have them, or a typo would make a check that can't fail."""
    needs_judge: bool = False


def custom(name: str, test: Test) -> Check:
    """A check of your own. `test(result)`, sync or async, returns `True`, or else `False` or the reason."""
    if not callable(test):
        raise InvalidArgumentError(f"The test of check {name!r} must be a function of the run's result.")
    return Check(name=text_argument("custom", name), test=lambda trial: call(test, trial.result))


def contains(text: str, *, ignore_case: bool = False) -> Check:
    """The answer has this text."""
    pattern = _pattern("contains", re.escape(text_argument("contains", text)), ignore_case)
    return _check(f"contains {text!r}", lambda result: bool(pattern.search(result.text)))


def not_contains(text: str, *, ignore_case: bool = False) -> Check:
    """The answer doesn't have this text."""
    pattern = _pattern("not_contains", re.escape(text_argument("not_contains", text)), ignore_case)
    return _check(f"doesn't contain {text!r}", lambda result: not pattern.search(result.text))


def matches(pattern: str, *, ignore_case: bool = False) -> Check:
    """This regular expression is found in the answer."""
    compiled = _pattern("matches", text_argument("matches", pattern), ignore_case)
    return _check(f"matches /{pattern}/", lambda result: bool(compiled.search(result.text)))


def equals(text: str) -> Check:
    """The answer is this text, apart from whitespace around either."""
    expected = text_argument("equals", text).strip()
    return _check(f"equals {expected!r}", lambda result: result.text.strip() == expected)


def calls_tool(name: str, *, input: Mapping[str, Json] | None = None, times: int | None = None) -> Check:
    """The tool was called with these among its arguments, at all or `times`. Failed calls don't count."""
    text_argument("calls_tool", name)
    wanted = {} if input is None else _argument("The input of calls_tool", _INPUT, input)
    if times is not None:
        _argument("The times of calls_tool", _COUNT, times)

    def test(result: RunResult) -> bool | str:
        count = sum(call.name == name and _has(call.input, wanted) for call in _sound_calls(result))
        return (count == times if times else count > 0) or _calls_of(result)

    details = (f" with {wanted!r}" if wanted else "") + (f" {times} time(s)" if times else "")
    return _check(f"calls {name}{details}", test, name)


def never_calls_tool(name: str) -> Check:
    """The model never asked for the tool. A call that was refused or failed counts too.

    It fails if the run spawned a sub-agent, whose calls are unknown.
    """
    text_argument("never_calls_tool", name)

    def test(result: RunResult) -> bool | str:
        names = {call.name for call in result.tool_calls}
        if name in names:
            return _calls_of(result)
        return "spawn_agent" not in names or "It spawned a sub-agent, whose calls are unknown."

    return _check(f"never calls {name}", test, name)


def calls_tools_in_order(*names: str) -> Check:
    """These tools were called in this order, with any others between them. Failed calls don't count."""
    for name in names or [""]:
        text_argument("calls_tools_in_order", name)

    def test(result: RunResult) -> bool | str:
        rest = (call.name for call in _sound_calls(result))
        return all(name in rest for name in names) or _calls_of(result)

    return _check(f"calls {', then '.join(names)}", test, *names)


def max_steps(limit: int) -> Check:
    """The run took at most this many model calls."""
    _argument("max_steps", _COUNT, limit)
    return _check(
        f"takes at most {limit:,} steps",
        lambda result: result.steps_completed <= limit or f"It took {result.steps_completed:,}.",
    )


def max_tokens(limit: int) -> Check:
    """The run used at most this many tokens. It fails if a call's tokens are unknown."""
    _argument("max_tokens", _COUNT, limit)
    return _check(
        f"uses at most {limit:,} tokens", lambda result: _within(result.usage, "total_tokens", limit)
    )


def max_cost(dollars: float) -> Check:
    """The run cost at most this much. It fails if the cost is unknown."""
    _argument("max_cost", _DOLLARS, dollars)
    return _check(f"costs at most ${dollars:g}", lambda result: _within(result.usage, "cost", dollars))


def fails_with(code: str) -> Check:
    """The run has this `error_code`. It is for a case with `status="failed"`."""
    text_argument("fails_with", code)
    return _check(
        f"fails with {code}", lambda result: result.error_code == code or f"It has {result.error_code}."
    )


def text_argument(check: str, value: object) -> str:
    return _argument(check, _TEXT, value)


def _argument(subject: str, kind: TypeAdapter[_T], value: object) -> _T:
    try:
        return kind.validate_python(value, strict=True)
    except ValidationError as error:
        raise InvalidArgumentError(f"{subject} can't be {value!r:.80}. {error.errors()[0]['msg']}.") from None


def _check(name: str, test: Callable[[RunResult], bool | str], *tools: str) -> Check:
    async def run(trial: Trial) -> bool | str:
        return test(trial.result)

    return Check(name=name, test=run, tools=tools)


def _pattern(check: str, pattern: str, ignore_case: bool) -> re.Pattern[str]:
    flags = re.IGNORECASE if _argument(f"The ignore_case of {check}", _FLAG, ignore_case) else 0
    try:
        return re.compile(pattern, flags)
    except re.error as error:
        raise InvalidArgumentError(f"{pattern!r} is no regular expression: {error}.") from None


def _has(input: Mapping[str, Json], wanted: Mapping[str, Json]) -> bool:
    return all(key in input and input[key] == value for key, value in wanted.items())


def _sound_calls(result: RunResult) -> list[ToolCall]:
    failed = {error.tool_call_id for error in result.tool_errors}
    return [call for call in result.tool_calls if call.tool_call_id not in failed]


def _calls_of(result: RunResult) -> str:
    failed = {error.tool_call_id: f" ({error.code})" for error in result.tool_errors}
    calls = [
        f"{call.name} {call.input!r:.100}{failed.get(call.tool_call_id, '')}" for call in result.tool_calls
    ]
    return f"It called {', '.join(calls) or 'no tool'}."


def _within(usage: Usage, figure: str, limit: float) -> bool | str:
    used: float | None = getattr(usage, figure)
    if used is None or usage.unreported_requests:
        return f"The run's {figure} is unknown."
    return used <= limit or f"The run's {figure} is {used:,}."

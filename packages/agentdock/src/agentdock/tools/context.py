"""What a running tool is given, and what it may raise."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, NoReturn, Protocol, overload

from typing_extensions import TypeVar

from agentdock_contracts import (
    ApprovalRequest,
    Duration,
    InvalidArgumentError,
    Json,
    RecordedDecision,
    ToolCall,
    ToolErrorCode,
    to_seconds,
)

from ..options import ID, checked, timestamp_of

ContextT = TypeVar("ContextT", default=Any)
_T = TypeVar("_T")


class ToolError(Exception):
    """Fails a call with a message for the model. Other exceptions' text is withheld.

    It also says that the call had no effect, unless `outcome_unknown` is set or the call has taken a step.
    """

    outcome_unknown = False

    def __init__(self, message: str = "", *, outcome_unknown: bool = False) -> None:
        super().__init__(message)
        self.outcome_unknown = outcome_unknown

    @property
    def error_code(self) -> ToolErrorCode:
        """The code with which the call fails."""
        return "tool_outcome_unknown" if self.outcome_unknown else "tool_execution_failed"


class CallError(ToolError):
    """A failure that the runtime found, as tools and middleware see it."""

    def __init__(self, code: ToolErrorCode, message: str, *, outcome_unknown: bool = False) -> None:
        super().__init__(message, outcome_unknown=outcome_unknown)
        self._code = code

    @property
    def error_code(self) -> ToolErrorCode:
        return self._code


class WaitTimeoutError(ToolError, TimeoutError):
    """A signal or an answer didn't come in time. If the tool doesn't catch it, the model is told so."""

    @property
    def error_code(self) -> ToolErrorCode:
        return "tool_timeout"


class Suspension(BaseException):
    """Carries `ToolContext.suspend` past the tool's own `except Exception`."""

    def __init__(self, questions: Sequence[ToolCall | ApprovalRequest]) -> None:
        self.questions = questions


def output_of(decision: RecordedDecision, subject: str) -> Json:
    """The answer to a question or to a call of a client's tool."""
    if decision.outcome == "expired":
        raise WaitTimeoutError(f"{subject} got no answer in time.")
    if decision.outcome == "rejected":
        raise CallError("tool_rejected", f"{subject} was declined. {decision.reason or ''}".strip())
    return decision.output


class Scope(Protocol):
    """The run's side of a `ToolContext`."""

    def progress(self, text: str) -> None: ...

    async def keep(self, name: str, change: Callable[[Json], Json]) -> Json: ...

    async def step(self, name: str, function: Callable[[], Any]) -> Json: ...

    async def wait(self, signal: str | None, until: Callable[[float], float | None]) -> Json: ...

    def ask(self, prompt: str, kind: object) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class ToolContext(Generic[ContextT]):
    """One call of a tool. A parameter with this type receives it, and is hidden from the model.

    After `wait_for`, `sleep`, `ask` or `suspend`, the tool is entered again from its first line, perhaps in
    another process. Put each effect that comes before one of them in a `step`.
    """

    context: ContextT = field(repr=False)
    """What the caller passed to `run`, `resume` or `recover`, or what the agent's `context_for` gave."""
    tool_call_id: str = ""
    idempotency_key: str = ""
    """Stable across restarts. Pass it to any API that moves money."""
    run_id: str = ""
    session_id: str = ""
    session_namespace: str | None = None
    principal: str | None = None
    metadata: dict[str, Json] = field(default_factory=dict)
    """A copy of the run option `metadata`."""
    signal: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the call times out or is cancelled. `is_set()` works from a thread."""
    decisions: Sequence[RecordedDecision] = ()
    """The answers to the call's last `suspend`, in the order of its questions."""
    all_decisions: Sequence[RecordedDecision] = ()
    """The answers to every `suspend` of the call, oldest first."""
    _scope: Scope | None = field(default=None, repr=False)
    _run: object = field(default=None, repr=False)

    def progress(self, text: str) -> None:
        """Send a `tool.progress` event, from any thread. The model doesn't see it."""
        if self._scope is not None:
            self._scope.progress(str(text))

    async def keep(self, name: str, change: Callable[[Json], Json]) -> Json:
        """Replace a JSON value that is stored and deleted with the session, and return the new one.

        `change` gets the value, at first `None`. If another call changes it meanwhile, it is called again.
        """
        return await self._in_run("keep").keep(name, change)

    async def step(self, name: str, function: Callable[[], Any]) -> Json:
        """Call `function`, sync or async, at most once for this call, and return its result as JSON.

        Later the same name gives the stored result. If there is none, because the function raised or its
        process died, it raises `ToolError`.
        """
        if not callable(function):
            raise InvalidArgumentError("A step takes a function, as in ctx.step(name, lambda: charge(card)).")
        return await self._in_run("step").step(checked("name", ID, name), function)

    async def wait_for(self, key: str, *, timeout: Duration | None = None) -> Json:
        """Wait in the background for `agent.signal(key)`. Returns its payload, or raises `TimeoutError`."""
        seconds = None if timeout is None else to_seconds("timeout", timeout, zero=True)
        scope = self._in_run("wait_for")
        return await scope.wait(
            checked("key", ID, key), lambda now: None if seconds is None else now + seconds
        )

    async def sleep(self, duration_or_datetime: Duration | datetime) -> None:
        """Wait in the background for that long, or until that time."""
        scope, when = self._in_run("sleep"), duration_or_datetime
        if isinstance(when, datetime):
            await scope.wait(None, lambda _: timestamp_of("The time to sleep until", when))
        else:
            await scope.wait(None, lambda now: now + to_seconds("The time to sleep", when, zero=True))

    @overload
    async def ask(self, prompt: str) -> str: ...
    @overload
    async def ask(self, prompt: str, *, answer: type[_T]) -> _T: ...
    @overload
    async def ask(self, prompt: str, *, answer: object) -> Any: ...
    async def ask(self, prompt: str, *, answer: object = str) -> Any:
        """Pause the run with a question for the user whom it acts for, and return the answer.

        `answer` is a type or a JSON Schema. It raises `ToolError` if the user declines, and `TimeoutError`
        once the run's `approval_timeout` has passed.
        """
        if not isinstance(prompt, str) or not prompt.strip():
            raise InvalidArgumentError("A question's prompt must be text.")
        return self._in_run("ask").ask(prompt, answer)

    def suspend(self, question: ToolCall | ApprovalRequest, /, *more: ToolCall | ApprovalRequest) -> NoReturn:
        """Pause the run with an approval request for each question.

        On resume the tool is entered again from its first line, with `decisions` set. The wait doesn't count
        against its timeout.
        """
        raise Suspension((question, *more))

    def _in_run(self, method: str) -> Scope:
        if self._scope is None:
            raise InvalidArgumentError(f"ctx.{method} works only inside a run.")
        return self._scope

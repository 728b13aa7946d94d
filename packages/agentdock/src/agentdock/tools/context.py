"""What a running tool is given, and what it may raise."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NoReturn

from typing_extensions import TypeVar

from agentdock_contracts import (
    ApprovalRequest,
    InvalidArgumentError,
    Json,
    RecordedDecision,
    ToolCall,
    ToolErrorCode,
)

ContextT = TypeVar("ContextT", default=Any)


class ToolError(Exception):
    """Fails a call with a message for the model. Other exceptions' text is withheld.

    It also says that the call had no effect, unless `outcome_unknown` is set.
    """

    def __init__(self, message: str = "", *, outcome_unknown: bool = False) -> None:
        super().__init__(message)
        self.outcome_unknown = outcome_unknown

    @property
    def error_code(self) -> ToolErrorCode:
        """The code with which the call fails."""
        return "tool_outcome_unknown" if self.outcome_unknown else "tool_execution_failed"


class Suspension(BaseException):
    """Carries `ToolContext.suspend` past the tool's own `except Exception`."""

    def __init__(self, questions: Sequence[ToolCall | ApprovalRequest]) -> None:
        self.questions = questions


@dataclass(frozen=True, kw_only=True)
class ToolContext(Generic[ContextT]):
    """One call of a tool. A parameter with this type receives it, and is hidden from the model."""

    context: ContextT = field(repr=False)
    """What the caller passed to `run`, `resume` or `recover`."""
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
    _report: Callable[[str], None] | None = field(default=None, repr=False)
    _keep: Callable[[str, Callable[[Json], Json]], Awaitable[Json]] | None = field(default=None, repr=False)
    _run: object = field(default=None, repr=False)

    def progress(self, text: str) -> None:
        """Send a `tool.progress` event, from any thread. The model doesn't see it."""
        if self._report is not None:
            self._report(str(text))

    async def keep(self, name: str, change: Callable[[Json], Json]) -> Json:
        """Replace a JSON value that is stored and deleted with the session, and return the new one.

        `change` gets the value, at first `None`. If another call changes it meanwhile, it is called again.
        """
        if self._keep is None:
            raise InvalidArgumentError("A value can be kept only inside a run.")
        return await self._keep(name, change)

    def suspend(self, question: ToolCall | ApprovalRequest, /, *more: ToolCall | ApprovalRequest) -> NoReturn:
        """Pause the run with an approval request for each question.

        On resume the tool is entered again from its first line, with `decisions` set. The wait doesn't count
        against its timeout.
        """
        raise Suspension((question, *more))

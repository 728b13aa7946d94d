"""The one way to extend an agent: code around its prompts, runs, model calls and tool calls."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, Protocol, Self, TypeAlias, TypedDict, Unpack

from typing_extensions import TypeVar

from agentdock_contracts import Json, Message, Part, RunResult, ToolCall, Usage
from agentdock_models import Model, ModelReply

from .tools.definition import Tool

ContextT = TypeVar("ContextT", default=Any)


@dataclass(frozen=True, kw_only=True, eq=False)
class RunContext(Generic[ContextT]):
    """A run, as middleware and the functions that choose its model, tools and system prompt see it."""

    context: ContextT = field(repr=False)
    """What the caller passed to `run`, `resume` or `recover`."""
    principal: str | None = None
    session_namespace: str | None = None
    session_id: str = ""
    run_id: str = ""
    metadata: dict[str, Json] = field(default_factory=dict)
    """A copy of the run option `metadata`."""
    model: Model | None = None
    """The run's model. It is `None` in `check_prompt`, and in the function that chooses it."""
    _usage: Callable[[], Usage] = field(default=Usage, repr=False)

    @property
    def usage(self) -> Usage:
        """What the run and its child agents have used so far."""
        return self._usage()


class _Changes(TypedDict, total=False):
    messages: Sequence[Message]
    system_prompt: str | None
    tools: Sequence[Tool]
    model: Model
    output_schema: dict[str, Json] | None
    purpose: Literal["step", "summary"]


class _Session(Protocol):
    def count_tokens(self, request: "ModelCall", /) -> int: ...

    async def store_summary(self, request: "ModelCall", text: str, count: int, /) -> "ModelCall": ...


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCall:
    """What one call is about to send to a model."""

    messages: Sequence[Message]
    system_prompt: str | None
    tools: Sequence[Tool]
    model: Model
    output_schema: dict[str, Json] | None
    purpose: Literal["step", "summary"] = "step"
    """A `step` asks for the run's next reply, and a `summary` for a summary of a long conversation."""
    _session: _Session = field(repr=False)

    def replace(self, **changes: Unpack[_Changes]) -> Self:
        """A copy with other values. It changes what this one call sends, and never the transcript."""
        return replace(self, **changes)

    def count_tokens(self) -> int:
        """The size of this call: the provider's count of the last one, and an estimate for the rest."""
        return self._session.count_tokens(self)

    async def store_summary(self, text: str, count: int) -> "ModelCall":
        """From now on, show the model `text` in place of the session's first `count` messages.

        Returns this call with the messages that the model now sees. The transcript doesn't change.
        """
        return await self._session.store_summary(self, text, count)


class CallModel(Protocol):
    """Passes a model call on, to the next middleware or to the model."""

    def __call__(self, request: ModelCall, /, *, stream: bool = True) -> Awaitable[ModelReply]:
        """Without `stream`, the reply's text reaches nobody until the middleware has returned."""


CallTool: TypeAlias = Callable[[], Awaitable[Any]]
"""Runs the tool, once. It gives the result as plain JSON, or raises a `ToolError`."""
CallRun: TypeAlias = Callable[[], Awaitable[RunResult]]
"""Works on the run until its end or its pause is stored."""


class Middleware:
    """Subclass it, and override what you need. One instance serves all of an agent's runs at once."""

    async def check_prompt(self, prompt: list[Part], run: RunContext) -> list[Part]:
        """Return the prompt to store, or raise `RefusedError`."""
        return prompt

    async def wrap_run(self, run: RunContext, call_next: CallRun) -> None:
        """Surround one start, resume or recovery. Call on once, or raise `RefusedError`."""
        await call_next()

    async def wrap_model(self, request: ModelCall, run: RunContext, call_next: CallModel) -> ModelReply:
        """Return the reply to store. Call on any number of times, or raise `RefusedError`."""
        return await call_next(request)

    async def wrap_tool(self, call: ToolCall, run: RunContext, call_next: CallTool) -> Any:
        """Return the result to store. The call has been approved, and its start is stored."""
        return await call_next()

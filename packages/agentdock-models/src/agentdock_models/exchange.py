"""What the runtime asks of a model, and what it gets back."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from agentdock_contracts import AgentDockError, FinishReason, Json, Message, Part, Usage

_T = TypeVar("_T")

_MAX_CONVERSIONS = 8
_NOTHING = Usage()
_UNREPORTED = Usage(requests=1, unreported_requests=1)

DeltaKind: TypeAlias = Literal["text", "reasoning"]
"""What a streamed piece of a reply is."""
OnDelta: TypeAlias = Callable[[DeltaKind, str], None]
"""Takes each piece of text as it arrives. The piece is never empty and has no lone surrogate."""


class Conversation:
    """The messages that a model sees. It only grows, so each message is converted once for each driver.

    An assistant message with calls is followed by one `tool` message that answers all of them, in order,
    each with text as its `output`.
    """

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self.messages: list[Message] = []
        self.call_ids: set[str] = set()
        self._converted: dict[Hashable, list[Any]] = {}
        for message in messages:
            self.append(message)

    def append(self, message: Message) -> None:
        """Add a message at the end."""
        self.messages.append(message)
        if message.role == "assistant":
            self.call_ids.update([part.tool_call_id for part in message.content if part.type == "tool-call"])

    def first(self, count: int) -> "Conversation":
        """A new conversation of the first messages. They needn't be converted again."""
        start = Conversation()
        start.messages, start.call_ids = self.messages[:count], set(self.call_ids)
        start._converted = {convert: done[:count] for convert, done in self._converted.items()}
        return start

    def converted(self, convert: Callable[[Message], _T], *, key: Hashable = None) -> Sequence[_T]:
        """`convert` applied to each message. Results are kept under `key`, which is by default the function.

        Only the keys that were used last are kept.
        """
        key = convert if key is None else key
        done = self._converted[key] = self._converted.pop(key, [])
        if len(self._converted) > _MAX_CONVERSIONS:
            del self._converted[next(iter(self._converted))]
        done.extend([convert(message) for message in self.messages[len(done) :]])
        return done


@dataclass(frozen=True, kw_only=True, eq=False)
class ToolSchema:
    """A tool as the model sees it. It is built once and hashed by identity, so a driver can cache by it."""

    name: str
    description: str
    parameters: dict[str, Json]


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelRequest:
    """One call of a model."""

    conversation: Conversation
    system_prompt: str | None = None
    tools: tuple[ToolSchema, ...] = ()
    output_schema: dict[str, Json] | None = None
    """The final answer's schema, for providers that can enforce it beside tools. The prompt states it too."""
    first_step: bool = True
    """Whether this is a run's first reply, the only one that `tool_choice` forces to be a call."""
    cacheable: bool = True
    """False if no later request will begin like this one, so that caching it would only cost."""
    on_part: Callable[[Part], None] | None = None
    """Takes each whole part as it arrives: a citation, an image, or a step of the provider's own tool."""
    on_retry: Callable[[Usage], Awaitable[None]] | None = None
    """Await it before another try. It withdraws what the failed try streamed, and counts that try's usage.

    Without it, a call can't be tried again once it has streamed, and its usage is that of all its tries.
    """


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelReply:
    """A reply that the provider finished. Its calls have ids that are new to the conversation."""

    content: list[Part]
    finish_reason: FinishReason = "stop"
    """`stop` becomes `tool_calls` if there are calls. With any other reason they are taken out of `content`,
    so that none runs. Only a malformed call stays after `length`, which tells the model that it was cut off.
    """
    usage: Usage = _UNREPORTED
    """By default, one call whose tokens and cost are unknown."""
    model: str = ""
    """The name of the model that answered, which may be a fallback. Empty means the one that was asked."""
    context_tokens: int | None = None
    """The size of the request, if `usage` isn't that because it adds up several passes or tries."""

    def __post_init__(self) -> None:
        if self.finish_reason not in ("stop", "tool_calls"):
            cut = self.finish_reason == "length"
            kept = [
                p for p in self.content if p.type != "tool-call" or (cut and p.malformed_input is not None)
            ]
            object.__setattr__(self, "content", kept)
        elif any(part.type == "tool-call" for part in self.content):
            object.__setattr__(self, "finish_reason", "tool_calls")
        if isinstance(self.usage, Usage) and not self.usage.requests and self.usage != _NOTHING:
            object.__setattr__(self, "usage", _of_one_call(self.usage))


def _of_one_call(usage: Usage) -> Usage:
    """An application's model may give only its tokens. Limits must hold for it all the same."""
    given = usage.model_dump(exclude_unset=True, by_alias=False) | {"requests": 1}
    if usage.total_tokens is None and usage.input_tokens is not None and usage.output_tokens is not None:
        given["total_tokens"] = usage.input_tokens + usage.output_tokens
    return Usage(**given)


class ModelError(AgentDockError):
    """A call that gave no finished reply. The message never holds the API key."""

    code = "model_failed"
    usage = Usage()
    """What the tries that had begun to answer consumed, less those that `on_retry` was told of."""

    def __init__(
        self, message: str, *, code: str | None = None, status: int | None = None, refused: bool | None = None
    ) -> None:
        super().__init__(message, code=code)
        self.status = status
        """The HTTP status, if the provider answered with an error."""
        self._refused = refused

    @property
    def refused(self) -> bool:
        """Whether the provider turned down what the request holds, so that it would fail again.

        It is true for a content filter, a request that is too large and any other invalid request, and false
        for a wrong key, an unknown model or path, a quota, a rate limit and an outage. Unless the
        constructor was told, the code decides.
        """
        if self._refused is None:
            return self.code in ("model_request_invalid", "agent_context_capacity")
        return self._refused


class Model(ABC):
    """What an agent needs of a language model. A subclass writes `generate`, and may set the rest."""

    name: str = "custom"
    """Shown in traces and stored with each run."""
    provider: str = "custom"
    context_window: int | None = None
    """How many tokens a request may have, or `None` if that is unknown."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.provider} {self.name!r}>"

    @abstractmethod
    async def generate(self, request: ModelRequest, on_delta: OnDelta) -> ModelReply:
        """Stream one reply to `on_delta` and return it whole. Any failure is a `ModelError`."""

    async def close(self) -> None:  # noqa: B027 (most models hold nothing)
        """Release the connections. Calls in flight go on, and a later call connects again."""

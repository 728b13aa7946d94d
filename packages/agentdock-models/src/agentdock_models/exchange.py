"""What the runtime asks of a model, and what it gets back."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from agentdock_contracts import AgentDockError, FinishReason, Json, Message, Part, Usage

_T = TypeVar("_T")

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

    def converted(self, convert: Callable[[Message], _T]) -> Sequence[_T]:
        """`convert` applied to each message. Results are kept, under the function as their key."""
        done = self._converted.setdefault(convert, [])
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


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelReply:
    """A reply that the provider finished. Its calls have ids that are new to the conversation."""

    content: list[Part]
    finish_reason: FinishReason
    usage: Usage
    model: str
    """The name of the model that answered, which may be a fallback."""


class ModelError(AgentDockError):
    """A call that gave no finished reply. The message never holds the API key."""

    code = "model_failed"

"""Asks the model to take stock between steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal
from weakref import WeakKeyDictionary

from agentdock import CallModel, Middleware, ModelCall, RunContext
from agentdock_contracts import InvalidArgumentError, Message, TextPart
from agentdock_models import Conversation, Model, ModelReply, ModelRequest, OnDelta

_PROMPT = (
    "Before you go on, take stock: what is the goal, what did the latest results show, and is your approach "
    "working? If it isn't, change it. Then take the next step, or answer if the goal is met."
)


@dataclass(frozen=True, kw_only=True)
class Reflection(Middleware):
    """Adds a note after tool results that asks the model to take stock. The stored session doesn't change."""

    strategy: Literal["every_step", "periodic", "none"] = "every_step"
    every: int | None = None
    """For `"periodic"`: after how many steps of a run. 3 by default."""
    prompt: str = _PROMPT

    def __post_init__(self) -> None:
        if self.strategy not in ("every_step", "periodic", "none"):
            raise InvalidArgumentError(
                f'There is no strategy {self.strategy!r}. Use "every_step", "periodic" or "none".'
            )
        if self.every is not None and self.strategy != "periodic":
            raise InvalidArgumentError('every needs strategy="periodic".')
        if self.every is not None and (type(self.every) is not int or self.every < 1):
            raise InvalidArgumentError(f"every must be a whole number from 1, not {self.every!r}.")
        if not isinstance(self.prompt, str) or not self.prompt.strip():
            raise InvalidArgumentError("A reflection's prompt must be text.")

    async def wrap_model(self, request: ModelCall, run: RunContext, call_next: CallModel) -> ModelReply:
        if request.purpose == "step" and self.strategy != "none":
            request = request.replace(messages=self._with_notes(request.messages))
        return await call_next(request)

    def _with_notes(self, messages: Sequence[Message]) -> list[Message]:
        """A note's place depends only on the messages before it, which keeps a provider's cache valid."""
        every = (self.every or 3) if self.strategy == "periodic" else 1
        noted, steps = [], 0
        for message in messages:
            noted.append(message)
            steps = 0 if message.role == "user" else steps + (message.role == "tool")
            if message.role == "tool" and steps % every == 0:
                noted.append(self._note)
        return noted

    @cached_property
    def _note(self) -> Message:
        # It is no user's prompt, but every driver sends it in the user's turn.
        return Message(role="system", content=[TextPart(text=f"<reflection>\n{self.prompt}\n</reflection>")])


def reflecting(model: Model, reflection: Reflection) -> Model:
    """`model` with the notes, for reflection that belongs to one model and not to an agent."""
    if not isinstance(model, Model):
        raise InvalidArgumentError(f"model must be a Model, not a {type(model).__name__}.")
    if not isinstance(reflection, Reflection):
        raise InvalidArgumentError('reflection must be a Reflection, as in Reflection(strategy="periodic").')
    return model if reflection.strategy == "none" else _Reflecting(model, reflection)


class _Reflecting(Model):
    def __init__(self, model: Model, reflection: Reflection) -> None:
        self._model, self._reflection = model, reflection
        self.name, self.provider = model.name, model.provider
        self._noted: WeakKeyDictionary[Conversation, Conversation] = WeakKeyDictionary()

    @cached_property
    def context_window(self) -> int | None:  # type: ignore[override]
        return self._model.context_window

    async def close(self) -> None:
        await self._model.close()

    async def generate(self, request: ModelRequest, on_delta: OnDelta) -> ModelReply:
        noted = self._noted.setdefault(request.conversation, Conversation())
        noted.call_ids = request.conversation.call_ids
        for message in self._reflection._with_notes(request.conversation.messages)[len(noted.messages) :]:
            noted.append(message)
        return await self._model.generate(replace(request, conversation=noted), on_delta)

"""Asks the model to take stock between steps."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal
from weakref import WeakKeyDictionary

from agentdock_contracts import InvalidArgumentError, Message, TextPart
from agentdock_models import AgentDockModel, Conversation, ModelReply, ModelRequest, OnDelta

_PROMPT = (
    "Before you go on, take stock: what is the goal, what did the latest results show, and is your approach "
    "working? If it isn't, change it. Then take the next step, or answer if the goal is met."
)


@dataclass(frozen=True, kw_only=True)
class Reflection:
    """When the model is asked to take stock: after every step with tools, after some of them, or never."""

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


def reflecting(model: AgentDockModel, reflection: Reflection) -> AgentDockModel:
    """`model`, with a note after tool results. The system prompt and the stored session don't change."""
    if not isinstance(model, AgentDockModel):
        raise InvalidArgumentError(f"model must be an AgentDockModel, not a {type(model).__name__}.")
    if not isinstance(reflection, Reflection):
        raise InvalidArgumentError('reflection must be a Reflection, as in Reflection(strategy="periodic").')
    return model if reflection.strategy == "none" else _Reflecting(model, reflection)


@dataclass
class _View:
    """A conversation with its notes. They stay where they were put, which keeps a provider's cache valid."""

    conversation: Conversation = field(default_factory=Conversation)
    read: int = 0
    steps: int = 0


class _Reflecting(AgentDockModel):
    def __init__(self, model: AgentDockModel, reflection: Reflection) -> None:
        self._model, self.name, self.provider = model, model.name, model.provider
        self._every = (reflection.every or 3) if reflection.strategy == "periodic" else 1
        # It is no user's prompt, but every driver sends it in the user's turn.
        text = f"<reflection>\n{reflection.prompt}\n</reflection>"
        self._note = Message(role="system", content=[TextPart(text=text)])
        self._views: WeakKeyDictionary[Conversation, _View] = WeakKeyDictionary()

    @cached_property
    def context_window(self) -> int | None:
        return self._model.context_window

    async def close(self) -> None:
        await self._model.close()

    async def generate(self, request: ModelRequest, on_delta: OnDelta) -> ModelReply:
        view = self._views.setdefault(request.conversation, _View())
        view.conversation.call_ids = request.conversation.call_ids
        for message in request.conversation.messages[view.read :]:
            view.conversation.append(message)
            view.read += 1
            if message.role == "user":
                view.steps = 0
            elif message.role == "tool":
                view.steps += 1
                if view.steps % self._every == 0:
                    view.conversation.append(self._note)
        return await self._model.generate(replace(request, conversation=view.conversation), on_delta)

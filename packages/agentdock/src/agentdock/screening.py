"""The application's checks of prompts and replies, made before either is stored."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from agentdock_contracts import InvalidArgumentError, Message, Part, RefusedError, TextPart
from agentdock_models import ModelReply

from .middleware import CallModel, Middleware, ModelCall, RunContext

_Check: TypeAlias = Callable[[list[Part]], Awaitable[list[Part]]]


@dataclass(frozen=True, kw_only=True)
class Screen:
    """Async functions that get a message's parts, and return what may pass or raise `RefusedError`."""

    prompt: _Check | None = None
    reply: _Check | None = None
    """With this, a reply doesn't stream: it is held back until all of it has passed."""
    max_retries: int = 2
    """How often the model is asked again for one reply."""

    def __post_init__(self) -> None:
        if not all(check is None or callable(check) for check in (self.prompt, self.reply)):
            raise InvalidArgumentError("A screen's prompt and reply are async functions of a list of parts.")
        if type(self.max_retries) is not int or not 0 <= self.max_retries <= 10:
            raise InvalidArgumentError(f"max_retries must be from 0 to 10, not {self.max_retries!r}.")


@dataclass(frozen=True)
class PromptScreen(Middleware):
    check: _Check

    async def check_prompt(self, prompt: list[Part], run: RunContext) -> list[Part]:
        return await self.check(prompt)


@dataclass(frozen=True)
class ReplyScreen(Middleware):
    """It goes next to the model, so that a trace gets only what passed."""

    check: _Check

    async def wrap_model(self, request: ModelCall, run: RunContext, call_next: CallModel) -> ModelReply:
        reply = await call_next(request, stream=False)
        return replace(reply, content=await self.check(reply.content)) if request.purpose == "step" else reply


@dataclass(frozen=True)
class AskAgain(Middleware):
    """Tells the model why its reply was refused, without showing it the reply."""

    max_retries: int

    async def wrap_model(self, request: ModelCall, run: RunContext, call_next: CallModel) -> ModelReply:
        for _ in range(self.max_retries):
            try:
                return await call_next(request)
            except RefusedError as refusal:
                if not refusal.retry:
                    raise
                why = TextPart(text=f"Your reply was withheld. {refusal} Write one that keeps to the rule.")
            request = request.replace(messages=[*request.messages, Message(role="system", content=[why])])
        return await call_next(request)

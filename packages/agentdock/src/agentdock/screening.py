"""The application's checks of prompts and replies, made before either is stored."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from agentdock_contracts import AgentDockError, InvalidArgumentError, Message, Part, TextPart
from agentdock_models import AgentDockModel, Conversation, ModelReply, ModelRequest, OnDelta

from .limits import generate
from .options import prompt_parts

if TYPE_CHECKING:
    from .runs.phase import Phase

_Check: TypeAlias = Callable[[list[Part]], Awaitable[list[Part]]]

_WITHHELD = "[This message was withheld.]"


class RefusedError(AgentDockError):
    """Raised by a `Screen` to fail the run. With `retry`, the model is first told why and asked again."""

    code = "content_refused"

    def __init__(self, message: str, *, code: str | None = None, retry: bool = False) -> None:
        super().__init__(message, code=code)
        self.retry = retry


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


async def screened_prompt(check: _Check, parts: list[Part]) -> tuple[list[Part], RefusedError | None]:
    """What is stored as the prompt, and what its run fails with."""
    try:
        return prompt_parts(await check(parts)), None  # type: ignore[arg-type]
    except RefusedError as refusal:
        return [TextPart(text=_WITHHELD)], refusal


async def screened_reply(phase: "Phase", check: _Check, request: ModelRequest) -> ModelReply:
    """The first reply that passes. The model is told why one was refused, and isn't shown it."""
    model = _Screened(phase, check)
    for _ in range(phase.order.blueprint.screen.max_retries):
        try:
            return await generate(phase, model, request, phase.writer.delta)
        except RefusedError as refusal:
            if not refusal.retry:
                raise
            why = TextPart(text=f"Your reply was withheld. {refusal} Write one that keeps to the rule.")
        conversation = Conversation([*request.conversation.messages, Message(role="system", content=[why])])
        conversation.call_ids |= request.conversation.call_ids
        request = replace(request, conversation=conversation)
    return await generate(phase, model, request, phase.writer.delta)


class _Screened(AgentDockModel):
    """The check is part of the model call, so that a trace gets only what passed."""

    def __init__(self, phase: "Phase", check: _Check) -> None:
        self._model, self._writer, self._check = phase.order.blueprint.model, phase.writer, check
        self.name, self.provider = self._model.name, self._model.provider

    async def generate(self, request: ModelRequest, on_delta: OnDelta) -> ModelReply:
        reply = await self._model.generate(request, lambda kind, text: None)
        try:
            content = await self._check(reply.content)
        except BaseException:
            self._writer.spend(reply.usage)
            raise
        for part in content:
            if (part.type == "text" or part.type == "reasoning") and part.text:
                on_delta(part.type, part.text)
        return replace(reply, content=content)

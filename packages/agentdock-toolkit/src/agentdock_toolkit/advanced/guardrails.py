"""A model whose prompts and replies pass through guards."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from agentdock_contracts import InvalidArgumentError, Message, TextPart, Usage
from agentdock_models import AgentDockModel, Conversation, ModelError, ModelReply, ModelRequest, OnDelta

from .durations import DurationLike, positive_duration
from .guards import Guard
from .screening import Refusal, Screen
from .wrapper import ModelWrapper, note

_WITHHELD = "[A guardrail withheld this message.]"
_SUMMARY_REQUEST = re.compile(r"Summary so far:\n.*?\n\nTranscript:\n", re.DOTALL)
_SPEAKER = re.compile(r"((?:\A|\n\n)(?:user|assistant|tool): )")


class GuardrailError(ModelError):
    """Fails a run as `guardrail_input_blocked`, `guardrail_output_blocked` or `guardrail_failed`."""

    def __init__(self, side: str, refusal: Refusal) -> None:
        super().__init__(
            f"The {refusal.guard} guard blocked the {side}. {refusal.reason}",
            code="guardrail_failed" if refusal.crashed else f"guardrail_{side}_blocked",
        )
        self.guard = refusal.guard


@dataclass(frozen=True, kw_only=True)
class Guardrails:
    """The guards for users' prompts and for the model's replies, each in the order that they apply."""

    input: Sequence[Guard] = ()
    output: Sequence[Guard] = ()
    max_retries: int = 2
    """How often the model is asked again for one reply, before that is blocked."""
    timeout: DurationLike = 30
    """For one check. A guard that takes longer blocks the text."""

    def __post_init__(self) -> None:
        for side, guards in (("input", self.input), ("output", self.output)):
            if not isinstance(guards, list | tuple) or not all(isinstance(each, Guard) for each in guards):
                raise InvalidArgumentError(f"{side} must be a list of guards, such as [content_guard()].")
        if any(guard.action == "retry" for guard in self.input):
            raise InvalidArgumentError('A prompt can\'t be retried. Give input guards "block" or "filter".')
        if type(self.max_retries) is not int or not 0 <= self.max_retries <= 10:
            raise InvalidArgumentError(f"max_retries must be from 0 to 10, not {self.max_retries!r}.")
        positive_duration("timeout", self.timeout)


def guarded(model: AgentDockModel, guardrails: Guardrails) -> AgentDockModel:
    """`model` behind guards. With output guards, a reply is held back until all of it has passed."""
    if not isinstance(guardrails, Guardrails):
        raise InvalidArgumentError(
            "guardrails must be a Guardrails, as in Guardrails(output=[content_guard()])."
        )
    return _Guarded(model, guardrails)


@dataclass
class _View:
    """A conversation as the model may see it. It grows with the original, so a prompt is screened once."""

    conversation: Conversation = field(default_factory=Conversation)
    failure: ModelError | None = None
    """What the next call fails with, unless the conversation has another message by then."""


class _Guarded(ModelWrapper):
    def __init__(self, model: AgentDockModel, guardrails: Guardrails) -> None:
        super().__init__(model)
        seconds = positive_duration("timeout", guardrails.timeout).total_seconds()
        self._input = Screen(tuple(guardrails.input), seconds)
        self._output = Screen(tuple(guardrails.output), seconds)
        self._max_retries = guardrails.max_retries
        self._views: WeakKeyDictionary[Conversation, _View] = WeakKeyDictionary()

    async def generate(self, request: ModelRequest, on_delta: OnDelta) -> ModelReply:
        if summary_request := await self._for_summary(request.conversation.messages):
            return await self._model.generate(replace(request, conversation=summary_request), on_delta)
        view = await self._view_of(request.conversation)
        if view.failure:
            failure, view.failure = view.failure, None
            raise failure
        request = replace(request, conversation=view.conversation)
        if not self._output.guards:
            return await self._model.generate(request, on_delta)
        reply = await self._screened_reply(request, view)
        for part in reply.content:
            if (part.type == "text" or part.type == "reasoning") and part.text:
                on_delta(part.type, part.text)
        return reply

    async def _view_of(self, conversation: Conversation) -> _View:
        view, messages = self._views.setdefault(conversation, _View()), conversation.messages
        view.conversation.call_ids = conversation.call_ids
        for place in range(len(view.conversation.messages), len(messages)):
            message, view.failure = messages[place], None
            if self._input.guards and _is_prompt(messages, place):
                # A prompt that was answered wasn't blocked, so after a restart it needs only its filters.
                answered = place + 1 < len(messages) and messages[place + 1].role == "assistant"
                screen = self._input.only(lambda guard: guard.action == "filter") if answered else self._input
                try:
                    content = await screen.prompt(message.content)
                except Refusal as refusal:
                    content, view.failure = [TextPart(text=_WITHHELD)], GuardrailError("input", refusal)
                message = message.model_copy(update={"content": content})
            view.conversation.append(message)
        return view

    async def _screened_reply(self, request: ModelRequest, view: _View) -> ModelReply:
        usage = Usage()
        for retries_left in range(self._max_retries, -1, -1):
            try:
                reply = await self._model.generate(request, lambda kind, text: None)
                usage += reply.usage
                return replace(reply, content=await self._output.reply(reply.content), usage=usage)
            except ModelError as error:
                if not usage.requests:
                    raise
                view.failure = ModelError(str(error), code=error.code)
            except Refusal as refusal:
                if refusal.retry and retries_left:
                    request = _asking_again(request, refusal)
                    continue
                view.failure = GuardrailError("output", refusal)
            break
        # An error can't carry usage. The runtime counts an empty reply's, asks again, and gets the failure.
        return ModelReply(content=[], finish_reason="content_filter", usage=usage, model=self.name)

    async def _for_summary(self, messages: list[Message]) -> Conversation | None:
        """If this asks for a summary, the same request with each prompt in its transcript screened."""
        if (
            len(messages) != 1
            or messages[0].message_id
            or not (head := _SUMMARY_REQUEST.match(messages[0].text))
        ):
            return None
        pieces = ["", *_SPEAKER.split(messages[0].text[head.end() :])]
        # A prompt can imitate another speaker's line, so those get what filters there are.
        filters = [
            replace(each, action="filter")
            for each in self._input.guards
            if each.filter and not each.about_size
        ]
        others, text = Screen(filters, self._input.timeout), [head[0]]
        for speaker, said in zip(pieces[::2], pieces[1::2], strict=True):
            screen = self._input if speaker.strip() in ("", "user:") else others
            try:
                text += [speaker, await screen.text(said)]
            except Refusal:
                text += [speaker, _WITHHELD]
        return Conversation([Message(role="user", content=[TextPart(text="".join(text))])])


def _is_prompt(messages: list[Message], place: int) -> bool:
    """The runtime speaks as the user too: in a summary, and within a run, whose ids share a stem."""
    message = messages[place]
    stem = message.message_id.rpartition("-")[0]
    within_run = place > 0 and bool(stem) and messages[place - 1].message_id.startswith(f"{stem}-")
    return message.role == "user" and message.message_id != "summary" and not within_run


def _asking_again(request: ModelRequest, refusal: Refusal) -> ModelRequest:
    """The model is told why, and isn't shown the refused reply."""
    why = f"The {refusal.guard} guard withheld your reply. {refusal.reason} Write one that keeps to the rule."
    conversation = Conversation([*request.conversation.messages, note(why)])
    conversation.call_ids |= request.conversation.call_ids
    return replace(request, conversation=conversation)

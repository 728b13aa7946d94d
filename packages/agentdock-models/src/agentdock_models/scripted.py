"""A model that says what a test tells it to."""

import asyncio
import inspect
import json
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeAlias

from agentdock_contracts import Duration, InvalidArgumentError, Json, Message, ReasoningPart, Usage

from .assembler import Assembler
from .catalog import CatalogEntry
from .driver import Driver
from .exchange import DeltaKind, ModelError, ModelReply, ModelRequest, OnDelta, ToolSchema
from .metering import Tokens
from .model import AgentDockModel

_WORD = re.compile(r"\S+\s*|\s+")


@dataclass(frozen=True, kw_only=True)
class ScriptedCall:
    """A tool call in a script. Make one with `ScriptedModel.call`."""

    name: str
    arguments: str
    id: str | None


@dataclass(frozen=True, kw_only=True)
class RecordedRequest:
    """What a `ScriptedModel` was asked, as it stood then."""

    messages: list[Message]
    system_prompt: str | None
    tools: list[ToolSchema]
    output_schema: dict[str, Json] | None


_Step: TypeAlias = str | ScriptedCall | ReasoningPart | Usage | BaseException
ScriptedReply: TypeAlias = _Step | Sequence[_Step]
"""One reply of a `ScriptedModel`: a step, or a list of steps."""
_Script: TypeAlias = Callable[[RecordedRequest], ScriptedReply | Awaitable[ScriptedReply]]


class ScriptedModel(AgentDockModel):
    """A model for tests, which needs no network and records what it was asked in `requests`.

    `replies` has one reply for each model call, or is a function (sync or async) from the request to its
    reply. A reply is one of these steps, or a list of them:

    - text, which is streamed word by word, with `delay` before each word;
    - `ScriptedModel.call(...)`;
    - a `ReasoningPart`, which is streamed as reasoning;
    - a `Usage`, whose tokens and cost the reply reports (it reports none otherwise);
    - an exception, which fails the call at that point. A `ModelError` keeps its code, and isn't retried.

        ScriptedModel([["Let me look.", ScriptedModel.call("find_order", {"id": "A17"})], "It has shipped."])
    """

    def __init__(
        self,
        replies: Iterable[ScriptedReply] | _Script,
        *,
        context_window: int | None = None,
        delay: Duration = 0,
    ) -> None:
        if isinstance(replies, str):
            raise InvalidArgumentError(f"Give a list of replies, such as [{replies!r}], or a function.")
        seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
        driver = _ScriptedDriver(replies if callable(replies) else _in_turn(replies), context_window, seconds)
        self._driver = driver
        self.name = self.provider = "scripted"
        self.context_window = context_window
        self.requests = driver.requests

    async def generate(self, request: ModelRequest, on_delta: OnDelta) -> ModelReply:
        """Play the next reply."""
        return await self._driver.generate(request, on_delta)

    @staticmethod
    def call(name: str, input: dict[str, Json] | str = "{}", *, id: str | None = None) -> ScriptedCall:
        """A call of the tool `name`. Text as `input` is sent as it is, so it may be broken JSON."""
        return ScriptedCall(
            name=name, arguments=input if isinstance(input, str) else json.dumps(input), id=id
        )


def _in_turn(replies: Iterable[ScriptedReply]) -> _Script:
    left = deque(replies)
    ended = ModelError(f"The ScriptedModel was called again after its {len(left)} replies ran out.")
    return lambda _: left.popleft() if left else ended


class _ScriptedDriver(Driver):
    def __init__(self, script: _Script, context_window: int | None, delay: float) -> None:
        super().__init__(provider="scripted", name="scripted", context_window=context_window, max_retries=0)
        self._catalog = CatalogEntry("scripted")
        self.requests: list[RecordedRequest] = []
        self._script = script
        self._delay = delay

    async def stream(self, request: ModelRequest, reply: Assembler) -> None:
        recorded = RecordedRequest(
            messages=list(request.conversation.messages),
            system_prompt=request.system_prompt,
            tools=list(request.tools),
            output_schema=request.output_schema,
        )
        self.requests.append(recorded)
        steps = self._script(recorded)
        if inspect.isawaitable(steps):
            steps = await steps
        for step in steps if isinstance(steps, list | tuple) else [steps]:
            await self._play(step, reply)
        reply.finish("stop")

    async def _play(self, step: object, reply: Assembler) -> None:
        match step:
            case str():
                await self._say("text", step, reply)
            case ReasoningPart():
                await self._say("reasoning", step.text, reply)
            case ScriptedCall():
                await asyncio.sleep(self._delay)
                reply.call(id=step.id, name=step.name, arguments=step.arguments, new=True)
            case Usage():
                tokens = Tokens(
                    input=step.input_tokens,
                    output=step.output_tokens,
                    cached=step.cached_input_tokens,
                    cache_write=step.cache_write_tokens,
                    reasoning=step.reasoning_tokens,
                    cost=step.cost,
                )
                reply.report(tokens)
            case BaseException():
                raise step
            case _:
                raise ModelError(f"A scripted reply can't hold {step!r}. Use text or ScriptedModel.call.")

    async def _say(self, kind: DeltaKind, text: str, reply: Assembler) -> None:
        for word in _WORD.findall(text):
            await asyncio.sleep(self._delay)
            reply.delta(kind, word)

"""One step's model calls, on their way through the `wrap_model` of each middleware."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from operator import is_
from typing import NamedTuple

from agentdock_contracts import AgentDockError, InvalidArgumentError, Message, Part, Usage, clean_text
from agentdock_models import Conversation, DeltaKind, Model, ModelError, ModelReply, ModelRequest, OnDelta

from ..journal.answers import CUT_OFF
from ..journal.entries import PartStreamed, Replied
from ..middleware import Middleware, ModelCall
from ..tokens import message_tokens, overhead_of
from ..tools.definition import Tool
from .lent_messages import parts_a_call_from_its_result, read_only
from .limits import Limits
from .run import Run
from .searching import offered_tools
from .supervision import MiddlewareError, MiddlewareTimeout, raised

logger = logging.getLogger("agentdock")

_MAX_CALLS = 100
"""For one step. It ends a middleware that would call on for ever."""


class Exchange(NamedTuple):
    request: ModelCall
    reply: ModelReply


class ModelChain:
    """Whatever the middleware does, each call's usage counts once, and text that it drops is withdrawn."""

    def __init__(self, run: Run) -> None:
        self.exchanges: list[Exchange] = []
        """The calls that a model finished."""
        self.streamed: ModelReply | None = None
        """The finished reply whose text has been published."""
        self.overhead: int | None = None
        self._run = run
        hooks = run.hooks
        limits = [Limits(run)] if run.parent or run.settings.usage_limits else []
        self._chain: Sequence[Middleware] = [*hooks.model, *limits, *hooks.provider]
        self._timeout = MiddlewareTimeout(run.settings.middleware_timeout)
        self._messages = self._session_messages()
        self._tools = offered_tools(run)
        self._calls = 0
        self._draft_usage = CUT_OFF
        """What is still to be counted for the call whose text has been published."""
        self._streaming = self._over = False
        self.request = self._first_request()
        """The latest request that was passed on."""

    async def reply(self) -> ModelReply:
        if not self._chain:
            return await self._generate(self.request, True)
        try:
            async with self._timeout:
                return await self._layer(0, self.request, True)
        finally:
            self._over = True

    def take_usage(self) -> Usage | None:
        usage, self._run.unstored_usage = self._run.unstored_usage, None
        return usage

    def store_usage(self) -> None:
        """Count the last call now, since its reply isn't the one that is stored."""
        if usage := self.take_usage():
            self._run.writer.spend(usage)

    async def withdraw_text(self) -> None:
        """Discard what was streamed of a reply that isn't the one that is stored."""
        writer = self._run.writer
        if writer.run.draft is not None:
            self._close_draft([])
            # With no middleware, the clock was never started.
            with self._timeout if self._chain else nullcontext():
                await writer.commit()

    def keep_text(self) -> None:
        """Store what was streamed as an incomplete reply, since the step ends without one."""
        run = self._run
        if run.state.draft is not None:
            run.writer.open_reply()  # It puts the latest text into the draft.
            self._close_draft(run.state.drafted())

    def _close_draft(self, content: list[Part]) -> None:
        usage = Usage() if self.streamed else self._draft_usage
        self._run.writer.add(
            Replied(content=content, status="incomplete" if content else "discarded", usage=usage)
        )
        self.streamed, self._draft_usage = None, CUT_OFF

    def count_tokens(self, request: ModelCall) -> int:
        session, overhead = self._run.writer.session, overhead_of(request)
        if request.messages is not self._messages:
            return overhead + sum(map(message_tokens, request.messages))
        self.overhead = overhead
        sizes, anchor = session.conversation.converted(message_tokens), session.anchor
        if anchor is None:
            return overhead + sum(sizes)
        return anchor.tokens + overhead - anchor.overhead + sum(sizes[anchor.messages :])

    async def store_summary(self, request: ModelCall, text: str, count: int) -> ModelCall:
        writer, messages = self._run.writer, self._messages
        kept = count < len(messages)
        if self._over or not 0 < count <= len(messages) or (kept and messages[count].role == "tool"):
            raise InvalidArgumentError(
                f"A summary replaces 1 to {len(messages)} messages, inside wrap_model, and never parts a "
                "call from its result."
            )
        self.store_usage()
        writer.add(writer.session.summary(clean_text(text), count))
        self._messages = self._session_messages()
        with self._timeout:
            await writer.commit()
        return request.replace(messages=self._messages)

    def _session_messages(self) -> tuple[Message, ...]:
        conversation = self._run.writer.session.conversation
        return tuple(conversation.converted(read_only) if self._run.hooks.model else conversation.messages)

    def _first_request(self) -> ModelCall:
        run = self._run
        prompt, output = run.system_prompt, run.output
        if output:
            prompt = f"{prompt}\n\n{output.instruction}" if prompt else output.instruction
        return ModelCall(
            messages=self._messages,
            system_prompt=prompt,
            tools=self._tools,
            model=run.model,
            output_schema=output.schema if output else None,
            _session=self,
        )

    async def _layer(self, index: int, request: ModelCall, streams: bool) -> ModelReply:
        middleware, timeout = self._chain[index], self._timeout

        async def call_next(changed: ModelCall, /, *, stream: bool = True) -> ModelReply:
            if self._over:
                raise MiddlewareError(middleware, "called on after it had returned")
            if changed is not request and (fault := self._fault_of(changed)):
                raise MiddlewareError(middleware, fault)
            self.store_usage()
            self.request = changed
            try:
                if index + 1 < len(self._chain):
                    return await self._layer(index + 1, changed, streams and stream)
                with timeout:
                    return await self._generate(changed, streams and stream)
            finally:
                timeout.hand_to(middleware)

        timeout.hand_to(middleware)
        try:
            reply = await middleware.wrap_model(request, self._run.view, call_next)
        except (Exception, SystemExit) as error:
            raise raised(middleware, error)  # noqa: B904 (it has its cause)
        if not isinstance(reply, ModelReply):
            raise MiddlewareError(middleware, f"returned a {type(reply).__name__} in place of a ModelReply")
        return reply

    def _fault_of(self, request: object) -> str | None:
        if not isinstance(request, ModelCall):
            return f"passed on a {type(request).__name__} in place of the request"
        if not (isinstance(request.model, Model) and isinstance(request.system_prompt, str | None)):
            return "passed on a model that is no Model, or a system prompt that is no text"
        if request.messages is not self._messages and not _all_are(Message, request.messages):
            return "passed on messages that are no list of Message"
        if request.messages is not self._messages and parts_a_call_from_its_result(request.messages):
            return "passed on a tool call without its result, or a result without its call"
        if request.tools is not self._tools:
            if not _all_are(Tool, request.tools):
                return "passed on tools that are no list of Tool"
            # The process that resumes the run would not have it.
            if added := [tool.name for tool in request.tools if not self._run.tools.get_tool(tool.name)]:
                return f"offered {added[0]!r}, which isn't one of the run's tools"
        return None

    async def _generate(self, call: ModelCall, stream: bool) -> ModelReply:
        self._calls += call.purpose == "step"
        if self._calls > _MAX_CALLS:
            raise MiddlewareError(self._timeout.current, f"made more than {_MAX_CALLS} calls in one step")
        # Of several calls at once, only the first streams.
        stream = stream and not self._streaming
        request = ModelRequest(
            conversation=self._conversation_of(call.messages),
            system_prompt=call.system_prompt,
            tools=tuple([tool.schema for tool in call.tools]),
            output_schema=call.output_schema,
            first_step=self._run.state.reply is None,
            cacheable=call.purpose == "step",
            on_part=self._publish_part if stream else None,
            on_retry=partial(self._withdraw_try, stream),
        )
        self._streaming |= stream
        try:
            if stream:
                await self.withdraw_text()
            reply = await _ask(call.model, request, self._publish if stream else _hold_back)
        except ModelError as error:
            self._count_failure(stream, error.usage)
            raise
        finally:
            self._streaming &= not stream
        self.store_usage()
        self._run.unstored_usage = reply.usage
        self.exchanges.append(Exchange(call, reply))
        # A copy, since a middleware may change the reply's list in place.
        self.streamed = replace(reply, content=list(reply.content)) if stream else self.streamed
        return reply

    def _count_failure(self, streamed: bool, usage: Usage) -> None:
        """The usage of a try that streamed is stored with its text, so that a crash can't count it twice."""
        if not usage.requests:
            return
        if streamed and not self._over and self._run.state.draft is not None:
            self._draft_usage = usage
        else:
            self._run.writer.spend(usage, finished=False)

    async def _withdraw_try(self, streamed: bool, usage: Usage) -> None:
        self._count_failure(streamed, usage)
        if streamed and not self._over:
            await self.withdraw_text()

    def _publish_part(self, part: Part) -> None:
        if not self._over:
            self._run.writer.stream(PartStreamed(part=part))

    def _publish(self, kind: DeltaKind, text: str) -> None:
        # A call that the middleware left running must not write into a later reply.
        if not self._over:
            self._run.writer.delta(kind, text)

    def _conversation_of(self, messages: Sequence[Message]) -> Conversation:
        """A conversation keeps its messages in the provider's form, so one that only grew is used again."""
        run = self._run
        whole, changed = run.writer.session.conversation, run.changed_conversation
        if messages is self._messages:
            return whole
        known = len(changed.messages)
        if self._streaming or known > len(messages) or not all(map(is_, changed.messages, messages)):
            changed, known = Conversation(), 0
        for message in messages[known:]:
            changed.append(message)
        changed.call_ids |= whole.call_ids
        run.changed_conversation = changed
        return changed


async def _ask(model: Model, request: ModelRequest, on_delta: OnDelta) -> ModelReply:
    try:
        reply = await model.generate(request, on_delta)
    except AgentDockError:
        raise
    except Exception as error:
        logger.error("The model %r failed.", model.name, exc_info=error)
        raise ModelError(f"The model raised {type(error).__name__}. The log has the traceback.") from error
    if not isinstance(reply, ModelReply):
        raise ModelError(f"The model returned a {type(reply).__name__} in place of a ModelReply.")
    return reply


def _hold_back(kind: DeltaKind, text: str) -> None:
    pass


def _all_are(kind: type, items: object) -> bool:
    return isinstance(items, list | tuple) and all(isinstance(item, kind) for item in items)

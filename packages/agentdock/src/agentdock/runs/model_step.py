"""The `model` node: ask the model, store its reply, and conclude the run if that is its answer."""

import asyncio
from secrets import token_hex
from typing import get_args

from pydantic import TypeAdapter

from agentdock_contracts import (
    AgentDockError,
    FinishReason,
    InvalidValueError,
    Part,
    RefusedError,
    ToolCall,
    Usage,
)
from agentdock_models import ModelError, ModelReply

from ..journal.entries import Corrected, Ended, Heard, Replied, Sent
from ..output import MAX_CORRECTIONS
from ..values import normalize
from .limits import check_steps
from .model_chain import Exchange, ModelChain
from .preparing import switch_agent
from .run import Run

_PARTS = TypeAdapter(list[Part])
_FINISH_REASONS = get_args(FinishReason)


async def take_model_step(run: Run) -> None:
    if run.state.unheard:
        run.writer.add(*[Heard() for _ in run.state.unheard])
    if run.route != run.writer.session.route:
        await switch_agent(run)
    # After a crash, the journal may have the answer and lack only the run's end.
    if not run.state.answered:
        await run.writer.commit()
        check_steps(run)
        await _get_reply(run)
    if run.state.answered and not run.state.unheard:
        _conclude(run)


async def _get_reply(run: Run) -> None:
    chain, previous = ModelChain(run), run.state.last_reply
    try:
        entry = await _store_reply(run, chain, await chain.reply())
    except AgentDockError as error:
        chain.store_usage()
        if chain.streamed:
            await chain.withdraw_text()
        chain.keep_text()
        refused = error.refused if isinstance(error, ModelError) else isinstance(error, RefusedError)
        # A middleware that has seen a reply refuses that, and not the request.
        judged_reply = isinstance(error, RefusedError) and chain.exchanges
        run.fail(error, refused=refused and not judged_reply)
        return
    except asyncio.CancelledError:
        chain.store_usage()
        if not run.is_leaving:  # Whoever continues the run withdraws the text, and asks again.
            chain.keep_text()
        raise
    if entry.status == "discarded" and entry.finish_reason == "content_filter":
        run.fail(ModelError("The provider blocked the reply.", code="model_reply_blocked"), refused=True)
    elif (
        entry.status == "discarded" and previous and previous.status == "discarded" and previous.finish_reason
    ):
        message = f"The model twice gave no text and no call (finish reason: {entry.finish_reason})."
        run.fail(ModelError(message, code="model_empty_reply"))


async def _store_reply(run: Run, chain: ModelChain, reply: ModelReply) -> Replied:
    writer, source = run.writer, _source_of(reply, chain.exchanges)
    content = _checked_content(reply, writer.session.conversation.call_ids)
    if source is None or source is not chain.exchanges[-1]:
        chain.store_usage()
    if not (chain.streamed and _texts(chain.streamed.content) == _texts(content)):
        await chain.withdraw_text()
        for part in content:
            if (part.type == "text" or part.type == "reasoning") and part.text:
                writer.delta(part.type, part.text)
    request = source.request if source else chain.request
    sent = Sent(
        model=source and (source.reply.model or request.model.name),
        system_prompt=request.system_prompt,
        tools=tuple([tool.name for tool in request.tools]),
    )
    empty = all(
        part.type in ("reasoning", "custom", "citation") or (part.type == "text" and not part.text.strip())
        for part in content
    )
    calls = [part for part in content if part.type == "tool-call"]
    entry = Replied(
        content=[] if empty else content,
        status="discarded" if empty else "complete",
        finish_reason=reply.finish_reason,
        usage=chain.take_usage() or Usage(),
        context_tokens=source and source.reply.context_tokens,
        overhead=chain.overhead,
        sent=None if sent == writer.session.sent else sent,
        not_offered=[call.tool_call_id for call in calls if call.name not in sent.tools] or None,
    )
    writer.open_reply()
    writer.add(entry)
    return entry


def _source_of(reply: ModelReply, exchanges: list[Exchange]) -> Exchange | None:
    """The model call that the reply comes from, though a middleware may have changed it."""
    for exchange in exchanges:
        if exchange.reply is reply:
            return exchange
    steps = [exchange for exchange in reversed(exchanges) if exchange.request.purpose == "step"]
    ids = _call_ids(reply.content)
    return next((each for each in steps if ids & _call_ids(each.reply.content)), steps[0] if steps else None)


def _checked_content(reply: ModelReply, used_ids: set[str]) -> list[Part]:
    """The reply's parts, fit to store. It may come from the application's own model or middleware."""
    try:
        content = _PARTS.validate_python(reply.content)
        if reply.finish_reason not in _FINISH_REASONS or not isinstance(reply.usage, Usage):
            raise InvalidValueError("its finish_reason or usage is wrong")
        ids: set[str] = set()
        for index, part in enumerate(content):
            if part.type == "tool-result":
                raise InvalidValueError("it holds a tool's result")
            if part.type == "tool-call":
                own = part.tool_call_id
                own = own if own and own not in ids and own not in used_ids else f"call_{token_hex(12)}"
                content[index] = part.model_copy(update={"tool_call_id": own, "input": normalize(part.input)})
                ids.add(own)
        _PARTS.dump_json(content)
    except ValueError as error:
        cause = error if isinstance(error, InvalidValueError) else "its content is no list of valid parts"
        raise ModelError(f"The reply can't be stored: {cause}.", code="model_reply_invalid") from None
    return content


def _texts(parts: list[Part]) -> list[str]:
    return [part.text for part in parts if part.type == "text" or part.type == "reasoning"]


def _call_ids(parts: list[Part]) -> set[str]:
    return {part.tool_call_id for part in parts if isinstance(part, ToolCall)}


def _conclude(run: Run) -> None:
    """Complete the run with its last reply, or ask again if that doesn't fit the output type."""
    state = run.state
    if state.reply is None or state.last_reply is None:  # Its call went back to waiting, or was cancelled.
        run.outcome = Ended(status="completed")
        return
    try:
        output, run.answer = run.output.read(state.reply.text) if run.output else (None, None)
        blocked = state.last_reply.finish_reason == "content_filter"
        run.outcome = Ended(status="completed", output=output, refused=blocked or None)
    except InvalidValueError as error:
        if state.corrections >= MAX_CORRECTIONS:
            message = f"The answer didn't fit output_type in {state.corrections + 1} tries: {error}"
            raise AgentDockError(message, code="agent_output_invalid") from None
        run.writer.add(Corrected(text=f"That answer is invalid: {error}. Answer again, with only the JSON."))

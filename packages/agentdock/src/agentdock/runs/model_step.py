"""Asking the model, and concluding a run from its answer."""

from agentdock_contracts import AgentDockError, InvalidValueError
from agentdock_models import ModelError, ModelReply, ModelRequest

from ..journal.entries import Corrected, Ended, Replied
from ..limits import check_steps, generate
from ..output import MAX_CORRECTIONS
from ..screening import screened_reply
from ..tokens import overhead_of
from .phase import Phase


async def call_model(phase: Phase) -> None:
    writer, summarizer = phase.writer, phase.order.blueprint.summarizer
    await writer.commits.wait()
    check_steps(phase)
    overhead = None
    if summarizer:
        overhead = overhead_of(_request(phase))
        await summarizer.compact(phase, overhead)
    try:
        reply = await _ask(phase)
    except ModelError as error:
        overflowed = error.code == "agent_context_capacity" and writer.run.draft is None
        if not (
            overflowed and summarizer and await summarizer.compact(phase, overhead or 0, overflowed=True)
        ):
            raise
        reply = await _ask(phase)
    _record(phase, reply, overhead)


def conclude(phase: Phase) -> None:
    """Complete the run with its last reply, or ask again if that doesn't fit the output type."""
    run = phase.writer.run
    assert run.reply is not None
    try:
        output, phase.answer = phase.output.read(run.reply.text) if phase.output else (None, None)
        phase.outcome = Ended(status="completed", output=output)
    except InvalidValueError as error:
        if run.corrections >= MAX_CORRECTIONS:
            message = f"The answer didn't fit output_type in {run.corrections + 1} tries: {error}"
            raise AgentDockError(message, code="agent_output_invalid") from None
        phase.writer.add(
            Corrected(text=f"That answer is invalid: {error}. Answer again, with only the JSON.")
        )


def _request(phase: Phase) -> ModelRequest:
    prompt, output = phase.settings.system_prompt, phase.output
    if output:
        prompt = f"{prompt}\n\n{output.instruction}" if prompt else output.instruction
    return ModelRequest(
        conversation=phase.writer.state.conversation,
        system_prompt=prompt,
        tools=phase.order.blueprint.registry.get_tool_schemas(),
        output_schema=output.schema if output else None,
    )


async def _ask(phase: Phase) -> ModelReply:
    if check := phase.order.blueprint.screen.reply:
        return await screened_reply(phase, check, _request(phase))
    return await generate(phase, phase.order.blueprint.model, _request(phase), phase.writer.delta)


def _record(phase: Phase, reply: ModelReply, overhead: int | None) -> None:
    writer = phase.writer
    previous = writer.run.last_reply
    empty = all(
        part.type in ("reasoning", "custom", "citation") or (part.type == "text" and not part.text.strip())
        for part in reply.content
    )
    writer.open_reply()
    writer.add(
        Replied(
            content=[] if empty else reply.content,
            status="discarded" if empty else "complete",
            finish_reason=reply.finish_reason,
            usage=reply.usage,
            overhead=overhead,
        )
    )
    if empty and previous and previous.status == "discarded" and previous.finish_reason:
        message = f"The model twice gave no text and no call (finish reason: {reply.finish_reason})."
        raise ModelError(message, code="model_empty_reply")

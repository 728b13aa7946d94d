"""Calls a model as the runtime does, without the runtime."""

import pytest

from agentdock_contracts import Message, TextPart, ToolResult
from agentdock_models import Conversation, ModelError, ModelRequest, ToolSchema

REFUND = ToolSchema(
    name="refund",
    description="Refund an order.",
    parameters={"type": "object", "properties": {"amount": {"type": "number"}}},
)


def message(role, *parts, **fields):
    content = [TextPart(text=part) if isinstance(part, str) else part for part in parts]
    return Message(role=role, content=content, **fields)


def calls(reply):
    return [part for part in reply.content if part.type == "tool-call"]


def results(said, output="done", **fields):
    """The tool message that answers every call in `said`."""
    answers = [
        ToolResult(tool_call_id=call.tool_call_id, name=call.name, output=output, **fields)
        for call in calls(said)
    ]
    return message("tool", *answers)


def after(reply):
    """The messages that follow a prompt once `reply` is answered, as they come back from storage."""
    said = [
        message("assistant", *reply.content),
        results(reply) if calls(reply) else message("user", "Go on."),
    ]
    return [Message.model_validate_json(each.model_dump_json()) for each in said]


async def ask(model, *messages, deltas=None, tools=(REFUND,), **request):
    """The reply to the prompt "Hello" followed by `messages`. Each delta is added to `deltas`."""
    conversation = Conversation([message("user", "Hello"), *messages])
    seen = [] if deltas is None else deltas
    asked = ModelRequest(conversation=conversation, tools=tools, **request)
    return await model.generate(asked, lambda *delta: seen.append(delta))


async def failure(model, *messages, **request):
    """The error that `ask` raises."""
    with pytest.raises(ModelError) as caught:
        await ask(model, *messages, **request)
    return caught.value

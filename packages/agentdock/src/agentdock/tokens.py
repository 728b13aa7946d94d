"""Estimates of a request's size in tokens. Reported usage corrects them wherever there is some."""

from functools import lru_cache

from agentdock_contracts import Message, Part
from agentdock_models import ToolSchema

from .middleware import ModelCall
from .values import as_text

_PER_MESSAGE = 5
_PER_MEDIA = 1500


def text_tokens(text: str) -> int:
    """About four ASCII characters make a token, and so does one Chinese character."""
    extra_bytes = 0 if text.isascii() else len(text.encode()) - len(text)
    return int(len(text) / 4 + extra_bytes * 0.45) + 1


def message_tokens(message: Message) -> int:
    return _PER_MESSAGE + sum(map(_part_tokens, message.content))


def overhead_of(request: ModelCall) -> int:
    """The tokens of the system prompt and the tools."""
    return text_tokens(request.system_prompt or "") + _tool_tokens(
        tuple(tool.schema for tool in request.tools)
    )


@lru_cache(maxsize=64)
def _tool_tokens(tools: tuple[ToolSchema, ...]) -> int:
    return sum(
        _PER_MESSAGE + text_tokens(as_text([each.name, each.description, each.parameters])) for each in tools
    )


def _part_tokens(part: Part) -> int:
    match part.type:
        case "text" | "reasoning":
            return text_tokens(part.text)
        case "tool-call":
            return 2 * _PER_MESSAGE + text_tokens(part.name + as_text(part.input))
        case "tool-result":
            return 2 * _PER_MESSAGE + text_tokens(as_text(part.output)) + _PER_MEDIA * len(part.media)
        case "citation" | "custom":
            return 0
    return _PER_MEDIA

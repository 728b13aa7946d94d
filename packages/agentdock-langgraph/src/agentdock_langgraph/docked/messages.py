"""Between Agentdock's messages and LangChain's, which is what the protocol's clients send and read."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from langchain_core.messages import HumanMessage, convert_to_messages
from pydantic import TypeAdapter, ValidationError

from agentdock_contracts import MediaPart, Message, Part, TextPart, ToolResult, text_of
from agentdock_server import ApiError, Json

_TYPES = {"user": "human", "assistant": "ai", "system": "system"}
_MEDIA = ("image", "audio", "video", "file")
_PARTS: TypeAdapter[list[TextPart | MediaPart]] = TypeAdapter(list[TextPart | MediaPart])


class Asked(NamedTuple):
    """A run's input."""

    prompt: list[TextPart | MediaPart]
    message_id: str | None


def read_input(given: Any) -> Asked:
    """The one new message of the user, or 422."""
    if not isinstance(given, dict) or given.keys() != {"messages"}:
        raise ApiError(422, 'input: An agent takes {"messages": [one message of the user]} and nothing else.')
    listed = given["messages"] if isinstance(given["messages"], list) else [given["messages"]]
    if len(listed) != 1:
        raise ApiError(422, "input.messages: Send only the new message. The agent keeps the earlier ones.")
    try:
        (message,) = convert_to_messages(listed)
        blocks = message.content_blocks
    except (ValueError, TypeError, KeyError, AttributeError, NotImplementedError):
        raise ApiError(422, "input.messages: A message needs a role or type, and content.") from None
    if not isinstance(message, HumanMessage):
        raise ApiError(422, "input.messages: It must be a message of the user.")
    if len(message.id or "") > 200:
        raise ApiError(422, "input.messages: An id may have at most 200 characters.")
    try:
        prompt = _PARTS.validate_python([_part(block) for block in blocks])
    except ValidationError:
        raise ApiError(422, "input.messages: Content is text, or media with a URL or typed data.") from None
    if all(part.type == "text" and not part.text.strip() for part in prompt):
        raise ApiError(422, "input.messages: The message is empty.")
    return Asked(prompt, message.id)


def transcript(messages: Iterable[Message], client_ids: Mapping[str, str]) -> list[Json]:
    shown, reply_id = [], ""
    for message in messages:
        if message.role == "tool":
            shown += [tool_message(part, reply_id) for part in message.content if part.type == "tool-result"]
        else:
            reply_id = client_ids.get(message.message_id, message.message_id)
            shown.append(chat_message(reply_id, message.role, message.content, message.status))
    return shown


def chat_message(message_id: str, role: str, parts: list[Part], status: str) -> Json:
    message = _message(_TYPES[role], message_id, text_of(parts), parts)
    if reasoning := "".join([part.text for part in parts if part.type == "reasoning"]):
        message["additional_kwargs"] = {"reasoning_content": reasoning}
    if status == "incomplete":
        message["response_metadata"] = {"status": status}
    if role == "assistant":
        message["tool_calls"] = [
            {"type": "tool_call", "id": part.tool_call_id, "name": part.name, "args": part.input}
            for part in parts
            if part.type == "tool-call"
        ]
    return message


def tool_message(result: ToolResult, reply_id: str) -> Json:
    """Events don't give a result's message an id, so it gets one that both they and the session lead to."""
    text = result.output if isinstance(result.output, str) else json.dumps(result.output, ensure_ascii=False)
    return _message("tool", f"{reply_id}-tool-{result.tool_call_id}", text, result.media) | {
        "name": result.name,
        "tool_call_id": result.tool_call_id,
        "status": "error" if result.error_code else "success",
        "response_metadata": {"error_code": result.error_code} if result.error_code else {},
    }


def message_chunk(message_id: str, **fields: Any) -> Json:
    return _message("AIMessageChunk", message_id, "", ()) | fields


def _message(kind: str, message_id: str, text: str, parts: Iterable[Any]) -> Json:
    media = [_block(part) for part in parts if part.type in _MEDIA]
    content = [*([{"type": "text", "text": text}] if text else []), *media] if media else text
    return {
        "type": kind,
        "id": message_id,
        "content": content,
        "additional_kwargs": {},
        "response_metadata": {},
    }


def _part(block: Mapping[str, Any]) -> Json:
    return {
        "type": block["type"],
        "text": block.get("text"),
        "url": block.get("url"),
        "data": block.get("base64") or block.get("data"),
        "media_type": block.get("mime_type") or block.get("mimeType"),
        "filename": block.get("filename") or block.get("extras", {}).get("filename"),
    }


def _block(part: MediaPart) -> Json:
    block = {"type": part.type, "url": part.url, "base64": part.data, "mime_type": part.media_type}
    block["filename"] = part.filename if part.type == "file" else None
    return {name: value for name, value in block.items() if value is not None}

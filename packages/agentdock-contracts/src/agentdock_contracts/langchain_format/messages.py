"""Between Agentdock's messages and LangChain's."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import TypeAdapter

from ..messages import Message
from ..parts import MediaPart, Part, TextPart, ToolResult, text_of
from ..results import ToolFailure

_TYPES = {"user": "human", "assistant": "ai", "system": "system"}
_MEDIA = ("image", "audio", "video", "file")
_PARTS: TypeAdapter[list[TextPart | MediaPart]] = TypeAdapter(list[TextPart | MediaPart])


def parts_of(blocks: Iterable[Mapping[str, Any]]) -> list[TextPart | MediaPart]:
    """Standard content blocks as parts. Anything but text and media raises a `ValidationError`."""
    return _PARTS.validate_python([_part(block) for block in blocks])


def transcript(messages: Iterable[Message], client_ids: Mapping[str, str]) -> list[dict[str, Any]]:
    """The messages. Those in `client_ids` get the id that their sender gave them."""
    shown, reply_id = [], ""
    for message in messages:
        if message.role == "tool":
            shown += [tool_message(part, reply_id) for part in message.content if part.type == "tool-result"]
        else:
            reply_id = client_ids.get(message.message_id, message.message_id)
            shown.append(chat_message(reply_id, message.role, message.content, message.status))
    return shown


def chat_message(message_id: str, role: str, parts: list[Part], status: str) -> dict[str, Any]:
    """Any message but a tool's."""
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


def tool_message(result: ToolResult, reply_id: str) -> dict[str, Any]:
    """Events don't give a result's message an id, so it gets one that both they and the session lead to."""
    text = result.output if isinstance(result.output, str) else json.dumps(result.output, ensure_ascii=False)
    return _message("tool", f"{reply_id}-tool-{result.tool_call_id}", text, result.media) | {
        "name": result.name,
        "tool_call_id": result.tool_call_id,
        "status": "error" if result.error_code else "success",
        "response_metadata": {"error_code": result.error_code} if result.error_code else {},
    }


def result_of(failure: ToolFailure) -> ToolResult:
    """A failed call's result, as the session has it."""
    return ToolResult(
        tool_call_id=failure.tool_call_id, name=failure.name, output=failure.message, error_code=failure.code
    )


def text_chunk(message_id: str, text: str = "", reasoning: str = "") -> dict[str, Any]:
    """A piece of a reply that is being streamed."""
    extra = {"reasoning_content": reasoning} if reasoning else {}
    return _chunk(message_id, content=text, additional_kwargs=extra)


def last_chunk(reply: dict[str, Any]) -> dict[str, Any]:
    """The piece that ends a streamed reply, with its calls."""
    calls = reply["tool_calls"]
    pieces = [
        {**call, "type": "tool_call_chunk", "args": json.dumps(call["args"]), "index": index}
        for index, call in enumerate(calls)
    ]
    return _chunk(reply["id"], tool_calls=calls, tool_call_chunks=pieces, chunk_position="last")


def _chunk(message_id: str, **fields: Any) -> dict[str, Any]:
    return _message("AIMessageChunk", message_id, "", ()) | fields


def _message(kind: str, message_id: str, text: str, parts: Iterable[Any]) -> dict[str, Any]:
    media = [_block(part) for part in parts if part.type in _MEDIA]
    content = [*([{"type": "text", "text": text}] if text else []), *media] if media else text
    return {
        "type": kind,
        "id": message_id,
        "content": content,
        "additional_kwargs": {},
        "response_metadata": {},
    }


def _part(block: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "type": block["type"],
        "text": block.get("text"),
        "url": block.get("url"),
        "data": block.get("base64") or block.get("data"),
        "media_type": block.get("mime_type") or block.get("mimeType"),
        "filename": block.get("filename") or block.get("extras", {}).get("filename"),
    }


def _block(part: MediaPart) -> dict[str, Any]:
    block = {"type": part.type, "url": part.url, "base64": part.data, "mime_type": part.media_type}
    block["filename"] = part.filename if part.type == "file" else None
    return {name: value for name, value in block.items() if value is not None}

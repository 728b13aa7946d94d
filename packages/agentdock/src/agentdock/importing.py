"""Reads the history of another application as a transcript that every provider takes."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from secrets import token_hex, token_urlsafe
from typing import Any

from pydantic import ValidationError

from agentdock_contracts import (
    InvalidArgumentError,
    InvalidValueError,
    Json,
    Message,
    Part,
    TextPart,
    ToolCall,
    ToolResult,
    text_of,
)

from .journal.effects import summary_of
from .journal.entries import Effect
from .runs.repeats import fingerprint, fingerprint_as_written
from .tools.registry import ToolRegistry
from .values import MEDIA, as_text, describe, normalize

_MAX_MESSAGES = 100_000
_ROLES = {"developer": "system", "function": "tool"}
_NO_RESULT = "The imported history has no result for this call, so its outcome is unknown."


def imported_messages(given: Iterable[Message | Mapping[str, Any]]) -> list[Message]:
    """Each call gets a result straight after it, and a result that has no call becomes a note."""
    if (
        isinstance(given, str | bytes | Mapping)
        or not isinstance(given, Iterable)
        or not (given := list(given))
    ):
        raise InvalidArgumentError("messages must be a list of at least one message.")
    if len(given) > _MAX_MESSAGES:
        raise InvalidArgumentError(f"There are {len(given):,} messages, and the limit is {_MAX_MESSAGES:,}.")
    messages = [_read(index, each) for index, each in enumerate(given)]
    stem = token_urlsafe(9)
    tidy = [
        each.model_copy(update={"message_id": f"{stem}-{n}", "run_id": None})
        for n, each in enumerate(_paired(messages))
    ]
    if not tidy:
        raise InvalidArgumentError("Every message is empty.")
    try:
        normalize(tidy)
    except InvalidValueError as error:
        raise InvalidArgumentError(f"Invalid messages: {error}.") from None
    return tidy


def imported_effects(messages: list[Message], tools: ToolRegistry) -> list[Effect]:
    """What the calls in `imported_messages` did, or may have done, so that an edit doesn't repeat it."""
    calls = {
        part.tool_call_id: part for each in messages for part in each.content if part.type == "tool-call"
    }
    return [
        Effect(
            key=token_hex(16),
            name=result.name,
            fingerprints=_fingerprints(calls[result.tool_call_id], tools),
            result=result,
            summary=summary_of(calls[result.tool_call_id], result),
            shown_in=message.message_id,
        )
        for message in messages
        for result in message.content
        if result.type == "tool-result"
        and result.error_code in (None, "tool_timeout", "tool_outcome_unknown")
    ]


def _fingerprints(call: ToolCall, tools: ToolRegistry) -> list[str]:
    if tool := tools.get_tool(call.name):
        with suppress(InvalidValueError):
            return [fingerprint(tool, tool.shape.parse(call.input)), fingerprint_as_written(call)]
    return [fingerprint_as_written(call)]


def _read(index: int, given: object) -> Message:
    try:
        fields = normalize(given)
        if not isinstance(fields, dict):
            raise InvalidValueError("it is neither a Message nor a dict")
        message = Message.model_validate(fields if isinstance(given, Message) else _from_chat(fields))
        for part in message.content:
            if part.type in ("tool-call", "tool-result") and (part.type, message.role) not in (
                ("tool-call", "assistant"),
                ("tool-result", "tool"),
            ):
                raise InvalidValueError(f"a message with the role {message.role} can't hold a {part.type}")
        return message
    except ValidationError as error:
        cause = describe(error)
    except InvalidValueError as error:
        cause = str(error)
    except (KeyError, TypeError, AttributeError):
        cause = "a part or a tool call of it has the wrong shape"
    raise InvalidArgumentError(f"Invalid messages[{index}]: {cause}.")


def _from_chat(fields: dict[str, Json]) -> dict[str, Json]:
    """A Chat Completions message, or the JSON of a `Message`."""
    role, content = fields.get("role"), fields.get("content")
    role = _ROLES.get(role, role) if isinstance(role, str) else role
    if role == "tool" and not _is_list_of(content, ("tool-result",)):
        text_parts = _is_list_of(content, ("text",))
        output = "".join(part["text"] for part in content or ()) if text_parts else content
        call_id = fields.get("tool_call_id") or fields.get("name") or ""
        parts = [
            {
                "type": "tool-result",
                "tool_call_id": call_id,
                "name": fields.get("name") or "",
                "output": output,
            }
        ]
    else:
        parts = [
            _part(each) for each in (content if isinstance(content, list) else [content] if content else [])
        ]
        parts += [_part(fields["refusal"])] if fields.get("refusal") else []
        parts += [_call(each.get("id"), each["function"]) for each in fields.get("tool_calls") or ()]
        if legacy := fields.get("function_call"):
            parts.append(_call(legacy["name"], legacy))
    return {"role": role, "content": parts, "created_at": fields.get("created_at") or fields.get("createdAt")}


def _is_list_of(content: Json, kinds: tuple[str, ...]) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(each, dict) and each.get("type") in kinds for each in content)
    )


def _part(part: Json) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    match part["type"]:
        case "refusal":
            return {"type": "text", "text": part["refusal"]}
        case "image_url":
            image = part["image_url"]
            return {"type": "image", **_source(image if isinstance(image, str) else image["url"])}
        case "input_audio":
            audio = part["input_audio"]
            return {"type": "audio", "data": audio["data"], "media_type": f"audio/{audio['format']}"}
        case "file" if "file" in part:
            if "file_data" not in part["file"]:
                raise InvalidValueError("a file that is given by a provider's id can't be imported")
            return {
                "type": "file",
                "filename": part["file"].get("filename"),
                **_source(part["file"]["file_data"]),
            }
    return part


def _source(url: str) -> dict[str, str]:
    header, inline, data = url.partition(";base64,")
    return {"data": data, "media_type": header[5:]} if inline and header.startswith("data:") else {"url": url}


def _call(call_id: str | None, function: dict[str, Json]) -> Json:
    call, arguments = (
        {"type": "tool-call", "tool_call_id": call_id or "", "name": function["name"]},
        function.get("arguments"),
    )
    try:
        parsed = (
            normalize(json.loads(arguments))
            if isinstance(arguments, str) and arguments.strip()
            else arguments or {}
        )
    except (ValueError, RecursionError):
        parsed = None
    return (
        {**call, "input": parsed}
        if isinstance(parsed, dict)
        else {**call, "input": {}, "malformed_input": as_text(arguments)}
    )


def _paired(messages: list[Message]) -> list[Message]:
    tidy: list[Message] = []
    used: set[str] = set()
    waiting: dict[str, list[tuple[int, ToolCall]]] = {}
    """By the id that it came with, each call that has no result yet, and the place for that."""
    for message in messages:
        if message.role == "tool":
            for result in message.content:
                _place(result, message, waiting, tidy)
            continue
        calls: list[tuple[str, ToolCall]] = []
        content: list[Part] = []
        for part in message.content:
            if part.type == "tool-call":
                given = part.tool_call_id
                own = given if given and given not in used else f"call_{token_hex(12)}"
                # A signature is valid only in the conversation that it was made in.
                part = part.model_copy(update={"tool_call_id": own, "provider_data": None})
                used.add(own)
                calls.append((given, part))
            if part.type != "text" or part.text.strip():
                content.append(
                    part.model_copy(update={"provider_data": None}) if part.type == "reasoning" else part
                )
        if content:
            status = "complete" if calls or message.status == "complete" else "incomplete"
            tidy.append(message.model_copy(update={"content": content, "status": status}))
        for given, _ in calls:  # An id that is used again belongs to its newest call.
            waiting[given] = []
        for given, call in calls:
            waiting[given].append((len(tidy), call))
            unknown = ToolResult(
                tool_call_id=call.tool_call_id,
                name=call.name,
                output=_NO_RESULT,
                error_code="tool_outcome_unknown",
            )
            tidy.append(Message(role="tool", content=[unknown], created_at=message.created_at))
    return tidy


def _place(
    result: Part, message: Message, waiting: dict[str, list[tuple[int, ToolCall]]], tidy: list[Message]
) -> None:
    if result.type == "tool-result" and waiting.get(result.tool_call_id):
        place, call = waiting[result.tool_call_id].pop(0)
        answer = result.model_copy(update={"tool_call_id": call.tool_call_id, "name": call.name})
        tidy[place] = message.model_copy(update={"content": [answer], "status": "complete"})
        return
    text = as_text(result.output) if result.type == "tool-result" else text_of([result])
    media = result.media if result.type == "tool-result" else [result] if isinstance(result, MEDIA) else []
    note: list[Part] = [
        TextPart(text="[A tool's result, whose call is missing:]\n"),
        TextPart(text=text or "(empty)"),
        *media,
    ]
    tidy.append(Message(role="system", content=note, created_at=message.created_at))

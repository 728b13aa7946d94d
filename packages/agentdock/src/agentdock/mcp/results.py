"""A server's result as a tool's, with everything in it once."""

import json
from collections.abc import Collection, Iterator

from mcp import types

from agentdock_contracts import AudioPart, FilePart, ImagePart, Json, MediaPart

from ..tools.context import ToolError
from ..values import as_text

_ATTACHED = "(attached)"


def output_of(result: types.CallToolResult) -> object:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    media = [part for part in parts if not isinstance(part, str)]
    output: Json = "\n".join(texts)
    if (structured := result.structured_content) not in (None, {}) or (structured == {} and not texts):
        more = "\n".join(_not_repeating(texts, structured))
        structured = _without({part.data for part in media if part.data}, structured)
        output = {"text": more, "structured": structured} if more else structured
    if result.is_error:
        raise ToolError(as_text(output))
    return [output, *media] if media else output


def _not_repeating(texts: list[str], structured: Json) -> Iterator[str]:
    """A text repeats structured content if it is the JSON of it, a member or an item, or a string in it."""
    members = list(structured.values()) if isinstance(structured, dict) else [structured]
    items = [item for member in members if isinstance(member, list) for item in member]
    values = {_canonical(each) for each in [structured, *members, *items]}
    strings = set(_strings(structured))
    for text in texts:
        try:
            repeats = text in strings or _canonical(json.loads(text)) in values
        except (ValueError, RecursionError):
            repeats = False
        if not repeats:
            yield text


def _canonical(value: Json) -> str:
    """The same whatever the order of keys, and for 25 and 25.0."""
    return json.dumps(json.loads(json.dumps(value), parse_float=_number), sort_keys=True)


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _strings(value: Json) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _without(attachments: Collection[str], value: Json) -> Json:
    if attachments and isinstance(value, dict):
        return {key: _without(attachments, item) for key, item in value.items()}
    if attachments and isinstance(value, list):
        return [_without(attachments, item) for item in value]
    return _ATTACHED if isinstance(value, str) and value in attachments else value


def _part(block: types.ContentBlock) -> str | MediaPart:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent():
            return ImagePart(data=block.data, media_type=block.mime_type)
        case types.AudioContent():
            return AudioPart(data=block.data, media_type=block.mime_type)
        case types.ResourceLink():
            return f"{block.name}: {block.uri}" + (f" ({block.description})" if block.description else "")
    if isinstance(resource := block.resource, types.TextResourceContents):
        return resource.text
    media_type = resource.mime_type or "application/octet-stream"
    if media_type.startswith("image/"):
        return ImagePart(data=resource.blob, media_type=media_type)
    return FilePart(data=resource.blob, media_type=media_type, filename=resource.uri.rpartition("/")[2])

"""What the hub is told of requests and answers."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from .api import Json, encode
from .writes import is_write

MAX_TEXT = 64_000
MAX_DEPTH = 32
MAX_EVENT = 1_000_000
_SECRET_HEADERS = ("x-api-key", "api-key", "authorization")
_SECRET_OPTIONS = ("api_key", "access_token", "aws_secret_key", "aws_session_token")


def secrets_of(client: object, hub_key: str) -> list[str]:
    """A client's credentials. Those of a cloud aren't among the headers that a middleware sees."""
    return _keys([hub_key, *(getattr(client, name, None) for name in _SECRET_OPTIONS)])


def secrets_in(headers: Mapping[str, object]) -> list[str]:
    return _keys(value for name, value in headers.items() if name.lower() in _SECRET_HEADERS)


def _keys(values: Iterable[object]) -> list[str]:
    """All but placeholders so short that they could be ordinary words."""
    keys = (value.removeprefix("Bearer ") for value in values if isinstance(value, str))
    return [key for key in keys if len(key) >= 16]


def redacted(data: bytes, secrets: Sequence[str]) -> bytes:
    for secret in secrets:
        data = data.replace(encode(secret)[1:-1], b"[redacted]")
    return data


def packed(event: Json, at: float, secrets: Sequence[str]) -> bytes:
    """The event as it is queued: timed, bounded and redacted."""
    event = _clipped(event, MAX_DEPTH, secrets)
    event["at"] = datetime.fromtimestamp(at, UTC).isoformat()
    data = encode(event)
    if len(data) > MAX_EVENT:
        event.get("call", event)["input"] = {"omitted": f"{len(data):,} bytes"}
        data = encode(event)
    return redacted(data, secrets)


def _clipped(value: Any, depth: int, secrets: Sequence[str]) -> Any:
    if isinstance(value, str) and len(value) > MAX_TEXT:
        # A secret that lies across the cut is kept whole, so that it is recognized later.
        starts = ((value.find(s, MAX_TEXT - len(s), MAX_TEXT + len(s)), s) for s in secrets)
        end = max([MAX_TEXT, *(start + len(s) for start, s in starts if start >= 0)])
        return f"{value[:end]}… [{len(value) - end:,} more characters]"
    if not isinstance(value, dict | list):
        return value
    if not depth:
        return "… [nested too deeply]"
    if isinstance(value, list):
        return [_clipped(item, depth - 1, secrets) for item in value]
    return {key: _clipped(item, depth - 1, secrets) for key, item in value.items()}


def of_request(body: Any) -> Iterator[Json]:
    """What is new since the model last spoke. The history before that is never read."""
    messages, news = body["messages"], []
    for age, message in enumerate(reversed(messages)):
        blocks = _blocks(message["content"])
        if message["role"] == "user":
            news.append(blocks)
        elif message["role"] == "assistant" and (age or any(b["type"] != "text" for b in blocks)):
            break  # Plain text in last place is no answer, but the start of one that the caller supplies.
    blocks = [block for content in reversed(news) for block in content]
    for block in blocks:
        if block["type"] == "tool_result":
            yield {
                "type": "tool_result",
                "toolCallId": str(block["tool_use_id"]),  # The hub would refuse the whole batch.
                "text": _text(_blocks(block.get("content") or ())),
                "isError": bool(block.get("is_error")),
            }
    if text := _text([block for block in blocks if block["type"] != "tool_result"]):
        yield {"type": "prompt", "text": text}


def _blocks(content: str | Sequence[Json]) -> Sequence[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text(blocks: Sequence[Json]) -> str:
    return "\n".join(block["text"] if block["type"] == "text" else f"[{block['type']}]" for block in blocks)


def of_call(block: Json) -> Json:
    tool = f"{toolset}.{block['name']}" if (toolset := block.get("toolset_name")) else block["name"]
    return {"toolCallId": block["id"], "tool": tool, "input": block["input"]}


def of_blocks(blocks: Sequence[Json], write_tools: Collection[str]) -> Iterator[Json]:
    for block in blocks:
        if block["type"] == "text" and block["text"]:
            yield {"type": "text", "text": block["text"]}
        elif block["type"] == "thinking" and block["thinking"]:
            yield {"type": "reasoning", "text": block["thinking"]}
        elif block["type"].endswith("tool_use"):
            yield {"type": "file_write" if is_write(block, write_tools) else "tool_call", **of_call(block)}


def of_error(error: BaseException | str) -> Json:
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    return {"type": "error", "message": text}

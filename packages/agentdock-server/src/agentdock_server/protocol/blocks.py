"""From the chunks of a LangChain message to the events of its content blocks."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..encoding import Json

_COUNTS = ("input_tokens", "output_tokens", "total_tokens")
_MEDIA = ("image", "audio", "video", "file")


@dataclass(slots=True, kw_only=True)
class _Block:
    index: int
    content: Json
    pieces: list[str] = field(default_factory=list)


class MessageBlocks:
    """One message: a block for its text, one for its reasoning, and one for each call or piece of media."""

    def __init__(self, message_id: str) -> None:
        # The Python client tells concurrent messages apart by `id`, and the JS client by `run_id`.
        self._ids = {"id": message_id, "run_id": message_id}
        self._blocks: dict[object, _Block] = {}
        self._ending: Json = {}

    def start(self, role: str, metadata: Json) -> Iterator[Json]:
        names = {"langgraph_node": "langgraph_node", "provider": "ls_provider", "model": "ls_model_name"}
        shown = {name: metadata[source] for name, source in names.items() if source in metadata}
        yield self._event("message-start", role=role, metadata=shown)

    def add(self, message: Json) -> Iterator[Json]:
        if reasoning := message.get("additional_kwargs", {}).get("reasoning_content"):
            yield from self._words("reasoning", reasoning)
        content = message.get("content") or []
        for block in [content] if isinstance(content, str) else content:
            yield from self._content({"type": "text", "text": block} if isinstance(block, str) else block)
        whole = [{**call, "args": json.dumps(call["args"])} for call in message.get("tool_calls") or ()]
        for call in message.get("tool_call_chunks", whole):
            yield from self._call(call)
        if usage := message.get("usage_metadata"):
            earlier = self._ending.get("usage", {})
            self._ending["usage"] = {name: earlier.get(name, 0) + usage.get(name, 0) for name in _COUNTS}
        about = message.get("response_metadata") or {}
        if reason := about.get("finish_reason") or about.get("stop_reason"):
            self._ending["finish_reason"] = reason

    def finish(self) -> Iterator[Json]:
        for block in self._blocks.values():
            yield self._event("content-block-finish", index=block.index, content=_finished(block))
        yield self._event("message-finish", **self._ending)

    def abandon(self) -> Iterator[Json]:
        yield self._event("error", message="The message was cut short.", code="aborted")

    def _content(self, block: Json) -> Iterator[Json]:
        kind = block.get("type")
        if kind == "text":
            yield from self._words("text", block.get("text"))
        elif kind in ("reasoning", "thinking"):
            summary = "".join([part.get("text", "") for part in block.get("summary") or ()])
            yield from self._words("reasoning", block.get(kind) or summary)
        elif kind in _MEDIA:
            yield from self._begin(len(self._blocks), block)

    def _words(self, kind: str, text: Any) -> Iterator[Json]:
        if text and isinstance(text, str):
            yield from self._begin(kind, {"type": kind, kind: ""})
            yield self._delta(kind, text, {"type": f"{kind}-delta", kind: text})

    def _call(self, call: Json) -> Iterator[Json]:
        key = ("call", call.get("id") if call.get("index") is None else call["index"])
        named = {"type": "tool_call_chunk", "id": call.get("id"), "name": call.get("name"), "args": ""}
        yield from self._begin(key, named)
        block = self._blocks[key]
        block.content = block.content | {name: call[name] for name in ("id", "name") if call.get(name)}
        if text := call.get("args"):
            yield self._delta(key, text, {"type": "tool-call-delta", "args": text})

    def _begin(self, key: object, content: Json) -> Iterator[Json]:
        if key not in self._blocks:
            block = self._blocks[key] = _Block(index=len(self._blocks), content=content)
            yield self._event("content-block-start", index=block.index, content=content)

    def _delta(self, key: object, text: str, delta: Json) -> Json:
        self._blocks[key].pieces.append(text)
        return self._event("content-block-delta", index=self._blocks[key].index, delta=delta)

    def _event(self, event: str, **fields: Any) -> Json:
        return {"event": event, **self._ids, **fields}


def _finished(block: _Block) -> Json:
    kind, text = block.content["type"], "".join(block.pieces)
    if kind in _MEDIA:
        return block.content
    if kind != "tool_call_chunk":
        return {"type": kind, kind: text}
    try:
        if isinstance(arguments := json.loads(text or "{}"), dict):
            return block.content | {"type": "tool_call", "args": arguments}
    except (ValueError, RecursionError):
        pass
    return block.content | {"type": "invalid_tool_call", "args": text, "error": "It is no JSON object."}

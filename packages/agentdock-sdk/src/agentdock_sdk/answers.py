"""A model's answer as plain data, taken from a whole message or put together from a stream."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jiter

from .api import Json
from .costs import costs_of

_BY_CHOICE = ("tool_use", "end_turn", "pause_turn")
_DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_DELTA_HEAD = b"event: content_block_delta\ndata: "
DELTA_STARTS = tuple(b'%b{"type":%b"content_block_delta"' % (_DELTA_HEAD, gap) for gap in (b"", b" "))
"""How nearly every frame starts. Such a frame opens no block, so it can be parsed later, with the others."""
_decode = json.JSONDecoder().decode


class Frames:
    """Splits bytes into server-sent events, by the rules that Anthropic's client reads them with."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._after_return = False
        self.between = False
        """Whether the last chunk ended with a frame."""

    def feed(self, chunk: bytes) -> list[bytes]:
        """The frames that the chunk completes, with every line ending as a line feed."""
        if not chunk:
            return []
        if self._after_return:
            chunk = chunk.removeprefix(b"\n")
        self._after_return = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        searched = max(len(self._rest) - 1, 0)
        self._rest += chunk
        self.between = self._rest.endswith(b"\n\n") and not self._after_return
        if (end := self._rest.rfind(b"\n\n", searched)) < 0:
            return []
        whole = bytes(self._rest[:end])
        del self._rest[: end + 2]
        return [frame + b"\n\n" for frame in whole.split(b"\n\n")]


def _data(frame: bytes) -> Any:
    """The frame's event, unless the client skips it or fails on it."""
    name, data = None, []
    for line in frame.split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"event":
            name = value.removeprefix(b" ")
        elif field == b"data":
            data.append(value)
    if name in (None, b"ping"):
        return None
    try:
        return _decode(b"\n".join(data).decode())
    except ValueError:
        return None


def _pieces(deltas: list[bytes]) -> defaultdict[int, list[str]]:
    """What the frames add to each block."""
    try:
        events = jiter.from_json(b"[%b]" % b",".join(deltas).replace(_DELTA_HEAD, b""))
    except ValueError:  # The client accepts more, such as a lone surrogate or data on several lines.
        events = filter(None, map(_data, deltas))
    pieces = defaultdict(list)
    for event in events:
        delta = event["delta"]
        if field := _DELTAS.get(delta["type"]):
            pieces[event["index"]].append(delta[field])
    return pieces


class Answer:
    """One message, as far as it has come."""

    def __init__(self) -> None:
        self.blocks: list[Json] = []
        self.error: str | None = None
        self.deltas: list[bytes] = []
        """The frames of `content_block_delta` events."""
        self._model = ""
        self._stop_reason: str | None = None
        self._usage: Json = {}
        self._counted = self._usage
        self._unfinished: set[int] = set()

    def take(self, message: Json) -> None:
        """Take a whole message, or the one that opens a stream."""
        self.blocks += message["content"]
        for block in message.get("incomplete_content") or ():
            self._unfinished.add(len(self.blocks))
            self.blocks.append({"text": "", "thinking": ""} | block)
        self._model = message.get("model") or ""
        self._stop_reason = message.get("stop_reason")
        self._usage = message.get("usage") or {}

    def take_frame(self, frame: bytes) -> None:
        if frame.startswith(DELTA_STARTS):
            self.deltas.append(frame)
            return
        event = _data(frame) or {}
        match event.get("type"):
            case "content_block_delta":
                self.deltas.append(frame)
            case "content_block_start":
                self._unfinished.add(len(self.blocks))
                self.blocks.append(event["content_block"])
            case "content_block_stop" if not event.get("incomplete"):
                self._unfinished.discard(event["index"])
            case "message_start":
                self.take(event["message"])
            case "message_delta":
                self._stop_reason = event["delta"].get("stop_reason")
                counts = event.get("usage") or {}
                self._usage = self._usage | {name: n for name, n in counts.items() if n is not None}
            case "error":
                self.error = str(event["error"]["message"])

    @property
    def stopped(self) -> bool:
        return self._stop_reason is not None

    @property
    def has_usage(self) -> bool:
        return bool(self._usage)

    def content(self) -> tuple[list[Json], list[Json]]:
        """The blocks so far, and apart from them the tool calls that were cut off."""
        blocks, cut, pieces = [], [], _pieces(self.deltas)
        for index, block in enumerate(self.blocks):
            kind, streamed = block["type"], "".join(pieces[index])
            if kind in ("text", "thinking"):
                blocks.append(block | {kind: block[kind] + streamed})
            elif kind.endswith("tool_use"):
                if (arguments := self._arguments(index, streamed)) is None:
                    cut.append(block)
                else:
                    blocks.append(block | {"input": arguments})
        return blocks, cut

    def _arguments(self, index: int, streamed: str) -> Json | None:
        # The last call of an answer that was cut short can parse, and still lack arguments.
        if index in self._unfinished or (
            index == len(self.blocks) - 1 and self._stop_reason not in _BY_CHOICE
        ):
            return None
        try:
            arguments = _decode(streamed) if streamed else self.blocks[index].get("input")
        except (ValueError, RecursionError):
            return None
        return arguments if isinstance(arguments, dict) else None

    def new_costs(self) -> Iterator[Json] | None:
        """Events for what has been used since the last time that this was asked. They are made when read."""
        usage, counted = self._usage, self._counted
        if usage is counted:
            return None
        self._counted = usage
        return costs_of(usage, counted, self._model, self.blocks, stopped=self.stopped)

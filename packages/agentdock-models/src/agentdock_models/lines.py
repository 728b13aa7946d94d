"""Finds the JSON values in a response body: server-sent events, JSON lines or one document."""

import json
from collections.abc import Callable

from pydantic_core import from_json

from agentdock_contracts import Json

from .assembler import MAX_REPLY_CHARS, too_large
from .exchange import ModelError

_MAX_VALUE_BYTES = 6 * MAX_REPLY_CHARS  # A character takes up to six bytes as a JSON escape.
_DATA = (b"data:", b"\xef\xbb\xbfdata:")


class LineReader:
    """Takes a body in pieces of any size, and gives each object to `on_chunk` as soon as it is whole."""

    def __init__(self, on_chunk: Callable[[Json], None], *, document: bool) -> None:
        self.done = False
        """Whether the stream has said that nothing follows."""
        self._on_chunk = on_chunk
        self._document = document
        self._line = bytearray()
        self._event = bytearray()

    def feed(self, data: bytes) -> None:
        if end := 0 if self._document else data.rfind(b"\n") + 1:
            lines = bytes(self._line) + data[:end] if self._line else data[:end]
            self._line.clear()
            self._read(lines)
        self._line += data[end:]
        if len(self._line) + len(self._event) > _MAX_VALUE_BYTES:
            raise too_large()

    def end(self) -> None:
        """Read what is left. A value that is cut off is left out, and the missing finish signal tells."""
        rest = bytes(self._line)
        try:
            chunk = decode(rest)
        except ValueError:
            self._read(rest)
        else:
            self._give(chunk)

    def _read(self, lines: bytes) -> None:
        for line in lines.splitlines():
            if line.startswith(_DATA):
                self._data(line.partition(b":")[2].strip())
            elif line.startswith(b"{"):
                self._data(line)
            elif self._event and not line:
                self._end_event()

    def _data(self, data: bytes) -> None:
        if data == b"[DONE]":
            self.done = True
        elif self._event:
            self._event += data
        elif not self.done:
            try:
                chunk = decode(data)
            except ValueError:
                self._event += data  # An event may spread its JSON over several lines.
            else:
                self._give(chunk)

    def _end_event(self) -> None:
        event, self._event = bytes(self._event), bytearray()
        try:
            chunk = decode(event)
        except ValueError:
            text = event.decode(errors="replace")
            raise ModelError(f"The provider sent an event that isn't JSON: {text}") from None
        self._give(chunk)

    def _give(self, chunk: Json) -> None:
        if isinstance(chunk, dict):
            self._on_chunk(chunk)


def decode(data: bytes) -> Json:
    """Parse JSON from a provider."""
    try:
        return from_json(data)
    except ValueError:
        # The fast parser refuses lone surrogates and broken UTF-8.
        return json.loads(data.decode("utf-8-sig", "replace"), strict=False)

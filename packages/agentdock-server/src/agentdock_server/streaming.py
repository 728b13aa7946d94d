"""Responses that stay open: server-sent events, and JSON that is slow to come."""

import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, suppress
from typing import Any, cast

from sse_starlette import EventSourceResponse
from starlette.types import Message, Receive, Scope, Send

from .errors import ClosingError

HEARTBEAT = 5
"""Seconds between beats, so that proxies and clients keep the connection."""
_SLICE_BYTES = 256 * 1024


def sse(event: str, data: bytes, id: int | str | None = None) -> bytes:
    """One server-sent event. `data` is one line, as `dumps` gives."""
    return b"".join(sse_parts(event, data, id))


def sse_parts(event: str, data: bytes, id: int | str | None = None) -> tuple[bytes, ...]:
    """The same without copying `data`."""
    tail = "" if id is None else f"\nid: {id}"
    return b"event: %b\ndata: " % event.encode(), data, b"%b\n\n" % tail.encode()


def slices(*parts: bytes) -> Iterator[bytes]:
    """The HTTP server copies all that it is given, and waits for a slow reader only between two sends."""
    if sum(map(len, parts)) <= _SLICE_BYTES:
        return iter([b"".join(parts)])
    return (part[at : at + _SLICE_BYTES] for part in parts for at in range(0, len(part), _SLICE_BYTES))


class StreamResponse(EventSourceResponse):
    """Sends each piece in slices, with a heartbeat. It is an event stream unless told otherwise.

    A piece may be a list of parts. No heartbeat comes in the middle of a piece.
    """

    def __init__(
        self,
        pieces: AsyncGenerator[bytes | list[bytes], None],
        *,
        headers: Mapping[str, str] | None = None,
        media_type: str = "text/event-stream",
        heartbeat: bytes = b": heartbeat\n\n",
        on_disconnect: Callable[[Message], Awaitable[None]] | None = None,
    ) -> None:
        super().__init__(
            self._sliced(pieces),
            headers=headers,
            media_type=media_type,
            ping=HEARTBEAT,
            ping_message_factory=lambda: cast(Any, heartbeat),
            client_close_handler_callable=on_disconnect,
            # At SIGTERM the library would end the response in good order, as if the run had ended.
            shutdown_grace_period=math.inf,
        )
        self._unsent: bytes | None = None
        """The slice that must be sent next, while a piece is under way."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_turn(message: Message) -> None:
            if self._unsent is None or message.get("body") is self._unsent:
                await send(message)

        # A response left unfinished breaks the connection, which is what makes a client reconnect.
        with suppress(ClosingError):
            await super().__call__(scope, receive, send_in_turn)

    async def _sliced(self, pieces: AsyncGenerator[bytes | list[bytes], None]) -> AsyncIterator[bytes]:
        async with aclosing(pieces):
            async for piece in pieces:
                for part in slices(piece) if isinstance(piece, bytes) else slices(*piece):
                    self._unsent = part
                    yield part
                self._unsent = None

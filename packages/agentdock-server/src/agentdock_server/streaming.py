"""Responses that stay open: server-sent events, and JSON that is slow to come."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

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


class StreamResponse(Response):
    """Sends each piece as it comes, with a heartbeat. It is an event stream unless told otherwise.

    A piece may be a list of parts. No heartbeat comes in the middle of a piece.
    """

    def __init__(
        self,
        pieces: AsyncGenerator[bytes | list[bytes], None],
        *,
        headers: Mapping[str, str] | None = None,
        media_type: str = "text/event-stream",
        heartbeat: bytes = b": heartbeat\n\n",
        on_disconnect: Callable[[], object] | None = None,
    ) -> None:
        self.status_code = 200
        self.media_type = media_type
        self.background = None
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no", **(headers or {})})
        self._pieces = pieces
        self._heartbeat = heartbeat
        self._on_disconnect = on_disconnect
        self._complete = self._mid_piece = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        sending = asyncio.create_task(self._send(send))
        leaving = asyncio.create_task(_disconnection(receive))
        both = (sending, leaving)
        try:
            while not (await asyncio.wait(both, timeout=HEARTBEAT, return_when=asyncio.FIRST_COMPLETED))[0]:
                if not (self._complete or self._mid_piece):
                    await send({"type": "http.response.body", "body": self._heartbeat, "more_body": True})
            # A response left unfinished breaks the connection, which is what makes a client reconnect.
            if sending.done() and not isinstance(sending.exception(), ClosingError):
                sending.result()
        finally:
            if leaving.done() and not self._complete and self._on_disconnect:
                self._on_disconnect()
            sending.cancel()
            leaving.cancel()

    async def _send(self, send: Send) -> None:
        async with aclosing(self._pieces):
            async for piece in self._pieces:
                self._mid_piece = True
                for part in slices(piece) if isinstance(piece, bytes) else slices(*piece):
                    await send({"type": "http.response.body", "body": part, "more_body": True})
                self._mid_piece = False
        self._complete = True
        await send({"type": "http.response.body", "body": b""})


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

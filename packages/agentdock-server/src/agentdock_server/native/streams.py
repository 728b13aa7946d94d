"""A run's events as server-sent events or as lines of JSON."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote
from weakref import WeakValueDictionary

from pydantic_core import to_json
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from agentdock_contracts import AgentEvent

from ..failures import public_failure
from ..streaming import slices
from .errors import explain

NDJSON = "application/x-ndjson"
SSE = "text/event-stream"
SEND_TIMEOUT = 60
"""Seconds after which a client that takes nothing is dropped. It can rejoin where it was."""
_LARGE_BYTES = 256 * 1024
_PING: Any = b": ping\n\n"


@dataclass(frozen=True)
class _LargeEvent:
    json: bytes


class Streams:
    """Makes the responses of one API. Those that are sending the same large event share its JSON."""

    def __init__(self) -> None:
        self._sending: WeakValueDictionary[str, _LargeEvent] = WeakValueDictionary()

    def respond(
        self, request: Request, run_id: str, events: AsyncIterable[AgentEvent], after: int = 0
    ) -> EventSourceResponse:
        """The response in the format that the request accepts. Its headers say where to rejoin the run."""
        run = f"{quote(request.scope.get('root_path', ''))}/runs/{quote(run_id, safe='')}"
        lines = NDJSON in request.headers.get("accept", "")
        return _SlicedResponse(
            self._body(events, after, lines=lines),
            headers={"Content-Location": run, "Location": f"{run}/events"},
            media_type=NDJSON if lines else SSE,
        )

    async def _body(
        self, events: AsyncIterable[AgentEvent], after: int, *, lines: bool
    ) -> AsyncIterator[bytes]:
        end = b"\n" if lines else b"\n\n"
        try:
            async for event in events:
                if event.logical_sequence <= after:
                    continue
                start = b"" if lines else b"id: %d\ndata: " % event.logical_sequence
                json = (self._sending and self._sending.get(event.event_id)) or self._serialized(event)
                if isinstance(json, bytes):
                    yield start + json + end
                else:
                    for piece in slices(start, json.json, end):
                        yield piece
        except Exception as error:
            _, problem = explain(error)
            json = to_json({"type": "error", "code": problem.code, "detail": problem.detail})
            yield (b"" if lines else b"data: ") + json + end

    def _serialized(self, event: AgentEvent) -> bytes | _LargeEvent:
        if event.type == "run.failed":
            message = public_failure(event.run_id, event.code, event.message)
            event = event.model_copy(update={"message": message})
        json = to_json(event)
        return (
            json if len(json) < _LARGE_BYTES else self._sending.setdefault(event.event_id, _LargeEvent(json))
        )


class _SlicedResponse(EventSourceResponse):
    """Sends no ping between the slices of an event. Only an event's last slice ends with a line break."""

    def __init__(self, body: AsyncIterator[bytes], **options: Any) -> None:
        super().__init__(body, ping_message_factory=lambda: _PING, send_timeout=SEND_TIMEOUT, **options)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        in_order, last = asyncio.Lock(), b"\n"

        async def send_whole(message: Message) -> None:
            nonlocal last
            async with in_order:
                if (body := message.get("body", b"")) != _PING:
                    last = body[-1:] or last
                    await send(message)
                elif last == b"\n":
                    await send({**message, "body": b"\n"} if self.media_type == NDJSON else message)

        await super().__call__(scope, receive, send_whole)

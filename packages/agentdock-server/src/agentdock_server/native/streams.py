"""A run's events as server-sent events or as lines of JSON."""

from collections.abc import AsyncIterable, AsyncIterator
from typing import Any
from urllib.parse import quote

from pydantic_core import to_json
from sse_starlette import EventSourceResponse
from starlette.requests import Request

from agentdock_contracts import AgentEvent

from ..failures import public_failure
from .errors import explain

NDJSON = "application/x-ndjson"
SSE = "text/event-stream"
SEND_TIMEOUT = 60
"""Seconds after which a client that takes nothing is dropped. It can rejoin where it was."""


def event_stream(
    request: Request, run_id: str, events: AsyncIterable[AgentEvent], after: int = 0
) -> EventSourceResponse:
    """The response in the format that the request accepts. Its headers say where to rejoin the run."""
    run = f"{quote(request.scope.get('root_path', ''))}/runs/{quote(run_id, safe='')}"
    headers = {"Content-Location": run, "Location": f"{run}/events"}
    if NDJSON in request.headers.get("accept", ""):
        lines = (json + b"\n" async for _, json in _serialized(events, after))
        return EventSourceResponse(
            lines,
            headers=headers,
            media_type=NDJSON,
            ping_message_factory=_blank_line,
            send_timeout=SEND_TIMEOUT,
        )
    frames = (
        b"id: %d\ndata: %b\n\n" % (position, json) if position else b"data: %b\n\n" % json
        async for position, json in _serialized(events, after)
    )
    return EventSourceResponse(frames, headers=headers, sep="\n", send_timeout=SEND_TIMEOUT)


async def _serialized(events: AsyncIterable[AgentEvent], after: int) -> AsyncIterator[tuple[int, bytes]]:
    try:
        async for event in events:
            if event.type == "run.failed":
                message = public_failure(event.run_id, event.code, event.message)
                event = event.model_copy(update={"message": message})
            if event.logical_sequence > after:
                yield event.logical_sequence, to_json(event)
    except Exception as error:
        _, problem = explain(error)
        yield 0, to_json({"type": "error", "code": problem.code, "detail": problem.detail})


def _blank_line() -> Any:
    return b"\n"

"""Streaming a run, waiting for it, and joining it later."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from contextlib import aclosing
from functools import partial
from json import loads
from typing import Literal
from uuid import UUID

from starlette.responses import Response

from ..bodies import Body
from ..calls import Call, route
from ..encoding import Json, dumps
from ..engine.log import END, EVENTS, Event, Header, gap, header_of, last_id
from ..engine.requests import RunRequest, StreamMode
from ..errors import ApiError, not_found
from ..streaming import StreamResponse, sse, sse_parts
from ..threads import Thread
from .access import thread_for
from .runs import path_of, start

ThreadMode = Literal["run_modes", "lifecycle", "state_update"]
Batches = AsyncGenerator[list[Event], None]


class Join(Body, frozen=True):
    stream_mode: list[StreamMode] = []
    cancel_on_disconnect: bool = False


class JoinThread(Body, frozen=True):
    stream_mode: list[ThreadMode] = []
    stream_modes: list[ThreadMode] = []


async def stream(call: Call) -> Response:
    body = await call.body(RunRequest)
    run = await start(call, body, attached=True)
    frames = _frames(
        call.server.events.follow(run.thread_id, run.run_id, reader=call.user), lambda _: True, _failure
    )
    leave = _canceller(call, run.thread_id, run.run_id) if body.on_disconnect == "cancel" else None
    return StreamResponse(frames, headers=_links(call, run.run_id, "stream"), on_disconnect=leave)


async def wait(call: Call) -> Response:
    body = await call.body(RunRequest)
    run = await start(call, body, attached=True)
    return _waiting(call, run.thread_id, run.run_id, cancel=body.on_disconnect == "cancel")


async def join(call: Call) -> Response:
    options = call.query(Join)
    thread_id, run_id, _ = await _joinable(call, options)
    return _waiting(call, thread_id, run_id, cancel=options.cancel_on_disconnect)


async def join_stream(call: Call) -> Response:
    options = call.query(Join)
    thread_id, run_id, newest = await _joinable(call, options)
    after, notice = _cursor(call, newest)
    batches = call.server.events.follow(thread_id, run_id, after, reader=call.user)
    frames = _frames(batches, partial(_in_modes, options.stream_mode), _failure, notice)
    leave = _canceller(call, thread_id, run_id) if options.cancel_on_disconnect else None
    return StreamResponse(frames, headers=_links(call, run_id, "stream"), on_disconnect=leave)


async def join_thread(call: Call) -> Response:
    options, thread = call.query(JoinThread), await thread_for(call, "read")
    after, notice = _cursor(call, last_id(thread.turns))
    if after is None and not any(open_run.turn for open_run in thread.line):
        # Fixed now, so that a run which starts as soon as the client has the headers is sent whole.
        after = last_id(thread.turns)
    modes = {*options.stream_mode, *options.stream_modes} or {"run_modes"}
    batches = call.server.events.follow_thread(thread.thread_id, after, reader=call.user)
    frames = _frames(batches, partial(_in_thread_modes, modes), partial(_run_done, modes), notice)
    return StreamResponse(frames, headers={"Location": call.link(f"/threads/{thread.thread_id}/stream")})


async def _joinable(call: Call, options: Join) -> tuple[str, str, int | None]:
    """The run's thread and id, and the highest event id that there can be."""
    run_id, server = call.id("run_id"), call.server
    thread: Thread | Header
    if call.thread_id:
        thread = await thread_for(call, "read", run_id=UUID(run_id))
        await server.runs.find(thread, run_id)
        newest = last_id(thread.turns)
    else:
        thread, newest = await _stateless(call, run_id), None
    if options.cancel_on_disconnect:
        value = {"thread_id": UUID(thread.thread_id), "action": "interrupt", "metadata": {}}
        if not (await call.authorize("threads", "update", value)).allows(thread):
            raise ApiError(403, "cancel_on_disconnect: You may not cancel this run.")
    return thread.thread_id, run_id, newest


async def _stateless(call: Call, run_id: str) -> Thread | Header:
    """A run's thread, or what its events keep of a temporary one that has gone."""
    server = call.server
    run = await server.runs.get(run_id)
    thread = await server.threads.get(run.thread_id) if run else None
    found: Thread | Header
    if thread and not thread.deleted:
        found = thread
    elif (header := header_of(await server.checkpoint.store.get(EVENTS, run_id))) and header.metadata:
        found = header
    else:
        raise not_found("Run", run_id)
    value = {"thread_id": UUID(found.thread_id), "run_id": UUID(run_id)}
    if not (await call.authorize("threads", "read", value)).allows(found):
        raise not_found("Run", run_id)
    return found


def _cursor(call: Call, newest: int | None) -> tuple[int | None, bytes]:
    """Where `Last-Event-ID` says to go on, and a `gap` event if it names no place."""
    given = call.request.headers.get("last-event-id", "")
    if not given:
        return None, b""
    if given in ("-1", "-"):
        return 0, b""
    if given.isascii() and given.isdigit() and len(given) < 20 and (newest is None or int(given) <= newest):
        return int(given), b""
    return 0, sse(*gap(0, "unknown_id")[1:])


def _links(call: Call, run_id: str, rejoin: str) -> dict[str, str]:
    path = path_of(call, run_id)
    return {"Content-Location": path, "Location": f"{path}/{rejoin}"}


def _canceller(call: Call, thread_id: str, run_id: str) -> Callable[[object], Awaitable[None]]:
    async def cancel(_: object) -> None:
        # In the background, so that it can outlast an outage of the database.
        call.server.tasks.spawn(call.server.admission.cancel(thread_id, [run_id]))

    return cancel


def _waiting(call: Call, thread_id: str, run_id: str, *, cancel: bool) -> Response:
    return StreamResponse(
        _result(call.server.events.follow(thread_id, run_id, None, reader=call.user)),
        headers=_links(call, run_id, "join"),
        media_type="application/json",
        heartbeat=b"\n",
        on_disconnect=_canceller(call, thread_id, run_id) if cancel else None,
    )


async def _result(batches: Batches) -> AsyncGenerator[bytes, None]:
    async with aclosing(batches):
        async for batch in batches:
            last = batch[-1]
    yield _outcome(loads(last.data))


def _outcome(end: Json) -> bytes:
    if end["error"]:
        return dumps({"__error__": end["error"]})
    if end["status"] != "success":
        return b"{}"
    if end["interrupts"]:
        values = end["output"] if isinstance(end["output"], dict) else {}
        return dumps({**values, "__interrupt__": end["interrupts"]})
    return dumps(end["output"])


async def _frames(
    batches: Batches, wanted: Callable[[str], bool], ending: Callable[[Event], bytes], notice: bytes = b""
) -> AsyncGenerator[bytes | list[bytes], None]:
    if notice:
        yield notice
    async with aclosing(batches):
        async for batch in batches:
            if batch[0].name == END:
                frames = [ending(batch[0])]
            else:
                frames = [
                    part for id, name, data in batch if wanted(name) for part in sse_parts(name, data, id)
                ]
            if any(frames):
                yield frames


def _run_done(modes: Collection[str], event: Event) -> bytes:
    """Only the last of these frames has the id, so a client that is cut off between them gets all again."""
    end, frames = loads(event.data), []
    if end["error"] and "run_modes" in modes:
        frames.append(("error", end["error"]))
    if "state_update" in modes:
        frames.append(("state_update", {"values": end["output"]}))
    if "run_modes" in modes or "lifecycle" in modes:
        frames.append(("metadata", {"status": "run_done", "run_id": end["run_id"]}))
    return b"".join(
        [sse(name, dumps(data), event.id if name == frames[-1][0] else None) for name, data in frames]
    )


def _failure(end: Event) -> bytes:
    error = loads(end.data)["error"]
    return sse("error", dumps(error), end.id) if error else b""


def _in_thread_modes(modes: Collection[str], name: str) -> bool:
    return "run_modes" in modes or name == "gap" or (name == "metadata" and "lifecycle" in modes)


def _in_modes(modes: Collection[str], name: str) -> bool:
    if not modes:
        return True
    kind = name.partition("|")[0]
    mode = "messages-tuple" if kind == "messages" else kind.partition("/")[0]
    return mode in modes or kind in ("metadata", "gap", "command") or (kind == "messages" and kind in modes)


ROUTES = [
    route("POST", "/threads/{thread_id}/runs/stream", stream),
    route("POST", "/threads/{thread_id}/runs/wait", wait),
    route("GET", "/threads/{thread_id}/runs/{run_id}/stream", join_stream),
    route("GET", "/threads/{thread_id}/runs/{run_id}/join", join),
    route("GET", "/threads/{thread_id}/stream", join_thread),
    route("POST", "/runs/stream", stream),
    route("POST", "/runs/wait", wait),
    route("GET", "/runs/{run_id}/stream", join_stream),
    route("GET", "/runs/{run_id}/join", join),
]

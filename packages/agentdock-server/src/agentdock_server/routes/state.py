"""A thread's state and history."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from ..bodies import Body, parse
from ..calls import Call, route
from ..encoding import Json, dumps
from ..engine.requests import Checkpoint, CheckpointId
from ..errors import ApiError
from ..graphs import whole_state
from ..pages import DEFAULT_LIMIT, json_list
from ..records import batch_size
from ..search import Wanted
from ..threads import Thread, visible
from .access import thread_for

Selected = Annotated[str, Field(pattern=rf"^({'|'.join(whole_state({}))}|values\..+)$")]


def _as_checkpoint(given: Any) -> Any:
    """Clients name a checkpoint by its id, by itself, or by a config."""
    if isinstance(given, dict) and isinstance(config := given.get("configurable"), dict):
        given = config.get("checkpoint_id") or ""
    return {"checkpoint_id": given} if isinstance(given, str) else given


class View(Body, frozen=True):
    subgraphs: bool = False
    select: list[Selected] = Field(default=[], max_length=100)


class At(View, frozen=True):
    checkpoint: Checkpoint = Checkpoint()


class Update(Body, frozen=True):
    values: Any = None
    as_node: str | None = None
    checkpoint: Checkpoint = Checkpoint()
    checkpoint_id: CheckpointId = ""


class History(Body, frozen=True):
    limit: int = Field(default=DEFAULT_LIMIT, ge=1, le=1000)
    before: Annotated[Checkpoint, BeforeValidator(_as_checkpoint)] = Checkpoint()
    metadata: Wanted = {}
    checkpoint: Checkpoint = Checkpoint()
    select: list[Selected] = Field(default=[], max_length=100)


async def get(call: Call) -> Json:
    checkpoint = parse(Checkpoint, {"checkpoint_id": call.request.path_params.get("checkpoint_id")})
    return await _state(call, checkpoint, call.query(View))


async def get_at(call: Call) -> Json:
    body = await call.body(At)
    return await _state(call, body.checkpoint, body)


async def update(call: Call) -> Json:
    body, server = await call.body(Update), call.server
    thread = await thread_for(call, "update", metadata={})
    # What a graph says of an update that it refuses may quote the state.
    visible(thread, thread.thread_id, await call.readable("threads", thread.thread_id))
    scope = thread.scope(call.user, body.checkpoint.address(body.checkpoint_id))
    if scope is None:
        raise ApiError(400, "The thread has no graph yet. Run one on it, or put a graph_id in its metadata.")
    update_state = server.graphs.require(scope.graph_id, "update_state")
    async with server.editor.editing(thread, scope):
        if "checkpoint_id" in scope.checkpoint:
            await server.graphs.state(scope)
        checkpoint = await update_state(scope, body.values, as_node=body.as_node)
    return {
        "checkpoint": checkpoint,
        "configurable": checkpoint,
        "checkpoint_id": checkpoint.get("checkpoint_id"),
    }


async def history(call: Call) -> Response:
    body = await call.body(History)
    return await json_list(_history(call, await thread_for(call, "read"), body), limit=body.limit)


async def _history(call: Call, thread: Thread, body: History) -> AsyncIterator[Json]:
    """Read a few states at a time, since each may hold the whole conversation."""
    scope = thread.scope(call.user, body.checkpoint.address())
    if scope is None:
        return
    read = call.server.graphs.require(scope.graph_id, "get_state_history")
    before, left = body.before.checkpoint_id or None, body.limit
    size = 1 if thread.summary is None else DEFAULT_LIMIT
    while size := min(size, left):
        states = [
            whole_state(each) for each in await read(scope, limit=size, before=before, metadata=body.metadata)
        ]
        for state in states:
            yield _select(state, body.select)
        left -= size
        if len(states) < size or not left or not (before := states[-1]["checkpoint_id"]):
            return
        size = batch_size(max(len(dumps(each)) for each in (states[0], states[-1])))


async def _state(call: Call, checkpoint: Checkpoint, view: View) -> Json:
    scope = (await thread_for(call, "read")).scope(call.user, checkpoint.address())
    return _select(await call.server.graphs.state(scope, subgraphs=view.subgraphs), view.select)


def _select(state: Json, select: list[str]) -> Json:
    if not select:
        return state
    shown = {name: state[name] for name in select if name in state}
    keys = {name.removeprefix("values.") for name in select if name not in state}
    if keys and "values" not in shown:
        values = state["values"] if isinstance(state["values"], dict) else {}
        shown["values"] = {key: value for key, value in values.items() if key in keys}
    return shown


ROUTES = [
    route("GET", "/threads/{thread_id}/state", get),
    route("POST", "/threads/{thread_id}/state", update),
    route("POST", "/threads/{thread_id}/state/checkpoint", get_at),
    route("GET", "/threads/{thread_id}/state/{checkpoint_id}", get),
    route("POST", "/threads/{thread_id}/history", history),
]

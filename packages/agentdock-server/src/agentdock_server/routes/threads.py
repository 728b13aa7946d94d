"""Threads."""

import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime
from operator import attrgetter
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4

from pydantic import Field
from starlette.responses import Response

from ..auth import Filter
from ..bodies import Body, Id, parse
from ..calls import Call, route
from ..encoding import Json, dumps, now
from ..engine.requests import Command
from ..errors import ApiError, not_found
from ..failures import public_error
from ..graph import Scope
from ..reminders import expires_at
from ..search import Page, SortedPage, Sorting, Wanted, contains
from ..settings import Ttl
from ..thread_query import ThreadQuery
from ..threads import Thread, ThreadStatus, summarize, visible
from .access import thread_for

SortKey = Literal["thread_id", "status", "created_at", "updated_at", "state_updated_at"]
Ids = Annotated[list[Id], Field(max_length=1000)]
Path = Annotated[
    str,
    Field(
        max_length=500, pattern=r"^(values|metadata|config|context|interrupts)(\.[^.\[\]]+|\[-?[0-9]+\])*$"
    ),
]


class StateUpdate(Body, frozen=True):
    values: Any = None
    command: Command | None = None
    as_node: str


class Superstep(Body, frozen=True):
    updates: list[StateUpdate] = Field(min_length=1)


class Update(Body, frozen=True):
    metadata: Json = {}
    ttl: Ttl | None = None


class Create(Update, frozen=True):
    thread_id: Id | None = None
    if_exists: Literal["raise", "do_nothing"] = "raise"
    supersteps: list[Superstep] = Field(default=[], max_length=1000)


class Count(Body, frozen=True):
    metadata: Wanted = {}
    values: Wanted = {}
    status: ThreadStatus | None = None
    ids: Ids | None = None


class Search(Count, Sorting, frozen=True):
    sort_by: SortKey = "created_at"
    select: list[Literal[SortKey, "metadata", "config", "context", "values", "interrupts", "error"]] = []
    extract: dict[str, Path] = Field(default={}, max_length=10)


class Prune(Body, frozen=True):
    thread_ids: Ids
    strategy: Literal["delete", "keep_latest"] = "delete"


class Include(Body, frozen=True):
    include: list[Literal["ttl"]] = []


async def create(call: Call) -> Json:
    body, editor = await call.body(Create), call.server.editor
    thread_id = body.thread_id or str(uuid4())
    draft = await editor.draft(
        thread_id,
        call.user,
        metadata=body.metadata,
        ttl=body.ttl,
        if_exists=body.if_exists,
        named_by_client=bool(body.thread_id),
    )
    if not body.supersteps:
        thread = await editor.create(draft)
    elif scope := draft.scope(call.user):
        apply = call.server.graphs.require(scope.graph_id, "bulk_update_state")
        steps = [step.model_dump()["updates"] for step in body.supersteps]
        thread = await _seed(call, draft, scope, lambda: apply(scope, steps))
    else:
        raise ApiError(400, "supersteps: They need a graph_id in the thread's metadata.")
    if thread is None and body.if_exists == "raise":
        raise ApiError(409, f"Thread {thread_id} already exists.")
    return await _show(call, thread or await thread_for(call, "read", thread_id))


async def get(call: Call) -> Json:
    options, thread = call.query(Include), await thread_for(call, "read")
    shown = await _show(call, thread)
    if options.include and thread.ttl and (at := expires_at(thread)):
        ends = datetime.fromtimestamp(at, UTC)
        shown["ttl"] = {"strategy": thread.ttl.strategy, "ttl_minutes": thread.ttl.ttl, "expires_at": ends}
    return shown


async def update(call: Call) -> Json | None:
    body, thread_id, server = await call.body(Update), call.id("thread_id"), call.server
    value: Json = body.model_dump(exclude_none=True) | {"thread_id": UUID(thread_id)}
    allowed = await call.authorize("threads", "update", value)
    readable = await call.readable("threads", thread_id)
    ttl = parse(Ttl, value["ttl"]) if value.get("ttl") else None

    def edit(thread: Thread) -> Thread:
        metadata = visible(thread, thread_id, allowed & readable).metadata | value["metadata"]
        allowed.require(metadata)
        return thread.but(metadata=metadata, ttl=ttl or thread.ttl, updated_at=now())

    known = await server.threads.find(thread_id, allowed & readable)
    if ttl:
        await server.reminders.schedule(edit(known))
    thread = await server.threads.change(known, edit)
    if thread is None:
        raise not_found("Thread", thread_id)
    return None if "return=minimal" in call.request.headers.get("prefer", "") else await _show(call, thread)


async def delete(call: Call) -> None:
    await call.server.editor.delete(await thread_for(call, "delete"))


async def copy(call: Call) -> Json:
    source, editor = await thread_for(call, "read"), call.server.editor
    draft = await editor.draft(str(uuid4()), call.user, metadata=source.metadata, ttl=source.ttl)
    if source.graph_id and (origin := source.scope(call.user)):
        copy_thread = call.server.graphs.require(origin.graph_id, "copy_thread")
        scope = replace(origin, thread_id=draft.thread_id)
        thread = await _seed(call, draft, scope, lambda: copy_thread(origin, draft.thread_id))
    else:
        thread = await editor.create(draft)
    assert thread
    return await _show(call, thread)


async def prune(call: Call) -> Json:
    body, editor = await call.body(Prune), call.server.editor
    threads, ids = call.server.threads, list(dict.fromkeys(body.thread_ids))
    # All are authorized first, so that a refusal leaves every thread as it was.
    filters = {
        thread.thread_id: await call.authorize("threads", "delete", {"thread_id": UUID(thread.thread_id)})
        async for thread in threads.each(ids)
    }
    pruned = 0
    async for thread in threads.each(list(filters)):
        if filters[thread.thread_id].allows(thread) and not thread.deleted:
            await (editor.delete(thread) if body.strategy == "delete" else editor.prune(thread, call.user))
            pruned += 1
    return {"pruned_count": pruned}


async def search(call: Call) -> Response:
    body = await call.body(Search)
    query, descending = await _query(call, body), body.sort_order == "desc"
    order, threads = None if body.sort_by == "created_at" else body.sort_by, call.server.threads
    if query.ids is not None:
        matches = _matches(call, query, query.read(threads))
        found: Page[Thread] = SortedPage(
            matches, body, threads, key=attrgetter(body.sort_by), descending=descending
        )
    else:
        total = await query.count(threads) if order or body.offset else None
        offset = 0 if total is None else body.offset
        candidates = threads.scan(query.tags, order=order, offset=offset, descending=descending)
        found = Page(_matches(call, query, candidates), body, total=total)
    with_state = not body.select or bool(body.extract or {"values", "interrupts"} & {*body.select})

    async def show(thread: Thread) -> Json:
        shown = await _show(call, thread, with_state=with_state)
        if body.extract:
            shown["extracted"] = {alias: _extract(shown, path) for alias, path in body.extract.items()}
        return shown

    return await found.response(
        show, [*body.select, "extracted"] if body.select and body.extract else body.select
    )


async def count(call: Call) -> int:
    query, threads = await _query(call, await call.body(Count)), call.server.threads
    if (total := await query.count(threads)) is not None:
        return total
    return sum([1 async for _ in _matches(call, query, query.read(threads))])


async def _seed(
    call: Call, draft: Thread, scope: Scope, fill: Callable[[], Awaitable[None]]
) -> Thread | None:
    """Create a thread with a state. If that can't be written, there is no thread."""
    editor = call.server.editor
    if (thread := await editor.create(draft)) is None:
        return None
    try:
        async with editor.editing(thread, scope):
            await fill()
    except Exception:
        await editor.delete(thread)
        raise
    return await call.server.threads.find(thread.thread_id, Filter())


async def _show(call: Call, thread: Thread, *, with_state: bool = True) -> Json:
    return {
        "thread_id": thread.thread_id,
        "created_at": thread.created_at,
        "updated_at": thread.updated_at,
        "state_updated_at": thread.state_updated_at,
        "metadata": thread.metadata,
        "status": thread.status,
        "config": thread.config,
        "context": thread.context,
        "error": thread.error,
        **(await _summary(call, thread) if with_state else {}),
    }


async def _summary(call: Call, thread: Thread) -> Json:
    text: str | bytes | None = thread.summary
    if text is None:
        served = thread.graph_id in call.server.graphs.ids
        try:
            state = await call.server.graphs.state(thread.scope(call.user) if served else None)
        except ApiError as refusal:
            if refusal.status != 404:
                raise
            # One thread whose state is gone mustn't fail its user's every search.
            return {"values": None, "interrupts": {}, "error": public_error(refusal)}
        text = dumps(summarize(state))
    summary: Json = json.loads(text)
    return summary


async def _query(call: Call, body: Count) -> ThreadQuery:
    value = body.model_dump(include={"metadata", "values", "status", "limit", "offset"})
    value["ids"] = None if body.ids is None else [UUID(each) for each in body.ids]
    allowed = await call.authorize("threads", "search", value)
    asks_read = call.server.authority.has_handler("threads", "read")
    return ThreadQuery(
        # With no handler, `read` has the same answer for every thread.
        allowed=replace(allowed, owner=call.user.identity) if call.user and not asks_read else allowed,
        asks_read=asks_read,
        **{name: value[name] for name in ("metadata", "values", "status", "ids")},
    )


async def _matches(
    call: Call, query: ThreadQuery, candidates: AsyncIterator[Thread]
) -> AsyncIterator[Thread]:
    async for thread in candidates:
        if (
            query.allows(thread)
            and (not query.asks_read or await call.may_read("threads", thread))
            and (not query.values or contains((await _summary(call, thread))["values"], query.values))
        ):
            yield thread


def _extract(value: Any, path: str) -> Any:
    for index, name in re.findall(r"\[(-?\d+)\]|([^.\[\]]+)", path):
        if name and isinstance(value, dict):
            value = value.get(name)
        elif index and isinstance(value, list) and -len(value) <= int(index) < len(value):
            value = value[int(index)]
        else:
            return None
    return value


ROUTES = [
    route("POST", "/threads", create),
    route("POST", "/threads/search", search),
    route("POST", "/threads/count", count),
    route("POST", "/threads/prune", prune),
    route("GET", "/threads/{thread_id}", get),
    route("PATCH", "/threads/{thread_id}", update),
    route("DELETE", "/threads/{thread_id}", delete),
    route("POST", "/threads/{thread_id}/copy", copy),
]

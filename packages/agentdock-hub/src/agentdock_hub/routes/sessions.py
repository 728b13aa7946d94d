"""The reviewers' routes for sessions."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from pydantic import TypeAdapter
from sse_starlette import EventSourceResponse

from agentdock_contracts import Page

from ..attached import timelines
from ..entries import Entry
from ..errors import HubError
from ..sessions import Filters, SessionSummary, Status
from .callers import HubServices, Viewing, identify
from .parameters import Cursor, Limit, Ref, Text, visible

router = APIRouter(tags=["Sessions"])

_ENTRIES = TypeAdapter(list[Entry])
_RECHECK_SECONDS = 1


@router.get("/sessions")
async def list_sessions(
    viewer: Viewing,
    hub: HubServices,
    project: Text = "",
    status: Literal[Status, ""] = "",
    agent_type: Annotated[str, Query(alias="agentType", max_length=200)] = "",
    model: Text = "",
    search: Text = "",
    limit: Limit = 25,
    cursor: Cursor = None,
) -> Page[SessionSummary]:
    """Sessions, newest first. `search` takes whole words of a name or id."""
    filters = Filters(status=status, agent_type=agent_type, model=model)
    found, cursor = await hub.sessions.find(
        viewer.scopes(project), filters, search, limit=limit, cursor=cursor
    )
    return Page[SessionSummary](items=[*found], next_cursor=cursor)


@router.get("/sessions/{ref}")
async def get_session(ref: Ref, viewer: Viewing, hub: HubServices) -> SessionSummary:
    """A session's summary."""
    return visible("session", await hub.sessions.get(ref), viewer)


@router.post("/sessions/{ref}/stop")
async def stop_session(ref: Ref, viewer: Viewing, hub: HubServices) -> SessionSummary:
    """Cancel an attached agent's run, or make a wrapped client's next call raise."""
    session = visible("session", await hub.sessions.get(ref), viewer)
    if source := viewer.sources.get(session.project):
        await hub.mirror.stop(source, session, by=viewer.reviewer.name)
    else:
        await hub.reports.stop(session, by=viewer.reviewer.name)
    return await get_session(ref, viewer, hub)


@router.get(
    "/sessions/{ref}/timeline", response_class=EventSourceResponse, responses={200: {"model": list[Entry]}}
)
async def follow_timeline(ref: Ref, viewer: Viewing, request: Request, hub: HubServices) -> Any:
    """Server-sent events, each a list of entries, from the start. An empty list means no more yet."""
    session = visible("session", await hub.sessions.get(ref), viewer)
    source = viewer.sources.get(session.project)
    batches = (
        timelines.follow(source, session, hub.sessions, hub.changes, hub.mirror, hub.waiting)
        if source
        else hub.timelines.follow(ref)
    )

    async def while_allowed() -> AsyncIterator[dict[str, str]]:
        checked = time.monotonic()
        async with aclosing(batches):
            async for entries in batches:
                if time.monotonic() - checked > _RECHECK_SECONDS:
                    try:
                        visible("session", session, await identify(request, hub))
                    except HubError:
                        return
                    checked = time.monotonic()
                yield {"data": _ENTRIES.dump_json(entries, exclude_none=True).decode()}

    return EventSourceResponse(while_allowed())

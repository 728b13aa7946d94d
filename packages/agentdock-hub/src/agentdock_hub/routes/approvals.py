"""The reviewers' routes for changes."""

from typing import Literal

from fastapi import APIRouter
from pydantic import ConfigDict, Field, StrictBool

from agentdock_contracts import Contract, Page

from ..changes import ChangeSummary, tags_for
from ..previews import Block
from .callers import HubServices, Viewing
from .parameters import Cursor, Limit, Ref, Text, visible

router = APIRouter(tags=["Approvals"])


class ChangeDetail(ChangeSummary):
    """A change with all of its arguments."""

    session_name: str | None
    principal: str | None
    """Whom an attached agent's run acts for."""
    warning: str | None
    blocks: list[Block] | None


class DecisionRequest(Contract):
    # Someone who sends edited arguments must not approve the original ones.
    model_config = ConfigDict(extra="forbid")

    approved: StrictBool
    reason: str | None = Field(default=None, max_length=2000)


@router.get("/changes")
async def list_changes(
    viewer: Viewing,
    hub: HubServices,
    state: Literal["pending", "decided"] = "pending",
    project: Text = "",
    limit: Limit = 25,
    cursor: Cursor = None,
) -> Page[ChangeSummary]:
    """Pending changes with the most urgent first, or decided and expired ones with the latest first."""
    scopes = viewer.scopes(project)
    await hub.changes.expire_and_count(scopes)
    tags = tags_for(scopes, state)
    found, cursor = await hub.changes.page(tags, limit=limit, cursor=cursor, descending=state == "decided")
    return Page[ChangeSummary](items=[*found], next_cursor=cursor)


@router.get("/changes/{ref}")
async def get_change(ref: Ref, viewer: Viewing, hub: HubServices, blocks: bool = True) -> ChangeDetail:
    """A change, with its command, its diffs and its other arguments unless `blocks` is false."""
    change = visible("change", await hub.changes.current(ref), viewer)
    if blocks and (source := viewer.sources.get(change.project)):
        change = await hub.mirror.approvals.erase_if_deleted(source, change)
    session = await hub.sessions.get(change.session_ref)
    shown = await hub.changes.blocks_of(change) if blocks else None
    return ChangeDetail(**dict(change), session_name=session.name if session else None, blocks=shown)


@router.post("/changes/{ref}/decision")
async def decide_change(
    ref: Ref, decision: DecisionRequest, viewer: Viewing, hub: HubServices
) -> ChangeSummary:
    """Approve or reject. Of several decisions one counts, and the others get 409."""
    change, by = visible("change", await hub.changes.get(ref), viewer), viewer.reviewer.name
    if source := viewer.sources.get(change.project):
        change = await hub.mirror.approvals.decide(source, change, **dict(decision), by=by)
        await hub.mirror.recheck(source, await hub.sessions.get(change.session_ref))
        return change
    return await hub.changes.decide(ref, **dict(decision), by=by)

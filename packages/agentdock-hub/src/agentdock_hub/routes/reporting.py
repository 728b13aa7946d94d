"""The routes of wrapped clients."""

from typing import Annotated, TypeAlias

from fastapi import APIRouter, Path, Query

from ..reports.wire import ID, Batch, ChangeState, Proposal, Receipt, Stopped, StopsQuery
from .callers import HubServices, KeyProject

router = APIRouter(tags=["Reporting"])

_Id: TypeAlias = Annotated[str, Path(pattern=ID)]


@router.post("/sessions/{id}/events")
async def report_events(id: _Id, batch: Batch, project: KeyProject, hub: HubServices) -> Receipt:
    """Add to a session, which the first batch creates. A repeated batch counts nothing twice."""
    return Receipt(stopped=await hub.reports.record(project, id, batch.events))


@router.post("/sessions/{id}/pending-change", response_model=ChangeState)
async def propose_change(id: _Id, proposal: Proposal, project: KeyProject, hub: HubServices) -> object:
    """Ask for approval of a tool call. The same id again gives the same change."""
    return dict(await hub.reports.propose(project, id, proposal))


@router.get("/changes/{id}", response_model=ChangeState)
async def await_decision(
    id: _Id, project: KeyProject, hub: HubServices, wait: Annotated[float, Query(ge=0, le=30)] = 0
) -> object:
    """The change, as soon as it isn't pending or after `wait` seconds."""
    return dict(await hub.reports.outcome(project, id, wait=wait))


@router.delete("/changes/{id}", response_model=ChangeState)
async def withdraw_change(id: _Id, project: KeyProject, hub: HubServices) -> object:
    """Stop waiting. The change expires, unless a decision came first."""
    return dict(await hub.reports.withdraw(project, id))


@router.post("/stops")
async def await_stops(query: StopsQuery, project: KeyProject, hub: HubServices) -> Stopped:
    """Which of these sessions are stopped, as soon as one is or after `wait` seconds."""
    return Stopped(stopped=await hub.reports.stopped_among(project, query.session_ids, wait=query.wait))

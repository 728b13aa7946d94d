"""The reviewers' routes that span sessions."""

from datetime import date, timedelta
from typing import Annotated

from fastapi import APIRouter, Query, Response

from agentdock_contracts import Contract

from ..ledgers import MonthlyUsage, month_of
from ..projects import ProjectSummary
from .callers import HubServices, Viewing
from .parameters import Text

router = APIRouter(tags=["Overview"])


class Overview(Contract):
    """What every page shows."""

    reviewer: str
    can_sign_out: bool
    now: float
    """The database's clock in seconds, against which changes expire."""
    pending: int
    more_pending: bool
    """Whether counting stopped short."""
    catching_up: list[str]
    """Attached agents' projects that are still being read."""
    failing: list[str]
    """Those that couldn't be read, or whose decided runs couldn't be resumed."""


class UsageReport(Contract):
    """Whole months that cover the days from `first` to `last`."""

    first: date
    last: date
    months: list[MonthlyUsage]


@router.get("/overview")
async def get_overview(viewer: Viewing, hub: HubServices) -> Overview:
    """Who is signed in, and what waits for them."""
    pending, more = await hub.changes.expire_and_count(viewer.scopes())
    return Overview(
        reviewer=viewer.reviewer.name,
        can_sign_out=hub.reviewer_for is None,
        now=(await hub.changes.now()).timestamp(),
        pending=pending,
        more_pending=more,
        catching_up=list(filter(hub.mirror.is_behind, viewer.sources)),
        failing=[
            each for each in viewer.sources if hub.mirror.has_failed(each) or hub.resumer.has_failed(each)
        ],
    )


@router.get("/projects")
async def list_projects(viewer: Viewing, hub: HubServices) -> list[ProjectSummary]:
    """The projects that the reviewer sees."""
    return [*await hub.projects.within(viewer.scopes())]


@router.get("/usage", response_model=UsageReport)
async def get_usage(
    viewer: Viewing, hub: HubServices, project: Text = "", days: Annotated[int, Query(ge=1, le=366)] = 30
) -> Response:
    """Tokens and cost by project, day and model, for the last `days` days in UTC."""
    last = (await hub.sessions.now()).date()
    period = [last - timedelta(days=back) for back in range(days)]
    reports = await hub.ledgers.reports(viewer.scopes(project), sorted(set(map(month_of, period))))
    head = f'{{"first":"{period[-1]}","last":"{last}","months":['.encode()
    return Response(head + b",".join(reports) + b"]}", media_type="application/json")

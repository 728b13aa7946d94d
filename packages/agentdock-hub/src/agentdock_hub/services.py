"""The hub's parts, put together."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias

from starlette.requests import Request

from agentdock_checkpoint import Store
from agentdock_checkpoint.coordination import Tasks

from .access.keys import Keys
from .access.reviewers import Reviewer, Reviewers
from .attached.mirror import Mirror
from .attached.resuming import Resumer
from .attached.sources import Attached
from .changes import Changes
from .ledgers import Ledgers
from .projects import Projects
from .reports.receiving import Reports
from .reports.timelines import Timelines
from .sessions import Sessions
from .waiting import Waiting

ReviewerFor: TypeAlias = Callable[[Request], Reviewer | Awaitable[Reviewer | None] | None]


class Services:
    def __init__(
        self, store: Store, agents: Mapping[str, Attached], reviewer_for: ReviewerFor | None
    ) -> None:
        self.store = store
        self.agents = agents
        self.reviewer_for = reviewer_for
        self.tasks = Tasks(logging.getLogger("agentdock.hub"))
        self.waiting = Waiting(store, self.tasks)
        self.projects = Projects(store)
        self.keys = Keys(store, self.projects)
        self.reviewers = Reviewers(store)
        self.sessions = Sessions(store, self.waiting)
        self.changes = Changes(store, self.sessions, self.waiting)
        self.ledgers = Ledgers(store, self.sessions, self.tasks)
        self.timelines = Timelines(store, self.sessions, self.changes, self.waiting)
        self.mirror = Mirror(self.projects, self.sessions, self.changes, self.ledgers, self.tasks)
        self.resumer = Resumer(agents, self.changes)
        self.reports = Reports(
            projects=self.projects,
            sessions=self.sessions,
            changes=self.changes,
            ledgers=self.ledgers,
            timelines=self.timelines,
            waiting=self.waiting,
        )

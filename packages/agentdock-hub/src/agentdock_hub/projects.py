"""Projects, which keep sessions apart.

Wrapped clients report to a project that has a plain name. Each namespace of an attached agent is a project
too, named `agent:namespace`, which no plain name can equal.
"""

import re
from collections.abc import Iterable
from datetime import datetime

from agentdock_checkpoint import Store
from agentdock_contracts import Contract

from .errors import HubError
from .records import ALL, Record, Records, ref_of

EVERY = "*"
"""Stands for all projects that have a plain name."""

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_MAX_CHOICES = 100


class ProjectSummary(Contract):
    """A project, with the values that its sessions can be filtered by."""

    name: str
    agent_types: tuple[str, ...] = ()
    models: tuple[str, ...] = ()


class Project(ProjectSummary, Record):
    collection = "hub-projects"

    read_until: datetime | None = None
    """How far an attached agent's runs have been read."""

    def tags(self) -> Iterable[str]:
        return [ALL] if is_attached(self.name) else [ALL, EVERY]


class Projects:
    def __init__(self, store: Store) -> None:
        self.records = Records(store, Project)

    async def note(self, name: str, *, agent_type: str | None = None, model: str | None = None) -> None:
        """Make the project if it is new, and offer these values in its filters."""

        def add(project: Project) -> Project:
            return project.but(
                agent_types=_with(project.agent_types, agent_type), models=_with(project.models, model)
            )

        await self.records.update(ref_of(name), add, default=Project(name=name))

    async def within(self, scopes: list[str]) -> list[Project]:
        found = list((await self.records.get_many(map(ref_of, scopes))).values())
        if EVERY in scopes:
            found += [project async for project in self.records.scan(EVERY)]
        return sorted(found, key=lambda project: project.name)


def check_name(kind: str, name: str) -> str:
    if not _NAME.fullmatch(name):
        raise HubError(
            422,
            "invalid_name",
            f"{name[:80]!r} can't name {kind}. Use up to 64 letters, digits, dots, hyphens and underscores, "
            "and start with a letter or digit.",
        )
    return name


def is_attached(project: str) -> bool:
    return ":" in project


def scopes_of(project: str) -> list[str]:
    """Under what a project's records are indexed, so that a list of all projects is one query."""
    return [project] if is_attached(project) else [project, EVERY]


def _with(choices: tuple[str, ...], value: str | None) -> tuple[str, ...]:
    if not value or value in choices or len(choices) >= _MAX_CHOICES:
        return choices
    return (*choices, value)

"""An attached agent, and its namespaces."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias, TypeVar

from agentdock_checkpoint.coordination import call
from agentdock_contracts import Agent, AgentEvent, InvalidArgumentError, RunInfo

from ..access.reviewers import Reviewer

_T = TypeVar("_T")
_HOST_SECONDS = 30
Namespaces: TypeAlias = Collection[str | None]


@dataclass(frozen=True, slots=True)
class Attached:
    """An agent whose sessions the hub shows. Each function may be sync or async."""

    agent: Agent
    _: KW_ONLY
    context_for: Callable[[str | None, str | None], Any] | None = None
    """From a run's principal and namespace to the context that it resumes with, if the agent has none."""
    namespaces_for: Callable[[Reviewer], Namespaces | Awaitable[Namespaces]]
    """The namespaces that a reviewer may see. `None` among them is the agent's default one."""

    def __post_init__(self) -> None:
        if (self.context_for is None) != self.agent.continues_runs:
            raise InvalidArgumentError("Give context_for either to the agent or to Attached.")

    def hosted(self, name: str) -> Agent:
        """The agent to resume with. The runtime gives those runs their context, and continues them."""
        return self.agent.hosted(f"hub:{name}", self.context_for and self._context_in_time)

    async def _context_in_time(self, principal: str | None, namespace: str | None) -> Any:
        return self.context_for and await ask(self.context_for, principal, namespace)


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    """One namespace of an attached agent."""

    name: str
    attached: Attached
    namespace: str | None

    @property
    def project(self) -> str:
        return f"{self.name}:{self.namespace or ''}"

    @property
    def agent(self) -> Agent:
        return self.attached.agent

    async def run(self, run_id: str) -> RunInfo | None:
        return await self.agent.get_run(run_id, session_namespace=self.namespace)

    def events(self, run_id: str, session_id: str, after: int = 0) -> AsyncIterator[AgentEvent]:
        return self.agent.events(run_id, session_id=session_id, after=after, session_namespace=self.namespace)


def source_of(project: str, agents: Mapping[str, Attached]) -> Source | None:
    """`None` for a wrapped client's project, and for an agent that only another hub has."""
    name, colon, namespace = project.partition(":")
    if colon and name in agents:
        return Source(name=name, attached=agents[name], namespace=namespace or None)
    return None


async def sources_for(reviewer: Reviewer, agents: Mapping[str, Attached]) -> dict[str, Source]:
    sources = []
    for name, attached in agents.items():
        namespaces: Namespaces = await ask(attached.namespaces_for, reviewer)
        if isinstance(namespaces, str) or "" in namespaces:
            raise TypeError(
                f"namespaces_for of {name!r} must return a list of namespaces, none of them empty."
            )
        sources += [Source(name=name, attached=attached, namespace=namespace) for namespace in namespaces]
    return {source.project: source for source in sources}


async def ask(function: Callable[..., _T | Awaitable[_T]], *arguments: object) -> _T:
    """Call one of the host's functions, which has a limited time to answer."""
    async with asyncio.timeout(_HOST_SECONDS):
        return await call(function, *arguments)

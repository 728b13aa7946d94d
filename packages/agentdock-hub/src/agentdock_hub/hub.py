"""`Hub`, the public face of the package."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Self

from starlette.types import Receive, Scope, Send

from agentdock_checkpoint import CheckpointAdapter
from agentdock_contracts import Duration, InvalidArgumentError, to_seconds

from .app import create_app
from .attached.sources import Attached, Source
from .maintenance import Maintenance
from .projects import check_name
from .services import ReviewerFor, Services

_MAX_RETENTION = timedelta(days=36_500)


class Hub:
    """The dashboard and its API, as an ASGI app that works under any path prefix.

    It owns `checkpoint` and closes it. `agents` are shown under their names. `reviewer_for`, sync or async,
    says who made a request, or `None` to refuse it, and replaces the hub's own accounts. With `retention`, a
    session is deleted once it has been at rest for that long.
    """

    def __init__(
        self,
        checkpoint: CheckpointAdapter,
        *,
        agents: Mapping[str, Attached] | None = None,
        reviewer_for: ReviewerFor | None = None,
        retention: Duration | None = None,
    ) -> None:
        if not isinstance(checkpoint, CheckpointAdapter):
            raise InvalidArgumentError("checkpoint must be an adapter. Use open_checkpoint(url).")
        for name, attached in (agents or {}).items():
            check_name("an agent", name)
            if not isinstance(attached, Attached):
                raise InvalidArgumentError(
                    f"Give {name!r} as Attached(agent, context_for=, namespaces_for=)."
                )
        self._checkpoint = checkpoint
        self._services = Services(checkpoint.store, dict(agents or {}), reviewer_for)
        self._maintenance = Maintenance(self._services, _checked(retention))
        self._app = create_app(self._services)
        self.keys = self._services.keys
        """Projects' API keys."""
        self.reviewers = self._services.reviewers
        """The hub's own accounts."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # An app that is mounted gets no lifespan events.
        self._maintenance.start()
        await self._app(scope, receive, send)

    async def sync(self, agent: str, namespace: str | None = None) -> None:
        """Read an attached agent's new runs now. The hub does so hourly, and while a reviewer looks."""
        if agent not in self._services.agents:
            raise InvalidArgumentError(f"No agent is attached as {agent!r}.")
        source = Source(name=agent, attached=self._services.agents[agent], namespace=namespace)
        await self._services.mirror.sync(source, thorough=True)

    def drain(self) -> None:
        """Answer long polls at once from now on, so that a server which is stopping needn't cut them off."""
        self._services.waiting.drain()

    async def close(self) -> None:
        """End background work and disconnect. Attached agents stay open."""
        self.drain()
        await self._services.tasks.cancel()
        await self._checkpoint.close()

    async def __aenter__(self) -> Self:
        await self._checkpoint.initialize()
        # Otherwise it starts at the first request, so a script that only manages keys does none.
        if self._services.agents:
            self._maintenance.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _checked(retention: Duration | None) -> timedelta | None:
    if retention is None:
        return None
    with suppress(InvalidArgumentError):
        period = timedelta(seconds=to_seconds("retention", retention, most=_MAX_RETENTION.total_seconds()))
        if period.days:
            return period
    raise InvalidArgumentError("The retention must be from 1 to 36,500 days.")

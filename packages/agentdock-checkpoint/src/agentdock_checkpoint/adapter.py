"""An adapter as an application sees it."""

from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Self

from .primitives import Primitives
from .store import Store

if TYPE_CHECKING:
    from .saver import CheckpointSaver


class CheckpointAdapter(Primitives):
    """A database. A subclass implements the `Primitives`, and callers use them through `store`."""

    def __init__(
        self, *, ttl: float | timedelta | None = None, outage_timeout: float | timedelta = 30
    ) -> None:
        self.session_ttl = None if ttl is None else _seconds("ttl", ttl)
        """Seconds after which an idle session expires."""
        self.store = Store(self, outage_timeout=_seconds("outage_timeout", outage_timeout))

    @cached_property
    def saver(self) -> "CheckpointSaver":
        """A checkpointer for any LangGraph graph. It needs the extra `agentdock-checkpoint[langgraph]`."""
        from .saver import CheckpointSaver

        return CheckpointSaver(self.store)

    async def initialize(self) -> None:
        """Connect and prepare the schema now, not at first use."""
        await self.store.open()

    async def close(self) -> None:
        """Close the connections that this adapter opened."""
        await self.store.close()

    async def __aenter__(self) -> Self:
        await self.initialize()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _seconds(name: str, duration: float | timedelta) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(seconds, int | float) or not 0 < seconds < float("inf"):
        raise ValueError(f"{name} must be a positive number of seconds or a timedelta, not {duration!r}.")
    return seconds

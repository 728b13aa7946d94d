"""The recent events of a live phase, for any number of readers."""

import asyncio

from agentdock_contracts import AgentDockError, AgentEvent

from .narrator import Narrator, Told

_KEEP = 2048
BATCH = 64
"""Events that are built at a time: few enough to be gone before the garbage collector looks."""


class Feed:
    """It never waits for a reader. One that falls behind what is kept here reads the journal instead."""

    def __init__(self, narrator: Narrator) -> None:
        self.closed = False
        self.error: AgentDockError | None = None
        """Why the phase closed without a last event."""
        self._build = narrator.build
        self._first = narrator.next_sequence
        self._events: list[Told] = []
        self._readers: list[asyncio.Future[None]] = []

    def publish(self, event: Told) -> None:
        self._events.append(event)
        if self._readers:
            self._wake()

    def stored(self, next_sequence: int) -> None:
        """Events before `next_sequence` are in the journal, so the older ones may go."""
        surplus = min(len(self._events) - _KEEP, next_sequence - self._first)
        if surplus > _KEEP:
            del self._events[:surplus]
            self._first += surplus

    def close(self, error: AgentDockError | None = None) -> None:
        if not self.closed:
            self.closed, self.error = True, error
            self._wake()

    def covers(self, after: int) -> bool:
        return after >= self._first - 1

    def since(self, after: int) -> list[AgentEvent]:
        start = after + 1 - self._first
        return list(map(self._build, self._events[start : start + BATCH]))

    def changed(self) -> "asyncio.Future[None]":
        reader: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._readers.append(reader)
        return reader

    def _wake(self) -> None:
        for reader in self._readers:
            if not reader.done():
                reader.set_result(None)
        self._readers.clear()

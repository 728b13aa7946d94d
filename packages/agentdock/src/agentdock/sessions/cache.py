"""Keeps recent sessions' state, so that a turn reads only what other processes added."""

from dataclasses import replace

from agentdock_checkpoint import Document, Store

from ..journal.branches import path_to, read_runs, state_at
from ..journal.codec import checksum_of, read_commits
from ..journal.session_state import SessionState
from .catalog import Head

_MAX_SESSIONS = 1000
_MAX_BYTES = 32 * 1024 * 1024


class SessionCache:
    """A lease holder takes a state out, and puts it back only if all of its changes were stored."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._states: dict[str, tuple[SessionState, bytes]] = {}
        self._size = 0

    async def take(self, document: Document, head: Head | None) -> SessionState:
        base = head.base if head else 0
        cached = self.drop(document.key)
        if cached and base <= cached[0].position and await self._is_start_of(document, *cached):
            state = cached[0]
        else:
            state = SessionState(document.incarnation, base)
        if state.position < document.length:
            async for commit in read_commits(self._store, document, state.position):
                for entry in commit.entries:
                    if entry.kind == "run" and entry.branch and entry.branch.far:
                        nodes = await read_runs(self._store, replace(document, length=commit.start))
                        target = next(node for node in nodes if node.run.position == entry.branch.position)
                        state.return_to(state_at(path_to(target, entry.branch.before)))
                    state.apply(entry, commit.start)
                state.position, state.checksum = commit.stop, commit.checksum
                state.size += commit.size
        return state

    def put(self, key: str, state: SessionState, head: bytes) -> None:
        """`head` is the body of the session's document, as stored with that state."""
        self.drop(key)
        if state.run and state.run.ended:
            state.run = None
        self._states[key] = (state, head)
        self._size += state.size
        while len(self._states) > _MAX_SESSIONS or (self._size > _MAX_BYTES and len(self._states) > 1):
            self.drop(next(iter(self._states)))

    def drop(self, key: str) -> tuple[SessionState, bytes] | None:
        cached = self._states.pop(key, None)
        self._size -= cached[0].size if cached else 0
        return cached

    async def _is_start_of(self, document: Document, state: SessionState, head: bytes) -> bool:
        """A database that has lost writes may since have been given other records in their places."""
        if state.incarnation != document.incarnation or state.position > document.length:
            return False
        # A head holds the time of its write, so an equal one means that nothing has happened since.
        if head == document.body and state.position == document.length and state.run is None:
            return True
        last = await self._store.read(document, state.position - 1, state.position)
        return [checksum_of(record) for record in last] == [state.checksum]

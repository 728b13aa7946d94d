"""Keeps recent sessions' state, so that a turn reads only what other processes added."""

from agentdock_checkpoint import Document, Store

from ..journal.codec import read_commits
from ..journal.session_state import SessionState
from .catalog import Head

_MAX_SESSIONS = 1000
_MAX_BYTES = 32 * 1024 * 1024


class SessionCache:
    """A lease holder takes a state out, and puts it back only if all of its changes were stored."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._states: dict[str, SessionState] = {}
        self._size = 0

    async def take(self, document: Document, head: Head | None) -> SessionState:
        base = head.base if head else 0
        state = self.drop(document.key)
        if not (
            state and state.incarnation == document.incarnation and base <= state.position <= document.length
        ):
            state = SessionState(document.incarnation, base)
        async for commit in read_commits(self._store, document, state.position):
            for entry in commit.entries:
                state.apply(entry, commit.start)
            state.position = commit.stop
            state.size += commit.size
        return state

    def put(self, key: str, state: SessionState) -> None:
        self.drop(key)
        if state.run and state.run.ended:
            state.run = None
        self._states[key] = state
        self._size += state.size
        while len(self._states) > _MAX_SESSIONS or (self._size > _MAX_BYTES and len(self._states) > 1):
            self.drop(next(iter(self._states)))

    def drop(self, key: str) -> SessionState | None:
        state = self._states.pop(key, None)
        self._size -= state.size if state else 0
        return state

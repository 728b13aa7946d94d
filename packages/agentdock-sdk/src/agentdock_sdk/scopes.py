"""Which session a call is in, and the handles that `with_session` gives."""

from collections.abc import Callable, Coroutine, Generator, Mapping
from contextvars import ContextVar
from itertools import islice
from types import MappingProxyType, TracebackType
from typing import Any, NoReturn, Self, get_args
from weakref import WeakKeyDictionary, WeakValueDictionary

import anyio

from .errors import SessionStoppedError
from .events import of_error
from .outbox import logger
from .sessions import Connection, Record, SessionStatus

MAX_LABEL = 200

# One variable for all clients, because a context never lets go of a variable. `None` is an ended session.
_started: ContextVar[Mapping["Scope", Record | None]] = ContextVar(
    "agentdock_sessions", default=MappingProxyType({})
)


async def in_thread(wait: Callable[[], None]) -> None:
    """With a limiter of its own, so that long waits don't use up the application's threads."""
    await anyio.to_thread.run_sync(wait, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


class Scope:
    """The sessions of a wrapped client and its copies."""

    def __init__(self, connection: Callable[[], Connection]) -> None:
        self.connection = connection
        self._open: WeakValueDictionary[str, Record] = WeakValueDictionary()
        self._newest: Record | None = None
        """Held so that it outlives the task or thread that started it."""
        self._unnamed: Record | None = None
        self._shared = False
        """Whether unrelated threads or tasks have started sessions, as a server's requests do."""
        self._warned = False

    @property
    def own(self) -> Record | None:
        """The session that this thread or task has started or inherited."""
        return _started.get().get(self)

    @own.setter
    def own(self, record: Record | None) -> None:
        _started.set(WeakKeyDictionary({**_started.get(), self: record}))

    def start(self, labels: Mapping[str, str]) -> Record:
        self._shared |= self._newest is not None and self not in _started.get()
        record = self.own = self._newest = Record(self.connection(), labels)
        self._open[record.id] = record
        return record

    def current(self) -> Record:
        """The session of a call. Calls that have none share one."""
        record = (chosen := self._chosen()) and chosen.here(self.connection)
        # A task that outlives a stopped session stays stopped.
        if record and (record.stopped or not record.ended):
            return record
        with (connection := self.connection()).lock:
            if not self._unnamed or self._unnamed.here(self.connection).ended:
                self._unnamed = Record(connection, {})
            return self._unnamed.here(self.connection)

    def end(self, record: Record | None, status: SessionStatus, error: str | None) -> Callable[[], None]:
        """End a session, by default the current one. The result waits until the hub has it."""
        if status not in get_args(SessionStatus):
            raise ValueError(f"status must be 'done', 'failed' or 'terminated', not {status!r}.")
        if not (record := record or self._chosen() or self._unnamed):
            return lambda: None
        if record is self.own:
            self.own = None
        self._open.pop(record.id, None)
        record = record.here(self.connection)
        record.end(status, None if error is None else str(error))
        return record.flush

    def _chosen(self) -> Record | None:
        # Work that has had a session belongs to that one. The only open one may be another customer's.
        if self in _started.get():
            return self.own
        records = (reference() for reference in self._open.valuerefs())
        found = list(islice((record for record in records if record and not record.ended), 2))
        if len(found) == 1 and not self._shared:
            return found[0]
        if found and not self._warned:
            self._warned = True
            logger.warning(
                "[AgentDock] This thread or task started no session, and its client is shared or has several "
                "open sessions, so it gets an unnamed one. Wrap a client for each session, or use "
                "contextvars.copy_context().run."
            )
        return None


class _Session:
    def __init__(self, scope: Scope, **details: str | None) -> None:
        self._scope = scope
        self._outer = scope.own
        self._record = scope.start(
            {name: str(value)[:MAX_LABEL] for name, value in details.items() if value is not None}
        )

    @property
    def id(self) -> str:
        """The session's id in the hub."""
        return self._record.here(self._scope.connection).id

    def _leave(self, error: BaseException | None) -> Callable[[], None]:
        if error is None:
            flush = self._scope.end(self._record, "done", None)
        elif isinstance(error, Exception) and not isinstance(error, SessionStoppedError):
            flush = self._scope.end(self._record, "failed", of_error(error)["message"])
        else:
            flush = self._scope.end(self._record, "terminated", None)
        self._scope.own = self._outer
        return flush


class Session(_Session):
    """A started session. As a context manager it ends as done, failed, or terminated if it is interrupted."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._leave(error)()


class AsyncSession(_Session, Coroutine[Any, Any, "AsyncSession"]):
    """An async client's `Session`, for `async with` or for wherever a coroutine goes."""

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def send(self, value: object, /) -> NoReturn:
        raise StopIteration(self)

    def throw(self, error: Any, /, *_: Any) -> NoReturn:
        raise error

    def close(self) -> None:
        """Does nothing, as for any coroutine that has finished. `end_session` ends a session."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await in_thread(self._leave(error))

"""Wrapped clients, and the sessions that they start."""

import copy
from collections.abc import Callable, Generator, Mapping
from contextvars import ContextVar
from functools import cache
from types import MappingProxyType, TracebackType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, get_args

from anthropic import Anthropic, AsyncAnthropic, NotGiven, not_given

from .approvals import Policy
from .errors import SessionStoppedError
from .events import of_error
from .middleware import Reporter, in_thread
from .sessions import Link, Record, SessionStatus

MAX_LABEL = 200

# One variable for all clients, because a context never lets go of a variable.
_started: ContextVar[Mapping[object, Record]] = ContextVar("agentdock_sessions", default=MappingProxyType({}))


class Scope:
    """Which session a wrapped client and its copies are in, for each thread and task."""

    def __init__(self, link: Callable[[], Link]) -> None:
        self.link = link
        self._key = object()
        self._shared: Record | None = None

    @property
    def started(self) -> Record | None:
        return _started.get().get(self._key)

    @started.setter
    def started(self, record: Record | None) -> None:
        others = {key: value for key, value in _started.get().items() if key is not self._key}
        _started.set(others | {self._key: record} if record else others)

    def current(self) -> Record:
        """The session of a call. Calls that have none share one."""
        record = self.started and self.started.here(self.link)
        # A task that outlives a stopped session stays stopped.
        if record and (record.stopped or not record.ended):
            return record
        with (link := self.link()).lock:
            if not self._shared or self._shared.here(self.link).ended:
                self._shared = Record(link, {})
            return self._shared.here(self.link)

    def end(self, record: Record | None, status: SessionStatus, error: str | None) -> Callable[[], None]:
        """End a session, by default the current one. The result waits until the hub has it."""
        if status not in get_args(SessionStatus):
            raise ValueError(f"status must be 'done', 'failed' or 'terminated', not {status!r}.")
        if not (record := record or self.started or self._shared):
            return lambda: None
        if record is self.started:
            self.started = None
        record = record.here(self.link)
        record.end(status, None if error is None else str(error))
        return record.flush


class _Session:
    def __init__(self, scope: Scope, details: Mapping[str, str | None]) -> None:
        labels = {name: str(value)[:MAX_LABEL] for name, value in details.items() if value is not None}
        self._scope = scope
        self._outer = scope.started
        self._record = scope.started = Record(scope.link(), labels)

    @property
    def id(self) -> str:
        """The session's id in the hub."""
        return self._record.here(self._scope.link).id

    def _leave(self, error: BaseException | None) -> Callable[[], None]:
        if error is None:
            flush = self._scope.end(self._record, "done", None)
        elif isinstance(error, Exception) and not isinstance(error, SessionStoppedError):
            flush = self._scope.end(self._record, "failed", of_error(error)["message"])
        else:
            flush = self._scope.end(self._record, "terminated", None)
        self._scope.started = self._outer
        return flush


class Session(_Session):
    """A started session. As a context manager it ends as done, failed, or terminated if it is interrupted."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._leave(error)()


class AsyncSession(_Session):
    """An async client's `Session`, for `await` or `async with`."""

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await in_thread(self._leave(error))


S = TypeVar("S", bound=_Session)


class _Wrapped(Generic[S]):
    _session_class: type[S]
    _plain_class: type
    _scope: Scope
    _reporter: Reporter

    def with_session(
        self, *, agent_type: str | None = None, name: str | None = None, model: str | None = None
    ) -> S:
        """Start a session for this thread or task, and for the tasks that it starts. It waits for nothing."""
        return self._session_class(self._scope, {"agentType": agent_type, "name": name, "model": model})

    if not TYPE_CHECKING:  # Type checkers keep Anthropic's signature.

        def copy(self, **options):
            # Anthropic's `copy` passes credentials on only for its own classes.
            plain = copy.copy(self)
            plain.__class__ = self._plain_class
            return _adopt(plain, self._scope, self._reporter, options)

        with_options = copy


class WrappedAnthropic(_Wrapped[Session], Anthropic):
    """An `Anthropic` client that reports to the hub. `AgentDockHub.wrap_anthropic` makes it."""

    _session_class = Session

    def end_session(self, *, status: SessionStatus = "terminated", error: str | None = None) -> None:
        """End the current session, and wait up to three seconds for the hub to have it."""
        self._scope.end(None, status, error)()


class WrappedAsyncAnthropic(_Wrapped[AsyncSession], AsyncAnthropic):
    """An `AsyncAnthropic` client that reports to the hub. `AgentDockHub.wrap_anthropic` makes it."""

    _session_class = AsyncSession

    async def end_session(self, *, status: SessionStatus = "terminated", error: str | None = None) -> None:
        """End the current session, and wait up to three seconds for the hub to have it."""
        await in_thread(self._scope.end(None, status, error))


def wrap(client: object, policy: Policy, link: Callable[[], Link]) -> Any:
    if isinstance(client, _Wrapped):
        raise TypeError("The client is wrapped already. Wrap the original one.")
    if not isinstance(client, Anthropic | AsyncAnthropic):
        raise TypeError(f"Expected an Anthropic or AsyncAnthropic client, not {type(client).__name__}.")
    scope = Scope(link)
    return _adopt(client, scope, Reporter(policy, scope.current), {})


def _adopt(client: Any, scope: Scope, reporter: Reporter, options: Mapping[str, Any]) -> Any:
    """A copy of the client with the reporter first, whatever middleware the options ask for."""
    wanted = options.get("middleware", not_given)
    others = client.middleware if isinstance(wanted, NotGiven) else wanted or ()
    middleware = [reporter, *(other for other in others if other is not reporter)]
    wrapped = client.copy(**{**options, "middleware": middleware})
    wrapped.__class__ = _wrapped_class(wrapped.__class__)
    wrapped._scope, wrapped._reporter = scope, reporter
    return wrapped


@cache
def _wrapped_class(plain: type) -> type:
    """A subclass that keeps the client's own behaviour, and its name, which goes into the User-Agent."""
    base = WrappedAnthropic if issubclass(plain, Anthropic) else WrappedAsyncAnthropic
    return type(plain.__name__, (base, plain), {"_plain_class": plain})

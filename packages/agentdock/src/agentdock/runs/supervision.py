"""Calling the application's middleware so that its faults become clear errors."""

import logging
from types import TracebackType
from typing import Self

from agentdock_checkpoint.coordination import Timeout
from agentdock_contracts import AgentDockError

from ..middleware import Middleware

logger = logging.getLogger("agentdock")


class MiddlewareError(AgentDockError):
    """A middleware raised, hung or broke a rule."""

    code = "middleware_failed"

    def __init__(self, middleware: Middleware | None, fault: str) -> None:
        super().__init__(f"The middleware {type(middleware).__name__} {fault}.")


def ungrouped(error: BaseException) -> BaseException:
    """A middleware that calls on inside a task group gets what that raises in an exception group."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def raised(middleware: Middleware, error: BaseException) -> AgentDockError:
    """An exception's text may hold secrets, so only the log gets it. Ours are meant for the caller."""
    if isinstance(error := ungrouped(error), AgentDockError):
        return error
    logger.error("The middleware %s failed.", type(middleware).__name__, exc_info=error)
    failure = MiddlewareError(middleware, f"raised {type(error).__name__}")
    failure.__cause__ = error
    return failure


class MiddlewareTimeout:
    """Limits the time that middleware spends in its own code, before or after what it wraps.

    Use `async with` around the whole chain, and `with` around the call at its centre, which stops the clock.
    """

    __slots__ = ("_inside", "_seconds", "_timeout", "current")

    def __init__(self, seconds: float) -> None:
        self.current: Middleware | None = None
        """The one whose code is running."""
        self._seconds = seconds
        self._inside = 0
        self._timeout = Timeout(seconds)

    async def __aenter__(self) -> Self:
        self._timeout.__enter__()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._timeout.__exit__(kind, error, traceback)
        except TimeoutError:
            raise MiddlewareError(self.current, f"took more than {self._seconds:g} s") from None

    def __enter__(self) -> None:
        self._inside += 1
        self._timeout.paused = True

    def __exit__(self, *_: object) -> None:
        self._inside -= 1
        self._timeout.paused = self._inside > 0
        self._timeout.restart()

    def hand_to(self, middleware: Middleware | None) -> None:
        # While the timeout unwinds the chain, the name stays that of the one that hung.
        if not self._timeout.expired():
            self.current = middleware

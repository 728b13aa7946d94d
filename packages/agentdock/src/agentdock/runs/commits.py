"""When a writer's appends happen: one at a time, each taking all that was added before it."""

import asyncio
from collections.abc import Awaitable, Callable

from agentdock_contracts import AgentClosedError, AgentDockError

from ..concurrency import Tasks
from ..errors import as_public

_FLUSH_DELAY = 0.15


class Commits:
    """Appends run in a task of their own, so cancelling a caller never cuts one short."""

    def __init__(
        self,
        tasks: Tasks,
        append: Callable[[], Awaitable[None]],
        on_failure: Callable[[AgentDockError], None],
    ) -> None:
        self.failure: AgentDockError | None = None
        self._tasks = tasks
        self._append = append
        self._on_failure = on_failure
        self._waiters: list[asyncio.Future[None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._due = self._draining = False

    def soon(self) -> None:
        """Append in a moment, unless something asks for it sooner."""
        if self._timer is None and not self._due:
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_DELAY, self.now)

    def now(self) -> None:
        self._due = True
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not self._draining:
            self._draining = True
            self._tasks.spawn(self._drain())

    async def wait(self) -> None:
        """Return once everything that was added is stored."""
        if not self.failure and (self._timer or self._draining):
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            self.now()
            await waiter
        if self.failure:
            raise self.failure

    def fail(self, error: AgentDockError) -> None:
        """Append nothing more."""
        if self.failure is None:
            self.failure = error
            self._on_failure(error)
            self._wake(len(self._waiters))

    async def _drain(self) -> None:
        try:
            while self._due and not self.failure:
                self._due, waiting = False, len(self._waiters)
                await self._append()
                self._wake(waiting)
        except Exception as error:
            self.fail(as_public(error))
        except asyncio.CancelledError:
            self.fail(AgentClosedError("The agent was shut down during a write."))
            raise
        finally:
            self._draining = False

    def _wake(self, count: int) -> None:
        for waiter in self._waiters[:count]:
            if not waiter.done():
                waiter.set_result(None)
        del self._waiters[:count]

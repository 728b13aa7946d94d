"""`AgentDock` for code with no event loop, such as Django, Flask and scripts."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from agentdock_contracts import (
    AgentClosedError,
    AgentDockError,
    AgentEvent,
    Duration,
    InvalidArgumentError,
    RunResult,
)

from .agent import AgentDock
from .runs.handle import RunHandle

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Portal:
    """An event loop in a daemon thread. It starts at first use, so a server may fork after it is made."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._process = 0
        self._users = 0
        self._closed = False

    def call(self, work: Callable[[], Awaitable[_T]]) -> _T:
        # Made before the work is sent, since Ctrl-C can come at any line after that.
        abandoned: Future[None] = Future()

        async def inside() -> _T:
            task = asyncio.current_task()
            assert task is not None
            abandoned.add_done_callback(lambda _: loop.call_soon_threadsafe(task.cancel))
            return await work()

        loop = self._enter()
        try:
            return asyncio.run_coroutine_threadsafe(inside(), loop).result()
        except BaseException:
            abandoned.set_result(None)
            raise
        finally:
            self._leave()

    def each(self, batches: AsyncGenerator[list[AgentEvent], None]) -> Iterator[AgentEvent]:
        """Crosses threads once for all the events that are ready, not once for each."""
        try:
            while events := self.call(lambda: anext(batches, None)):
                yield from events
        finally:
            with suppress(RuntimeError):
                if self._loop:
                    self._loop.call_soon_threadsafe(lambda: asyncio.ensure_future(batches.aclose()))

    def close(self) -> None:
        """The loop ends once nobody uses it. A handle that is read later gets a loop for that call."""
        self._closed = True

    def _enter(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop, self._process = asyncio.new_event_loop(), os.getpid()
                self._thread = threading.Thread(
                    target=_serve, args=(self._loop,), name="agentdock", daemon=True
                )
                self._thread.start()
            if self._process != os.getpid():
                raise AgentClosedError(
                    "This agent was used before the process forked. Make one in each worker."
                )
            if threading.current_thread() is self._thread:
                raise AgentDockError(
                    "A blocking call from an async tool would never return. Await `.agent` there."
                )
            self._users += 1
            return self._loop

    def _leave(self) -> None:
        with self._lock:
            self._users -= 1
            if self._closed and not self._users and self._loop:
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._loop = None


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()


class BlockingRunHandle:
    """A run's events and its result. Leaving it doesn't cancel the run."""

    def __init__(self, handle: RunHandle, portal: _Portal) -> None:
        self.run_id = handle.run_id
        self._handle = handle
        self._portal = portal

    def __iter__(self) -> Iterator[AgentEvent]:
        return self._portal.each(self._handle._batches())

    def result(self) -> RunResult:
        """Wait until the run ends or pauses."""
        return self._portal.call(self._handle.result)


def _blocking(
    method: Callable[Concatenate[AgentDock, _P], Coroutine[Any, Any, _T]],
) -> Callable[Concatenate["BlockingAgentDock", _P], _T]:
    @wraps(method, assigned=("__name__", "__doc__"))
    def call(self: "BlockingAgentDock", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return self._portal.call(lambda: method(self.agent, *args, **kwargs))

    return call


def _streaming(
    method: Callable[Concatenate[AgentDock, _P], Coroutine[Any, Any, RunHandle]],
) -> Callable[Concatenate["BlockingAgentDock", _P], BlockingRunHandle]:
    @wraps(method, assigned=("__name__", "__doc__"))
    def call(self: "BlockingAgentDock", /, *args: _P.args, **kwargs: _P.kwargs) -> BlockingRunHandle:
        return BlockingRunHandle(self._portal.call(lambda: method(self.agent, *args, **kwargs)), self._portal)

    return call


class BlockingAgentDock:
    """The methods of `agent`, without `await`. Any number of threads may share one instance."""

    def __init__(self, agent: AgentDock) -> None:
        if not isinstance(agent, AgentDock):
            raise InvalidArgumentError("Wrap an agent: BlockingAgentDock(AgentDock(model, ...)).")
        self.agent = agent
        self._portal = _Portal()

    run = _blocking(AgentDock.run)
    stream = _streaming(AgentDock.stream)
    resume = _blocking(AgentDock.resume)
    resume_stream = _streaming(AgentDock.resume_stream)
    submit = _blocking(AgentDock.submit)
    signal = _blocking(AgentDock.signal)
    cancel_call = _blocking(AgentDock.cancel_call)
    recover = _blocking(AgentDock.recover)
    stop = _blocking(AgentDock.stop)
    get_run = _blocking(AgentDock.get_run)
    get_run_steps = _blocking(AgentDock.get_run_steps)
    list_runs = _blocking(AgentDock.list_runs)
    get_session = _blocking(AgentDock.get_session)
    get_session_history = _blocking(AgentDock.get_session_history)
    get_messages = _blocking(AgentDock.get_messages)
    update_session = _blocking(AgentDock.update_session)
    fork_session = _blocking(AgentDock.fork_session)
    import_session = _blocking(AgentDock.import_session)
    list_sessions = _blocking(AgentDock.list_sessions)
    delete_session = _blocking(AgentDock.delete_session)
    delete_idle_sessions = _blocking(AgentDock.delete_idle_sessions)
    initialize = _blocking(AgentDock.initialize)

    def events(
        self, run_id: str, *, session_id: str, after: int = 0, session_namespace: str | None = None
    ) -> Iterator[AgentEvent]:
        """A run's events past the `logical_sequence` `after`, from any process, until it ends or waits."""
        return self._portal.each(self.agent._event_batches(run_id, session_id, after, session_namespace))

    def close(self, grace_period: Duration = 5) -> None:
        """Close the agent, and end its thread."""

        async def close() -> None:
            await self.agent.close(grace_period)
            self._portal.close()

        self._portal.call(close)

    def __enter__(self) -> Self:
        self.initialize()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

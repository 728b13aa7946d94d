"""Closing an agent as soon as its process is told to stop."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from types import FrameType, MethodType

from agentdock_contracts import Duration, to_seconds

from .agent import AgentDock


@asynccontextmanager
async def close_on_signal(agent: AgentDock, grace_period: Duration = 5) -> AsyncIterator[asyncio.Event]:
    """Like `async with agent`, but SIGTERM or SIGINT begins `close` at once, and sets the event it gives.

    A server ends its lifespan only after its open requests, and those that wait for a run would outlast the
    time for a shutdown. The server's own handlers still get the signal.
    """
    seconds = to_seconds("grace_period", grace_period, zero=True, most=1e12)
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()

    async def close() -> None:
        await stopping.wait()
        await agent.close(seconds)

    async with AsyncExitStack() as stack:
        # Python gives signals only to the main thread, and a test client runs a lifespan in another.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                stack.enter_context(_also_on(number, lambda: loop.call_soon_threadsafe(stopping.set)))
        stack.push_async_callback(agent.close, seconds)
        await agent.initialize()
        stack.callback(loop.create_task(close()).cancel)
        yield stopping


@contextmanager
def _also_on(number: signal.Signals, action: Callable[[], object]) -> Iterator[None]:
    previous = signal.getsignal(number)

    def handle(_: object, received: int, frame: FrameType | None) -> None:
        action()
        if callable(previous):
            previous(received, frame)

    # sse-starlette ends its streams at shutdown only if it finds uvicorn's server as the handler's `self`.
    signal.signal(number, MethodType(handle, getattr(previous, "__self__", action)))
    try:
        yield
    finally:
        signal.signal(number, previous)

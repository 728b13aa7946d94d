"""Runs the saver's work on the one event loop that the adapter's connections belong to."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from ..errors import CheckpointError
from ..store import Store

_T = TypeVar("_T")


class Home:
    """The application's loop if the saver has met one, and otherwise a loop in a thread of its own."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._loop = _running_loop()
        self._thread: threading.Thread | None = None
        self._choosing = threading.Lock()

    async def run(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Await the work from any loop."""
        here, home = asyncio.get_running_loop(), self._loop
        if home is not None and home is not here and home.is_running():
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, home))
        self._loop = here
        return await work

    def wait(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Block this thread until the work is done."""
        try:
            home = self._choose()
        except CheckpointError:
            work.close()
            raise
        future = asyncio.run_coroutine_threadsafe(work, home)
        while not concurrent.futures.wait([future], timeout=1).done:
            if not home.is_running() and future.cancel():
                raise CheckpointError("The adapter's event loop stopped during a call to the saver.")
        return future.result()

    def close(self) -> None:
        self.wait(self._store.close())
        with self._choosing:
            if self._thread and self._loop:
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()
                self._thread = None

    def _choose(self) -> asyncio.AbstractEventLoop:
        here = _running_loop()
        with self._choosing:
            if self._loop is not None and self._loop is not here and self._loop.is_running():
                return self._loop
            if here is not None:
                raise CheckpointError(
                    "A blocking call to the saver would freeze the event loop that has to answer it. "
                    "Use the async methods here, such as `await graph.ainvoke(...)`, or call from a thread."
                )
            if self._loop is None and self._store._connected and self._store._adapter.bound_to_loop:
                raise CheckpointError(
                    "The adapter was opened on an event loop that the saver hasn't met. "
                    "Call `await adapter.saver.setup()` on that loop first."
                )
            self._loop, started = asyncio.new_event_loop(), threading.Event()
            self._loop.call_soon(started.set)
            self._thread = threading.Thread(
                target=self._loop.run_forever, name="agentdock-saver", daemon=True
            )
            self._thread.start()
            started.wait()
            return self._loop


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None

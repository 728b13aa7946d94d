"""Runs the saver's work on the one event loop that the adapter's connections belong to."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from ..errors import CheckpointError
from ..store import Store

_T = TypeVar("_T")


class LoopRunner:
    """Runs work on the loop that the store is used on, and otherwise on a loop in a thread of its own."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._made_on = _running_loop()
        self._own: asyncio.AbstractEventLoop | None = None
        self._choosing = threading.Lock()
        self._process = os.getpid()

    async def run(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Await the work from any loop."""
        loop = self._store._loop
        if loop and loop is not asyncio.get_running_loop() and loop.is_running() and self._store._connected:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
        return await work

    def wait(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Block this thread until the work is done."""
        try:
            loop = self._choose()
        except CheckpointError:
            work.close()
            raise
        future = asyncio.run_coroutine_threadsafe(work, loop)
        while not concurrent.futures.wait([future], timeout=1).done:
            if not loop.is_running() and future.cancel():
                raise CheckpointError("The adapter's event loop stopped during a call to the saver.")
        return future.result()

    def close(self) -> None:
        self.wait(self._store.close())
        with self._choosing:
            own, self._own = self._own, None
        if own:
            own.call_soon_threadsafe(own.stop)
            self._thread.join()
            own.close()

    def _choose(self) -> asyncio.AbstractEventLoop:
        here = _running_loop()
        if self._process != os.getpid():
            # After a fork the parent's loops seem to be running, but no thread runs them.
            self._made_on, self._own, self._choosing = None, None, threading.Lock()
            self._process = os.getpid()
        with self._choosing:
            known = (self._store._loop, self._own, self._made_on)
            loop = next((each for each in known if each and each.is_running()), here)
            if loop is None:
                return self._start()
        if loop is here:
            raise CheckpointError(
                "A blocking call to the saver would freeze the event loop that has to answer it. "
                "Use the async methods here, such as `await graph.ainvoke(...)`, or call from a thread."
            )
        return loop

    def _start(self) -> asyncio.AbstractEventLoop:
        self._own, started = asyncio.new_event_loop(), threading.Event()
        self._own.call_soon(started.set)
        self._thread = threading.Thread(target=self._own.run_forever, name="agentdock-saver", daemon=True)
        self._thread.start()
        started.wait()
        return self._own


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None

"""Keeps an adapter listening for other processes' writes while anything is watched."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from .primitives import Primitives
from .watched import Name, Watched

_logger = logging.getLogger(__name__)

_IDLE = 10
"""Seconds between looks at whether anything is still watched. Listening anew costs a connection."""
_MAX_PAUSE = 30


class Listener:
    """One task for all of a store's watchers. Its failures cost only time, since watchers also poll."""

    def __init__(self, adapter: Primitives, connect: Callable[[], Awaitable[None]]) -> None:
        self.watched = Watched()
        self._adapter, self._connect = adapter, connect
        self._task: asyncio.Task[None] | None = None
        self._possible = type(adapter).listen_for_changes is not Primitives.listen_for_changes

    @contextmanager
    def watch(self, name: Name, wake: Callable[[], object]) -> Iterator[None]:
        with self.watched.adding(name, wake):
            task = self._task
            if self._possible and (task is None or task.done() or task.get_loop().is_closed()):
                # The task outlives this watcher, so it mustn't keep the watcher's context alive.
                self._task = asyncio.create_task(
                    self._run(), name="agentdock-listener", context=contextvars.Context()
                )
            yield

    async def stop(self) -> None:
        task, self._task = self._task, None
        if task and task.get_loop() is asyncio.get_running_loop():
            task.cancel()
            await asyncio.wait([task])
        elif task and not task.get_loop().is_closed():
            task.get_loop().call_soon_threadsafe(task.cancel)

    async def _run(self) -> None:
        while self._possible and self.watched.names:
            listening = asyncio.create_task(self._listen(), name="agentdock-listener")
            try:
                while not listening.done() and self.watched.names:
                    await asyncio.wait([listening], timeout=_IDLE)
            finally:
                listening.cancel()
                await asyncio.wait([listening])

    async def _listen(self) -> None:
        loop, pause = asyncio.get_running_loop(), 0.1
        while self._possible:
            began = loop.time()
            try:
                await self._connect()
                await self._adapter.listen_for_changes(self.watched)
                self._possible = False
            except Exception:
                _logger.debug("Listening for changes failed. Watchers poll meanwhile.", exc_info=True)
                pause = 0.1 if loop.time() - began > _MAX_PAUSE else min(pause * 2, _MAX_PAUSE)
                await asyncio.sleep(pause)

"""Stored flags, by which any process gets the attention of the one that does some work."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..documents import Content
from ..errors import CheckpointError
from ..store import Store
from .tasks import Tasks

logger = logging.getLogger("agentdock")


class Flags:
    """Flags that are seldom set, such as requests to stop. Each expires after `ttl` seconds.

    One query finds all that are set, so the cost doesn't grow with the number of keys that are listened for.
    """

    def __init__(self, store: Store, tasks: Tasks, collection: str, *, ttl: float, interval: float) -> None:
        self._store = store
        self._tasks = tasks
        self._collection = collection
        self._content = Content(tags=(collection,), ttl=ttl)
        self._interval = interval
        self._listeners: dict[str, list[Callable[[], object]]] = {}

    async def set(self, key: str) -> bool:
        """Returns whether this was the first to set it."""
        return bool(await self._store.put(self._collection, key, self._content, expected=None))

    async def clear(self, key: str) -> None:
        await self._store.delete(self._collection, key)

    @contextmanager
    def listen(self, key: str, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` at each poll that finds the flag set."""
        self._listeners.setdefault(key, []).append(callback)
        self._tasks.once(self, self._poll)
        try:
            yield
        finally:
            self._listeners[key].remove(callback)
            if not self._listeners[key]:
                del self._listeners[key]

    async def _poll(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(self._interval)
            if not self._listeners:
                return
            try:
                async for flag in self._store.scan(self._collection, self._collection):
                    if flag.key in self._listeners:
                        # Apart from this task, which a callback that raises would end.
                        loop.call_soon(self._tell, flag.key)
            except CheckpointError as error:
                logger.warning("The flags in %s could not be read: %s", self._collection, error)

    def _tell(self, key: str) -> None:
        for callback in list(self._listeners.get(key, ())):
            callback()

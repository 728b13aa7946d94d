"""Waiting for documents to change."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

from ..documents import Document
from ..errors import CheckpointError
from ..store import Store
from .tasks import Tasks

logger = logging.getLogger("agentdock")

Name: TypeAlias = tuple[str, str]
"""A collection and a key."""


class Watcher:
    """One task reads all watched documents every `interval` seconds, and runs only while there are any."""

    def __init__(self, store: Store, tasks: Tasks, *, interval: float) -> None:
        self._store = store
        self._tasks = tasks
        self._interval = interval
        self._waiters: dict[asyncio.Future[Document | None], Document] = {}
        self._events: dict[Name, set[asyncio.Event]] = {}
        self._seen: dict[Name, tuple[str, int] | None] = {}

    async def changed(self, seen: Document) -> Document | None:
        """The document once its content, log or lease differs from `seen`.

        It is `None` once the document is deleted, even if its key is in use again. An outage raises.
        """
        waiter: asyncio.Future[Document | None] = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = seen
        self._tasks.once(self, self._keep_polling)
        try:
            return await waiter
        finally:
            del self._waiters[waiter]

    @contextmanager
    def watch(self, *names: Name) -> Iterator[asyncio.Event]:
        """An event that is set when the content or log of one of the documents may have changed.

        Clear it, read, and then wait for it. The documents needn't exist, and it waits through an outage.
        """
        event = asyncio.Event()
        for name in names:
            self._events.setdefault(name, set()).add(event)
        self._tasks.once(self, self._keep_polling)
        try:
            yield event
        finally:
            for name in set(names):
                self._events[name].discard(event)
                if not self._events[name]:
                    del self._events[name]
                    self._seen.pop(name, None)

    def announce(self, collection: str, key: str) -> None:
        """Set the document's events now, because this process has written it."""
        for event in self._events.get((collection, key), ()):
            event.set()

    def announce_all(self) -> None:
        """Set every event, so that whoever waits can see that the process is closing."""
        for name in self._events:
            self.announce(*name)

    def fail(self, error: Exception) -> None:
        """Make every call of `changed` that is waiting raise `error`."""
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_exception(error)

    async def _keep_polling(self) -> None:
        started = time.monotonic()
        while self._waiters or self._events:
            await asyncio.sleep(max(started + self._interval - time.monotonic(), self._interval / 4))
            started = time.monotonic()
            try:
                await self._poll()
            except CheckpointError as error:
                self.fail(error)
                if self._events:
                    logger.warning("Watched documents could not be read: %s", error)

    async def _poll(self) -> None:
        # Whoever comes during the read may have seen something newer than what it returns.
        waiters, names = list(self._waiters.items()), list(self._events)
        found = await self._read({*names, *[(seen.collection, seen.key) for _, seen in waiters]})
        for waiter, seen in waiters:
            if waiter.done():
                continue
            now = found.get((seen.collection, seen.key))
            if now is None or now.incarnation != seen.incarnation:
                waiter.set_result(None)
            elif (now.version, now.length, now.leased) != (seen.version, seen.length, seen.leased):
                waiter.set_result(now)
        for name in names:
            state = (now.version, now.length) if (now := found.get(name)) else None
            if name in self._events and self._seen.get(name, ()) != state:
                self._seen[name] = state
                self.announce(*name)

    async def _read(self, names: set[Name]) -> dict[Name, Document]:
        by_collection = defaultdict[str, list[str]](list)
        for collection, key in names:
            by_collection[collection].append(key)
        return {
            (collection, key): document
            for collection, keys in by_collection.items()
            for key, document in (await self._store.get_many(collection, keys)).items()
        }

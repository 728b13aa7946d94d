"""Waiting for documents to change."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeAlias

from ..documents import Document
from ..errors import CheckpointError
from ..limits import check_names
from ..store import Store
from .tasks import Tasks, pause

logger = logging.getLogger("agentdock")

Name: TypeAlias = tuple[str, str]
"""A collection and a key."""


class _Watched:
    """Everyone who waits for one document."""

    def __init__(self, name: Name) -> None:
        self.collection, self.key = name
        self.waiters: dict[asyncio.Future[Document | None], tuple[Document, int]] = {}
        """What each has seen, and how many reads had begun when it came."""
        self.events: set[asyncio.Event] = set()
        self.announced: object = ()
        """The version and length for which the events were last set, or `None` for an absent document."""
        self.subscription: ExitStack | None = None
        self.idle = False

    def report(self, now: Document | None, read: int) -> None:
        """Wake those for whom `now`, the result of that read, is news."""
        for waiter, (seen, reads_before) in self.waiters.items():
            # Whoever came during the read may have seen something newer than what it returned.
            if reads_before >= read or waiter.done():
                continue
            if now is None or now.incarnation != seen.incarnation:
                waiter.set_result(None)
            elif now.length != seen.length or now.leased != seen.leased or now.version != seen.version:
                waiter.set_result(now)
        if self.events and self.announced != (state := now and (now.version, now.length)):
            self.announced = state
            self.announce()

    def announce(self) -> None:
        for event in self.events:
            event.set()

    def unsubscribe(self) -> None:
        if self.subscription:
            self.subscription.close()
            self.subscription = None


class Watcher:
    """One task reads all watched documents every `interval` seconds, and runs only while there are any.

    From a document's first poll on, the database's notifications report changes sooner. So a brief watch
    costs the database nothing.
    """

    def __init__(self, store: Store, tasks: Tasks, *, interval: float) -> None:
        self._store = store
        self._tasks = tasks
        self._interval = interval
        self._watched: dict[Name, _Watched] = {}
        self._notified: set[_Watched] = set()
        self._wake = asyncio.Event()
        self._reads = 0

    async def changed(self, seen: Document) -> Document | None:
        """The document once its content, log or lease differs from `seen`.

        It is `None` once the document is deleted, even if its key is in use again. An outage raises.
        """
        waiter: asyncio.Future[Document | None] = asyncio.get_running_loop().create_future()
        watched = self._add((seen.collection, seen.key))
        watched.waiters[waiter] = seen, self._reads
        try:
            return await waiter
        finally:
            del watched.waiters[waiter]

    @contextmanager
    def watch(self, *names: Name) -> Iterator[asyncio.Event]:
        """An event that is set when the content or log of one of the documents may have changed.

        Clear it, read, and then wait for it. The documents needn't exist, and it waits through an outage.
        """
        event, documents = asyncio.Event(), [self._add(name) for name in names]
        for watched in documents:
            if not watched.events:
                watched.announced = ()
            watched.events.add(event)
        try:
            yield event
        finally:
            for watched in documents:
                watched.events.discard(event)

    def announce(self, collection: str, key: str) -> None:
        """Set the document's events now, because this process has written it."""
        if watched := self._watched.get((collection, key)):
            watched.announce()

    def announce_all(self) -> None:
        """Set every event, so that whoever waits can see that the process is closing."""
        for watched in self._watched.values():
            watched.announce()

    def fail(self, error: Exception) -> None:
        """Make every call of `changed` that is waiting raise `error`."""
        for watched in self._watched.values():
            for waiter in watched.waiters:
                if not waiter.done():
                    waiter.set_exception(error)

    def _add(self, name: Name) -> _Watched:
        if (watched := self._watched.get(name)) is None:
            # Here, and not in the poll, where one caller's bad name would fail every other's wait.
            check_names(*name)
            watched = self._watched[name] = _Watched(name)
        watched.idle = False
        self._tasks.once(self, self._keep_polling)
        return watched

    async def _keep_polling(self) -> None:
        self._wake = asyncio.Event()  # The last one may belong to another event loop.
        next_poll, least = time.monotonic() + self._interval, self._interval / 4
        try:
            while self._watched:
                await pause(self._wake, least=least, most=next_poll - time.monotonic())
                notified, self._notified = self._notified, set()
                if time.monotonic() < next_poll - least:
                    await self._read([watched for watched in notified if watched.waiters])
                else:
                    next_poll = time.monotonic() + self._interval
                    await self._read(self._update_subscriptions())
        finally:
            for watched in self._watched.values():
                watched.unsubscribe()

    def _update_subscriptions(self) -> list[_Watched]:
        """Returns the documents that someone waits for."""
        wanted = []
        for name, watched in list(self._watched.items()):
            if watched.waiters or watched.events:
                wanted.append(watched)
                if watched.subscription is None:
                    watched.subscription = ExitStack()
                    watched.subscription.enter_context(
                        self._store.watch(*name, partial(self._notify, watched))
                    )
            elif watched.subscription and not watched.idle:
                watched.idle = True  # It stays for one more poll, since a follower leaves and comes back.
            else:
                self._watched.pop(name).unsubscribe()
        return wanted

    def _notify(self, watched: _Watched) -> None:
        watched.announce()
        if watched.waiters:
            self._notified.add(watched)
            self._wake.set()

    async def _read(self, documents: list[_Watched]) -> None:
        by_collection = defaultdict[str, list[_Watched]](list)
        for watched in documents:
            by_collection[watched.collection].append(watched)
        try:
            for collection, batch in by_collection.items():
                read = self._reads = self._reads + 1
                found = await self._store.get_many(collection, [watched.key for watched in batch])
                for watched in batch:
                    watched.report(found.get(watched.key), read)
        except CheckpointError as error:
            self.fail(error)
            if any(watched.events for watched in documents):
                logger.warning("Watched documents could not be read: %s", error)

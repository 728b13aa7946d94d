"""Finds what other processes did: one batched poll for followed sessions, and one for stop requests."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context

from agentdock_checkpoint import CheckpointError, Content, Document, Store, make_key

from ..concurrency import Tasks
from .catalog import SESSIONS, Listing

logger = logging.getLogger("agentdock")

_STOPS = "stops"
_FOLLOW_INTERVAL = 0.04
_STOP_INTERVAL = 0.25


class Poller:
    """It polls only while something waits, and its cost doesn't grow with the number of runs."""

    def __init__(self, store: Store, tasks: Tasks) -> None:
        self._store = store
        self._tasks = tasks
        self._followers: dict[asyncio.Future[Document | None], Document] = {}
        self._stoppable: dict[str, Callable[[], object]] = {}
        self._following: asyncio.Task[None] | None = None
        self._listening: asyncio.Task[None] | None = None

    async def changed(self, seen: Document) -> Document | None:
        """The session once its journal or lease differs from `seen`, or `None` once it is gone."""
        follower: asyncio.Future[Document | None] = asyncio.get_running_loop().create_future()
        self._followers[follower] = seen
        if self._following is None or self._following.done():
            self._following = self._tasks.spawn(self._follow(), context=Context())
        try:
            return await follower
        finally:
            del self._followers[follower]

    def fail_followers(self, error: Exception) -> None:
        for follower in self._followers:
            if not follower.done():
                follower.set_exception(error)

    @contextmanager
    def on_stop(self, listing: Listing, stop: Callable[[], object]) -> Iterator[None]:
        """Call `stop` if any process asks for it."""
        self._stoppable[_stop_key(listing)] = stop
        if self._listening is None or self._listening.done():
            self._listening = self._tasks.spawn(self._listen(), context=Context())
        try:
            yield
        finally:
            del self._stoppable[_stop_key(listing)]

    async def request_stop(self, listing: Listing) -> bool:
        """Returns whether this was the first to ask."""
        request = Content(tags=(_STOPS,), ttl=600)
        return bool(await self._store.put(_STOPS, _stop_key(listing), request, expected=None))

    async def withdraw_stop(self, listing: Listing) -> None:
        await self._store.delete(_STOPS, _stop_key(listing))

    async def _follow(self) -> None:
        started = time.monotonic()
        while self._followers:
            await asyncio.sleep(max(started + _FOLLOW_INTERVAL - time.monotonic(), _FOLLOW_INTERVAL / 4))
            started, followers = time.monotonic(), dict(self._followers)
            try:
                current = await self._store.get_many(
                    SESSIONS, list({seen.key for seen in followers.values()})
                )
            except CheckpointError as error:
                self.fail_followers(error)
                continue
            for follower, seen in followers.items():
                now = current.get(seen.key)
                if now and now.incarnation != seen.incarnation:
                    now = None
                if not follower.done() and (
                    not now or (now.length, now.leased) != (seen.length, seen.leased)
                ):
                    follower.set_result(now)

    async def _listen(self) -> None:
        while True:
            await asyncio.sleep(_STOP_INTERVAL)
            if not self._stoppable:
                return
            try:
                async for request in self._store.scan(_STOPS, _STOPS):
                    if stop := self._stoppable.get(request.key):
                        stop()
            except CheckpointError as error:
                logger.warning("Stop requests could not be read: %s", error)


def _stop_key(listing: Listing) -> str:
    """A request is for one phase, so one that is left behind can't stop a later resume."""
    return make_key(listing.phase_id or "")

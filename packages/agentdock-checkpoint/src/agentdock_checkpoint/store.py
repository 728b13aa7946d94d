"""What every caller of an adapter needs, written once: lazy start, limits, retries and errors."""

import asyncio
import os
import random
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import replace
from secrets import token_urlsafe
from typing import TypeVar
from weakref import WeakSet

from .documents import Acquisition, Content, Cursor, Document, Lease, make_key
from .errors import CheckpointError, CheckpointUnavailableError
from .limits import check_content, check_names, check_size, select
from .listener import Listener
from .orders import MARK, pack, unpack
from .primitives import Primitives
from .reindexing import reindex
from .timeouts import Timeout

_T = TypeVar("_T")

_FIRST_CONTACT = 3
"""Seconds to keep trying a database that has never answered, where a wrong URL is the likely cause."""
_MAX_RESTARTS = 3
_DIAGNOSIS = 2
"""Seconds for finding out whether the database or the application's pool is at fault."""

_stores: WeakSet["Store"] = WeakSet()
_inherited: list[object] = []
"""A parent process's connections. Collecting them as garbage could close them for the parent too."""


class Store:
    """An adapter's primitives, made safe to call. See `Primitives` for what each does.

    An operation is tried again until `outage_timeout` has passed, and a write is never doubled by that.
    """

    def __init__(self, adapter: Primitives, *, outage_timeout: float) -> None:
        self._adapter = adapter
        self.outage_timeout = outage_timeout
        self._connected = False
        self._ever_connected = False
        self._connecting = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._listener = Listener(adapter, self.open)
        self._wake = self._listener.watched.wake
        self._lost_to_fork = False
        _stores.add(self)

    async def open(self) -> None:
        """Connect and prepare the schema now, not at first use."""
        await self.now()

    async def close(self) -> None:
        """Disconnect. A later call connects again."""
        self._enter_loop()
        await self._listener.stop()
        async with self._alone():
            if self._connected:
                self._connected = False
                await self._adapter.disconnect()

    async def now(self) -> float:
        """The database's clock, in seconds since the epoch."""
        return (await self._call(self._adapter.now))[0]

    async def check_writable(self) -> None:
        """Make one small write, to raise `CheckpointError` if the database takes none."""
        await self.acquire("agentdock-probes", "writable", 0)

    async def get(self, collection: str, key: str) -> Document | None:
        """The document, if it exists."""
        return (await self.get_many(collection, [key])).get(key)

    async def get_many(self, collection: str, keys: Sequence[str]) -> dict[str, Document]:
        """The documents that exist, by key."""
        if not keys:
            return {}
        check_names(collection, *keys)
        documents, _ = await self._call(lambda: self._adapter.get(collection, keys))
        return {document.key: unpack(document) for document in documents}

    async def query(
        self,
        collection: str,
        tag: str | Sequence[str],
        *,
        order: str | None = None,
        start: str | None = None,
        stop: str | None = None,
        after: Cursor | None = None,
        offset: int = 0,
        limit: int,
        descending: bool = False,
    ) -> list[Document]:
        """Up to `limit` documents that have `tag`, or all of several tags, in order of sort key and key.

        `order` names one of their `orders` to go by, and then no tag is needed. Sort keys are at least
        `start` and below `stop`. The page begins `offset` documents past `after`.
        """
        selection = select(collection, tag, order, start, stop)
        check_names(*(after or ()))
        if not 0 <= offset < 2**31:
            raise CheckpointError(f"offset must be from 0 to {2**31 - 1:,}, not {offset}.")
        if limit < 1:
            return []

        def read() -> Awaitable[list[Document]]:
            if len(selection.tags) == 1 and (order, start, stop, offset) == (None, None, None, 0):
                (only,) = selection.tags
                return self._adapter.query(collection, only, after=after, limit=limit, descending=descending)
            return self._adapter.select_page(
                selection, after=after, offset=offset, limit=limit, descending=descending
            )

        return list(map(unpack, (await self._call(read))[0]))

    async def scan(
        self,
        collection: str,
        tag: str | Sequence[str],
        *,
        order: str | None = None,
        start: str | None = None,
        stop: str | None = None,
        after: Cursor | None = None,
        descending: bool = False,
        page: int = 100,
    ) -> AsyncIterator[Document]:
        """All that `query` finds, read `page` at a time. A small `page` applies only to the first read."""
        while True:
            documents = await self.query(
                collection,
                tag,
                order=order,
                start=start,
                stop=stop,
                after=after,
                limit=page,
                descending=descending,
            )
            for document in documents:
                yield document
            if len(documents) < page:
                return
            after, page = documents[-1].cursor, max(page, 64)

    async def count(
        self,
        collection: str,
        tag: str | Sequence[str],
        *,
        order: str | None = None,
        start: str | None = None,
        stop: str | None = None,
    ) -> int:
        """The number of documents that `query` finds."""
        selection = select(collection, tag, order, start, stop)
        return (await self._call(lambda: self._adapter.count_selected(selection)))[0]

    def watch(
        self, collection: str, key: str | None, wake: Callable[[], object]
    ) -> AbstractContextManager[None]:
        """Within the block, call `wake` soon after the document is written, deleted or released.

        A `key` of `None` watches the whole collection. This only cuts a poll short: a call may be needless,
        and one for another process's write may be lost.
        """
        check_names(collection, key or "")
        return self._listener.watch((collection, key), wake)

    async def put(self, collection: str, key: str, content: Content, *, expected: str | None) -> str | None:
        """Compare and set. Returns the new version, or `None` if the current one isn't `expected`."""
        check_names(collection, key)
        content, version = self._storable(content), token_urlsafe(12)
        written, retried = await self._call(
            lambda: self._adapter.put(collection, key, content, version=version, expected=expected)
        )
        if not written and retried:
            current = await self.get(collection, key)
            written = current is not None and version in (current.version, current.incarnation)
        if not written:
            return None
        self._wake(collection, key)
        return version

    async def delete(
        self, collection: str, key: str, *, expected: str | None = None, lease: Lease | None = None
    ) -> bool:
        """Remove a document, only at the version `expected` or under `lease` if given. Says if it did."""
        check_names(collection, key)
        token = lease.token if lease else None
        deleted, retried = await self._call(
            lambda: self._adapter.delete(collection, key, expected=expected, token=token)
        )
        self._wake(collection, key)
        return deleted or (retried and await self.get(collection, key) is None)

    async def acquire(
        self, collection: str, key: str, ttl: float, *, token: str | None = None
    ) -> tuple[Lease, Acquisition]:
        """Ask for a lease, which is of use only if the acquisition says that it was granted.

        A `token` must be random and new.
        """
        check_names(collection, key)
        lease = Lease(collection=collection, key=key, token=token or token_urlsafe(12))
        taken, _ = await self._call(lambda: self._adapter.acquire(lease, ttl))
        document = unpack(taken.document)
        return lease, taken if document is taken.document else taken._replace(document=document)

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        """Extend the leases that are still held, and return those."""
        if not leases:
            return []
        return (await self._call(lambda: self._adapter.renew(leases, ttl)))[0]

    async def renew_separately(self, leases: Sequence[Lease], ttl: float) -> None:
        """Try once to extend the leases, from any loop, on a new connection. Errors pass unchanged."""
        if self._connected:
            with Timeout(max(ttl / 3, _DIAGNOSIS)):
                async with self._adapter.connect_separately() as adapter:
                    if adapter:
                        await adapter.renew(leases, ttl)

    async def release(self, lease: Lease) -> None:
        """End the lease, if it is still held."""
        await self._call(lambda: self._adapter.release(lease))
        self._wake(lease.collection, lease.key)

    async def append(
        self,
        lease: Lease,
        position: int,
        records: Sequence[bytes],
        *,
        content: Content | None = None,
        release: bool = False,
    ) -> bool:
        """Returns `False` if the write was fenced off.

        Records must be unique to their writer: after a lost reply, finding them in the log counts as success.
        """
        if not records:
            raise CheckpointError("An append needs at least one record.")
        check_size(*records)
        if content:
            content = self._storable(content)
        version = token_urlsafe(12) if content else ""
        written, retried = await self._call(
            lambda: self._adapter.append(
                lease, position, records, content=content, version=version, release=release
            )
        )
        self._wake(lease.collection, lease.key)
        if written or not retried:
            return written
        current, stop = await self.get(lease.collection, lease.key), position + len(records)
        if current is None or current.length < stop:
            return False
        return await self.read(current, position, stop) == list(records)

    async def read(self, document: Document, start: int, stop: int) -> list[bytes]:
        """Records `start` up to `stop` of the document's log. Fewer come back only if it is gone."""
        if start >= stop:
            return []
        return (await self._call(lambda: self._adapter.read(document, start, stop)))[0]

    async def reindex(
        self,
        collection: str,
        index: Callable[[Document], Awaitable[Content | None]],
        *,
        version: int,
        listed_under: Sequence[str],
    ) -> None:
        """Bring a collection's tags, sort keys and orders up to `version`. Once done, this costs one read.

        `index` gives a document's content as it would be written now, or `None` to leave it. Documents with
        no body are skipped. A pass that is cut short goes on from there, and processes may run it at once.
        An adapter that can't list its keys covers only the documents with an old tag in `listed_under`.
        """
        check_names(collection, *listed_under)

        async def rebuild(document: Document) -> bool:
            if (content := await index(document)) is None:
                return True
            stored = self._storable(replace(content, body=document.body))
            return (await self._call(lambda: self._adapter.replace_index(document, stored)))[0]

        def keys_after(key: str | None) -> AsyncIterator[list[str]]:
            return self._batches(
                lambda: self._adapter.list_keys(collection, after=key, listed_under=listed_under),
                "listing keys",
            )

        # A pass that found its documents by their tags says nothing of those with other tags.
        by_tags = type(self._adapter).list_keys is Primitives.list_keys
        name = make_key(collection, *listed_under) if by_tags else collection
        await reindex(self, collection, name, version, keys_after, rebuild)

    async def purge(self) -> None:
        """Reclaim the space of expired documents. `outage_timeout` applies to each batch."""
        async for _ in self._batches(self._adapter.purge, "a purge"):
            pass

    def _storable(self, content: Content) -> Content:
        check_content(content)
        if (content.orders and not self._adapter.keeps_orders) or content.body.startswith(MARK):
            content = pack(content)
            check_size(content.body)
        return content

    async def _batches(self, begin: Callable[[], AsyncIterator[_T]], activity: str) -> AsyncIterator[_T]:
        """Give each batch the time of one operation. After a fault, the batches begin again."""
        batches = begin()

        async def advance() -> list[_T]:
            nonlocal batches
            try:
                return [await anext(batches)]
            except StopAsyncIteration:
                return []
            except Exception:
                batches = begin()
                raise

        restarts = 0
        while restarts <= _MAX_RESTARTS:
            batch, retried = await self._call(advance)
            if not batch:
                return
            restarts += retried
            yield batch[0]
        raise CheckpointUnavailableError(
            f"{type(self._adapter).__name__} kept losing its database in {activity}."
        )

    async def _call(self, operation: Callable[[], Awaitable[_T]]) -> tuple[_T, bool]:
        """The operation's result, and whether an earlier try may already have taken effect."""
        name = type(self._adapter).__name__
        failure: Exception | None = None
        pause = 0.02
        self._enter_loop()
        try:
            with Timeout(self.outage_timeout) as timeout:
                while self._ever_connected or failure is None or timeout.used() < _FIRST_CONTACT:
                    try:
                        if not self._connected:
                            await self._connect()
                        return await operation(), failure is not None
                    except CheckpointError:
                        raise
                    except Exception as error:
                        if not self._adapter.is_transient(error):
                            raise CheckpointError(
                                f"{name} failed: {_describe(error)}{self._advice}"
                            ) from error
                        failure = error
                    if timeout.expired():
                        # The driver turned the cancellation into an error of its own.
                        break
                    await asyncio.sleep(pause * random.uniform(0.5, 1.5))
                    pause = min(pause * 2, 0.5)
        except TimeoutError:
            pass
        cause = _describe(failure) if failure and str(failure) else await self._explain_silence()
        raise CheckpointUnavailableError(
            f"{name} couldn't reach its database for {timeout.used():.1f} s: {cause}{self._advice}"
        ) from failure

    async def _explain_silence(self) -> str:
        if self._adapter.shares_connections and self._connected:
            with suppress(Exception), Timeout(_DIAGNOSIS):
                async with self._adapter.connect_separately() as adapter:
                    if adapter and await adapter.now():
                        return (
                            "the database answers a new connection, so other queries have probably used up "
                            "the pool or client that it was given. Make that larger, or give it a URL."
                        )
        return "it didn't answer"

    @property
    def _advice(self) -> str:
        """A database that has never answered is more likely misnamed than down."""
        return "" if self._ever_connected else "\nCheck its URL or path, and that the database is running."

    def _enter_loop(self) -> None:
        """Move to the running event loop, if the connections can follow or the last loop has ended."""
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            if self._loop and self._adapter.bound_to_loop:
                if not self._loop.is_closed() and (self._connected or self._connecting.locked()):
                    raise CheckpointError(
                        f"This {type(self._adapter).__name__} is connected on another event loop. "
                        "Close it there first, or make an adapter for each loop."
                    )
                self._connected, self._connecting = False, threading.Lock()
            self._loop = loop

    def _forget_parent(self) -> None:
        """A forked process has none of its parent's threads, and must leave its sockets alone."""
        if self._connected:
            _inherited.append((self._loop, vars(self._adapter).copy()))
            self._lost_to_fork = self._adapter.shares_connections
        self._connected, self._connecting, self._loop = False, threading.Lock(), None
        self._listener = Listener(self._adapter, self.open)
        self._wake = self._listener.watched.wake

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        """Connect or disconnect one at a time. An `asyncio.Lock` can't be shared by several loops."""
        lock = self._connecting
        while not lock.acquire(blocking=False):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        try:
            yield
        finally:
            lock.release()

    async def _connect(self) -> None:
        if self._lost_to_fork:
            raise CheckpointError(
                f"This {type(self._adapter).__name__} was given a pool or client that connected before the "
                "process forked. Make both after the fork, or give the adapter a URL."
            )
        async with self._alone():
            if not self._connected:
                await self._adapter.connect()
                self._connected = self._ever_connected = True


def _after_fork() -> None:
    for store in _stores:
        store._forget_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"

"""What every caller of an adapter needs, written once: lazy start, limits, retries and errors."""

import asyncio
import random
import re
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from secrets import token_urlsafe
from typing import TYPE_CHECKING, TypeVar

from .documents import MAX_BYTES, MAX_NAME, Acquisition, Content, Cursor, Document, Lease
from .errors import CheckpointError, CheckpointUnavailableError

if TYPE_CHECKING:
    from .adapter import CheckpointAdapter

_T = TypeVar("_T")

_NAME = re.compile(rf"[!-z|~]{{0,{MAX_NAME}}}")
_FIRST_CONTACT = 3
"""Seconds to keep trying a database that has never answered, where a wrong URL is the likely cause."""
_MAX_PURGE_RESTARTS = 3


class Store:
    """An adapter's primitives, made safe to call. See `CheckpointAdapter` for what each does.

    An operation is tried again until `outage_timeout` has passed, and a write is never doubled by that.
    """

    def __init__(self, adapter: "CheckpointAdapter", *, outage_timeout: float) -> None:
        self._adapter = adapter
        self.outage_timeout = outage_timeout
        self._connected = False
        self._ever_connected = False
        self._connecting = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def open(self) -> None:
        """Connect and prepare the schema now, not at first use."""
        await self.now()

    async def close(self) -> None:
        """Disconnect. A later call connects again."""
        self._enter_loop()
        async with self._alone():
            if self._connected:
                self._connected = False
                await self._adapter.disconnect()

    async def now(self) -> float:
        """The database's clock, in seconds since the epoch."""
        return (await self._call(self._adapter.now))[0]

    async def get(self, collection: str, key: str) -> Document | None:
        """The document, if it exists."""
        return (await self.get_many(collection, [key])).get(key)

    async def get_many(self, collection: str, keys: Sequence[str]) -> dict[str, Document]:
        """The documents that exist, by key."""
        if not keys:
            return {}
        _check_names(collection, *keys)
        documents, _ = await self._call(lambda: self._adapter.get(collection, keys))
        return {document.key: document for document in documents}

    async def query(
        self, collection: str, tag: str, *, after: Cursor | None = None, limit: int, descending: bool = False
    ) -> list[Document]:
        """Up to `limit` documents with `tag`, in order of sort key and key, strictly past `after`."""
        _check_names(collection, tag, *(after or ()))
        if limit < 1:
            return []
        documents, _ = await self._call(
            lambda: self._adapter.query(collection, tag, after=after, limit=limit, descending=descending)
        )
        return documents

    async def scan(
        self,
        collection: str,
        tag: str,
        *,
        after: Cursor | None = None,
        descending: bool = False,
        page: int = 100,
    ) -> AsyncIterator[Document]:
        """Every document with `tag`, read `page` at a time. A small `page` applies only to the first read."""
        while True:
            documents = await self.query(collection, tag, after=after, limit=page, descending=descending)
            for document in documents:
                yield document
            if len(documents) < page:
                return
            after, page = Cursor(documents[-1].sort, documents[-1].key), max(page, 64)

    async def put(self, collection: str, key: str, content: Content, *, expected: str | None) -> str | None:
        """Compare and set. Returns the new version, or `None` if the current one isn't `expected`."""
        _check_names(collection, key)
        _check_content(content)
        version = token_urlsafe(12)
        written, retried = await self._call(
            lambda: self._adapter.put(collection, key, content, version=version, expected=expected)
        )
        if not written and retried:
            current = await self.get(collection, key)
            written = current is not None and version in (current.version, current.incarnation)
        return version if written else None

    async def delete(
        self, collection: str, key: str, *, expected: str | None = None, lease: Lease | None = None
    ) -> bool:
        """Remove a document, only at the version `expected` or under `lease` if given. Says if it did."""
        _check_names(collection, key)
        token = lease.token if lease else None
        deleted, retried = await self._call(
            lambda: self._adapter.delete(collection, key, expected=expected, token=token)
        )
        return deleted or (retried and await self.get(collection, key) is None)

    async def acquire(self, collection: str, key: str, ttl: float) -> tuple[Lease, Acquisition]:
        """Ask for a lease, which is of use only if the acquisition says that it was granted."""
        _check_names(collection, key)
        lease = Lease(collection=collection, key=key, token=token_urlsafe(12))
        return lease, (await self._call(lambda: self._adapter.acquire(lease, ttl)))[0]

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        """Extend the leases that are still held, and return those."""
        if not leases:
            return []
        return (await self._call(lambda: self._adapter.renew(leases, ttl)))[0]

    async def release(self, lease: Lease) -> None:
        """End the lease, if it is still held."""
        await self._call(lambda: self._adapter.release(lease))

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
        _check_size(*records)
        if content:
            _check_content(content)
        version = token_urlsafe(12) if content else ""
        written, retried = await self._call(
            lambda: self._adapter.append(
                lease, position, records, content=content, version=version, release=release
            )
        )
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

    async def purge(self) -> None:
        """Reclaim the space of expired documents. `outage_timeout` applies to each batch."""
        batches = self._adapter.purge()

        async def advance() -> bool:
            nonlocal batches
            try:
                return await anext(batches, "end") != "end"
            except Exception:
                batches = self._adapter.purge()
                raise

        restarts = 0
        while restarts <= _MAX_PURGE_RESTARTS:
            more, retried = await self._call(advance)
            if not more:
                return
            restarts += retried
        raise CheckpointUnavailableError(
            f"{type(self._adapter).__name__} kept losing its database in a purge."
        )

    async def _call(self, operation: Callable[[], Awaitable[_T]]) -> tuple[_T, bool]:
        """The operation's result, and whether an earlier try may already have taken effect."""
        name = type(self._adapter).__name__
        failure: Exception | None = None
        pause = 0.02
        loop = self._enter_loop()
        started = loop.time()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(started + self.outage_timeout):
                while self._ever_connected or failure is None or loop.time() < started + _FIRST_CONTACT:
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
                    await asyncio.sleep(pause * random.uniform(0.5, 1.5))
                    pause = min(pause * 2, 0.5)
        cause = _describe(failure) if failure and str(failure) else "it didn't answer"
        raise CheckpointUnavailableError(
            f"{name} couldn't reach its database for {loop.time() - started:.1f} s: {cause}{self._advice}"
        ) from failure

    @property
    def _advice(self) -> str:
        """A database that has never answered is more likely misnamed than down."""
        return "" if self._ever_connected else "\nCheck its URL or path, and that the database is running."

    def _enter_loop(self) -> asyncio.AbstractEventLoop:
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
        return loop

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
        async with self._alone():
            if not self._connected:
                await self._adapter.connect()
                self._connected = self._ever_connected = True


def _check_names(*names: str) -> None:
    for name in names:
        if not _NAME.fullmatch(name):
            raise CheckpointError(
                f"{name[:80]!r} can't be a collection, key, tag or sort key. Each is at most {MAX_NAME} "
                "printable ASCII characters, with no space and no brace; make_key() makes one of any text."
            )


def _check_content(content: Content) -> None:
    _check_names(content.sort, *content.tags)
    _check_size(content.body)


def _check_size(*values: bytes) -> None:
    if (size := max(map(len, values))) > MAX_BYTES:
        raise CheckpointError(f"A body or record has {size:,} bytes; the limit is {MAX_BYTES:,}.")


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"

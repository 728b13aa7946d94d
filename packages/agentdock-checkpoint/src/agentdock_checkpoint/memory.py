"""The adapter that keeps everything in this process."""

import threading
import time
from bisect import bisect_left, bisect_right, insort
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from itertools import islice
from typing import Any, TypeVar, cast

from .adapter import CheckpointAdapter
from .documents import Acquisition, Content, Cursor, Document, Lease

_Method = TypeVar("_Method", bound=Callable[..., Awaitable[Any]])


def _atomic(method: _Method) -> _Method:
    """No primitive ever waits, so only another thread could come between its steps."""

    @wraps(method)
    async def locked(self: "MemoryCheckpoint", *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return await method(self, *args, **kwargs)

    return cast(_Method, locked)


@dataclass(slots=True, kw_only=True)
class _Row:
    incarnation: str
    version: str = ""
    content: Content = field(default_factory=Content)
    expires_at: float | None = None
    token: str | None = None
    leased_until: float = 0
    records: list[bytes] = field(default_factory=list)

    def is_expired(self, now: float) -> bool:
        return self.expires_at is not None and max(self.expires_at, self.leased_until) <= now


class MemoryCheckpoint(CheckpointAdapter):
    """Storage for development and tests. It is lost when the process ends."""

    bound_to_loop = False

    def __init__(self) -> None:
        super().__init__()
        self._rows: dict[tuple[str, str], _Row] = {}
        self._indexes: dict[tuple[str, str], list[Cursor]] = {}
        self._lock = threading.RLock()
        self._clock_offset = time.time() - time.monotonic()

    async def connect(self) -> None:
        """There is nothing to connect to."""

    async def disconnect(self) -> None:
        """The data stays, so that several agents can use one instance in turn."""

    def is_transient(self, error: Exception) -> bool:
        return False

    async def now(self) -> float:
        return self._now()

    @_atomic
    async def get(self, collection: str, keys: Sequence[str]) -> list[Document]:
        return [self._view(collection, key, row) for key in keys if (row := self._find(collection, key))]

    @_atomic
    async def query(
        self, collection: str, tag: str, *, after: Cursor | None, limit: int, descending: bool
    ) -> list[Document]:
        index = self._indexes.get((collection, tag), [])
        if descending:
            places = range((bisect_left(index, after) if after else len(index)) - 1, -1, -1)
        else:
            places = range(bisect_right(index, after) if after else 0, len(index))
        keys = (index[place].key for place in places)
        found = (self._view(collection, key, row) for key in keys if (row := self._find(collection, key)))
        return list(islice(found, limit))

    @_atomic
    async def put(
        self, collection: str, key: str, content: Content, *, version: str, expected: str | None
    ) -> bool:
        row = self._find(collection, key)
        if (row.version if row else None) != expected:
            return False
        self._write(collection, key, row or self._create(collection, key, version), content, version)
        return True

    @_atomic
    async def delete(self, collection: str, key: str, *, expected: str | None, token: str | None) -> bool:
        row = self._find(collection, key)
        if row is None or expected not in (None, row.version) or token not in (None, row.token):
            return False
        self._remove(collection, key)
        return True

    @_atomic
    async def acquire(self, lease: Lease, ttl: float) -> Acquisition:
        now = self._now()
        row = self._find(lease.collection, lease.key)
        if row is None:
            row = self._create(lease.collection, lease.key, lease.token)
            self._write(lease.collection, lease.key, row, Content(ttl=0), lease.token)
        granted = row.leased_until <= now or row.token == lease.token
        if granted:
            row.token, row.leased_until = lease.token, now + ttl
        return Acquisition(granted, self._view(lease.collection, lease.key, row), now)

    @_atomic
    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        held = {lease: row for lease in leases if (row := self._held(lease))}
        for row in held.values():
            row.leased_until = self._now() + ttl
        return list(held)

    @_atomic
    async def release(self, lease: Lease) -> None:
        if row := self._held(lease):
            row.token, row.leased_until = None, 0

    @_atomic
    async def append(
        self,
        lease: Lease,
        position: int,
        records: Sequence[bytes],
        *,
        content: Content | None,
        version: str,
        release: bool,
    ) -> bool:
        row = self._held(lease)
        if row is None or len(row.records) != position:
            return False
        row.records.extend(records)
        if content:
            self._write(lease.collection, lease.key, row, content, version)
        if release:
            await self.release(lease)
        return True

    @_atomic
    async def read(self, document: Document, start: int, stop: int) -> list[bytes]:
        row = self._find(document.collection, document.key)
        return row.records[start:stop] if row and row.incarnation == document.incarnation else []

    async def purge(self) -> AsyncIterator[None]:
        with self._lock:
            now = self._now()
            for collection, key in [name for name, row in self._rows.items() if row.is_expired(now)]:
                self._remove(collection, key)
        yield

    def _now(self) -> float:
        return time.monotonic() + self._clock_offset

    def _find(self, collection: str, key: str) -> _Row | None:
        row = self._rows.get((collection, key))
        return None if row is None or row.is_expired(self._now()) else row

    def _held(self, lease: Lease) -> _Row | None:
        row = self._find(lease.collection, lease.key)
        return row if row and row.token == lease.token else None

    def _view(self, collection: str, key: str, row: _Row) -> Document:
        return Document(
            collection=collection,
            key=key,
            body=row.content.body,
            sort=row.content.sort,
            version=row.version,
            incarnation=row.incarnation,
            length=len(row.records),
            leased=row.leased_until > self._now(),
        )

    def _create(self, collection: str, key: str, incarnation: str) -> _Row:
        self._remove(collection, key)
        row = self._rows[collection, key] = _Row(incarnation=incarnation)
        return row

    def _write(self, collection: str, key: str, row: _Row, content: Content, version: str) -> None:
        self._unindex(collection, key, row.content)
        row.content, row.version = content, version
        row.expires_at = None if content.ttl is None else self._now() + content.ttl
        for tag in set(content.tags):
            insort(self._indexes.setdefault((collection, tag), []), Cursor(content.sort, key))

    def _remove(self, collection: str, key: str) -> None:
        if row := self._rows.pop((collection, key), None):
            self._unindex(collection, key, row.content)

    def _unindex(self, collection: str, key: str, content: Content) -> None:
        for tag in set(content.tags):
            index = self._indexes[collection, tag]
            del index[bisect_left(index, Cursor(content.sort, key))]
            if not index:
                del self._indexes[collection, tag]

"""The adapter that keeps everything in this process."""

import threading
import time
from bisect import bisect_left, bisect_right, insort
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from itertools import islice
from typing import Any, TypeVar, cast

from .adapter import CheckpointAdapter
from .documents import Acquisition, Content, Cursor, Document, Lease, Selection

_Method = TypeVar("_Method", bound=Callable[..., Awaitable[Any]])

_ORDER = " "
"""Starts the name of an order's index. No tag has a space."""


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
    keeps_orders = True

    def __init__(self) -> None:
        super().__init__()
        self._rows: dict[tuple[str, str], _Row] = {}
        self._indexes: dict[tuple[str, str], list[tuple[str, str]]] = {}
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

    async def query(
        self, collection: str, tag: str, *, after: Cursor | None, limit: int, descending: bool
    ) -> list[Document]:
        selection = Selection(collection=collection, tags=(tag,))
        return await self.select_page(selection, after=after, offset=0, limit=limit, descending=descending)

    @_atomic
    async def select_page(
        self, selection: Selection, *, after: Cursor | None, offset: int, limit: int, descending: bool
    ) -> list[Document]:
        page = islice(self._select(selection, after, descending), offset, offset + limit)
        return [self._view(selection.collection, key, row, sort) for (sort, key), row in page]

    @_atomic
    async def count_selected(self, selection: Selection) -> int:
        return sum(1 for _ in self._select(selection, None, False))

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

    @_atomic
    async def replace_index(self, document: Document, content: Content) -> bool:
        row = self._find(document.collection, document.key)
        if row is None or row.version != document.version:
            return False
        self._unindex(document.collection, document.key, row.content)
        row.content = replace(content, body=row.content.body, orders=dict(content.orders))
        self._index(document.collection, document.key, content)
        return True

    async def list_keys(
        self, collection: str, *, after: str | None, listed_under: Sequence[str]
    ) -> AsyncIterator[list[str]]:
        with self._lock:
            keys = [key for name, key in self._rows if name == collection and (after is None or key > after)]
        yield sorted(keys)

    def _select(
        self, selection: Selection, after: Cursor | None, descending: bool
    ) -> Iterator[tuple[tuple[str, str], _Row]]:
        names = selection.tags if selection.order is None else [_ORDER + selection.order]
        index = min((self._indexes.get((selection.collection, name), []) for name in names), key=len)
        low = bisect_left(index, Cursor(selection.start or "", ""))
        high = len(index) if selection.stop is None else bisect_left(index, Cursor(selection.stop, ""))
        if after and descending:
            high = min(high, bisect_left(index, after))
        elif after:
            low = max(low, bisect_right(index, after))
        tags = set(selection.tags).difference(names if len(names) == 1 else ())
        for position in range(low, high)[:: -1 if descending else 1]:
            row = self._find(selection.collection, index[position][1])
            if row and (not tags or tags.issubset(row.content.tags)):
                yield index[position], row

    def _now(self) -> float:
        return time.monotonic() + self._clock_offset

    def _find(self, collection: str, key: str) -> _Row | None:
        row = self._rows.get((collection, key))
        return None if row is None or row.is_expired(self._now()) else row

    def _held(self, lease: Lease) -> _Row | None:
        row = self._find(lease.collection, lease.key)
        return row if row and row.token == lease.token else None

    def _view(self, collection: str, key: str, row: _Row, sort: str | None = None) -> Document:
        return Document(
            collection=collection,
            key=key,
            body=row.content.body,
            sort=row.content.sort if sort is None else sort,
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
        # The caller may go on changing its mapping of orders.
        row.content = replace(content, orders=dict(content.orders)) if content.orders else content
        row.version = version
        row.expires_at = None if content.ttl is None else self._now() + content.ttl
        self._index(collection, key, content)

    def _remove(self, collection: str, key: str) -> None:
        if row := self._rows.pop((collection, key), None):
            self._unindex(collection, key, row.content)

    def _index(self, collection: str, key: str, content: Content) -> None:
        for name, sort in _entries(content).items():
            insort(self._indexes.setdefault((collection, name), []), (sort, key))

    def _unindex(self, collection: str, key: str, content: Content) -> None:
        for name, sort in _entries(content).items():
            index = self._indexes[collection, name]
            del index[bisect_left(index, (sort, key))]
            if not index:
                del self._indexes[collection, name]


def _entries(content: Content) -> dict[str, str]:
    """The sort key in each index that lists the document."""
    entries = dict.fromkeys(content.tags, content.sort)
    if content.orders:
        entries.update({_ORDER + order: sort for order, sort in content.orders.items()})
    return entries

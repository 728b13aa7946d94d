"""Typed records on the storage contract's documents."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import datetime
from typing import Any, Generic, Self, TypeVar
from weakref import WeakValueDictionary

from pydantic import BaseModel, Field

from agentdock_checkpoint import MAX_BYTES, Content, Document, Store

from .encoding import dumps
from .errors import ApiError
from .formats import FORMAT, NewerFormatError, format_of, with_format

_NEW_BYTES = 4_000_000
_BATCH = 100
_FIRST_BATCH = 16
READ_BYTES = 4 * 1024 * 1024
"""About how much is read from the database at once, or kept of what was read."""


class Record(BaseModel, frozen=True):
    """Something that the server stores."""

    revision: str | None = Field(default=None, exclude=True)
    """The version of the document that it was read from or written as."""
    format: int = Field(default=FORMAT, exclude=True)
    """It keeps the format that it was read in until it is upgraded."""
    size: int = Field(default=0, exclude=True)
    """The bytes that it was read from."""

    @property
    def key(self) -> str:
        raise NotImplementedError

    @property
    def tags(self) -> Sequence[str]:
        """The indexes that list it."""
        raise NotImplementedError

    @property
    def sort(self) -> str:
        """Its place in them."""
        return ""

    @property
    def lifetime(self) -> float | None:
        """Seconds after each write at which it expires."""
        return None

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Dated(Record, frozen=True):
    """A record that clients can search for."""

    created_at: datetime
    updated_at: datetime


R = TypeVar("R", bound=Record)


class Records(Generic[R]):
    """One collection of records."""

    def __init__(self, store: Store, collection: str, kind: type[R]) -> None:
        self._store = store
        self._collection = collection
        self._kind = kind
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def get(self, key: str) -> R | None:
        document = await self._store.get(self._collection, key)
        return self._open(document) if document else None

    async def each(self, keys: Sequence[str]) -> AsyncIterator[R]:
        """Those that exist, in any order."""
        for start in range(0, len(keys), _FIRST_BATCH):
            for document in await get_many(self._store, self._collection, keys[start : start + _FIRST_BATCH]):
                yield self._open(document)

    async def scan(self, tag: str, *, descending: bool = False, skip_newer: bool = False) -> AsyncIterator[R]:
        """Background work sets `skip_newer`, and leaves a newer version's records to that version."""
        after, limit = None, _FIRST_BATCH
        while True:
            documents = await self._store.query(
                self._collection, tag, after=after, limit=limit, descending=descending
            )
            for document in documents:
                try:
                    yield self._open(document)
                except NewerFormatError:
                    if not skip_newer:
                        raise
            if len(documents) < limit:
                return
            after, limit = documents[-1].cursor, batch_size(max(len(each.body) for each in documents))

    async def save(self, record: R) -> R | None:
        """Write it unless someone else has since it was read. One that was never read must be new."""
        body = with_format(dumps(record), record.format)
        # A new record leaves room for what the server adds later, such as a run's error.
        if len(body) > (limit := MAX_BYTES if record.revision else _NEW_BYTES):
            kind = self._kind.__name__.lower()
            raise ApiError(413, f"The {kind} would take {len(body):,} bytes; the limit is {limit:,}.")
        content = Content(body=body, tags=tuple(record.tags), sort=record.sort, ttl=record.lifetime)
        revision = await self._store.put(self._collection, record.key, content, expected=record.revision)
        return record.but(revision=revision, size=len(body)) if revision else None

    async def change(
        self,
        key: str,
        edit: Callable[[R], R],
        *,
        known: R | None = None,
        recheck: Callable[[], Awaitable[None]] | None = None,
    ) -> R | None:
        """Store `edit(record)`, again if another writer came between. `None` if there is no such record.

        `known` is a recent reading, which saves a round trip if it is still current. `recheck` follows each
        newer reading, and raises if the edit is no longer wanted.
        """
        # Writers in one process take turns, so that only other processes cause retries.
        async with self._locks.setdefault(key, asyncio.Lock()):
            while record := known or await self.get(key):
                if recheck and known is None:
                    await recheck()
                edited = edit(record)
                if edited is record and known is None:
                    return record
                if edited is not record and (saved := await self.save(edited)):
                    return saved
                known = None
        return None

    async def replace(self, record: R, *, keep: Sequence[str] = ()) -> None:
        """Write it whether or not it exists. If it does, the fields named in `keep` stay as they are."""

        def over(old: R) -> R:
            return record.but(**{name: getattr(old, name) for name in ("revision", *keep)})

        while not (await self.change(record.key, over) or await self.save(record)):
            pass

    async def delete(self, key: str, *, revision: str | None = None) -> bool:
        return await self._store.delete(self._collection, key, expected=revision)

    def _open(self, document: Document) -> R:
        stored_as = format_of(document)
        return self._kind.model_validate_json(document.body).but(
            revision=document.version, format=stored_as, size=len(document.body)
        )


def batch_size(largest: int) -> int:
    """How many to read next, given the bytes of the largest in the last batch."""
    return max(1, min(_BATCH, READ_BYTES // max(largest, 1)))


async def get_many(store: Store, collection: str, keys: Sequence[str]) -> list[Document]:
    found: list[Document] = []
    for start in range(0, len(keys), _BATCH):
        found += (await store.get_many(collection, keys[start : start + _BATCH])).values()
    return found

"""Typed records on the storage contract's documents."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from types import CoroutineType
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, cast, overload
from weakref import WeakValueDictionary

from ..documents import Content, Document
from ..errors import CheckpointError
from ..store import Store
from .watching import Watcher

T = TypeVar("T")
Edit: TypeAlias = Callable[[T], T | Coroutine[Any, Any, T | None] | None]

_FORMAT = re.compile(rb"([0-9]{1,9}) ")


class Codec(ABC, Generic[T]):
    """How one kind of record is stored."""

    @abstractmethod
    def encode(self, record: T) -> Content:
        """The record's body, tags, sort key and time to live."""

    @abstractmethod
    def decode(self, document: Document) -> T:
        """The record that the document holds."""

    def written(self, record: T, version: str) -> T:
        """The record after a write. Override it if a record carries its own version."""
        return record

    def same(self, stored: T, edited: T) -> bool:
        """Whether an edit changed nothing, and so needs no write."""
        return stored == edited

    def is_empty(self, record: T) -> bool:
        """Whether an edit has left nothing to keep, so that the record is deleted."""
        return False


class Versioned(NamedTuple, Generic[T]):
    """A record, and the version of its document."""

    record: T
    version: str


class Records(Generic[T]):
    """One collection. Every write is a compare-and-set, so a process that dies holds nobody up.

    A `watcher` is told of each write and deletion.
    """

    def __init__(
        self, store: Store, collection: str, codec: Codec[T], *, watcher: Watcher | None = None
    ) -> None:
        self.store = store
        self.collection = collection
        self.codec = codec
        self._watcher = watcher
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def get(self, key: str) -> T | None:
        document = await self.store.get(self.collection, key)
        return self.codec.decode(document) if document else None

    async def get_versioned(self, key: str) -> Versioned[T] | None:
        document = await self.store.get(self.collection, key)
        return Versioned(self.codec.decode(document), document.version) if document else None

    async def get_many(self, keys: Iterable[str]) -> dict[str, T]:
        """The records that exist, by key."""
        documents = await self.store.get_many(self.collection, list(keys))
        return {key: self.codec.decode(document) for key, document in documents.items()}

    async def scan(self, tag: str, *, descending: bool = False) -> AsyncIterator[T]:
        async for document in self.store.scan(self.collection, tag, descending=descending):
            yield self.codec.decode(document)

    async def put(self, key: str, record: T, *, expected: str | None = None) -> Versioned[T] | None:
        """Write over the version `expected`, or by default only if there is no such record."""
        version = await self.store.put(self.collection, key, self.codec.encode(record), expected=expected)
        if version is None:
            return None
        self._announce(key)
        return Versioned(self.codec.written(record, version), version)

    @overload
    async def update(
        self, key: str, edit: Edit[T], *, default: T, known: Versioned[T] | None = None
    ) -> T: ...
    @overload
    async def update(self, key: str, edit: Edit[T], *, known: Versioned[T] | None = None) -> T | None: ...
    async def update(
        self, key: str, edit: Edit[T], *, default: T | None = None, known: Versioned[T] | None = None
    ) -> T | None:
        """Store `edit(record)`, again if another writer came between, and return the record as it now is.

        `edit` may be async, and returns `None` to write nothing. `default` stands for an absent record;
        without it, that gives `None`. `known` is a recent reading, which saves a read if it is still current.
        """
        # Writers in one process take turns, so that only other processes cause retries.
        async with self._locks.setdefault(key, asyncio.Lock()):
            while True:
                stored = known or await self.get_versioned(key)
                if (record := stored.record if stored else default) is None:
                    return None
                answer = edit(record)
                edited = cast("T | None", await answer if isinstance(answer, CoroutineType) else answer)
                if edited is None or (stored and self.codec.same(record, edited)):
                    if known is None:
                        return record
                elif self.codec.is_empty(edited):
                    if stored is None or await self.delete(key, expected=stored.version):
                        return edited
                elif written := await self.put(key, edited, expected=stored.version if stored else None):
                    return written.record
                known = None

    async def delete(self, key: str, *, expected: str | None = None) -> bool:
        """Remove the record, only at the version `expected` if that is given. Says if it did."""
        if deleted := await self.store.delete(self.collection, key, expected=expected):
            self._announce(key)
        return deleted

    async def delete_all(self, tag: str) -> None:
        async for document in self.store.scan(self.collection, tag):
            await self.delete(document.key)

    def _announce(self, key: str) -> None:
        if self._watcher:
            self._watcher.announce(self.collection, key)


def add_format(number: int, body: bytes) -> bytes:
    """The body behind the number of its format and a space."""
    return b"%d %b" % (number, body)


def split_format(document: Document, *, latest: int) -> tuple[int, bytes]:
    """Undo `add_format`. A body with no number is in format 1, and a format after `latest` is refused."""
    found = _FORMAT.match(document.body)
    if found is None:
        return 1, document.body
    if (number := int(found[1])) > latest:
        raise CheckpointError(
            f"A record in {document.collection} is in format {number}, and this release of Agentdock knows "
            f"only up to {latest}. Upgrade Agentdock's packages."
        )
    return number, document.body[found.end() :]

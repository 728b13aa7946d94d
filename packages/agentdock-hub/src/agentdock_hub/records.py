"""Typed, versioned records on the storage contract's documents."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from operator import attrgetter
from typing import Any, ClassVar, Generic, Self, TypeVar, overload
from weakref import WeakValueDictionary

from pydantic import ValidationError

from agentdock_checkpoint import CheckpointError, Content, Cursor, Document, Store, make_key
from agentdock_contracts import Contract

FORMAT = 1
ALL = "all"
CURSOR = r"^[0-9a-f]{14}\.[0-9a-f]{32}$"

_PREFIX = b"%d " % FORMAT
_POLL = 0.5
"""Seconds in which a waiter learns of another process's write."""


class Record(Contract):
    """Something that the hub stores."""

    collection: ClassVar[str]
    lifetime: ClassVar[float | None] = None
    """Seconds after each write at which it expires."""

    def tags(self) -> Iterable[str]:
        """The indexes that list it."""
        return ()

    def sort(self) -> str:
        """Its place in them."""
        return ""

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


R = TypeVar("R", bound=Record)


class Records(Generic[R]):
    """One collection. Every write is a compare-and-set, so a process that dies holds nobody up."""

    def __init__(self, store: Store, kind: type[R]) -> None:
        self._store = store
        self._kind = kind
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._waiters: dict[asyncio.Event, frozenset[str]] = {}

    async def now(self) -> datetime:
        """The database's clock, on which all hub processes agree."""
        return datetime.fromtimestamp(await self._store.now(), UTC)

    async def get(self, key: str) -> R | None:
        return (await self.get_versioned(key))[0]

    async def get_versioned(self, key: str) -> tuple[R | None, str | None]:
        document = await self._store.get(self._kind.collection, key)
        return (self.open(document), document.version) if document else (None, None)

    async def get_many(self, keys: Iterable[str]) -> dict[str, R]:
        documents = await self._store.get_many(self._kind.collection, list(keys))
        return {key: self.open(document) for key, document in documents.items()}

    async def scan(self, tag: str = ALL) -> AsyncIterator[R]:
        async for document in self._store.scan(self._kind.collection, tag):
            yield self.open(document)

    async def query(
        self, tags: Sequence[str], *, limit: int, after: Cursor | None = None, descending: bool = False
    ) -> list[Document]:
        """The first documents of several indexes taken as one, not yet parsed."""
        queries = [
            self._store.query(self._kind.collection, tag, after=after, limit=limit, descending=descending)
            for tag in tags
        ]
        merged = [document for page in await asyncio.gather(*queries) for document in page]
        return sorted(merged, key=attrgetter("sort", "key"), reverse=descending)[:limit]

    async def page(
        self, tags: Sequence[str], *, limit: int, cursor: str | None = None, descending: bool = False
    ) -> tuple[list[R], str | None]:
        """Records past `cursor`, and the cursor of the next page if there is one."""
        documents = await self.query(tags, limit=limit + 1, after=after(cursor), descending=descending)
        following = cursor_of(documents[limit - 1]) if len(documents) > limit else None
        return [self.open(each) for each in documents[:limit]], following

    async def put(self, key: str, record: R, *, expected: str | None = None) -> bool:
        """Write over the version `expected`, or by default only if there is no such record."""
        body = _PREFIX + record.model_dump_json(exclude_defaults=True).encode()
        content = Content(body=body, tags=tuple(record.tags()), sort=record.sort(), ttl=record.lifetime)
        if not await self._store.put(self._kind.collection, key, content, expected=expected):
            return False
        for woken, keys in self._waiters.items():
            if key in keys:
                woken.set()
        return True

    @overload
    async def update(self, key: str, edit: Callable[[R], R], *, default: R) -> R: ...
    @overload
    async def update(self, key: str, edit: Callable[[R], R]) -> R | None: ...
    async def update(self, key: str, edit: Callable[[R], R], *, default: R | None = None) -> R | None:
        """Store `edit(record)`, again if another writer came between. `default` stands for an absent one."""
        # Writers in one process take turns, so that only other processes cause retries.
        async with self._locks.setdefault(key, asyncio.Lock()):
            while True:
                stored, version = await self.get_versioned(key)
                if (record := stored or default) is None:
                    return None
                edited = edit(record)
                if edited == stored or await self.put(key, edited, expected=version):
                    return edited

    async def delete(self, key: str) -> bool:
        return await self._store.delete(self._kind.collection, key)

    async def delete_all(self, tag: str) -> None:
        async for document in self._store.scan(self._kind.collection, tag):
            await self.delete(document.key)

    async def pause(self, *keys: str) -> None:
        """Wait until it is time to read these again: at once if this process writes one."""
        woken = asyncio.Event()
        self._waiters[woken] = frozenset(keys)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL):
                    await woken.wait()
        finally:
            del self._waiters[woken]

    def open(self, document: Document) -> R:
        try:
            return self._kind.model_validate_json(json_of(document))
        except ValidationError:
            raise CheckpointError(f"A record in {document.collection} is damaged.") from None


def cursor_of(document: Document) -> str:
    return f"{document.sort}.{document.key}"


def after(cursor: str | None) -> Cursor | None:
    return Cursor(*cursor.split(".")) if cursor else None


def json_of(document: Document) -> bytes:
    if not document.body.startswith(_PREFIX):
        raise CheckpointError(
            f"A record in {document.collection} isn't in format {FORMAT}. "
            "If a later release wrote it, upgrade agentdock-hub."
        )
    return document.body[len(_PREFIX) :]


def ref_of(*parts: str) -> str:
    """A key that differs whenever its parts do, and that fits in a URL however they are spelled."""
    return sha256(make_key(*parts).encode()).hexdigest()[:32]

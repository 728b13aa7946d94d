"""Typed records on the storage contract's documents."""

from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Self, TypeVar

from pydantic import BaseModel, Field

from agentdock_checkpoint import MAX_BYTES, Content, Document, Store, coordination, time_key
from agentdock_checkpoint.coordination import Codec, Versioned, Watcher

from .encoding import dumps
from .errors import ApiError
from .formats import FORMAT, NewerFormatError, format_of, with_format

SCHEDULED = "scheduled"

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
    def orders(self) -> Mapping[str, str]:
        """Its place in each other order."""
        return {}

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


class Scheduled(Record, frozen=True):
    """A record that is handled at `due_at`, while its tags include `SCHEDULED`."""

    due_at: datetime | None

    @property
    def sort(self) -> str:
        return time_key(self.due_at.timestamp()) if self.due_at else ""


R = TypeVar("R", bound=Record)


class _Codec(Codec[R]):
    def __init__(self, kind: type[R]) -> None:
        self._kind = kind

    def encode(self, record: R) -> Content:
        body = with_format(dumps(record), record.format)
        # A new record leaves room for what the server adds later, such as a run's error.
        if len(body) > (limit := MAX_BYTES if record.revision else _NEW_BYTES):
            kind = self._kind.__name__.lower()
            raise ApiError(413, f"The {kind} would take {len(body):,} bytes; the limit is {limit:,}.")
        return Content(
            body=body, tags=tuple(record.tags), sort=record.sort, orders=record.orders, ttl=record.lifetime
        )

    def decode(self, document: Document) -> R:
        stored_as = format_of(document)
        return self._kind.model_validate_json(document.body).but(
            revision=document.version, format=stored_as, size=len(document.body)
        )

    def written(self, record: R, version: str) -> R:
        return record.but(revision=version)

    def same(self, stored: R, edited: R) -> bool:
        return stored is edited


class Records(coordination.Records[R]):
    """One collection of records that carry their own key and version, and may be large."""

    def __init__(
        self, store: Store, collection: str, kind: type[R], *, watcher: Watcher | None = None
    ) -> None:
        super().__init__(store, collection, _Codec(kind), watcher=watcher)

    async def each(self, keys: Sequence[str]) -> AsyncIterator[R]:
        """Those that exist, in any order."""
        for start in range(0, len(keys), _FIRST_BATCH):
            for record in (await self.get_many(keys[start : start + _FIRST_BATCH])).values():
                yield record

    async def scan(
        self,
        tag: str | Sequence[str],
        *,
        order: str | None = None,
        until: float | None = None,
        offset: int = 0,
        descending: bool = False,
        skip_newer: bool = False,
    ) -> AsyncIterator[R]:
        """Reads about `READ_BYTES` at a time. `until` ends an order of times.

        Background work sets `skip_newer`, and leaves a newer version's records to that version.
        """
        stop = None if until is None else time_key(until)
        read = partial(self.store.query, self.collection, tag, order=order, stop=stop, descending=descending)
        after, limit = None, _FIRST_BATCH
        while documents := await read(after=after, offset=0 if after else offset, limit=limit):
            for document in documents:
                try:
                    yield self.codec.decode(document)
                except NewerFormatError:
                    if not skip_newer:
                        raise
            if len(documents) < limit:
                return
            after, limit = documents[-1].cursor, batch_size(max(len(each.body) for each in documents))

    async def save(self, record: R) -> R | None:
        """Write it unless someone else has since it was read. One that was never read must be new."""
        written = await self.put(record.key, record, expected=record.revision)
        return written.record if written else None

    async def change(self, known: R, edit: Callable[[R], R | Coroutine[Any, Any, R]]) -> R | None:
        """`update`, starting from a recent reading."""
        version = known.revision
        return await self.update(known.key, edit, known=Versioned(known, version) if version else None)

    async def replace(self, record: R, *, keep: Sequence[str] = ()) -> None:
        """Write it whether or not it exists. If it does, the fields named in `keep` stay as they are."""

        def over(old: R) -> R:
            return record.but(**{name: getattr(old, name) for name in ("revision", *keep)})

        await self.update(record.key, over, default=record)


def batch_size(largest: int) -> int:
    """How many to read next, given the bytes of the largest in the last batch."""
    return max(1, min(_BATCH, READ_BYTES // max(largest, 1)))

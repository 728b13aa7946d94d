"""How the hub's records are stored and listed."""

import asyncio
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from hashlib import sha256
from operator import attrgetter
from typing import Any, ClassVar, Self, TypeVar

from pydantic import ValidationError

from agentdock_checkpoint import CheckpointError, Content, Cursor, Document, Store, coordination, make_key
from agentdock_checkpoint.coordination import Codec, Watcher, add_format, split_format
from agentdock_contracts import Contract

FORMAT = 1
ALL = "all"
CURSOR = r"^[0-9a-f]{14}\.[0-9a-f]{32}$"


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


class _JsonCodec(Codec[R]):
    def __init__(self, kind: type[R]) -> None:
        self._kind = kind

    def encode(self, record: R) -> Content:
        body = add_format(FORMAT, record.model_dump_json(exclude_defaults=True).encode())
        return Content(body=body, tags=tuple(record.tags()), sort=record.sort(), ttl=record.lifetime)

    def decode(self, document: Document) -> R:
        try:
            return self._kind.model_validate_json(json_of(document))
        except ValidationError:
            raise CheckpointError(f"A record in {document.collection} is damaged.") from None


class Records(coordination.Records[R]):
    """The records of one kind, with lists that span several indexes."""

    def __init__(self, store: Store, kind: type[R], watcher: Watcher | None = None) -> None:
        super().__init__(store, kind.collection, _JsonCodec(kind), watcher=watcher)

    async def now(self) -> datetime:
        """The database's clock, on which all hub processes agree."""
        return datetime.fromtimestamp(await self.store.now(), UTC)

    async def query(
        self, tags: Sequence[str], *, limit: int, after: Cursor | None = None, descending: bool = False
    ) -> list[Document]:
        """The first documents of several indexes taken as one, not yet parsed."""
        queries = [
            self.store.query(self.collection, tag, after=after, limit=limit, descending=descending)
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
        return [self.codec.decode(each) for each in documents[:limit]], following


def cursor_of(document: Document) -> str:
    return f"{document.sort}.{document.key}"


def after(cursor: str | None) -> Cursor | None:
    return Cursor(*cursor.split(".")) if cursor else None


def json_of(document: Document) -> bytes:
    return split_format(document, latest=FORMAT)[1]


def ref_of(*parts: str) -> str:
    """A key that differs whenever its parts do, and that fits in a URL however they are spelled."""
    return sha256(make_key(*parts).encode()).hexdigest()[:32]

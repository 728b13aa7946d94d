"""The data that passes between the store and an adapter.

Everything stored is a document: a small body under a collection and a key, found again by key or by tag.
A document may also have a log of records, which only the holder of its lease can extend.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import quote

MAX_BYTES = 4 * 1024 * 1024
"""The largest body or record that an adapter must take. Larger values are split above the adapter."""

MAX_NAME = 256
"""The longest collection, key, tag or sort key. Each is printable ASCII with no space and no brace."""

MAX_ORDERS = 16
"""The most orders that one document may have."""

MAX_SELECTED_TAGS = 128
"""The most tags that one query may ask for."""


class Cursor(NamedTuple):
    """A place in an index."""

    sort: str
    key: str

    def follows(self, other: "Cursor | None", descending: bool) -> bool:
        """Whether a query in that direction comes here after `other`, where `None` is its start."""
        return other is None or (self < other if descending else self > other)


@dataclass(frozen=True, slots=True, kw_only=True)
class Content:
    """The part of a document that its writer sets."""

    body: bytes = b""
    tags: tuple[str, ...] = ()
    """Each lists the document in one index. A query may ask for several at once."""
    sort: str = ""
    """Orders the document in each of those indexes, byte by byte, with its key breaking ties."""
    orders: Mapping[str, str] = field(default_factory=dict, hash=False)
    """More indexes, each with a sort key of its own. A query names one as its `order`."""
    ttl: float | None = None
    """Seconds until the document and its log expire. It never expires while its lease is live."""

    @property
    def labels(self) -> tuple[str, ...]:
        """Its tags and orders as one list to store. An order is its name, a space and its sort key."""
        if not self.orders:
            return self.tags
        return (*self.tags, *[f"{order} {sort}" for order, sort in self.orders.items()])


@dataclass(frozen=True, slots=True, kw_only=True)
class Document:
    """A document as it was read."""

    collection: str
    key: str
    body: bytes
    sort: str
    """Its sort key. From a query with an `order`, its key in that order."""
    version: str
    """Given by the last write of its content."""
    incarnation: str
    """Fixed when the document is made, so a key that was deleted and used again is told apart."""
    length: int
    """Records in its log."""
    leased: bool
    """Whether a lease is live, by the database's clock."""

    @property
    def cursor(self) -> Cursor:
        """Its place in the query that found it."""
        return Cursor(self.sort, self.key)


@dataclass(frozen=True, slots=True, kw_only=True)
class Lease:
    """The right to extend one document's log. It holds until it is released or someone takes it over."""

    collection: str
    key: str
    token: str
    """Random for each acquisition, so it fences both an earlier holder and an earlier incarnation."""


class Acquisition(NamedTuple):
    """The outcome of asking for a lease."""

    granted: bool
    document: Document
    now: float
    """The database's clock, in seconds since the epoch."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Selection:
    """The documents of a collection that have all of `tags`, and a sort key from `start` up to `stop`."""

    collection: str
    tags: tuple[str, ...]
    """No two are the same. There is at least one, unless `order` is given."""
    order: str | None = None
    """Selects only the documents that have this order, and uses its key in place of their `sort`."""
    start: str | None = None
    stop: str | None = None

    def covers(self, sort: str) -> bool:
        """Whether a sort key is in the range."""
        return (self.start is None or sort >= self.start) and (self.stop is None or sort < self.stop)

    def bounds(self, after: Cursor | None, descending: bool) -> list[tuple[str, Cursor]]:
        """The range and `after` together, as at most one lower bound (`>=` or `>`) and one upper (`<`)."""
        lows = [(">=", Cursor(self.start, ""))] if self.start else []
        highs = [] if self.stop is None else [("<", Cursor(self.stop, ""))]
        if after and descending:
            highs = [min([*highs, ("<", after)])]
        elif after and after >= Cursor(self.start or "", ""):
            lows = [(">", after)]
        return lows + highs

    def arrange(
        self, documents: Iterable[Document], after: Cursor | None, descending: bool
    ) -> list[Document]:
        """Those of `documents` that are in the range and past `after`, in order."""
        kept = [
            each for each in documents if self.covers(each.sort) and each.cursor.follows(after, descending)
        ]
        return sorted(kept, key=lambda document: document.cursor, reverse=descending)


def make_key(*parts: str) -> str:
    """A key or tag that differs whenever its parts do, however they are spelled."""
    key = "/".join([quote(part, safe="", errors="surrogatepass") for part in parts])
    # Quoting never leaves a "#", so a digest can't equal another key.
    return key if len(key) <= 160 else "#" + sha256(key.encode()).hexdigest()


def time_key(seconds: float) -> str:
    """A sort key that orders as the time does, to the microsecond."""
    return f"{round(seconds * 1_000_000):014x}"

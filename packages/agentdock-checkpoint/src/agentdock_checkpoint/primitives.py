"""The contract that each database implements."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from .documents import Acquisition, Content, Cursor, Document, Lease, Selection
from .intersection import PAGE, intersect, select_all
from .watched import Watched


class Primitives(ABC):
    """What an adapter implements: the abstract methods, and any others that its database does better.

    Each is atomic, is durable when it returns, and treats an expired document as absent. An adapter neither
    retries nor checks its arguments: callers go through its `store`, which does both for every database.
    """

    bound_to_loop = True
    """Whether what `connect` opens works only on the event loop that opened it."""

    shares_connections = False
    """Whether its pool or client is the application's, which `connect` can't make again after a fork."""

    keeps_orders = False
    """Whether it stores `Content.orders`. If so, it also overrides `select_page` and `count_selected`.

    Otherwise the store puts a document's orders in front of its body, and a query by one sorts in memory.
    """

    @abstractmethod
    async def connect(self) -> None:
        """Connect, and create or migrate the schema. Many processes may do this at once."""

    @abstractmethod
    async def disconnect(self) -> None:
        """Undo `connect`, leaving open any client that the application supplied."""

    @abstractmethod
    def is_transient(self, error: Exception) -> bool:
        """Whether the same operation may succeed when tried again, as after a lost connection."""

    @abstractmethod
    async def now(self) -> float:
        """The database's clock, in seconds since the epoch."""

    @abstractmethod
    async def get(self, collection: str, keys: Sequence[str]) -> list[Document]:
        """The documents that exist among `keys`, in any order."""

    @abstractmethod
    async def query(
        self, collection: str, tag: str, *, after: Cursor | None, limit: int, descending: bool
    ) -> list[Document]:
        """Documents with `tag` in order of sort key and key, strictly past `after`.

        Fewer than `limit` means that there are no more.
        """

    @abstractmethod
    async def put(
        self, collection: str, key: str, content: Content, *, version: str, expected: str | None
    ) -> bool:
        """Write the content as `version`, only if the current version is `expected` (`None`: if absent).

        A new document's incarnation is `version`. An existing one keeps its incarnation, log and lease.
        """

    @abstractmethod
    async def delete(self, collection: str, key: str, *, expected: str | None, token: str | None) -> bool:
        """Remove a document with its log and lease, and say whether that happened.

        `expected` makes it conditional on the version, and `token` on the lease.
        """

    @abstractmethod
    async def acquire(self, lease: Lease, ttl: float) -> Acquisition:
        """Take the lease for `ttl` seconds, unless it is live under another token.

        An absent document is made empty, with the token as its version and incarnation, and with a `ttl` of
        zero: unless content is written, it goes when its lease does.
        """

    @abstractmethod
    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        """Extend each lease that is still its document's latest, lapsed or not, and return those."""

    @abstractmethod
    async def release(self, lease: Lease) -> None:
        """End the lease, if it is still its document's latest. Its token then fences nothing in."""

    @abstractmethod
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
        """Add one or more records, only if the lease is the latest and the log's length is `position`.

        In the same atomic step, write `content` as `version` if it is given, and release the lease if asked.
        """

    @abstractmethod
    async def read(self, document: Document, start: int, stop: int) -> list[bytes]:
        """Records `start` up to `stop` of that incarnation, where `stop` is at most a length that was seen.

        Fewer come back only if the document is gone.
        """

    @abstractmethod
    def purge(self) -> AsyncIterator[None]:
        """Reclaim the space of expired documents, yielding after each batch to show that it isn't stuck."""

    async def select_page(
        self, selection: Selection, *, after: Cursor | None, offset: int, limit: int, descending: bool
    ) -> list[Document]:
        """Like `query`, for the documents of `selection`, without the first `offset` of them.

        Each one's `sort` is its key in the selection's order.
        """
        if selection.order is not None:
            return selection.arrange(await select_all(self, selection), after, descending)[offset:][:limit]
        page: list[Document] = []
        async for document in intersect(self, selection, after, descending):
            if (offset := offset - 1) < 0:
                page.append(document)
            if len(page) == limit:
                break
        return page

    async def count_selected(self, selection: Selection) -> int:
        """The number of documents in `selection`."""
        return len(await select_all(self, selection))

    async def replace_index(self, document: Document, content: Content) -> bool:
        """Give the document the tags, sort key and orders of `content`, only if its version is unchanged.

        All else stays. `content` has the document's body, so the default writes it, which restarts its `ttl`.
        """
        version = document.version
        return await self.put(document.collection, document.key, content, version=version, expected=version)

    async def list_keys(
        self, collection: str, *, after: str | None, listed_under: Sequence[str]
    ) -> AsyncIterator[list[str]]:
        """The collection's keys past `after`, in order. A batch may be empty or name expired documents.

        The default finds only the documents that have one of the tags in `listed_under`.
        """
        keys: set[str] = set()
        for tag in listed_under:
            place = None
            while page := await self.query(collection, tag, after=place, limit=PAGE, descending=False):
                keys.update(document.key for document in page)
                place = page[-1].cursor
                yield []
        yield sorted(key for key in keys if after is None or key > after)

    def connect_separately(self) -> AbstractAsyncContextManager["Primitives | None"]:
        """The same database on a new connection of the running loop, for `renew` and `now`.

        Another thread calls this to keep leases while the adapter's own loop is blocked or its pool is busy.
        The default gives the adapter itself if it isn't `bound_to_loop`, and otherwise `None`.
        """
        return nullcontext(None if self.bound_to_loop else self)

    async def listen_for_changes(self, watched: Watched) -> None:  # noqa: B027
        """Until cancelled, call `watched.wake` for other processes' puts, appends, deletions and releases.

        `watched.updates` says what to listen for. A wake is a hint, so one may be missed or needless.
        Return if the database can't tell, as the default does: watchers then find changes by polling.
        """

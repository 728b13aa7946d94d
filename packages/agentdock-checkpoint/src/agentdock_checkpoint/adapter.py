"""The contract that each database implements."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Self

from .documents import Acquisition, Content, Cursor, Document, Lease
from .store import Store

if TYPE_CHECKING:
    from .saver import CheckpointSaver


class CheckpointAdapter(ABC):
    """The primitives that everything stored is built on.

    Each is atomic, is durable when it returns, and treats an expired document as absent. An adapter neither
    retries nor checks its arguments: callers go through `store`, which does both for every database.
    """

    bound_to_loop = True
    """Whether what `connect` opens works only on the event loop that opened it."""

    def __init__(
        self, *, ttl: float | timedelta | None = None, outage_timeout: float | timedelta = 30
    ) -> None:
        self.session_ttl = None if ttl is None else _seconds("ttl", ttl)
        """Seconds after which an idle session expires."""
        self.store = Store(self, outage_timeout=_seconds("outage_timeout", outage_timeout))

    @cached_property
    def saver(self) -> "CheckpointSaver":
        """A checkpointer for any LangGraph graph. It needs the extra `agentdock-checkpoint[langgraph]`."""
        from .saver import CheckpointSaver

        return CheckpointSaver(self.store)

    async def initialize(self) -> None:
        """Connect and prepare the schema now, not at first use."""
        await self.store.open()

    async def close(self) -> None:
        """Close the connections that this adapter opened."""
        await self.store.close()

    async def __aenter__(self) -> Self:
        await self.initialize()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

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


def _seconds(name: str, duration: float | timedelta) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(seconds, int | float) or not 0 < seconds < float("inf"):
        raise ValueError(f"{name} must be a positive number of seconds or a timedelta, not {duration!r}.")
    return seconds

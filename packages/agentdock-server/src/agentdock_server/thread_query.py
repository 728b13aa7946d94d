"""Which threads a search or a count is about, and how much of that the database can answer."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from uuid import UUID

from .auth import Filter
from .encoding import Json
from .owned import ALL, search_tags, tags_suffice
from .search import contains
from .threads import Thread, Threads, status_tag


@dataclass(frozen=True, slots=True, kw_only=True)
class ThreadQuery:
    """A request, as the auth handler left it."""

    allowed: Filter
    asks_read: bool
    """Whether a `read` handler must be asked about each thread."""
    metadata: Json
    values: Json
    status: str | None
    ids: Sequence[UUID] | None

    @property
    def tags(self) -> list[str]:
        tags = search_tags(self.allowed, self.metadata)
        return [*(tag for tag in tags if tag != ALL), status_tag(self.status)] if self.status else tags

    def allows(self, thread: Thread) -> bool:
        """All but `values` and the `read` handler, which take more than the record."""
        return (
            not thread.deleted
            and self.allowed.allows(thread)
            and contains(thread.metadata, self.metadata)
            and self.status in (None, thread.status)
        )

    def read(self, threads: Threads) -> AsyncIterator[Thread]:
        """Every thread that may match."""
        return threads.scan(self.tags) if self.ids is None else threads.each([*{*map(str, self.ids)}])

    async def count(self, threads: Threads) -> int | None:
        """`None` if it takes reading each thread."""
        if (
            self.asks_read
            or self.values
            or self.ids is not None
            or not tags_suffice(self.allowed, self.metadata)
        ):
            return None
        return await threads.store.count(threads.collection, self.tags)

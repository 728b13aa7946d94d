"""Items on the storage contract."""

import asyncio
import heapq
import math
from collections.abc import AsyncIterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal

from pydantic import Field
from pydantic_core import to_jsonable_python

from agentdock_checkpoint import CheckpointAdapter, make_key, time_key

from ..encoding import Json, now
from ..errors import ApiError
from ..records import Dated, Records
from ..search import Page, Paging, SortedPage
from ..settings import MAX_TTL
from .matching import begins_with, compile_filter
from .vectors import SemanticIndex, best_score, pack, unit

MAX_LABELS = 32
_REFRESHED_AT_ONCE = 16


class Item(Dated, frozen=True):
    """A value under a namespace and a name."""

    namespace: tuple[str, ...]
    name: str
    value: Json
    minutes: float | None = None
    vectors: list[str] = Field(default_factory=list)
    score: float | None = Field(default=None, exclude=True)

    @property
    def key(self) -> str:
        return make_key(*self.namespace, self.name)

    @property
    def tags(self) -> Sequence[str]:
        return [_under(self.namespace[:depth]) for depth in range(len(self.namespace) + 1)]

    @property
    def sort(self) -> str:
        return time_key(self.updated_at.timestamp())

    @property
    def lifetime(self) -> float | None:
        return self.minutes and self.minutes * 60


class ItemStore:
    """Long-term memory in any of Agentdock's databases. It is the server's default store.

    `default_ttl` is in minutes, as every TTL of the protocol is. `index` turns on semantic search.
    """

    def __init__(
        self,
        checkpoint: CheckpointAdapter,
        *,
        index: SemanticIndex | None = None,
        default_ttl: float | None = None,
        refresh_on_read: bool = True,
    ) -> None:
        _check_ttl(default_ttl)
        self.index = index
        self.default_ttl = default_ttl
        self.refresh_on_read = refresh_on_read
        self._items = Records(checkpoint.store, "server_items", Item)

    async def put(
        self,
        namespace: Sequence[str],
        name: str,
        value: Mapping[str, Any],
        *,
        index: Sequence[str] | Literal[False] | None,
        ttl: float | None,
    ) -> None:
        """Write an item. With no `ttl` it never expires."""
        _check_ttl(ttl)
        if len(namespace) > MAX_LABELS:
            raise ApiError(422, f"namespace: It has {len(namespace)} labels; the limit is {MAX_LABELS}.")
        plain = to_jsonable_python(dict(value), inf_nan_mode="null")
        vectors = await self.index.embed_item(plain, index) if self.index and index is not False else ()
        item = Item(
            namespace=tuple(namespace),
            name=name,
            value=plain,
            created_at=(time := now()),
            updated_at=time,
            minutes=ttl,
            vectors=[pack(vector) for vector in vectors],
        )
        await self._items.replace(item, keep=["created_at"])

    async def get(self, namespace: Sequence[str], name: str, *, refresh: bool) -> Item | None:
        """Read an item. `refresh` starts its TTL again."""
        item = await self._items.get(make_key(*namespace, name))
        if item and refresh:
            await self._refresh([item])
        return item

    async def delete(self, namespace: Sequence[str], name: str) -> None:
        """Remove an item, if it exists."""
        await self._items.delete(make_key(*namespace, name))

    async def search(
        self,
        prefix: Sequence[str],
        *,
        filter: Json | None,
        query: str | None,
        limit: int,
        offset: int,
        refresh: bool,
    ) -> AsyncIterator[Item]:
        """Items under the prefix: the nearest to `query` first if there is an index, or else the newest."""
        test = compile_filter(to_jsonable_python(filter or {}))
        target = unit(await self.index.embed_query(query)) if self.index and query else None

        def scored(item: Item) -> Item:
            return item.but(score=best_score(target, item.vectors)) if target else item

        matches = (
            item async for item in self._items.scan(_under(prefix), descending=True) if test(item.value)
        )
        paging = Paging.model_construct(limit=limit, offset=offset)
        found = Page(matches, paging)
        if target:
            found = SortedPage(matches, paging, self._items, key=lambda item: _rank(scored(item)))
        stale: list[Item] = []
        async for item in found:
            yield scored(item)
            if refresh and item.minutes:
                stale.append(item)
            if len(stale) == _REFRESHED_AT_ONCE:
                await self._refresh(stale)
                stale = []
        await self._refresh(stale)

    async def namespaces(
        self, *, prefix: Sequence[str], suffix: Sequence[str], max_depth: int | None, limit: int, offset: int
    ) -> list[tuple[str, ...]]:
        """The namespaces that have items, in order. `*` in the prefix or suffix stands for any label."""
        fixed = list(takewhile(lambda label: label != "*", prefix))
        found: set[tuple[str, ...]] = set()
        async for item in self._items.scan(_under(fixed)):
            if begins_with(item.namespace, prefix) and begins_with(item.namespace[::-1], suffix[::-1]):
                found.add(item.namespace[:max_depth])
            if len(found) > 2 * (offset + limit):
                found = set(heapq.nsmallest(offset + limit, found))
        return sorted(found)[offset : offset + limit]

    async def _refresh(self, items: Sequence[Item]) -> None:
        # If another write came between, that one has set the time to live.
        await asyncio.gather(*(self._items.save(item) for item in items if item.minutes))


def _under(prefix: Sequence[str]) -> str:
    return make_key("under", *prefix)


def _rank(item: Item) -> float:
    return -math.inf if item.score is None else item.score


def _check_ttl(minutes: float | None) -> None:
    if minutes is not None and not 0 < minutes <= MAX_TTL:
        raise ValueError(f"A TTL is a number of minutes above 0 and up to {MAX_TTL:,}, not {minutes!r}.")

"""Filtering, sorting and paging for the search routes."""

import heapq
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Collection
from datetime import datetime
from functools import partial
from operator import itemgetter
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, Field
from starlette.responses import Response

from .bodies import Body
from .encoding import Json
from .pages import DEFAULT_LIMIT, json_list, listed
from .records import READ_BYTES, Dated, Records

_T = TypeVar("_T")
_D = TypeVar("_D", bound=Dated)

_MAX_WANTED = 100


def _is_small(wanted: Json) -> Json:
    values = list(wanted.values())
    for value in values:
        if len(values) > _MAX_WANTED:
            raise ValueError(f"A search may name at most {_MAX_WANTED} values")
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
    return wanted


Wanted = Annotated[Json, AfterValidator(_is_small)]
"""What to look for. Each of its values may be compared with each of a record's, so it is kept small."""


class Paging(Body, frozen=True):
    """Which part of a list is wanted."""

    limit: int = Field(default=DEFAULT_LIMIT, ge=1, le=1000)
    offset: int = Field(default=0, ge=0, le=1_000_000)


class Sorting(Paging, frozen=True):
    """The same, for a list that can be sorted."""

    sort_order: Literal["asc", "desc"] = "desc"


class Page(Generic[_T]):
    """Part of a list. It is read as it is iterated, and has its `headers` after that."""

    def __init__(self, matches: AsyncIterator[_T], paging: Paging, *, total: int | None = None) -> None:
        """The matches are in order already, and only as many are read as the page needs.

        If their `total` is known, they begin at the page's offset.
        """
        self._total = total
        self.headers: dict[str, str] = {}
        self._matches = matches
        self._paging = paging

    async def __aiter__(self) -> AsyncIterator[_T]:
        stop, total = self._paging.offset + self._paging.limit, 0
        if self._total is not None:
            self.headers["X-Pagination-Total"], total = str(self._total), self._paging.offset
        async for match in self._matches:
            total += 1
            if total > stop:
                self.headers["X-Pagination-Next"] = str(stop)
                return
            if total > self._paging.offset:
                yield match
        self.headers.setdefault("X-Pagination-Total", str(total))

    async def response(
        self, show: Callable[[_T], Json | Awaitable[Json]], select: Collection[str] = ()
    ) -> Response:
        async def shown(matches: AsyncIterable[_T]) -> AsyncIterator[Json]:
            async for match in matches:
                whole = show(match)
                whole = whole if isinstance(whole, dict) else await whole
                yield {name: whole.get(name) for name in select} if select else whole

        limit = self._paging.limit
        # A small page may be sent before it has all been shown, and the headers go first.
        matches = listed([match async for match in self]) if limit <= DEFAULT_LIMIT else self
        return await json_list(shown(matches), limit=limit, headers=self.headers)


class SortedPage(Page[_D]):
    """The same, for matches that come in another order. Past `READ_BYTES` it reads them a second time."""

    def __init__(
        self,
        matches: AsyncIterator[_D],
        paging: Paging,
        records: Records[_D],
        *,
        key: Callable[[_D], Any],
        descending: bool = True,
    ) -> None:
        super().__init__(matches, paging)
        self._records = records
        self._key = key
        self._best = partial(heapq.nlargest if descending else heapq.nsmallest, key=itemgetter(0))

    async def __aiter__(self) -> AsyncIterator[_D]:
        stop, total, size = self._paging.offset + self._paging.limit, 0, 0
        kept: list[tuple[Any, str, datetime, _D | None]] = []
        async for match in self._matches:
            total, size = total + 1, size + match.size
            kept.append(
                (self._key(match), match.key, match.created_at, match if size <= READ_BYTES else None)
            )
            if len(kept) > 2 * stop + 100:
                kept = self._best(stop, kept)
                size = sum(each.size for *_, each in kept if each)
        self.headers["X-Pagination-Total"] = str(total)
        if total > stop:
            self.headers["X-Pagination-Next"] = str(stop)
        for _, key, created_at, at_hand in self._best(stop, kept)[self._paging.offset :]:
            # The key may have been deleted and used again meanwhile, by someone else.
            if (found := at_hand or await self._records.get(key)) and found.created_at == created_at:
                yield found


def contains(value: Any, wanted: Any) -> bool:
    """Whether `value` has all that `wanted` has, at any depth."""
    if isinstance(wanted, dict):
        return isinstance(value, dict) and all(k in value and contains(value[k], wanted[k]) for k in wanted)
    if isinstance(wanted, list):
        return isinstance(value, list) and all(any(contains(has, each) for has in value) for each in wanted)
    return equal(value, wanted)


def equal(value: Any, wanted: Any) -> bool:
    """As in JSON, where true is not 1."""
    return bool(value == wanted) and isinstance(value, bool) == isinstance(wanted, bool)

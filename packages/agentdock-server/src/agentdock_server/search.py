"""Filtering, sorting and paging for the search routes."""

import heapq
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import AfterValidator, Field
from starlette.responses import Response

from .bodies import Body
from .calls import json_response
from .encoding import Json

_T = TypeVar("_T")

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

    limit: int = Field(default=10, ge=1, le=1000)
    offset: int = Field(default=0, ge=0, le=1_000_000)


class Sorting(Paging, frozen=True):
    """The same, for a list that can be sorted."""

    sort_order: Literal["asc", "desc"] = "desc"


class Page(NamedTuple):
    """Part of a list."""

    items: list[Any]
    headers: dict[str, str]

    def response(self, shown: Sequence[Json], select: Collection[str] = ()) -> Response:
        if select:
            names = dict.fromkeys(select)
            shown = [{name: each.get(name) for name in names} for each in shown]
        return json_response(shown, headers=self.headers)


async def page(
    matches: AsyncIterator[_T],
    paging: Paging,
    *,
    key: Callable[[_T], Any] | None = None,
    descending: bool = True,
) -> Page:
    """With no `key` the matches are in order already, and only as many are read as the page needs."""
    stop, total = paging.offset + paging.limit, 0
    best = heapq.nlargest if descending else heapq.nsmallest
    kept: list[_T] = []
    async for match in matches:
        total += 1
        if key is None and total > stop:
            return Page(kept, {"X-Pagination-Next": str(stop)})
        if key or total > paging.offset:
            kept.append(match)
        if key and len(kept) > 2 * stop + 100:
            kept = best(stop, kept, key=key)
    headers = {"X-Pagination-Total": str(total), **({"X-Pagination-Next": str(stop)} if total > stop else {})}
    return Page(best(stop, kept, key=key)[paging.offset :] if key else kept, headers)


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

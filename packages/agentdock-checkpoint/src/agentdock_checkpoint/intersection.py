"""Selections answered with queries of one tag, for an adapter that has no other kind."""

from collections import deque
from collections.abc import AsyncIterator
from functools import partial
from typing import Protocol

from .documents import MAX_NAME, Cursor, Document, Selection
from .orders import in_order, order_tag

PAGE = 200


class _Queryable(Protocol):
    async def query(
        self, collection: str, tag: str, *, after: Cursor | None, limit: int, descending: bool
    ) -> list[Document]: ...


async def select_all(adapter: _Queryable, selection: Selection) -> list[Document]:
    if (order := selection.order) is None:
        return [document async for document in intersect(adapter, selection, None, False)]
    having = Selection(collection=selection.collection, tags=(*selection.tags, order_tag(order)))
    found = [in_order(document, order) for document in await select_all(adapter, having)]
    return selection.arrange(found, None, False)


async def intersect(
    adapter: _Queryable, selection: Selection, after: Cursor | None, descending: bool
) -> AsyncIterator[Document]:
    """Walk the tags' indexes, which share one order, side by side. Each skips to the one that is ahead."""
    indexes = [_Index(adapter, selection.collection, tag, descending) for tag in selection.tags]
    edge = selection.stop if descending else selection.start
    target, inclusive = None if edge is None else Cursor(edge, ""), not descending
    if after is not None and (target is None or (after <= target if descending else after >= target)):
        target, inclusive = after, False
    agreeing: list[Document] = []
    seen: set[str] = set()
    while True:
        for index in indexes:
            document = await index.seek(target, inclusive)
            if document is None or not selection.covers(document.sort):
                return
            agreeing = [*agreeing, document] if document.cursor == target else [document]
            target, inclusive = document.cursor, True
            if len(agreeing) < len(indexes):
                continue
            if len({each.version for each in agreeing}) > 1:
                # It changed between two reads, so it may never have had all the tags at once.
                for each in indexes:
                    each.forget()
            else:
                inclusive = False
                if document.key not in seen:
                    seen.add(document.key)
                    yield document
            agreeing = []


class _Index:
    """One tag's documents, read a page at a time."""

    def __init__(self, adapter: _Queryable, collection: str, tag: str, descending: bool) -> None:
        self._query = partial(adapter.query, collection, tag, limit=PAGE, descending=descending)
        self._descending = descending
        self._page: deque[Document] = deque()
        self._last: Cursor | None = None
        self._more = True

    def forget(self) -> None:
        self._page, self._last, self._more = deque(), None, True

    async def seek(self, target: Cursor | None, inclusive: bool) -> Document | None:
        """The first document past `target`, or at it if `inclusive`."""
        while True:
            while self._page:
                place = self._page[0].cursor
                if place.follows(target, self._descending) or (inclusive and place == target):
                    return self._page[0]
                self._page.popleft()
            if not self._more:
                return None
            after = _just_before(target, self._descending) if target and inclusive else target
            if self._last and self._last.follows(after, self._descending):
                after = self._last
            page = await self._query(after=after)
            self._page, self._more = deque(page), len(page) == PAGE
            self._last = page[-1].cursor if page else None


def _just_before(place: Cursor, descending: bool) -> Cursor | None:
    """A cursor from which a query reaches `place` itself, after few other documents."""
    sort, key = place
    if descending:
        return Cursor(sort, key + "!") if len(key) < MAX_NAME else None
    if key:
        return Cursor(sort, _lower(key))
    return Cursor(_lower(sort), "") if sort else None


def _lower(name: str) -> str:
    """A valid name that sorts a little before this one."""
    last = {"!": "", "|": "z", "~": "|"}.get(name[-1], chr(ord(name[-1]) - 1))
    return name[:-1] + last

"""The indexes of tags and orders.

An index is a sorted set in a cluster slot of its own, so its entries can't be written with their document.
A writer leaves an intent beside the document, adds entries that carry its random stamp, and commits only if
the intent is still there. An entry is removed only once its stamp is neither the document's nor an intent's,
and so can never become valid. A writer that was frozen commits with all its entries, or starts again.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

from redis import exceptions
from redis.asyncio import RedisCluster

from agentdock_checkpoint import Content, Cursor, Document, Selection

from . import scripts
from .keys import Keys, to_document
from .server import TRANSIENT, Server

_BATCH = 500
_ORDER = "\t"
"""Follows the name of an order, in the name of its index and in a document's list of labels."""


def stored_labels(content: Content) -> str:
    """A document's tags and orders, as its hash keeps them."""
    return "".join([f"{label.replace(' ', _ORDER)} " for label in sorted(set(content.labels))])


class Indexes:
    """An entry may be of an expired document or an abandoned write, so a reader asks each document."""

    def __init__(self, server: Server, keys: Keys) -> None:
        self._server, self._keys = server, keys
        self._sharded = isinstance(server.client, RedisCluster)

    async def add(self, collection: str, key: str, labels: str, sort: str, stamp: str) -> None:
        entries = self._entries_of(collection, key, labels, sort, stamp)
        await self._server.send_all([("ZADD", index, 0, entry) for index, entry in entries])

    async def remove(self, collection: str, key: str, old: Sequence[bytes]) -> None:
        """Remove the entries that a write has replaced. If this fails, a reader or `purge` does it."""
        if old:
            entries = self._entries_of(collection, key, *map(bytes.decode, old))
            with suppress(*TRANSIENT):
                await self._server.send_all([("ZREM", *each) for each in entries])

    async def purge(self) -> AsyncIterator[None]:
        async for index in self._server.scan(self._keys.index("*", "*")):
            async for entries in self._walk(index, []):
                await self._check(scripts.IS_STALE, index, index.split(" ")[1], entries)
                yield

    async def count(self, selection: Selection) -> int:
        return len(await self._places(selection, (await self._shortest(selection))[0]))

    async def select(
        self, selection: Selection, after: Cursor | None, offset: int, limit: int, descending: bool
    ) -> list[Document]:
        if not (offset or selection.tags):
            return await self.page(selection, f"{selection.order}{_ORDER}", after, limit, descending)
        name, size = await self._shortest(selection)
        ordered = name if selection.order is None else selection.order + _ORDER
        if not offset and (name == ordered or size > _BATCH):
            return await self.page(selection, ordered, after, limit, descending)
        # Finding every place first spares reading the bodies before an offset, or the order of a rare tag.
        places = sorted(await self._places(selection, name), reverse=descending)
        keys = [place.key for place in places if place.follows(after, descending)][offset:]
        found: list[Document] = []
        while batch := keys[: limit - len(found)]:
            del keys[: len(batch)]
            reads = [self._keys.script(scripts.GET, selection.collection, key) for key in batch]
            for key, view in zip(batch, await self._server.send_all(reads), strict=True):
                found += selection.arrange(filter(None, [_selected(selection, key, view)]), after, descending)
        return selection.arrange(found, None, descending)

    async def page(
        self, selection: Selection, name: str, after: Cursor | None, limit: int, descending: bool
    ) -> list[Document]:
        index = self._keys.index(selection.collection, name)
        found: dict[str, Document] = {}
        reached, size, sifting = after, limit, False
        while True:
            entries = await self._entries(index, selection.bounds(reached, descending), size, descending)
            likely = await self._matching(selection, entries) if sifting else entries
            for key, view in await self._check(scripts.CHECK_ENTRY, index, selection.collection, likely):
                # A document counts as it is now, even if it has moved since its entry was read.
                document = _selected(selection, key, view)
                if document and document.cursor.follows(after, descending):
                    found.setdefault(key, document)
            page = selection.arrange(found.values(), None, descending)[:limit]
            if len(entries) < size:
                return page
            # Where other tags leave few entries, reading the body of each would take most of the time.
            sifting = any(tag != name for tag in selection.tags)
            reached, size = _place(entries[-1]), max(size, min(size * 4, _BATCH) if sifting else 100)
            if len(page) == limit and not page[-1].cursor.follows(reached, descending):
                return page

    async def _matching(self, selection: Selection, entries: Sequence[str]) -> list[str]:
        sorts = await self._sort_keys(selection, [_place(entry).key for entry in entries]) if entries else []
        return [entry for entry, sort in zip(entries, sorts, strict=True) if sort is not None]

    async def _shortest(self, selection: Selection) -> tuple[str, int]:
        """The name and length of the shortest index that lists the whole selection."""
        names = [*selection.tags, *([] if selection.order is None else [selection.order + _ORDER])]
        sizes = await self._server.send_all(
            [("ZCARD", self._keys.index(selection.collection, name)) for name in names]
        )
        return min(zip(names, sizes, strict=True), key=lambda pair: pair[1])

    async def _places(self, selection: Selection, name: str) -> list[Cursor]:
        """The place of each selected document, from an index that lists them all."""
        bounds = selection.bounds(None, False) if name.endswith(_ORDER) or selection.order is None else []
        sorts: dict[str, str | None] = {}
        async for entries in self._walk(self._keys.index(selection.collection, name), bounds):
            keys = [entry.split(" ")[1] for entry in entries]
            sorts.update(zip(keys, await self._sort_keys(selection, keys), strict=True))
        return [Cursor(sort, key) for key, sort in sorts.items() if sort is not None]

    async def _sort_keys(self, selection: Selection, keys: Sequence[str]) -> list[str | None]:
        """Each document's sort key in the selection, or `None` if it isn't selected."""
        hashes = [self._keys.hash(selection.collection, key) for key in keys]
        if not self._sharded:
            order = "" if selection.order is None else f" {selection.order}{_ORDER}"
            tags = [f" {tag} " for tag in selection.tags]
            try:
                reply = await self._server.send(("EVAL", scripts.SORT_KEYS, len(keys), *hashes, order, *tags))
            except exceptions.ClusterCrossSlotError:
                # A proxy can make a sharded database look like one server.
                self._sharded = True
            else:
                sorts = reply.decode().split(" ")
                return [sort if sort != "{" and selection.covers(sort) else None for sort in sorts]
        replies = await self._server.send_all([("HMGET", name, "tags", "sort") for name in hashes])
        return [None if labels is None else _sort_in(selection, labels, sort) for labels, sort in replies]

    async def _walk(self, index: str, bounds: list[tuple[str, Cursor]]) -> AsyncIterator[list[str]]:
        while entries := await self._entries(index, bounds, _BATCH, False):
            yield entries
            if len(entries) < _BATCH:
                return
            bounds = [(">", _place(entries[-1])), *[bound for bound in bounds if bound[0] == "<"]]

    def _entries_of(
        self, collection: str, key: str, labels: str, sort: str, stamp: str
    ) -> list[tuple[str, str]]:
        """Each index that lists the document, with its entry there."""
        return [
            (self._keys.index(collection, name), f"{own} {key} {stamp}")
            for name, own in _sorts(labels, sort).items()
        ]

    async def _entries(
        self, index: str, bounds: list[tuple[str, Cursor]], count: int, descending: bool
    ) -> list[str]:
        # An entry is "sort key stamp". A space sorts just before "!", the lowest character of a name.
        low, high = "-", "+"
        for sign, (sort, key) in bounds:
            if sign == "<":
                high = f"({sort} {key} "
            else:
                low = f"[{sort} {key}{'!' if sign == '>' else ''}"
        command = ("ZREVRANGEBYLEX", index, high, low) if descending else ("ZRANGEBYLEX", index, low, high)
        return [entry.decode() for entry in await self._server.send((*command, "LIMIT", 0, count))]

    async def _check(
        self, script: str, index: str, collection: str, entries: Sequence[str]
    ) -> list[tuple[str, Any]]:
        """Remove the stale among `entries`, and return each one's key with what the script read."""
        names = [entry.split(" ")[1:] for entry in entries]
        replies = await self._server.send_all(
            [self._keys.script(script, collection, key, stamp, stamp=stamp) for key, stamp in names]
        )
        if stale := [entry for entry, reply in zip(entries, replies, strict=True) if reply[0]]:
            await self._server.send(("ZREM", index, *stale))
        return [(key, reply[-1]) for (key, _), reply in zip(names, replies, strict=True)]


def _sorts(labels: str, sort: str) -> dict[str, str]:
    """A document's sort key in each index that lists it, from its stored `tags` and `sort`."""
    parts = [label.partition(_ORDER) for label in labels.split(" ")[:-1]]
    return {name + mark: own if mark else sort for name, mark, own in parts}


def _sort_in(selection: Selection, labels: bytes, sort: bytes) -> str | None:
    """A document's sort key in the selection, if it is selected."""
    sorts = _sorts(labels.decode(), sort.decode())
    key = sort.decode() if selection.order is None else sorts.get(selection.order + _ORDER)
    if key is None or not selection.covers(key) or any(tag not in sorts for tag in selection.tags):
        return None
    return key


def _selected(selection: Selection, key: str, view: Sequence[Any]) -> Document | None:
    if not view or (sort := _sort_in(selection, view[-1], view[1])) is None:
        return None
    return to_document(selection.collection, key, [view[0], sort.encode(), *view[2:]])


def _place(entry: str) -> Cursor:
    return Cursor(*entry.split(" ")[:2])

"""The storage contract on Redis, with core commands and Lua.

An index is a sorted set in a cluster slot of its own, so its entries can't be written with their document.
A writer leaves an intent beside the document, adds entries that carry its random stamp, and commits only if
the intent is still there. An entry is removed only once its stamp is neither the document's nor an intent's,
and so can never become valid. A writer that was frozen commits with all its entries, or starts again.
"""

import math
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from secrets import token_urlsafe
from typing import Any

from redis import exceptions
from redis.asyncio import Redis, RedisCluster

from agentdock_checkpoint import (
    Acquisition,
    CheckpointAdapter,
    Content,
    Cursor,
    Document,
    Lease,
    Selection,
    Watched,
    check_schema_version,
    take_url_flag,
    take_url_option,
)

from . import scripts, subscriptions
from .server import TRANSIENT, Command, Server

_SCHEMA_VERSION = 2
_SCHEMES = ("redis", "rediss", "redis+cluster", "rediss+cluster")
_BATCH = 500
_ORDER = "\t"
"""Follows the name of an order, in the name of its index and in a document's list of labels."""


class RedisCheckpoint(CheckpointAdapter):
    """Storage under one key prefix of Redis, Redis Cluster or Valkey.

    Give either a `url` or an asyncio `client`, which stays open. With a `ttl`, a session expires once it
    has been idle for that long. A server that can lose or evict data is refused unless `durable` is false.
    `prefix` and `durable` may also be options of the URL.
    """

    keeps_orders = True

    def __init__(
        self,
        url: str | None = None,
        *,
        ttl: float | timedelta | None = None,
        client: Redis | RedisCluster | None = None,
        prefix: str | None = None,
        durable: bool | None = None,
        outage_timeout: float | timedelta = 30,
    ) -> None:
        super().__init__(ttl=ttl, outage_timeout=outage_timeout)
        if (url is None) == (client is None):
            raise ValueError("RedisCheckpoint takes either a url or a client.")
        if not isinstance(client, Redis | RedisCluster | None):
            raise ValueError("client must be a Redis or a RedisCluster from redis.asyncio.")
        in_url, durable_in_url = None, None
        if url is not None:
            url, in_url = take_url_option(url, "prefix", schemes=_SCHEMES)
            url, durable_in_url = take_url_flag(url, "durable", schemes=_SCHEMES)
        self.prefix = next(name for name in (prefix, in_url, "agentdock") if name is not None)
        if not re.fullmatch(r"[A-Za-z0-9_.:-]+", self.prefix):
            raise ValueError(f"prefix must be letters, digits and any of _ . : -, not {self.prefix!r}.")
        self._durable = next(flag for flag in (durable, durable_in_url, True) if flag is not None)
        self._source: Any = client if url is None else url

    async def connect(self) -> None:
        self._server = Server(self._source, durable=self._durable)
        try:
            await self._server.check()
            found = await self._server.send(
                ("EVAL", scripts.MIGRATE, 1, f"{self.prefix}:schema", _SCHEMA_VERSION)
            )
            check_schema_version(found, supported=_SCHEMA_VERSION)
        except BaseException:
            await self.disconnect()
            raise

    async def disconnect(self) -> None:
        if isinstance(self._source, str):
            await self._server.client.aclose()

    def is_transient(self, error: Exception) -> bool:
        if any(isinstance(cause, exceptions.AuthenticationError) for cause in (error, error.__cause__)):
            return False
        return isinstance(error, TRANSIENT) or str(error).startswith(("BUSY ", "NOREPLICAS "))

    async def now(self) -> float:
        return float(await self._server.send(("EVAL", scripts.NOW, 1, f"{self.prefix}:schema")) / 1000)

    async def get(self, collection: str, keys: Sequence[str]) -> list[Document]:
        views = await self._server.send_all([self._script(scripts.GET, collection, key) for key in keys])
        return [_document(collection, key, view) for key, view in zip(keys, views, strict=True) if view]

    async def query(
        self, collection: str, tag: str, *, after: Cursor | None, limit: int, descending: bool
    ) -> list[Document]:
        selection = Selection(collection=collection, tags=(tag,))
        return await self._page(selection, tag, after, limit, descending)

    async def select_page(
        self, selection: Selection, *, after: Cursor | None, offset: int, limit: int, descending: bool
    ) -> list[Document]:
        name, size = await self._shortest(selection)
        if selection.order is None or name.endswith(_ORDER) or size > _BATCH:
            name = name if selection.order is None else selection.order + _ORDER
            return (await self._page(selection, name, after, offset + limit, descending))[offset:]
        # Reading the few documents that have this tag beats walking the whole order.
        keys = await self._keys_in(selection, name)
        views = await self._server.send_all(
            [self._script(scripts.GET, selection.collection, key) for key in keys]
        )
        found = [_selected(selection, key, view) for key, view in zip(keys, views, strict=True)]
        return selection.arrange(filter(None, found), after, descending)[offset:][:limit]

    async def count_selected(self, selection: Selection) -> int:
        """An index may have entries of expired documents and abandoned writes, so each document is asked."""
        keys = await self._keys_in(selection, (await self._shortest(selection))[0])
        count = 0
        for start in range(0, len(keys), _BATCH):
            names = [self._hash(selection.collection, key) for key in keys[start : start + _BATCH]]
            rows = await self._server.send_all([("HMGET", name, "tags", "sort") for name in names])
            count += sum(
                labels is not None and _sort_in(selection, labels, sort) is not None for labels, sort in rows
            )
        return count

    async def put(
        self, collection: str, key: str, content: Content, *, version: str, expected: str | None
    ) -> bool:
        condition = () if expected is None else (expected,)
        return await self._write(scripts.PUT, collection, key, content, version, *condition)

    async def delete(self, collection: str, key: str, *, expected: str | None, token: str | None) -> bool:
        fields = {"version": expected, "token": token}
        conditions = [word for pair in fields.items() if pair[1] is not None for word in pair]
        old = await self._server.send(self._script(scripts.DELETE, collection, key, *conditions))
        await self._unindex(collection, key, old)
        return bool(old)

    async def acquire(self, lease: Lease, ttl: float) -> Acquisition:
        granted, now, view = await self._server.send(
            self._with_lease(scripts.ACQUIRE, lease, _milliseconds(ttl))
        )
        return Acquisition(bool(granted), _document(lease.collection, lease.key, view), now / 1000)

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        commands = [self._with_lease(scripts.RENEW, lease, _milliseconds(ttl)) for lease in leases]
        return [
            lease for lease, held in zip(leases, await self._server.send_all(commands), strict=True) if held
        ]

    async def release(self, lease: Lease) -> None:
        await self._server.send(self._with_lease(scripts.RELEASE, lease))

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
        values = (lease.token, position, int(release), *records)
        return await self._write(
            scripts.APPEND,
            lease.collection,
            lease.key,
            content or Content(),
            version if content else "",
            *values,
        )

    async def read(self, document: Document, start: int, stop: int) -> list[bytes]:
        values = (document.incarnation, start, stop - 1)
        return list(
            await self._server.send(self._script(scripts.READ, document.collection, document.key, *values))
        )

    async def purge(self) -> AsyncIterator[None]:
        """Redis removes expired documents itself. This removes the index entries that they leave."""
        async for index in self._scan(f"{self.prefix}:index *"):
            async for entries in self._walk(index, []):
                await self._check(scripts.IS_STALE, index, index.split(" ")[1], entries)
                yield

    async def replace_index(self, document: Document, content: Content) -> bool:
        name, version = (document.collection, document.key), document.version
        index = replace(content, body=b"")
        return await self._write(scripts.PUT, *name, index, version, version, ttl=scripts.INDEX_ONLY)

    async def list_keys(
        self, collection: str, *, after: str | None, listed_under: Sequence[str]
    ) -> AsyncIterator[list[str]]:
        keys: set[str] = set()
        async for name in self._scan(self._hash(re.sub(r"\W", r"\\\g<0>", collection), "*")):
            keys.add(name[:-1].split(" ")[1])
            yield []
        yield sorted(key for key in keys if after is None or key > after)

    async def listen_for_changes(self, watched: Watched) -> None:
        """It keeps a connection, which the pool of the application's client may be unable to spare."""
        if isinstance(self._source, str):
            await subscriptions.listen(self._server.client, self.prefix, watched)

    async def _page(
        self, selection: Selection, name: str, after: Cursor | None, limit: int, descending: bool
    ) -> list[Document]:
        index = self._index(selection.collection, name)
        found: dict[str, Document] = {}
        reached, size = after, limit
        while True:
            entries = await self._entries(index, selection.bounds(reached, descending), size, descending)
            for key, view in await self._check(scripts.CHECK_ENTRY, index, selection.collection, entries):
                # A document counts as it is now, even if it has moved since its entry was read.
                document = _selected(selection, key, view)
                if document and document.cursor.follows(after, descending):
                    found.setdefault(key, document)
            page = selection.arrange(found.values(), None, descending)[:limit]
            if len(entries) < size:
                return page
            reached, size = _place(entries[-1]), max(size, 100)
            if len(page) == limit and not page[-1].cursor.follows(reached, descending):
                return page

    async def _shortest(self, selection: Selection) -> tuple[str, int]:
        """The name and length of the shortest index that lists the whole selection."""
        names = [*selection.tags, *([] if selection.order is None else [selection.order + _ORDER])]
        sizes = await self._server.send_all(
            [("ZCARD", self._index(selection.collection, name)) for name in names]
        )
        return min(zip(names, sizes, strict=True), key=lambda pair: pair[1])

    async def _keys_in(self, selection: Selection, name: str) -> list[str]:
        in_order = name.endswith(_ORDER) or selection.order is None
        batches = self._walk(
            self._index(selection.collection, name), selection.bounds(None, False) if in_order else []
        )
        return list({_place(entry).key async for entries in batches for entry in entries})

    async def _walk(self, index: str, bounds: list[tuple[str, Cursor]]) -> AsyncIterator[list[str]]:
        while entries := await self._entries(index, bounds, _BATCH, False):
            yield entries
            if len(entries) < _BATCH:
                return
            bounds = [(">", _place(entries[-1])), *[bound for bound in bounds if bound[0] == "<"]]

    async def _scan(self, pattern: str) -> AsyncIterator[str]:
        async for name in self._server.client.scan_iter(pattern, count=1000):
            yield name.decode() if isinstance(name, bytes) else name

    async def _write(
        self,
        script: str,
        collection: str,
        key: str,
        content: Content,
        version: str,
        *values: object,
        ttl: str = "",
    ) -> bool:
        labels = "".join([f"{label.replace(' ', _ORDER)} " for label in sorted(set(content.labels))])
        if not ttl and content.ttl is not None:
            ttl = str(_milliseconds(content.ttl))
        values = (version, content.body, labels, content.sort, ttl, *values)
        outcome, old = scripts.NEEDS_ENTRIES, []
        while outcome == scripts.NEEDS_ENTRIES:
            stamp = token_urlsafe(9)
            outcome, *old = await self._server.send(
                self._script(script, collection, key, "try", stamp, *values, stamp=stamp)
            )
            if outcome == scripts.NEEDS_ENTRIES:
                entries = self._entries_of(collection, key, labels, content.sort, stamp)
                await self._server.send_all([("ZADD", index, 0, entry) for index, entry in entries])
                commit = self._script(script, collection, key, "commit", stamp, *values, stamp=stamp)
                outcome, *old = await self._server.send(commit)
        await self._unindex(collection, key, old)
        return outcome == scripts.WRITTEN

    async def _unindex(self, collection: str, key: str, old: Sequence[bytes]) -> None:
        """Remove the entries that a write has replaced. If this fails, a reader or `purge` does it."""
        if old:
            entries = self._entries_of(collection, key, *map(bytes.decode, old))
            with suppress(*TRANSIENT):
                await self._server.send_all([("ZREM", *each) for each in entries])

    def _entries_of(
        self, collection: str, key: str, labels: str, sort: str, stamp: str
    ) -> list[tuple[str, str]]:
        """Each index that lists the document, with its entry there."""
        return [
            (self._index(collection, name), f"{own} {key} {stamp}")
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
            [self._script(script, collection, key, stamp, stamp=stamp) for key, stamp in names]
        )
        if stale := [entry for entry, reply in zip(entries, replies, strict=True) if reply[0]]:
            await self._server.send(("ZREM", index, *stale))
        return [(key, reply[-1]) for (key, _), reply in zip(names, replies, strict=True)]

    def _index(self, collection: str, tag: str) -> str:
        return f"{self.prefix}:index {collection} {tag}"

    def _hash(self, collection: str, key: str) -> str:
        return f"{self.prefix}:{{{collection} {key}}}"

    def _script(self, script: str, collection: str, key: str, *values: object, stamp: str = "") -> Command:
        # EVAL, unlike EVALSHA, needs nothing loaded again after a restart or a failover.
        name = self._hash(collection, key)
        keys = (name, f"{name}:log", f"{name}:intent:{stamp}") if stamp else (name, f"{name}:log")
        return ("EVAL", script, len(keys), *keys, *values)

    def _with_lease(self, script: str, lease: Lease, *values: object) -> Command:
        return self._script(script, lease.collection, lease.key, lease.token, *values)


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def _sorts(labels: str, sort: str) -> dict[str, str]:
    """A document's sort key in each index that lists it, from its stored `tags` and `sort`."""
    parts = [label.partition(_ORDER) for label in labels.split(" ")[:-1]]
    return {name + mark: own if mark else sort for name, mark, own in parts}


def _sort_in(selection: Selection, labels: bytes, sort: bytes) -> str | None:
    """A document's sort key in the selection, if it is selected."""
    sorts = _sorts(labels.decode(), sort.decode())
    key = sort.decode() if selection.order is None else sorts.get(selection.order + _ORDER)
    return (
        key
        if key is not None and selection.covers(key) and all(tag in sorts for tag in selection.tags)
        else None
    )


def _selected(selection: Selection, key: str, view: Sequence[Any]) -> Document | None:
    if not view or (sort := _sort_in(selection, view[-1], view[1])) is None:
        return None
    return _document(selection.collection, key, [view[0], sort.encode(), *view[2:]])


def _place(entry: str) -> Cursor:
    return Cursor(*entry.split(" ")[:2])


def _document(collection: str, key: str, view: Sequence[Any]) -> Document:
    body, sort, version, incarnation, length, leased, _ = view
    return Document(
        collection=collection,
        key=key,
        body=body,
        sort=sort.decode(),
        version=version.decode(),
        incarnation=incarnation.decode(),
        length=int(length),
        leased=bool(leased),
    )

"""The storage contract on Redis, with core commands and Lua.

An index is a sorted set in a cluster slot of its own, so its entries can't be written with their document.
A writer leaves an intent beside the document, adds entries that carry its random stamp, and commits only if
the intent is still there. An entry is removed only once its stamp is neither the document's nor an intent's,
and so can never become valid. A writer that was frozen commits with all its entries, or starts again.
"""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from datetime import timedelta
from secrets import token_urlsafe
from typing import Any

from redis import exceptions
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.client import NEVER_DECODE

from agentdock_checkpoint import (
    Acquisition,
    CheckpointAdapter,
    CheckpointError,
    Content,
    Cursor,
    Document,
    Lease,
    check_schema_version,
    take_url_option,
)

from . import scripts

_Command = tuple[Any, ...]

_SCHEMA_VERSION = 1
_SCHEMES = ("redis", "rediss", "redis+cluster", "rediss+cluster")
_TRANSIENT = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ClusterError,
    exceptions.RedisClusterException,
    exceptions.TryAgainError,
    exceptions.ReadOnlyError,
    OSError,
)
_CONNECTIONS = 16
_BATCH = 500


class RedisCheckpoint(CheckpointAdapter):
    """Storage under one key prefix of Redis, Redis Cluster or Valkey.

    Give either a `url` or an asyncio `client`, which stays open. `prefix` may also be an option of the URL.
    With a `ttl`, a session expires once it has been idle for that long.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        ttl: float | timedelta | None = None,
        client: Redis | RedisCluster | None = None,
        prefix: str | None = None,
        outage_timeout: float | timedelta = 30,
    ) -> None:
        super().__init__(ttl=ttl, outage_timeout=outage_timeout)
        if (url is None) == (client is None):
            raise ValueError("RedisCheckpoint takes either a url or a client.")
        if not isinstance(client, Redis | RedisCluster | None):
            raise ValueError("client must be a Redis or a RedisCluster from redis.asyncio.")
        in_url = None
        if url is not None:
            url, in_url = take_url_option(url, "prefix", schemes=_SCHEMES)
        self.prefix = next(name for name in (prefix, in_url, "agentdock") if name is not None)
        if not re.fullmatch(r"[A-Za-z0-9_.:-]+", self.prefix):
            raise ValueError(f"prefix must be letters, digits and any of _ . : -, not {self.prefix!r}.")
        self._url = url
        self._client: Any = client

    async def connect(self) -> None:
        if self._url is not None:
            scheme, _, rest = self._url.partition(":")
            kind = RedisCluster if scheme.endswith("+cluster") else Redis
            url = f"{scheme.removesuffix('+cluster')}:{rest}"
            self._client = kind.from_url(url, retry=Retry(NoBackoff(), 0), socket_timeout=15)
        # A client's pool fails when it is full, where this waits.
        self._connections = asyncio.Semaphore(_CONNECTIONS)
        try:
            found = await self._send(("EVAL", scripts.MIGRATE, 1, f"{self.prefix}:schema", _SCHEMA_VERSION))
            check_schema_version(found, supported=_SCHEMA_VERSION)
        except BaseException:
            await self.disconnect()
            raise

    async def disconnect(self) -> None:
        if self._url is not None:
            await self._client.aclose()

    def is_transient(self, error: Exception) -> bool:
        if any(isinstance(cause, exceptions.AuthenticationError) for cause in (error, error.__cause__)):
            return False
        return isinstance(error, _TRANSIENT) or str(error).startswith("BUSY ")

    async def now(self) -> float:
        return float(await self._send(("EVAL", scripts.NOW, 1, f"{self.prefix}:schema")) / 1000)

    async def get(self, collection: str, keys: Sequence[str]) -> list[Document]:
        views = await self._send_all([self._script(scripts.GET, collection, key) for key in keys])
        return [_document(collection, key, view) for key, view in zip(keys, views, strict=True) if view]

    async def query(
        self, collection: str, tag: str, *, after: Cursor | None, limit: int, descending: bool
    ) -> list[Document]:
        def follows(place: Cursor, other: Cursor | None) -> bool:
            return other is None or (place < other if descending else place > other)

        index = self._index(collection, tag)
        found: dict[str, Document] = {}
        reached, size = after, limit
        while True:
            entries = await self._entries(index, reached, size, descending=descending)
            for key, view in await self._check(scripts.CHECK_ENTRY, index, collection, entries):
                # A document counts as it is now, even if it has moved since its entry was read.
                if view and tag in _tags(view[-1]):
                    document = _document(collection, key, view)
                    if follows(_place(document), after):
                        found.setdefault(key, document)
            page = sorted(found.values(), key=_place, reverse=descending)[:limit]
            if len(entries) < size:
                return page
            reached, size = Cursor(*entries[-1].split(" ")[:2]), max(size, 100)
            if len(page) == limit and not follows(_place(page[-1]), reached):
                return page

    async def put(
        self, collection: str, key: str, content: Content, *, version: str, expected: str | None
    ) -> bool:
        condition = () if expected is None else (expected,)
        return await self._write(scripts.PUT, collection, key, content, version, *condition)

    async def delete(self, collection: str, key: str, *, expected: str | None, token: str | None) -> bool:
        fields = {"version": expected, "token": token}
        conditions = [word for pair in fields.items() if pair[1] is not None for word in pair]
        old = await self._send(self._script(scripts.DELETE, collection, key, *conditions))
        await self._unindex(collection, key, old)
        return bool(old)

    async def acquire(self, lease: Lease, ttl: float) -> Acquisition:
        granted, now, view = await self._send(self._with_lease(scripts.ACQUIRE, lease, _milliseconds(ttl)))
        return Acquisition(bool(granted), _document(lease.collection, lease.key, view), now / 1000)

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        commands = [self._with_lease(scripts.RENEW, lease, _milliseconds(ttl)) for lease in leases]
        return [lease for lease, held in zip(leases, await self._send_all(commands), strict=True) if held]

    async def release(self, lease: Lease) -> None:
        await self._send(self._with_lease(scripts.RELEASE, lease))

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
        return list(await self._send(self._script(scripts.READ, document.collection, document.key, *values)))

    async def purge(self) -> AsyncIterator[None]:
        """Redis removes expired documents itself. This removes the index entries that they leave."""
        prefix = f"{self.prefix}:index "
        async for name in self._client.scan_iter(f"{prefix}*", count=1000):
            index = name.decode() if isinstance(name, bytes) else name
            collection, reached = index.split(" ")[1], None
            while entries := await self._entries(index, reached, _BATCH, descending=False):
                await self._check(scripts.IS_STALE, index, collection, entries)
                reached = Cursor(*entries[-1].split(" ")[:2])
                yield
                if len(entries) < _BATCH:
                    break

    async def _write(
        self, script: str, collection: str, key: str, content: Content, version: str, *values: object
    ) -> bool:
        tags = sorted(set(content.tags))
        ttl = "" if content.ttl is None else _milliseconds(content.ttl)
        values = (version, content.body, "".join(f"{tag} " for tag in tags), content.sort, ttl, *values)
        outcome, old = scripts.NEEDS_ENTRIES, []
        while outcome == scripts.NEEDS_ENTRIES:
            stamp = token_urlsafe(9)
            outcome, *old = await self._send(
                self._script(script, collection, key, "try", stamp, *values, stamp=stamp)
            )
            if outcome == scripts.NEEDS_ENTRIES:
                entry = f"{content.sort} {key} {stamp}"
                await self._send_all([("ZADD", self._index(collection, tag), 0, entry) for tag in tags])
                commit = self._script(script, collection, key, "commit", stamp, *values, stamp=stamp)
                outcome, *old = await self._send(commit)
        await self._unindex(collection, key, old)
        return outcome == scripts.WRITTEN

    async def _unindex(self, collection: str, key: str, old: Sequence[bytes]) -> None:
        """Remove the entries that a write has replaced. If this fails, a reader or `purge` does it."""
        if old:
            tags, sort, stamp = old
            entry = f"{sort.decode()} {key} {stamp.decode()}"
            with suppress(*_TRANSIENT):
                await self._send_all([("ZREM", self._index(collection, tag), entry) for tag in _tags(tags)])

    async def _entries(self, index: str, after: Cursor | None, count: int, *, descending: bool) -> list[str]:
        # An entry is "sort key stamp". A space sorts just before "!", the lowest character of a name.
        if descending:
            command = ("ZREVRANGEBYLEX", index, f"({after.sort} {after.key} " if after else "+", "-")
        else:
            command = ("ZRANGEBYLEX", index, f"[{after.sort} {after.key}!" if after else "-", "+")
        return [entry.decode() for entry in await self._send((*command, "LIMIT", 0, count))]

    async def _check(
        self, script: str, index: str, collection: str, entries: Sequence[str]
    ) -> list[tuple[str, Any]]:
        """Remove the stale among `entries`, and return each one's key with what the script read."""
        names = [entry.split(" ")[1:] for entry in entries]
        replies = await self._send_all(
            [self._script(script, collection, key, stamp, stamp=stamp) for key, stamp in names]
        )
        if stale := [entry for entry, reply in zip(entries, replies, strict=True) if reply[0]]:
            await self._send(("ZREM", index, *stale))
        return [(key, reply[-1]) for (key, _), reply in zip(names, replies, strict=True)]

    def _index(self, collection: str, tag: str) -> str:
        return f"{self.prefix}:index {collection} {tag}"

    def _script(self, script: str, collection: str, key: str, *values: object, stamp: str = "") -> _Command:
        # EVAL, unlike EVALSHA, needs nothing loaded again after a restart or a failover.
        name = f"{self.prefix}:{{{collection} {key}}}"
        keys = (name, f"{name}:log", f"{name}:intent:{stamp}") if stamp else (name, f"{name}:log")
        return ("EVAL", script, len(keys), *keys, *values)

    def _with_lease(self, script: str, lease: Lease, *values: object) -> _Command:
        return self._script(script, lease.collection, lease.key, lease.token, *values)

    async def _send(self, command: _Command) -> Any:
        async with self._connections:
            try:
                return await self._client.execute_command(*command, **{NEVER_DECODE: True})
            except exceptions.MovedError as error:
                raise CheckpointError(
                    "The server is part of a Redis Cluster. Use a redis+cluster:// URL or a RedisCluster."
                ) from error

    async def _send_all(self, commands: Sequence[_Command]) -> list[Any]:
        if len(commands) < 2:
            return [await self._send(command) for command in commands]
        async with self._connections, self._client.pipeline(transaction=False) as pipeline:
            for command in commands:
                pipeline.execute_command(*command, **{NEVER_DECODE: True})
            replies: list[Any] = await pipeline.execute(raise_on_error=False)
        # The pipeline's own error would quote the command, with its data.
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def _tags(stored: bytes) -> list[str]:
    return stored.decode().split(" ")[:-1]


def _place(document: Document) -> Cursor:
    return Cursor(document.sort, document.key)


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

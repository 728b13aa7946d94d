"""The storage contract on Redis, with core commands and Lua."""

import math
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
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
from .clients import copy_client
from .indexes import Indexes, stored_labels
from .keys import Keys, to_document
from .server import TRANSIENT, Command, Server, cancellable

_SCHEMA_VERSION = 2
_SCHEMES = ("redis", "rediss", "redis+cluster", "rediss+cluster")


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
        self.shares_connections = url is None
        self._keys = Keys(self.prefix)

    async def connect(self) -> None:
        self._server = Server(self._source, durable=self._durable)
        self._indexes = Indexes(self._server, self._keys)
        try:
            with cancellable():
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

    @asynccontextmanager
    async def connect_separately(self) -> AsyncIterator["RedisCheckpoint"]:
        adapter = RedisCheckpoint(client=self._server.client, prefix=self.prefix)
        source = copy_client(self._source) if self.shares_connections else self._source
        adapter._server = Server(source, durable=self._durable)
        try:
            yield adapter
        finally:
            await adapter._server.client.aclose()

    def is_transient(self, error: Exception) -> bool:
        if any(isinstance(cause, exceptions.AuthenticationError) for cause in (error, error.__cause__)):
            return False
        return isinstance(error, TRANSIENT) or str(error).startswith(("BUSY ", "NOREPLICAS "))

    async def now(self) -> float:
        return float(await self._server.send(("EVAL", scripts.NOW, 1, f"{self.prefix}:schema")) / 1000)

    async def get(self, collection: str, keys: Sequence[str]) -> list[Document]:
        views = await self._server.send_all([self._keys.script(scripts.GET, collection, key) for key in keys])
        return [to_document(collection, key, view) for key, view in zip(keys, views, strict=True) if view]

    async def query(
        self, collection: str, tag: str, *, after: Cursor | None, limit: int, descending: bool
    ) -> list[Document]:
        selection = Selection(collection=collection, tags=(tag,))
        return await self._indexes.page(selection, tag, after, limit, descending)

    async def select_page(
        self, selection: Selection, *, after: Cursor | None, offset: int, limit: int, descending: bool
    ) -> list[Document]:
        return await self._indexes.select(selection, after, offset, limit, descending)

    async def count_selected(self, selection: Selection) -> int:
        return await self._indexes.count(selection)

    async def put(
        self, collection: str, key: str, content: Content, *, version: str, expected: str | None
    ) -> bool:
        condition = () if expected is None else (expected,)
        return await self._write(scripts.PUT, collection, key, content, version, *condition)

    async def delete(self, collection: str, key: str, *, expected: str | None, token: str | None) -> bool:
        fields = {"version": expected, "token": token}
        conditions = [word for pair in fields.items() if pair[1] is not None for word in pair]
        # The application's client may send a command again by itself, and needs the same answer then.
        stamp = "" if isinstance(self._source, str) else token_urlsafe(9)
        old = await self._server.send(
            self._keys.script(scripts.DELETE, collection, key, *conditions, stamp=stamp)
        )
        await self._indexes.remove(collection, key, old)
        return bool(old)

    async def acquire(self, lease: Lease, ttl: float) -> Acquisition:
        granted, now, view = await self._server.send(
            self._with_lease(scripts.ACQUIRE, lease, _milliseconds(ttl))
        )
        return Acquisition(bool(granted), to_document(lease.collection, lease.key, view), now / 1000)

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
            await self._server.send(
                self._keys.script(scripts.READ, document.collection, document.key, *values)
            )
        )

    async def purge(self) -> AsyncIterator[None]:
        """Redis removes expired documents itself. This removes the index entries that they leave."""
        async for _ in self._indexes.purge():
            yield

    async def replace_index(self, document: Document, content: Content) -> bool:
        name, version = (document.collection, document.key), document.version
        index = replace(content, body=b"")
        return await self._write(scripts.PUT, *name, index, version, version, ttl=scripts.INDEX_ONLY)

    async def list_keys(
        self, collection: str, *, after: str | None, listed_under: Sequence[str]
    ) -> AsyncIterator[list[str]]:
        keys: set[str] = set()
        async for name in self._server.scan(self._keys.hash(re.sub(r"\W", r"\\\g<0>", collection), "*")):
            keys.add(name[:-1].split(" ")[1])
            yield []
        yield sorted(key for key in keys if after is None or key > after)

    async def listen_for_changes(self, watched: Watched) -> None:
        """It keeps a connection, which the pool of the application's client may be unable to spare."""
        if isinstance(self._source, str):
            await subscriptions.listen(self._server.client, self.prefix, watched)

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
        labels = stored_labels(content)
        if not ttl and content.ttl is not None:
            ttl = str(_milliseconds(content.ttl))
        values = (version, content.body, labels, content.sort, ttl, *values)
        outcome, old = scripts.NEEDS_ENTRIES, []
        while outcome == scripts.NEEDS_ENTRIES:
            stamp = token_urlsafe(9)
            outcome, *old = await self._server.send(
                self._keys.script(script, collection, key, "try", stamp, *values, stamp=stamp)
            )
            if outcome == scripts.NEEDS_ENTRIES:
                await self._indexes.add(collection, key, labels, content.sort, stamp)
                commit = self._keys.script(script, collection, key, "commit", stamp, *values, stamp=stamp)
                outcome, *old = await self._server.send(commit)
        await self._indexes.remove(collection, key, old)
        return outcome == scripts.WRITTEN

    def _with_lease(self, script: str, lease: Lease, *values: object) -> Command:
        return self._keys.script(script, lease.collection, lease.key, lease.token, *values)


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)

"""The storage contract in PostgreSQL's SQL, one statement for each primitive."""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import asyncpg

from agentdock_checkpoint import (
    Acquisition,
    CheckpointAdapter,
    Content,
    Cursor,
    Document,
    Lease,
    Selection,
    Watched,
    check_durability,
    take_url_flag,
    take_url_option,
)
from agentdock_checkpoint.timeouts import Timeout

from .asyncpg_private import copy_pool
from .connecting import Connector
from .notifications import Notifications
from .queries import Query, sparsest_tag
from .schema import LIVE, NOW, migrate

# In every statement on one document, $1 is the collection and $2 the key.
_NAMED = f"collection = $1 AND key = $2 AND {LIVE}"
_HELD = f"{_NAMED} AND token = $3"
_COLUMNS = f"key, body, sort, version, incarnation, length, leased_until > {NOW} AS leased"
_CLOCK = f"date_part('epoch', {NOW})"
_RELEASED = "token = NULL, leased_until = '-infinity'"

# Lost connections, conflicts between transactions, too many clients, shutdowns, and a demoted primary.
_TRANSIENT_STATES = ("08", "40001", "40P01", "53300", "55P03", "57P01", "57P02", "57P03", "57P05", "25006")
_SCHEMES = ("postgresql", "postgres")
_BATCH = 500


class PostgresCheckpoint(CheckpointAdapter):
    """Storage in one schema of a PostgreSQL database, reached directly or through PgBouncer.

    Give either a `url` or an asyncpg `pool`, which stays open. A server with `fsync = off` is refused
    unless `durable` is false. `schema` and `durable` may also be options of the URL.
    """

    keeps_orders = True

    def __init__(
        self,
        url: str | None = None,
        *,
        schema: str | None = None,
        pool: "asyncpg.Pool[asyncpg.Record] | None" = None,
        durable: bool | None = None,
        outage_timeout: float | timedelta = 30,
    ) -> None:
        super().__init__(outage_timeout=outage_timeout)
        if (url is None) == (pool is None):
            raise ValueError("PostgresCheckpoint takes either a url or a pool.")
        in_url, durable_in_url = None, None
        if url is not None:
            url, in_url = take_url_option(url, "schema", schemes=_SCHEMES)
            url, durable_in_url = take_url_flag(url, "durable", schemes=_SCHEMES)
        self._durable = next(flag for flag in (durable, durable_in_url, True) if flag is not None)
        self.schema = next(name for name in (schema, in_url, "agentdock") if name is not None)
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,63}", self.schema):
            raise ValueError(f"schema must be 1 to 63 letters, digits, _ or -, not {self.schema!r}.")
        self._connector = None if url is None else Connector(url)
        self.shares_connections = url is None
        self._patience = self.store.outage_timeout / 2
        if pool is not None:
            self._pool = pool
        self._tables = f'"{self.schema}".agentdock'
        self._notifications = Notifications(self.schema)
        self._direct = False
        self._flush = ""
        self._effects = self._notifications.sending
        """What a write also does, as columns of its result."""

    async def connect(self) -> None:
        if self._connector:
            self._direct = await self._connector.is_direct()
            self._pool = await self._connector.create_pool(direct=self._direct)
        try:
            async with self._pool.acquire() as connection:
                sql = "SELECT current_setting('fsync'), current_setting('synchronous_commit')"
                ((fsync, synchronous_commit),) = await connection.fetch(sql)
                check_durability(["fsync = on"] if self._durable and fsync == "off" else [])
                if self._durable and synchronous_commit == "off":
                    # The default of the server, database or role is overridden for each write's transaction.
                    self._flush = ", set_config('synchronous_commit', 'on', true)"
                    self._effects = self._notifications.sending + self._flush
                await migrate(connection, self.schema)
        except BaseException:
            await self.disconnect()
            raise

    async def disconnect(self) -> None:
        if self._connector:
            # An orderly close would wait for ever on a server that has stopped answering.
            self._pool.terminate()

    @asynccontextmanager
    async def connect_separately(self) -> AsyncIterator["PostgresCheckpoint"]:
        pool = await copy_pool(self._pool)
        try:
            yield PostgresCheckpoint(pool=pool, schema=self.schema)
        finally:
            pool.terminate()

    def is_transient(self, error: Exception) -> bool:
        if isinstance(error, asyncpg.PostgresError):
            # PgBouncer reports a wrong password, user or database with the state of a protocol violation.
            refused = re.search("authentication failed|no such (user|database)", str(error))
            return not refused and getattr(error, "sqlstate", "").startswith(_TRANSIENT_STATES)
        if isinstance(error, asyncpg.InterfaceError):
            return "connection is closed" in str(error) or "released back to the pool" in str(error)
        lost = OSError | asyncpg.InternalClientError | asyncpg.TargetServerAttributeNotMatched
        return isinstance(error, lost) and not isinstance(error, ssl.SSLCertVerificationError)

    async def now(self) -> float:
        ((now,),) = await self._fetch(f"SELECT {_CLOCK}")
        return float(now)

    async def get(self, collection: str, keys: Sequence[str]) -> list[Document]:
        sql = f"""SELECT d.* FROM unnest($2::text[]) AS wanted (name), LATERAL (
            SELECT {_COLUMNS} FROM {self._tables}_documents
            WHERE collection = $1 AND key = name AND {LIVE} LIMIT 1) d"""
        return [_document(collection, row) for row in await self._fetch(sql, collection, keys)]

    async def query(
        self, collection: str, tag: str, *, after: Cursor | None, limit: int, descending: bool
    ) -> list[Document]:
        past, order = ("<", "DESC") if descending else (">", "ASC")
        sql = f"""SELECT d.* FROM {self._tables}_tags t, LATERAL (
                SELECT {_COLUMNS} FROM {self._tables}_documents
                WHERE collection = $1 AND key = t.key AND {LIVE} LIMIT 1) d
            WHERE collection = $1 AND tag = $2 {f"AND (t.sort, t.key) {past} ($4, $5)" if after else ""}
            ORDER BY t.sort {order}, t.key {order} LIMIT $3"""
        rows = await self._fetch(sql, collection, tag, limit, *(after or ()))
        return [_document(collection, row) for row in rows]

    async def select_page(
        self, selection: Selection, *, after: Cursor | None, offset: int, limit: int, descending: bool
    ) -> list[Document]:
        query = await self._plan(selection)
        rows = await self._fetch(query.page(after, offset, limit, descending), *query.values)
        return [_document(selection.collection, row) for row in rows]

    async def count_selected(self, selection: Selection) -> int:
        query = await self._plan(selection)
        ((count,),) = await self._fetch(query.count(), *query.values)
        return int(count)

    async def put(
        self, collection: str, key: str, content: Content, *, version: str, expected: str | None
    ) -> bool:
        if expected is None:
            sql = f"SELECT {self._effects} WHERE {self._tables}_create($1, $2, $3, $4, $5, $6, $7)"
            return bool(await self._fetch(sql, collection, key, *_content(content, version)))
        sql = f"""UPDATE {self._tables}_documents SET {_set_content(4)}
            WHERE {_NAMED} AND version = $3 RETURNING {self._effects}"""
        return bool(await self._fetch(sql, collection, key, expected, *_content(content, version)))

    async def delete(self, collection: str, key: str, *, expected: str | None, token: str | None) -> bool:
        sql = f"""DELETE FROM {self._tables}_documents WHERE {_NAMED}
            AND ($3::text IS NULL OR version = $3) AND ($4::text IS NULL OR token = $4)
            RETURNING {self._effects}"""
        return bool(await self._fetch(sql, collection, key, expected, token))

    async def acquire(self, lease: Lease, ttl: float) -> Acquisition:
        sql = f"""SELECT {_COLUMNS}, token, {_CLOCK} AS now {self._flush}
            FROM {self._tables}_acquire($1, $2, $3, $4)"""
        (row,) = await self._fetch(sql, *_lease(lease), ttl)
        return Acquisition(row["token"] == lease.token, _document(lease.collection, row), row["now"])

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        sql = f"""UPDATE {self._tables}_documents d SET leased_until = {NOW} + make_interval(secs => $4)
            FROM unnest($1::text[], $2::text[], $3::text[]) WITH ORDINALITY AS l (collection, key, token, n)
            WHERE (d.collection, d.key, d.token) = (l.collection, l.key, l.token) AND {LIVE} RETURNING n"""
        rows = await self._fetch(sql, *zip(*map(_lease, leases), strict=True), ttl)
        return [leases[number - 1] for (number,) in rows]

    async def release(self, lease: Lease) -> None:
        sql = f"UPDATE {self._tables}_documents SET {_RELEASED} WHERE {_HELD} RETURNING {self._effects}"
        await self._fetch(sql, *_lease(lease))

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
        sql = f"""WITH head AS (
                UPDATE {self._tables}_documents SET length = length + cardinality($5::bytea[])
                {f", {_set_content(6)}" if content else ""} {f", {_RELEASED}" if release else ""}
                WHERE {_HELD} AND length = $4 RETURNING id
            ), log AS (
                INSERT INTO {self._tables}_records
                SELECT id, $4 + n - 1, body FROM head, unnest($5) WITH ORDINALITY AS r (body, n)
            ) SELECT {self._effects} FROM head"""
        values = _content(content, version) if content else ()
        return bool(await self._fetch(sql, *_lease(lease), position, records, *values))

    async def read(self, document: Document, start: int, stop: int) -> list[bytes]:
        sql = f"""SELECT body FROM {self._tables}_records
            WHERE document = (SELECT id FROM {self._tables}_documents WHERE {_NAMED} AND incarnation = $3)
            AND position >= $4 AND position < $5 ORDER BY position"""
        rows = await self._fetch(sql, document.collection, document.key, document.incarnation, start, stop)
        return [body for (body,) in rows]

    async def purge(self) -> AsyncIterator[None]:
        sql = f"""DELETE FROM {self._tables}_documents WHERE (collection, key) IN (
            SELECT collection, key FROM {self._tables}_documents
            WHERE expires_at <= {NOW} AND leased_until <= {NOW} LIMIT {_BATCH} FOR UPDATE SKIP LOCKED
        ) RETURNING 1"""
        while len(await self._fetch(sql)) == _BATCH:
            yield

    async def replace_index(self, document: Document, content: Content) -> bool:
        sql = f"""UPDATE {self._tables}_documents SET tags = $4, sort = $5
            WHERE {_NAMED} AND version = $3 RETURNING 1"""
        values = (document.collection, document.key, document.version, content.labels, content.sort)
        return bool(await self._fetch(sql, *values))

    async def list_keys(
        self, collection: str, *, after: str | None, listed_under: Sequence[str]
    ) -> AsyncIterator[list[str]]:
        sql = f"""SELECT key FROM {self._tables}_documents
            WHERE collection = $1 AND key >= $2 ORDER BY key LIMIT {_BATCH}"""
        while rows := await self._fetch(sql, collection, "" if after is None else f"{after}!"):
            yield [key for (key,) in rows]
            (after,) = rows[-1]

    async def listen_for_changes(self, watched: Watched) -> None:
        """It needs a connection of its own, which neither a pooler nor the application's pool can spare."""
        if self._connector and self._direct:
            connection = await self._connector.connect()
            try:
                await self._notifications.listen(connection, watched)
            finally:
                connection.terminate()

    async def _plan(self, selection: Selection) -> Query:
        tag, is_rare = next(iter(selection.tags), None), False
        if len(selection.tags) + (selection.order is not None) > 1:
            ((tag, is_rare),) = await self._fetch(
                sparsest_tag(self._tables), selection.collection, selection.tags
            )
        return Query(self._tables, selection, tag, is_rare)

    async def _fetch(self, sql: str, *values: object) -> list[asyncpg.Record]:
        async with self._pool.acquire() as connection:
            try:
                with Timeout(self._patience):
                    return await connection.fetch(sql, *values)
            except asyncpg.ReadOnlySQLTransactionError:
                # The primary has moved. New connections look up its name again, or try the URL's other hosts.
                await self._pool.expire_connections()
                raise
            except (asyncio.CancelledError, TimeoutError) as error:
                # The pool would wait for the server to confirm the cancel, which a frozen one never does.
                with suppress(asyncpg.InterfaceError):
                    connection.terminate()
                if isinstance(error, TimeoutError):
                    # A failover or a firewall that silenced this connection has silenced the idle ones too.
                    await self._pool.expire_connections()
                raise


def _lease(lease: Lease) -> tuple[str, str, str]:
    return lease.collection, lease.key, lease.token


def _content(content: Content, version: str) -> tuple[object, ...]:
    return version, content.body, content.labels, content.sort, content.ttl


def _set_content(first: int) -> str:
    """Assignments from the values of `_content`, when those start at parameter `first`."""
    return f"""version = ${first}, body = ${first + 1}, tags = ${first + 2}, sort = ${first + 3},
        expires_at = {NOW} + make_interval(secs => ${first + 4})"""


def _document(collection: str, row: asyncpg.Record) -> Document:
    return Document(
        collection=collection,
        key=row["key"],
        body=row["body"],
        sort=row["sort"],
        version=row["version"],
        incarnation=row["incarnation"],
        length=row["length"],
        leased=row["leased"],
    )

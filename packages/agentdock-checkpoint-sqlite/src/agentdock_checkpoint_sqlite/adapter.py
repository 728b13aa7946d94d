"""The storage contract in SQLite's SQL."""

import asyncio
import json
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import unquote

from agentdock_checkpoint import (
    Acquisition,
    CheckpointAdapter,
    Content,
    Cursor,
    Document,
    Lease,
    Selection,
    Watched,
)

from .connection import Connection, Mode
from .queries import Query
from .schema import LIVE, LOG_SPAN, migrate

_T = TypeVar("_T")

# In every statement ?1 is the time, ?2 the collection, and ?3 the key or tag.
_NAMED = f"collection = ?2 AND key = ?3 AND {LIVE}"
_HELD = f"{_NAMED} AND token = ?4"
_COLUMNS = "key, body, sort, version, incarnation, length, leased_until > ?1"
_CONTENT = "version = ?5, body = ?6, tags = ?7, sort = ?8, orders = ?9, expires_at = ?1 + ?10"
_RELEASED = "token = NULL, leased_until = 0"
_CLEAR = f"DELETE FROM agentdock_documents WHERE collection = ?2 AND key = ?3 AND NOT {LIVE}"

_BATCH = 500
_LOOK_INTERVAL = 0.05
"""Seconds between looks at whether another connection has committed, which read only shared memory."""


class SqliteCheckpoint(CheckpointAdapter):
    """Storage in one file, which any number of processes on one machine may share."""

    bound_to_loop = False
    keeps_orders = True

    def __init__(self, path: str | os.PathLike[str], *, outage_timeout: float | timedelta = 30) -> None:
        super().__init__(outage_timeout=outage_timeout)
        if path in ("", ":memory:"):
            raise ValueError("path must name a file. To keep data in memory, use MemoryCheckpoint.")
        if str(path).startswith("sqlite:"):
            raise ValueError(
                "path is a file's path, such as 'data/agent.sqlite'. For a URL, use open_checkpoint."
            )
        self.path = Path(path).expanduser().absolute()
        self._connection: Connection

    @classmethod
    def from_url(cls, url: str, **options: Any) -> Self:
        """Open `sqlite:///relative/path` or `sqlite:////absolute/path`."""
        _, separator, path = url.partition(":///")
        if not separator or "?" in path:
            raise ValueError("A SQLite URL is sqlite:///relative/path or sqlite:////absolute/path.")
        return cls(unquote(path), **options)

    async def connect(self) -> None:
        connection = Connection(self._open)
        await connection
        try:
            await connection.run(Mode.BARE, migrate)
        except BaseException:
            await connection.close()
            raise
        self._connection = connection

    async def disconnect(self) -> None:
        await self._connection.close()

    def connect_separately(self) -> "SqliteCheckpoint":
        return SqliteCheckpoint(self.path)

    def is_transient(self, error: Exception) -> bool:
        return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_PROTOCOL"))

    async def now(self) -> float:
        return time.time()

    async def get(self, collection: str, keys: Sequence[str]) -> list[Document]:
        sql = f"""SELECT {_COLUMNS} FROM agentdock_documents
            WHERE collection = ?2 AND key IN (SELECT value FROM json_each(?3)) AND {LIVE}"""
        return [_document(collection, row) for row in await self._select(sql, collection, json.dumps(keys))]

    async def query(
        self, collection: str, tag: str, *, after: Cursor | None, limit: int, descending: bool
    ) -> list[Document]:
        past, order = ("<", "DESC") if descending else (">", "ASC")
        sql = f"""SELECT {_COLUMNS}
            FROM agentdock_tags t CROSS JOIN agentdock_documents USING (collection, sort, key)
            WHERE t.collection = ?2 AND tag = ?3 AND {LIVE}
            {f"AND (t.sort, t.key) {past} (?5, ?6)" if after else ""}
            ORDER BY t.sort {order}, t.key {order} LIMIT ?4"""
        rows = await self._select(sql, collection, tag, limit, *(after or ()))
        return [_document(collection, row) for row in rows]

    async def select_page(
        self, selection: Selection, *, after: Cursor | None, offset: int, limit: int, descending: bool
    ) -> list[Document]:
        rows = await self._run(
            Mode.BARE, lambda db, now: Query(db, now, selection).page(after, offset, limit, descending)
        )
        return [_document(selection.collection, row) for row in rows]

    async def count_selected(self, selection: Selection) -> int:
        return await self._run(Mode.BARE, lambda db, now: Query(db, now, selection).count())

    async def put(
        self, collection: str, key: str, content: Content, *, version: str, expected: str | None
    ) -> bool:
        values = (collection, key, expected, *_content(content, version))
        if expected is not None:
            sql = f"UPDATE agentdock_documents SET {_CONTENT} WHERE {_NAMED} AND version = ?4"
            return await self._change(Mode.FLUSHED, sql, *values) == 1

        def create(db: sqlite3.Connection, now: float) -> bool:
            db.execute(_CLEAR, (now, collection, key))
            sql = """INSERT INTO agentdock_documents
                (collection, key, incarnation, version, body, tags, sort, orders, expires_at)
                VALUES (?2, ?3, ?5, ?5, ?6, ?7, ?8, ?9, ?1 + ?10) ON CONFLICT DO NOTHING"""
            return db.execute(sql, (now, *values)).rowcount == 1

        return await self._run(Mode.FLUSHED, create)

    async def delete(self, collection: str, key: str, *, expected: str | None, token: str | None) -> bool:
        sql = f"""DELETE FROM agentdock_documents
            WHERE {_NAMED} AND (?4 IS NULL OR version = ?4) AND (?5 IS NULL OR token = ?5)"""
        return await self._change(Mode.FLUSHED, sql, collection, key, expected, token) == 1

    # Leases aren't flushed: a power cut that undoes one also ends every process that could hold it.

    async def acquire(self, lease: Lease, ttl: float) -> Acquisition:
        def take(db: sqlite3.Connection, now: float) -> Acquisition:
            name = (now, lease.collection, lease.key)
            db.execute(_CLEAR, name)
            sql = f"""INSERT INTO agentdock_documents
                (collection, key, incarnation, version, token, leased_until, expires_at)
                VALUES (?2, ?3, ?4, ?4, ?4, ?1 + ?5, ?1)
                ON CONFLICT DO UPDATE SET token = ?4, leased_until = ?1 + ?5
                WHERE leased_until <= ?1 OR token = ?4 RETURNING {_COLUMNS}"""
            taken = db.execute(sql, (*name, lease.token, ttl)).fetchall()
            rows = taken or db.execute(f"SELECT {_COLUMNS} FROM agentdock_documents WHERE {_NAMED}", name)
            (row,) = rows
            return Acquisition(bool(taken), _document(lease.collection, row), now)

        return await self._run(Mode.UNFLUSHED, take)

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        def extend(db: sqlite3.Connection, now: float) -> list[Lease]:
            sql = f"UPDATE agentdock_documents SET leased_until = ?1 + ?5 WHERE {_HELD}"
            return [lease for lease in leases if db.execute(sql, (now, *_lease(lease), ttl)).rowcount]

        return await self._run(Mode.UNFLUSHED, extend)

    async def release(self, lease: Lease) -> None:
        sql = f"UPDATE agentdock_documents SET {_RELEASED} WHERE {_HELD}"
        await self._change(Mode.UNFLUSHED, sql, *_lease(lease))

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
        sql = f"""UPDATE agentdock_documents
            SET length = ?12 {f", {_CONTENT}" if content else ""} {f", {_RELEASED}" if release else ""}
            WHERE {_HELD} AND length = ?11 RETURNING id * {LOG_SPAN}"""
        values = (*_lease(lease), *(_content(content, version) if content else [None] * 6))

        def extend(db: sqlite3.Connection, now: float) -> bool:
            logs = db.execute(sql, (now, *values, position, position + len(records))).fetchall()
            for (log,) in logs:
                db.executemany(
                    "INSERT INTO agentdock_records VALUES (?, ?)", enumerate(records, log + position)
                )
            return bool(logs)

        return await self._run(Mode.FLUSHED, extend)

    async def read(self, document: Document, start: int, stop: int) -> list[bytes]:
        sql = f"""SELECT r.body FROM agentdock_documents d CROSS JOIN agentdock_records r
            WHERE {_NAMED} AND incarnation = ?4
            AND r.id >= d.id * {LOG_SPAN} + ?5 AND r.id < d.id * {LOG_SPAN} + ?6 ORDER BY r.id"""
        rows = await self._select(sql, document.collection, document.key, document.incarnation, start, stop)
        return [body for (body,) in rows]

    async def purge(self) -> AsyncIterator[None]:
        sql = """DELETE FROM agentdock_documents WHERE id IN
            (SELECT id FROM agentdock_documents WHERE expires_at <= ?1 AND leased_until <= ?1 LIMIT ?2)"""
        while await self._change(Mode.FLUSHED, sql, _BATCH) == _BATCH:
            yield

    async def replace_index(self, document: Document, content: Content) -> bool:
        sql = f"""UPDATE agentdock_documents SET tags = ?5, sort = ?6, orders = ?7
            WHERE {_NAMED} AND version = ?4"""
        values = (document.collection, document.key, document.version, *_index(content))
        return await self._change(Mode.FLUSHED, sql, *values) == 1

    async def list_keys(
        self, collection: str, *, after: str | None, listed_under: Sequence[str]
    ) -> AsyncIterator[list[str]]:
        sql = "SELECT key FROM agentdock_documents WHERE collection = ?2 AND key >= ?3 ORDER BY key LIMIT ?4"
        while rows := await self._select(sql, collection, "" if after is None else f"{after}!", _BATCH):
            yield [key for (key,) in rows]
            (after,) = rows[-1]

    async def listen_for_changes(self, watched: Watched) -> None:
        """SQLite has no signal between processes, but it tells cheaply whether another one has committed."""
        sql = """SELECT collection, key, version, length, token IS NULL FROM agentdock_documents
            WHERE (collection, key) IN
            (SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]') FROM json_each(?2))"""
        commits, states = None, dict[tuple[str, str | None], object]()
        while True:
            latest = await self._run(Mode.BARE, lambda db, _: db.execute("PRAGMA data_version").fetchall())
            if (names := watched.names) != states.keys() or latest != commits:
                rows = {row[:2]: row for row in await self._select(sql, json.dumps(list(names)))}
                # A whole collection may have changed with any commit.
                known, states = (
                    states,
                    {name: latest if name[1] is None else rows.get(name) for name in names},
                )
                for name in names:
                    if name not in known or known[name] != states[name]:
                        watched.wake(*name)
                commits = latest
            await asyncio.sleep(_LOOK_INTERVAL)

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not self.path.exists()
        # The wait for another process's lock is short, as reads queue behind it. The store tries again.
        db = sqlite3.connect(self.path, timeout=0.25, isolation_level=None, check_same_thread=False)
        if is_new:
            # It will hold conversations. SQLite gives the files beside it the same mode.
            self.path.chmod(0o600)
        # Without this, a flush on macOS stops at the drive's cache. It covers checkpoints too.
        db.execute("PRAGMA fullfsync = ON")
        return db

    async def _run(self, mode: Mode, operation: Callable[[sqlite3.Connection, float], _T]) -> _T:
        return await self._connection.run(mode, lambda db: operation(db, time.time()))

    async def _select(self, sql: str, *values: object) -> list[Any]:
        return await self._run(Mode.BARE, lambda db, now: db.execute(sql, (now, *values)).fetchall())

    async def _change(self, mode: Mode, sql: str, *values: object) -> int:
        return await self._run(mode, lambda db, now: db.execute(sql, (now, *values)).rowcount)


def _lease(lease: Lease) -> tuple[str, str, str]:
    return lease.collection, lease.key, lease.token


def _content(content: Content, version: str) -> tuple[object, ...]:
    return version, content.body, *_index(content), content.ttl


def _index(content: Content) -> tuple[str, str, str | None]:
    return (
        json.dumps(content.tags),
        content.sort,
        json.dumps(dict(content.orders)) if content.orders else None,
    )


def _document(collection: str, row: Sequence[Any]) -> Document:
    key, body, sort, version, incarnation, length, leased = row
    return Document(
        collection=collection,
        key=key,
        body=body,
        sort=sort,
        version=version,
        incarnation=incarnation,
        length=length,
        leased=bool(leased),
    )

"""Copies of a test database's own tables, collections or keys, taken and restored without an adapter.

A copy counts its leases and expiries from the moment at which it was taken. So on any day, a restored
database is as if its last process had just ended. Drivers are imported where they are used.
"""

import json
import re
import sqlite3
import subprocess
import time
from contextlib import closing
from datetime import UTC, datetime

from agentdock_checkpoint import Content, Lease

from .databases.servers import find_program

_NAME = "<name>"
_TIMES = ("expires_at", "leased_until")
_LOG_SPAN = 2**28


async def dump(kind, database):
    """Everything in the database, as JSON values and bytes."""
    return await _KINDS[kind][0](database, -time.time())


async def restore(kind, database, copy):
    """Fill an empty database, which no adapter has opened yet."""
    await _KINDS[kind][1](database, copy, time.time())


async def load(adapter, copy):
    """Write the documents and logs of a copy of SQLite through any adapter's primitives."""
    await adapter.initialize()
    for row in copy["rows"]["agentdock_documents"]:
        collection, key, version = row["collection"], row["key"], row["incarnation"]
        tags = tuple(json.loads(row["tags"]))
        ttl = None if row["expires_at"] is None else max(row["expires_at"], 0)
        content = Content(body=row["body"], tags=tags, sort=row["sort"], ttl=ttl)
        assert await adapter.put(collection, key, content, version=version, expected=None)
        records = copy["rows"]["agentdock_records"]
        if log := [each["body"] for each in records if each["id"] // _LOG_SPAN == row["id"]]:
            await adapter.acquire(lease := Lease(collection=collection, key=key, token="load"), 60)
            assert await adapter.append(lease, 0, log, content=None, version=version, release=True)
        if row["version"] != version:
            assert await adapter.put(collection, key, content, version=row["version"], expected=version)


def _moved(row, by):
    """Zero stands for a lease that was released."""
    return row | {name: row[name] + by for name in _TIMES if row.get(name)}


async def _dump_sqlite(database, by):
    with closing(sqlite3.connect(database.path)) as db:
        db.row_factory = sqlite3.Row
        parts = db.execute("SELECT type, name, sql FROM sqlite_schema WHERE sql IS NOT NULL").fetchall()
        tables = {name: sql for kind, name, sql in parts if kind == "table"}
        return {
            "before": list(tables.values()),
            "rows": {
                name: [_moved(dict(row), by) for row in db.execute(f"SELECT * FROM {name}")]
                for name in tables
            },
            "after": [sql for kind, _, sql in parts if kind != "table"],
        }


async def _restore_sqlite(database, copy, by):
    with closing(sqlite3.connect(database.path)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.executescript(f"BEGIN; {';'.join(copy['before'])}; COMMIT")
        for table, rows in copy["rows"].items():
            for row in rows:
                db.execute(f"INSERT INTO {table} VALUES (:{', :'.join(row)})", _moved(row, by))
        db.commit()
        db.executescript(f"BEGIN; {';'.join(copy['after'])}; COMMIT")


def _pg_dump(database, section):
    options = [f"--section={section}", f"--schema={database.name}", "--no-owner"]
    program = find_program("postgres").with_name("pg_dump")
    script = subprocess.check_output([program, *options, database.server_url], text=True)
    statements = re.sub(r"(?m)^(--|\\|SET |SELECT pg_catalog.set_config).*\n|^\n", "", script)
    return statements.replace(database.name, _NAME)


async def _dump_postgres(database, by):
    def plain(value):
        if not isinstance(value, datetime):
            return value
        return 0 if value.year == 1 else value.timestamp()

    def rows(table):
        sql = """SELECT column_name FROM information_schema.columns
            WHERE table_schema = $1 AND table_name = $2 ORDER BY ordinal_position"""
        columns = [name for (name,) in database.execute(sql, database.name, table)]
        found = database.execute(f"SELECT * FROM {database.name}.{table}")
        return [_moved(dict(zip(columns, map(plain, row), strict=True)), by) for row in found]

    tables = database.execute("SELECT tablename FROM pg_tables WHERE schemaname = $1", database.name)
    sql = "SELECT sequencename, last_value FROM pg_sequences WHERE schemaname = $1 AND last_value IS NOT NULL"
    counters = [
        f"SELECT setval('{_NAME}.{name}', {at});" for name, at in database.execute(sql, database.name)
    ]
    return {
        "before": _pg_dump(database, "pre-data"),
        "rows": {table: rows(table) for (table,) in tables},
        "after": _pg_dump(database, "post-data") + "\n".join(counters),
    }


async def _restore_postgres(database, copy, by):
    import asyncpg

    def native(name, value):
        if name not in _TIMES or value is None:
            return value
        return datetime.fromtimestamp(value + by, UTC) if value else datetime.min

    connection = await asyncpg.connect(database.server_url)
    try:
        await connection.execute("SET check_function_bodies = false")
        await connection.execute(copy["before"].replace(_NAME, database.name))
        for table, rows in copy["rows"].items():
            records = [[native(*field) for field in row.items()] for row in rows]
            await connection.copy_records_to_table(table, schema_name=database.name, records=records)
        await connection.execute(copy["after"].replace(_NAME, database.name))
    finally:
        await connection.close()


async def _dump_mongodb(database, by):
    def plain(row):
        """An id that the driver made up means nothing, and is made up again."""
        return {name: value for name, value in row.items() if name != "_id" or isinstance(value, str)}

    with database.client() as client:
        db = client[database.name]
        return {
            name: {
                "indexes": [index.to_dict() for index in db[name].list_indexes()],
                "rows": [_moved(plain(row), by * 1000) for row in db[name].find()],
            }
            for name in db.list_collection_names()
        }


async def _restore_mongodb(database, copy, by):
    with database.client() as client:
        db = client[database.name]
        for name, collection in copy.items():
            db.command("createIndexes", name, indexes=collection["indexes"])
            if collection["rows"]:
                db[name].insert_many([_moved(row, by * 1000) for row in collection["rows"]])


def _moved_hash(fields, by):
    times = {name: float(fields[name]) for name in ("expires", "until") if fields.get(name)}
    return fields | {name: b"%d" % (at + by * 1000) for name, at in times.items() if at}


async def _dump_redis(database, by):
    with database.client() as client:
        readers = {
            "string": client.get,
            "hash": lambda key: _moved_hash({k.decode(): v for k, v in client.hgetall(key).items()}, by),
            "list": lambda key: client.lrange(key, 0, -1),
            "zset": lambda key: client.zrange(key, 0, -1, withscores=True),
        }
        kinds = {key.decode(): client.type(key).decode() for key in client.scan_iter(f"{database.name}:*")}
        return {
            key.removeprefix(database.name): [kind, readers[kind](key), client.pttl(key)]
            for key, kind in sorted(kinds.items())
        }


async def _restore_redis(database, copy, by):
    with database.client() as client, client.pipeline(transaction=False) as pipe:
        writers = {
            "string": pipe.set,
            "hash": lambda key, fields: pipe.hset(key, mapping=_moved_hash(fields, by)),
            "list": lambda key, items: pipe.rpush(key, *items),
            "zset": lambda key, entries: pipe.zadd(key, dict(entries)),
        }
        for name, (kind, value, lifetime) in copy.items():
            writers[kind](database.name + name, value)
            if lifetime > 0:
                pipe.pexpire(database.name + name, lifetime)
        pipe.execute()


_KINDS = {
    "sqlite": (_dump_sqlite, _restore_sqlite),
    "postgres": (_dump_postgres, _restore_postgres),
    "mongodb": (_dump_mongodb, _restore_mongodb),
    "redis": (_dump_redis, _restore_redis),
}

"""An empty place in each kind of database, with a way around the adapter to its raw data.

Drivers are imported where they are used, so that tests without a database start quickly.
"""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from secrets import token_hex
from urllib.parse import quote

from agentdock_checkpoint import open_checkpoint


class Database:
    """A file, schema, database or key prefix that nothing else uses. Every method blocks.

    Each kind also has:

    - `dump()`: everything raw in it, as bytes.
    - `overwrite_record(collection, key, position, data)`: damage one record of a log.
    - `set_schema_version(version)`.
    - `drop()`: remove the place.
    """

    url_option = ""

    def __init__(self, server_url, server=None):
        self.server_url = server_url
        self.server = server
        """`None` for SQLite, and for a server that the environment named."""
        self.name = f"test_{token_hex(6)}"
        self.url = f"{server_url}{'&' if '?' in server_url else '?'}{self.url_option}={self.name}"
        self.adapters = []

    def open(self, **options):
        """A new adapter on this place. The fixtures close it."""
        self.adapters.append(open_checkpoint(self.url, **options))
        return self.adapters[-1]


class SqliteDatabase(Database):
    def __init__(self, folder):
        super().__init__("")
        self.path = folder / f"{self.name}.sqlite"
        self.url = f"sqlite:///{quote(str(self.path))}"

    def execute(self, sql, *values):
        with closing(sqlite3.connect(self.path)) as db, db:
            return db.execute(sql, values).fetchall()

    def dump(self):
        tables = self.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")
        return _flatten([self.execute(f"SELECT * FROM {table}") for (table,) in tables])

    def overwrite_record(self, collection, key, position, data):
        from agentdock_checkpoint_sqlite.schema import LOG_SPAN

        sql = """UPDATE agentdock_records SET body = ? WHERE id =
            (SELECT id * ? + ? FROM agentdock_documents WHERE collection = ? AND key = ?) RETURNING id"""
        assert self.execute(sql, data, LOG_SPAN, position, collection, key), "There is no such record."

    def set_schema_version(self, version):
        self.execute("INSERT INTO agentdock_schema VALUES (?)", version)

    def drop(self):
        for path in self.path.parent.glob(f"{self.path.name}*"):
            path.unlink()


class PostgresDatabase(Database):
    url_option = "schema"

    def execute(self, sql, *values):
        import asyncpg

        async def fetch():
            connection = await asyncpg.connect(self.server_url, statement_cache_size=0)
            try:
                return [tuple(row) for row in await connection.fetch(sql, *values)]
            finally:
                await connection.close()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, fetch()).result()

    def dump(self):
        tables = self.execute("SELECT tablename FROM pg_tables WHERE schemaname = $1", self.name)
        return _flatten([self.execute(f"SELECT * FROM {self.name}.{table}") for (table,) in tables])

    def overwrite_record(self, collection, key, position, data):
        sql = f"""UPDATE {self.name}.agentdock_records SET body = $1 WHERE position = $2 AND document =
            (SELECT id FROM {self.name}.agentdock_documents WHERE collection = $3 AND key = $4) RETURNING 1"""
        assert self.execute(sql, data, position, collection, key), "There is no such record."

    def set_schema_version(self, version):
        self.execute(f"INSERT INTO {self.name}.agentdock_schema VALUES ($1)", version)

    def drop(self):
        self.execute(f"DROP SCHEMA IF EXISTS {self.name} CASCADE")


class MongoDBDatabase(Database):
    url_option = "database"

    def client(self):
        import pymongo

        return pymongo.MongoClient(self.server_url)

    def dump(self):
        with self.client() as client:
            db = client[self.name]
            return _flatten([list(db[name].find()) for name in db.list_collection_names()])

    def overwrite_record(self, collection, key, position, data):
        with self.client() as client:
            db, name = client[self.name], f"{collection} {key}"
            log = f"{name} {db.agentdock_documents.find_one(name)['incarnation']}"
            result = db.agentdock_records.update_many(
                {"log": log, "position": position}, {"$set": {"body": data}}
            )
            assert result.matched_count, "There is no such record."

    def set_schema_version(self, version):
        with self.client() as client:
            client[self.name].agentdock_schema.update_one({}, {"$set": {"version": version}})

    def drop(self):
        with self.client() as client:
            client.drop_database(self.name)


class RedisDatabase(Database):
    url_option = "prefix"

    def client(self):
        import redis

        kind = redis.RedisCluster if "+cluster:" in self.server_url else redis.Redis
        return kind.from_url(self.server_url.replace("+cluster:", ":"))

    def dump(self):
        with self.client() as client:
            readers = {
                b"string": client.get,
                b"hash": client.hgetall,
                b"list": lambda key: client.lrange(key, 0, -1),
                b"zset": lambda key: client.zrange(key, 0, -1),
                b"none": lambda key: b"",
            }
            return _flatten({key: readers[client.type(key)](key) for key in self._keys(client)})

    def overwrite_record(self, collection, key, position, data):
        with self.client() as client:
            client.lset(f"{self.name}:{{{collection} {key}}}:log", position, data)

    def set_schema_version(self, version):
        with self.client() as client:
            client.set(f"{self.name}:schema", version)

    def drop(self):
        with self.client() as client:
            if keys := self._keys(client):
                client.delete(*keys)

    def _keys(self, client):
        return list(client.scan_iter(f"{self.name}:*", count=1000))


def _flatten(value):
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return b"\n".join(map(_flatten, value))
    return value if isinstance(value, bytes) else str(value).encode()

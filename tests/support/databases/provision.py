"""Empty places by the name of their kind, on servers that start when first needed."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from .locations import MongoDBDatabase, PostgresDatabase, RedisDatabase, SqliteDatabase
from .servers import MongoDBReplicaSet, MongoDBServer, PgBouncer, PostgresServer, RedisCluster, RedisServer

DURABLE = ["sqlite", "postgres", "mongodb", "redis"]

_KINDS = {
    "postgres": (PostgresServer, PostgresDatabase),
    "pgbouncer": (PgBouncer, PostgresDatabase),
    "mongodb": (MongoDBServer, MongoDBDatabase),
    "mongodb_replica_set": (MongoDBReplicaSet, MongoDBDatabase),
    "redis": (RedisServer, RedisDatabase),
    "redis_cluster": (RedisCluster, RedisDatabase),
}
ALL_KINDS = ["sqlite", *_KINDS]


class Places(ExitStack):
    """`with Places() as places: places.create("postgres")`. Leaving the block ends the servers.

    A URL in AGENTDOCK_TEST_POSTGRES_URL, and likewise for each kind, is used in place of a new server.
    """

    def __init__(self):
        super().__init__()
        self._servers = {}
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="agentdock-sqlite-")))

    def create(self, kind):
        if kind == "sqlite":
            return SqliteDatabase(self._folder)
        _, place = _KINDS[kind]
        if url := os.environ.get(f"AGENTDOCK_TEST_{kind.upper()}_URL"):
            return place(url)
        server = self._server(kind)
        return place(server.url, server)

    def _server(self, kind):
        behind = [self._server("postgres")] if kind == "pgbouncer" else []
        if kind not in self._servers:
            self._servers[kind] = self.enter_context(_KINDS[kind][0](*behind))
        self._servers[kind].start()
        return self._servers[kind]

"""Real databases for tests: servers on loopback, an empty place in each, and fixtures for both."""

from .fixtures import checkpoint, database, mongodb, pgbouncer, places, postgres, redis, sqlite
from .locations import Database, MongoDBDatabase, PostgresDatabase, RedisDatabase, SqliteDatabase
from .provision import ALL_KINDS, DURABLE, Places
from .proxy import Proxy
from .servers import (
    MissingServerError,
    MongoDBReplicaSet,
    MongoDBServer,
    PgBouncer,
    PostgresServer,
    RedisCluster,
    RedisServer,
    Server,
)

__all__ = [
    "ALL_KINDS",
    "DURABLE",
    "Database",
    "MissingServerError",
    "MongoDBDatabase",
    "MongoDBReplicaSet",
    "MongoDBServer",
    "PgBouncer",
    "Places",
    "PostgresDatabase",
    "PostgresServer",
    "Proxy",
    "RedisCluster",
    "RedisDatabase",
    "RedisServer",
    "Server",
    "SqliteDatabase",
    "checkpoint",
    "database",
    "mongodb",
    "pgbouncer",
    "places",
    "postgres",
    "redis",
    "sqlite",
]

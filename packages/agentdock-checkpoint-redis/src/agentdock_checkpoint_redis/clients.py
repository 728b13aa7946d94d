"""Making a second client like the application's."""

import inspect
from typing import Any

from redis.asyncio import Connection, ConnectionPool, Redis, RedisCluster, SSLConnection
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.sentinel import SentinelConnectionPool

_OF_THE_POOL = ("connection_pool", "himport_", "maint", "orig_", "oss_")
"""How the names begin of the settings that tie a connection to the pool that made it."""


def copy_client(client: Any) -> Redis | RedisCluster:
    """A client with the same address, credentials and TLS settings, which shares no connection with it."""
    if isinstance(client, RedisCluster):
        return _copy_cluster(client)
    pool = client.connection_pool
    kind = pool.connection_class
    settings = {
        key: value for key, value in pool.connection_kwargs.items() if not key.startswith(_OF_THE_POOL)
    }
    if isinstance(pool, SentinelConnectionPool):
        # Asking the sentinels would use their clients, so this goes to the primary that they last named.
        kind = SSLConnection if issubclass(kind, SSLConnection) else Connection
        settings.update(zip(("host", "port"), pool.master_address or (), strict=True))
    return Redis.from_pool(ConnectionPool(connection_class=kind, **settings))


def _copy_cluster(client: Any) -> RedisCluster:
    taken = inspect.signature(RedisCluster.__init__).parameters
    settings = client.connection_kwargs
    cluster: Any = RedisCluster
    copy: RedisCluster = cluster(
        startup_nodes=[ClusterNode(node.host, node.port) for node in client.startup_nodes],
        ssl=issubclass(settings["connection_class"], SSLConnection),
        address_remap=client.nodes_manager.address_remap,
        **{
            key: value for key, value in settings.items() if key in taken and not key.startswith(_OF_THE_POOL)
        },
    )
    return copy

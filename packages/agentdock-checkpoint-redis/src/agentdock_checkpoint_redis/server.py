"""Talking to the server: connections, pipelines, and the check that it is fit to keep data."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from redis import exceptions
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.client import NEVER_DECODE

from agentdock_checkpoint import CheckpointError, check_durability

Command = tuple[Any, ...]

TRANSIENT = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ClusterError,
    exceptions.RedisClusterException,
    exceptions.TryAgainError,
    exceptions.ReadOnlyError,
    OSError,
)
_CONNECTIONS = 16


@contextmanager
def cancellable() -> Iterator[None]:
    """redis-py sends with `asyncio.wait_for`, which on Python 3.11 can lose a cancellation."""
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    yield
    if task.cancelling() > before:
        raise asyncio.CancelledError


class Server:
    """A Redis server or cluster, through a client that is given or is made from a URL."""

    def __init__(self, source: str | Redis | RedisCluster, *, durable: bool) -> None:
        self._durable = durable
        # A client's pool fails when it is full, where this waits.
        self._connections = asyncio.Semaphore(_CONNECTIONS)
        self.client: Any = self._make_client(source) if isinstance(source, str) else source

    async def check(self) -> None:
        """Refuse a server, or any primary of a cluster, that can lose what it has acknowledged."""
        if isinstance(self.client, RedisCluster):
            await self.client.initialize()
            for node in self.client.get_primaries():
                connection = node.acquire_connection()
                try:
                    await self._check(connection)
                finally:
                    node.release(connection)
        else:
            connection = await self.client.connection_pool.get_connection()
            try:
                await self._check(connection)
            finally:
                await self.client.connection_pool.release(connection)

    async def send(self, command: Command) -> Any:
        async with self._connections:
            try:
                with cancellable():
                    return await self.client.execute_command(*command, **{NEVER_DECODE: True})
            except exceptions.ResponseError as error:
                await self._heed(error)
                raise

    async def send_all(self, commands: Sequence[Command]) -> list[Any]:
        if len(commands) < 2:
            return [await self.send(command) for command in commands]
        async with self._connections, self.client.pipeline(transaction=False) as pipeline:
            for command in commands:
                pipeline.execute_command(*command, **{NEVER_DECODE: True})
            with cancellable():
                replies: list[Any] = await pipeline.execute(raise_on_error=False)
        # The pipeline's own error would quote the command, with its data.
        for reply in replies:
            if isinstance(reply, Exception):
                await self._heed(reply)
                raise reply
        return replies

    async def scan(self, pattern: str) -> AsyncIterator[str]:
        async for name in self.client.scan_iter(pattern, count=1000):
            yield name.decode() if isinstance(name, bytes) else name

    def _make_client(self, url: str) -> Redis | RedisCluster:
        scheme, _, rest = url.partition(":")
        options: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "socket_timeout": 15}
        if scheme.endswith("+cluster"):
            return RedisCluster.from_url(f"{scheme.removesuffix('+cluster')}:{rest}", **options)
        return Redis.from_url(url, redis_connect_func=self._on_connect, **options)

    async def _on_connect(self, connection: Any) -> None:
        """After a restart or a failover, the same address may lead to a server with other settings."""
        await connection.on_connect()
        await self._check(connection)

    async def _heed(self, error: Exception) -> None:
        if isinstance(self.client, RedisCluster):
            return
        if isinstance(error, exceptions.MovedError):
            raise CheckpointError(
                "The server is part of a Redis Cluster. Use a redis+cluster:// URL or a RedisCluster."
            ) from error
        if isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError):
            # The primary has moved. New connections look up its name again.
            await self.client.connection_pool.update_active_connections_for_reconnect()
            await self.client.connection_pool.disconnect(inuse_connections=False)

    async def _check(self, connection: Any) -> None:
        info = dict(re.findall(rb"(\w+):(\S*)", await _ask(connection, "INFO") or b""))
        if info.get(b"role") == b"slave":
            raise exceptions.ReadOnlyError("The server is a read-only replica.")
        if info.get(b"loading") == b"1":
            # Until it has read its append-only file, it reports having none.
            raise exceptions.BusyLoadingError("The server is loading its data.")
        if not self._durable:
            return
        if not info:
            raise CheckpointError(
                "Redis refused INFO, so it can't be told whether it keeps what it has acknowledged. Allow "
                "this user that command, or pass durable=False."
            )
        # Hosted servers often hide CONFIG, and nothing else tells when the file is flushed.
        flushing = await _ask(connection, "CONFIG", "GET", "appendfsync") or [b"always"]
        settings = {
            "appendonly yes": info.get(b"aof_enabled") == b"1",
            "appendfsync always": b"always"
            in (flushing.values() if isinstance(flushing, dict) else flushing),
            "maxmemory-policy noeviction": info.get(b"maxmemory_policy") == b"noeviction",
        }
        check_durability([setting for setting, is_set in settings.items() if not is_set])


async def _ask(connection: Any, *command: str) -> Any:
    """The reply, or `None` if the command is forbidden or has been removed."""
    await connection.send_command(*command)
    try:
        return await connection.read_response(disable_decoding=True)
    except exceptions.ResponseError as error:
        if str(error).startswith("BUSY "):
            raise
        return None

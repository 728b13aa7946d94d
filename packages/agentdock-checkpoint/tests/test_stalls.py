"""Leases and time limits while the event loop is blocked, or the application has every connection."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import asyncpg
import pytest
from motor.motor_asyncio import AsyncIOMotorClient
from pymongo import AsyncMongoClient
from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster

from agentdock_checkpoint import CheckpointUnavailableError, Content, MemoryCheckpoint, open_checkpoint
from agentdock_checkpoint.coordination import Leases, Tasks, Timeout
from agentdock_checkpoint_mongodb import MongoDBCheckpoint
from agentdock_checkpoint_postgres import PostgresCheckpoint
from agentdock_checkpoint_redis import RedisCheckpoint
from support.agents import until

TTL = 1.5


@pytest.fixture
async def tasks():
    tasks = Tasks()
    yield tasks
    await tasks.cancel()


def block_until_a_lease_lapses(adapter, ttl=TTL):
    """Block this loop for as long as a lease lasts that nobody renews. Then, is "k" still leased?"""

    async def watch():
        async with adapter:
            await adapter.store.acquire("c", "unrenewed", ttl)

            async def lapsed():
                return await adapter.store.get("c", "unrenewed") is None

            await until(lapsed)
            document = await adapter.store.get("c", "k")
            return bool(document and document.leased)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, watch()).result()


@asynccontextmanager
async def supplied(database, client_kind, **options):
    """An adapter on the application's pool of one connection, and a way to keep that connection busy."""
    url, name = database.server_url, database.name
    if client_kind == "asyncpg":
        async with asyncpg.create_pool(url, min_size=1, max_size=1) as pool:
            yield (
                PostgresCheckpoint(pool=pool, schema=name, **options),
                lambda: pool.fetch("SELECT pg_sleep(99)"),
            )
    elif client_kind in ("pymongo", "motor"):
        client = (AsyncMongoClient if client_kind == "pymongo" else AsyncIOMotorClient)(url, maxPoolSize=1)
        adapter = MongoDBCheckpoint(client=client, database=name, **options)
        yield adapter, lambda: client[name].agentdock_schema.find_one({"$where": "sleep(20000)"})
        await (client.close() or asyncio.sleep(0))
    elif client_kind == "cluster":
        async with RedisCluster.from_url(url.replace("+cluster", "")) as client:
            yield RedisCheckpoint(client=client, prefix=name, **options), None
    else:
        pool = BlockingConnectionPool.from_url(url, max_connections=1, socket_timeout=None)
        async with Redis.from_pool(pool) as client:
            yield RedisCheckpoint(client=client, prefix=name, **options), lambda: client.blpop([name], 99)


@pytest.mark.parametrize("database", ["pgbouncer", "mongodb_replica_set", "redis_cluster"], indirect=True)
async def test_a_lease_outlasts_a_blocked_loop_behind_a_pooler_or_on_a_cluster(database, tasks):
    await Leases(database.open().store, tasks, ttl=TTL).acquire("c", "k")
    assert block_until_a_lease_lapses(open_checkpoint(database.url))


@pytest.mark.parametrize(
    ("database", "client_kind"), [("mongodb", "motor"), ("redis_cluster", "cluster")], indirect=["database"]
)
async def test_a_lease_outlasts_a_blocked_loop_on_a_supplied_client(database, client_kind, tasks):
    async with supplied(database, client_kind) as (adapter, _):
        await Leases(adapter.store, tasks, ttl=TTL).acquire("c", "k")
        assert block_until_a_lease_lapses(open_checkpoint(database.url))


@pytest.mark.parametrize(
    ("database", "client_kind"),
    [("postgres", "asyncpg"), ("mongodb", "pymongo"), ("redis", "redis")],
    indirect=["database"],
)
async def test_a_used_up_pool_keeps_no_lease_waiting_and_is_named_as_the_cause(database, client_kind, tasks):
    other = database.open()
    await other.initialize()
    async with supplied(database, client_kind, outage_timeout=TTL * 1.2) as (adapter, occupy):
        await Leases(adapter.store, tasks, ttl=TTL).acquire("c", "k")
        tasks.spawn(occupy())
        await asyncio.sleep(0)
        with pytest.raises(CheckpointUnavailableError, match="used up the pool or client"):
            await adapter.store.get("c", "k")
        assert (await other.store.get("c", "k")).leased
        await tasks.cancel()


async def test_a_lease_that_is_granted_as_the_loop_blocks_is_kept(tasks):
    class Slow(MemoryCheckpoint):
        async def acquire(self, lease, ttl):
            granted = await super().acquire(lease, ttl)
            if lease.key == "k":
                assert block_until_a_lease_lapses(self)
            return granted

    held = await Leases(Slow().store, tasks, ttl=TTL).acquire("c", "k")
    await held.confirm(always=True)


async def test_a_loop_that_stays_blocked_loses_its_leases_and_the_log_says_where(tasks, caplog):
    adapter = MemoryCheckpoint()
    await Leases(adapter.store, tasks, ttl=0.1, max_stall=0.2).acquire("c", "k")
    while not [record for record in caplog.records if record.levelno == logging.ERROR]:
        block_until_a_lease_lapses(adapter, 0.1)
    assert not block_until_a_lease_lapses(adapter, 0.1)
    assert "gives up its leases" in caplog.text
    assert "in block_until_a_lease_lapses" in caplog.text


async def test_an_adapter_that_belongs_to_one_loop_is_never_called_from_another(tasks):
    loops = set()

    class Bound(MemoryCheckpoint):
        bound_to_loop = True

        async def renew(self, leases, ttl):
            loops.add(asyncio.get_running_loop())
            return await super().renew(leases, ttl)

    store = Bound().store
    await store.put("c", "k", Content(), expected=None)
    held = await Leases(store, tasks, ttl=0.1).acquire("c", "k")
    block_until_a_lease_lapses(MemoryCheckpoint(), 0.3)
    await held.confirm()
    assert loops == {asyncio.get_running_loop()}


async def test_a_time_limit_passes_over_a_blocked_loop_and_still_ends():
    with pytest.raises(TimeoutError), Timeout(0.1) as timeout:  # noqa: PT012
        time.sleep(0.2)  # noqa: ASYNC251
        await asyncio.sleep(0.001)
        survived = True
        await asyncio.Event().wait()
    assert survived
    assert timeout.used() == pytest.approx(0.1)
    assert asyncio.current_task().cancelling() == 0

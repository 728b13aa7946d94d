"""A process goes on when its database's primary moves, with real replicas."""

import asyncio
from contextlib import ExitStack

import pymongo
import pytest
import redis.asyncio as aioredis

from agentdock_checkpoint import CheckpointUnavailableError, Content, open_checkpoint
from agentdock_checkpoint_redis import RedisCheckpoint
from support.databases import PostgresDatabase, PostgresServer, Proxy, RedisDatabase, RedisServer
from support.databases.servers import HOST, PASSWORD, MongoDBMember, PostgresStandby, RedisCluster, RedisNode


@pytest.fixture
def start():
    """Starts a server for this test alone."""
    with ExitStack() as servers:
        yield servers.enter_context


async def until(condition):
    async with asyncio.timeout(60):
        while not await asyncio.to_thread(condition):  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def begin(store):
    """A lease with one record, on a store that has opened several connections."""
    await asyncio.gather(*[store.put("c", f"k{n}", Content(), expected=None) for n in range(5)])
    lease, _ = await store.acquire("c", "log", 600)
    assert await store.append(lease, 0, [b"before"], content=Content())
    return lease


async def finish(store, lease):
    assert await store.append(lease, 1, [b"after"])
    assert await store.read(await store.get("c", "log"), 0, 2) == [b"before", b"after"]


async def test_postgres_is_followed_when_the_first_host_of_the_url_becomes_a_standby(postgres, start):
    old = start(PostgresServer())
    new = start(PostgresStandby(old))
    place = PostgresDatabase(old.url)
    url = place.url.replace(f":{old.port}", f":{old.port},{HOST}:{new.port}")
    async with open_checkpoint(url, outage_timeout=10) as adapter:
        lease = await begin(adapter.store)
        await asyncio.to_thread(old.stop)
        PostgresDatabase(new.url).execute("SELECT pg_promote()")
        (old.folder / "data" / "standby.signal").touch()
        await asyncio.to_thread(old.start)
        await finish(adapter.store, lease)
    assert (b"after" in place.dump(), place.execute("SELECT pg_is_in_recovery()")) == (False, [(True,)])


async def test_postgres_is_followed_when_open_connections_turn_read_only(postgres, start):
    old = start(PostgresServer())
    place = PostgresDatabase(old.url)
    async with Proxy(place) as proxy:
        store = proxy.open(outage_timeout=5).store
        lease = await begin(store)
        new = start(PostgresStandby(old))
        PostgresDatabase(new.url).execute("SELECT pg_promote()")
        place.execute("ALTER SYSTEM SET default_transaction_read_only = on")
        place.execute("SELECT pg_reload_conf()")
        await until(lambda: place.execute("SHOW transaction_read_only") == [("on",)])
        proxy.point_at(new.url)
        await finish(store, lease)


@pytest.mark.parametrize("supplied", [False, True])
async def test_redis_is_followed_when_its_primary_is_demoted(redis, start, supplied):
    old, new = start(RedisServer()), start(RedisServer())
    place = RedisDatabase(old.url)
    async with Proxy(place) as proxy, aioredis.Redis.from_url(proxy.url.partition("?")[0]) as client:
        own = RedisCheckpoint(client=client, outage_timeout=5)
        store = (own if supplied else proxy.open(outage_timeout=5)).store
        with old.client() as first, new.client() as second:
            first.config_set("repl-diskless-sync-delay", 0)
            for each in (first, second):
                each.config_set("masterauth", PASSWORD)
            second.replicaof(HOST, old.port)
            lease = await begin(store)
            await until(
                lambda: (
                    first.wait(1, 100)
                    and second.info()["master_repl_offset"] == first.info()["master_repl_offset"]
                )
            )
            second.replicaof("NO", "ONE")
            first.replicaof(HOST, new.port)
        if not supplied:
            store.outage_timeout = 0.5
            with pytest.raises(CheckpointUnavailableError, match=r"read.only replica"):
                await store.acquire("c", "probe", 1)
            store.outage_timeout = 5
        proxy.point_at(new.url)
        await finish(store, lease)


async def test_a_redis_cluster_is_followed_when_a_replica_takes_over(redis, start):
    cluster, replica = start(RedisCluster()), start(RedisNode())
    async with open_checkpoint(cluster.url, outage_timeout=20) as adapter:
        lease = await begin(adapter.store)
        with RedisDatabase(cluster.url).client() as client:
            port = client.get_node_from_key("{c log}").port
        (old,) = [node for node in cluster.nodes if node.port == port]
        with old.client() as first, replica.client() as second:
            first.config_set("repl-diskless-sync-delay", 0)
            second.config_set("masterauth", PASSWORD)
            for node in cluster.nodes:
                second.cluster("MEET", HOST, node.port, node.bus_port)
            await until(lambda: second.cluster("INFO")["cluster_state"] == "ok")
            second.cluster("REPLICATE", first.cluster("MYID"))
            await until(lambda: second.info()["master_link_status"] == "up")
            old.kill()
            second.cluster("FAILOVER", "TAKEOVER")
        await finish(adapter.store, lease)


async def test_appends_go_on_through_a_mongodb_election_with_none_lost_or_doubled(mongodb, start):
    members = await asyncio.gather(*[asyncio.to_thread(start, MongoDBMember()) for _ in range(3)])
    hosts = [f"{HOST}:{member.port}" for member in members]
    settings = {"electionTimeoutMillis": 2000, "heartbeatIntervalMillis": 500}
    config = {"_id": "agentdock", "members": [{"_id": n, "host": host} for n, host in enumerate(hosts)]}
    with pymongo.MongoClient(hosts[0], directConnection=True) as first:
        first.admin.command("replSetInitiate", config | {"settings": settings})
    url = f"mongodb://{','.join(hosts)}/?replicaSet=agentdock"
    with pymongo.MongoClient(url) as client:
        await until(lambda: client.primary and len(client.secondaries) == 2)
        (primary,) = [member for member in members if member.port == client.primary[1]]
    async with open_checkpoint(url, outage_timeout=90) as adapter:
        store, under_way = adapter.store, asyncio.Event()

        async def write(key):
            lease, _ = await store.acquire("c", key, 600)
            count = after_the_crash = 0
            while after_the_crash < 3:
                assert await store.append(lease, count, [b"%d" % count], content=Content(tags=("t",)))
                count, after_the_crash = count + 1, after_the_crash + (primary.process.poll() is not None)
                under_way.set()
            document = await store.get("c", key)
            assert await store.read(document, 0, document.length) == [b"%d" % n for n in range(count)]

        writers = asyncio.gather(*map(write, "abcd"))
        await under_way.wait()
        await asyncio.to_thread(primary.kill)
        await writers

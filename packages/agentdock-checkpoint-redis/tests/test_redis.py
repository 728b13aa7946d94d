"""What is particular to Redis: clients, native expiry, and indexes kept apart from their documents."""

import asyncio
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
import redis.asyncio as aioredis
from redis import Redis as BlockingRedis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from agentdock_checkpoint import CheckpointError, Content
from agentdock_checkpoint.conformance import run_conformance
from agentdock_checkpoint_redis import RedisCheckpoint
from support.databases import Proxy


@pytest.mark.parametrize(
    ("database", "kind"),
    [("redis", aioredis.Redis), ("redis_cluster", aioredis.RedisCluster)],
    indirect=["database"],
)
async def test_a_supplied_client_that_decodes_replies_conforms_and_stays_open(database, kind, monkeypatch):
    async with kind.from_url(database.server_url.replace("+cluster", ""), decode_responses=True) as client:
        async with RedisCheckpoint(client=client, prefix=database.name) as adapter:
            await run_conformance(adapter)
            closings = []
            monkeypatch.setattr(client, "aclose", lambda: asyncio.sleep(0, closings.append(client)))
        monkeypatch.undo()
        assert closings == []


async def test_a_client_that_retries_by_itself_learns_that_its_writes_took_effect(redis):
    async with Proxy(redis) as proxy:
        url = proxy.url.replace(f"prefix={redis.name}", "")
        async with aioredis.Redis.from_url(url, retry=Retry(NoBackoff(), 3)) as client:
            store = RedisCheckpoint(client=client, prefix=redis.name).store
            lease, _ = await store.acquire("c", "k", 60)
            proxy.trap("only once").lose_reply()
            assert await store.append(lease, 0, [b"only once"], content=Content(), release=True)
            document = await store.get("c", "k")
            assert document.length == 1
            proxy.trap(document.version).lose_reply()
            assert await store.delete("c", "k", expected=document.version)


async def test_a_document_and_its_log_expire_together_and_after_the_lease(redis):
    store = redis.open().store
    lease, _ = await store.acquire("c", "k", 1000)
    with redis.client() as client:

        def seconds_left():
            (moment,) = {client.pexpiretime(f"{redis.name}:{{c k}}{suffix}") for suffix in ("", ":log")}
            return moment / 1000 - client.time()[0]

        await store.append(lease, 0, [b"0"], content=Content(ttl=100))
        assert seconds_left() == pytest.approx(1000, abs=30)
        await store.renew([lease], 2000)
        assert seconds_left() == pytest.approx(2000, abs=30)
        await store.release(lease)
        assert seconds_left() == pytest.approx(100, abs=30)


async def test_a_writer_frozen_past_its_intent_adds_its_entries_again(redis):
    reader = redis.open().store
    async with Proxy(redis) as proxy:
        trap = proxy.trap("the body", skip=1)
        content = Content(body=b"the body", tags=("t", "u"))
        writing = asyncio.create_task(proxy.open().store.put("c", "k", content, expected=None))
        assert await trap.catches(writing)
        with redis.client() as client:
            (intent,) = client.scan_iter(f"{redis.name}:*:intent:*")
            client.pexpireat(intent, 1)
            assert client.zcard(f"{redis.name}:index c t") == 1
            assert await reader.query("c", "t", limit=5) == []
            assert client.zcard(f"{redis.name}:index c t") == 0
        trap.deliver()
        assert await writing
    assert [len(await reader.query("c", tag, limit=5)) for tag in "tu"] == [1, 1]


async def test_an_evicted_log_is_reported_and_not_extended(redis):
    store = redis.open().store
    lease, _ = await store.acquire("c", "k", 60)
    await store.append(lease, 0, [b"0"])
    with redis.client() as client:
        client.delete(f"{redis.name}:{{c k}}:log")
    with pytest.raises(CheckpointError, match="noeviction"):
        await store.append(lease, 1, [b"1"])


async def test_a_full_server_refuses_a_write_whole(redis):
    if redis.server is None:
        pytest.skip("A server named by the environment isn't reconfigured.")
    store = redis.open().store
    lease, before = await store.acquire("c", "k", 60)
    with redis.client() as client:
        client.config_set("maxmemory", 1)
        try:
            with pytest.raises(CheckpointError, match="maxmemory"):
                await store.append(lease, 0, [b"0"], content=Content())
            assert await store.get("c", "k") == before.document
        finally:
            client.config_set("maxmemory", 0)


@pytest.mark.parametrize("database", ["redis_cluster"], indirect=True)
async def test_a_plain_url_to_a_cluster_says_what_to_use(database):
    async def use():
        async with RedisCheckpoint(database.url.replace("+cluster", "")) as adapter:
            for key in "abcdefgh":
                await adapter.store.get("c", key)

    with pytest.raises(CheckpointError, match=r"redis\+cluster://"):
        await use()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a url or a client"),
        ({"client": BlockingRedis()}, "redis.asyncio"),
        ({"url": "redis://localhost", "prefix": "{a}"}, "prefix must be"),
        ({"url": "redis://localhost", "ttl": 0}, "ttl must be"),
        ({"url": "redis://localhost?durable=maybe"}, "durable must be true or false"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        RedisCheckpoint(**options)


@contextmanager
def configured(database, name, value):
    """Change a setting of the server, or of the last node of a cluster."""
    server = database.server or pytest.skip("A server named by the environment isn't reconfigured.")
    with getattr(server, "nodes", [server])[-1].client() as client:
        before = client.config_get(name)[name]
        client.config_set(name, value)
        try:
            yield client
        finally:
            client.config_set(name, before)


@pytest.mark.parametrize("database", ["redis", "redis_cluster"], indirect=True)
@pytest.mark.parametrize(
    ("name", "value", "needed"),
    [
        ("appendonly", "no", "yes"),
        ("appendfsync", "everysec", "always"),
        ("maxmemory-policy", "allkeys-lru", "noeviction"),
        ("maxmemory-policy", "volatile-lru", "noeviction"),
    ],
)
async def test_a_server_that_can_lose_data_is_refused_unless_that_is_accepted(database, name, value, needed):
    with configured(database, name, value):
        with pytest.raises(CheckpointError, match=f"Set `{name} {needed}` on the server.*durable=False"):
            await database.open().initialize()
        assert database.dump() == b""
        await database.open(durable=False).initialize()
        async with RedisCheckpoint(f"{database.url}&durable=False") as adapter:
            assert await adapter.store.put("c", "k", Content(), expected=None)


async def test_a_supplied_client_of_a_server_that_evicts_is_refused(redis):
    with configured(redis, "maxmemory-policy", "allkeys-lru"):
        async with aioredis.Redis.from_url(redis.server_url, decode_responses=True) as client:
            with pytest.raises(CheckpointError, match="noeviction"):
                await RedisCheckpoint(client=client, prefix=redis.name).initialize()


async def test_a_server_that_comes_back_with_unsafe_settings_is_refused(redis):
    store = redis.open().store
    await store.open()
    with configured(redis, "appendfsync", "no") as client:
        client.client_kill_filter(skipme=True)
        with pytest.raises(CheckpointError, match="appendfsync always"):
            await store.put("c", "k", Content(), expected=None)


async def test_a_user_who_may_not_read_settings_or_publish_can_still_write(redis):
    url = redis.url.replace("//:", f"//{redis.name}:")
    rules = ["on", f">{urlsplit(url).password}", "~*", "+@all", "-config", "-@pubsub"]
    with redis.client() as client:
        client.execute_command("ACL", "SETUSER", redis.name, *rules)
        try:
            async with RedisCheckpoint(url) as adapter:
                assert await adapter.store.put("c", "k", Content(), expected=None)
            client.execute_command("ACL", "SETUSER", redis.name, "-info")
            with pytest.raises(CheckpointError, match="refused INFO"):
                await RedisCheckpoint(url).initialize()
        finally:
            client.acl_deluser(redis.name)


async def test_a_write_that_nobody_watches_publishes_nothing(redis):
    with redis.client() as client:
        before = client.info("commandstats").get("cmdstat_publish")
        assert await redis.open().store.put("c", "k", Content(), expected=None)
        assert client.info("commandstats").get("cmdstat_publish") == before


async def test_data_of_schema_version_1_is_selected_after_the_upgrade(redis):
    fields = {"body": "old", "tags": "t u ", "sort": "s", "stamp": "x", "version": "v", "incarnation": "v"}
    redis.set_schema_version(1)
    with redis.client() as client:
        client.hset(
            f"{redis.name}:{{c k}}", mapping=fields | {"length": 0, "token": "", "until": 0, "expires": ""}
        )
        for tag in "tu":
            client.zadd(f"{redis.name}:index c {tag}", {"s k x": 0})
        store = redis.open().store
        assert [each.body for each in await store.query("c", ["t", "u"], limit=5)] == [b"old"]
        assert await store.put("c", "k", Content(tags=("t",), orders={"o": "1"}), expected="v")
        assert (await store.count("c", "t", order="o"), await store.count("c", "u")) == (1, 0)
        assert client.get(f"{redis.name}:schema") == b"2"


@pytest.mark.parametrize("database", ["redis", "redis_cluster"], indirect=True)
async def test_tags_that_seldom_meet_are_paged_and_counted_in_an_order(database):
    store = database.open().store

    def content(n):
        tags = ("odd", "even") if n % 250 == 0 else ("odd", "evening") if n % 2 else ("even",)
        return Content(tags=tags, orders={"due": f"{1100 - n:04}", "overdue": ""} if n else {})

    await asyncio.gather(*[store.put("c", str(n), content(n), expected=None) for n in range(1100)])
    page = await store.query("c", ["odd", "even"], order="due", limit=3)
    assert [(each.key, each.sort) for each in page] == [("1000", "0100"), ("750", "0350"), ("500", "0600")]
    assert await store.count("c", ["odd", "even"]) == 5
    assert await store.count("c", ["odd", "even"], order="overdue") == 4
    assert await store.count("c", ["odd", "even"], order="due", start="0350", stop="0850") == 2


async def test_a_cancellation_is_never_lost_wherever_it_lands(redis):
    store = redis.open().store
    await store.now()
    for turns in range(12):
        reading = asyncio.create_task(store.get("c", "k"))
        for _ in range(turns):
            await asyncio.sleep(0)
        was_running = reading.cancel()
        await asyncio.wait([reading])
        assert reading.cancelled() == was_running, turns


async def test_an_adapter_closes_at_any_point_of_subscribing(redis):
    for turns in range(60):
        store = redis.open().store
        await store.now()
        with store.watch("c", "k", lambda: None):
            for _ in range(turns):
                await asyncio.sleep(0)
            async with asyncio.timeout(10):
                await store.close()

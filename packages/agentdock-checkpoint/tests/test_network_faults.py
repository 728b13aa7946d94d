"""A write that is cut off or frozen at any of its requests, through a proxy in front of a real server."""

import asyncio
import itertools
import time

import pytest

from agentdock_checkpoint import CheckpointUnavailableError, Content
from support.databases import Proxy

pytestmark = pytest.mark.parametrize("database", ["postgres", "pgbouncer", "mongodb", "redis"], indirect=True)


@pytest.fixture
async def proxy(database):
    async with Proxy(database) as proxy:
        yield proxy


async def at_each_request(proxy, scenario):
    """Run `scenario(key, start)` with its first request caught, then its second, and so on."""

    class NoMoreRequestsError(Exception):
        pass

    async def start(operation):
        trap, task = proxy.trap(key, skip), asyncio.create_task(operation)
        if not await trap.catches(task):
            raise NoMoreRequestsError(task.result())
        return trap, task

    for skip in itertools.count():
        key = f"{scenario.__name__}-{skip}"
        try:
            await scenario(key, start)
        except NoMoreRequestsError:
            assert skip > 0
            return


async def log(store, key):
    document = await store.get("c", key)
    return await store.read(document, 0, document.length)


async def listed(store, tag):
    return [document.key for document in await store.query("c", tag, limit=10)]


@pytest.mark.parametrize("fault", ["lose_request", "lose_reply"])
async def test_a_write_that_is_tried_again_takes_effect_once_and_says_so(proxy, fault):
    store = proxy.open().store

    async def faulty(start, operation):
        trap, task = await start(operation)
        getattr(trap, fault)()
        return await task

    async def appending(key, start):
        lease, _ = await store.acquire("c", key, 60)
        await store.append(lease, 0, [b"0"], content=Content(tags=(f"old-{key}",)))
        content = Content(tags=(key,))
        assert await faulty(start, store.append(lease, 1, [b"1", b"2"], content=content, release=True))
        assert await log(store, key) == [b"0", b"1", b"2"]
        assert (await listed(store, key), await listed(store, f"old-{key}")) == ([key], [])

    async def putting(key, start):
        version = await faulty(start, store.put("c", key, Content(tags=(key,)), expected=None))
        assert [document.version for document in await store.query("c", key, limit=10)] == [version]

    async def acquiring(key, start):
        lease, acquisition = await faulty(start, store.acquire("c", key, 60))
        assert acquisition.granted
        assert await store.append(lease, 0, [b"0"])

    async def deleting(key, start):
        lease, _ = await store.acquire("c", key, 60)
        await store.append(lease, 0, [b"0"], content=Content(tags=(key,)))
        assert await faulty(start, store.delete("c", key, lease=lease))
        assert await listed(store, key) == []

    for scenario in (appending, putting, acquiring, deleting):
        await at_each_request(proxy, scenario)


async def test_a_frozen_writer_cannot_change_what_its_successor_wrote(proxy, database):
    frozen, other = proxy.open().store, database.open().store

    async def scenario(key, start):
        await other.put("c", key, Content(), expected=None)
        lease, _ = await frozen.acquire("c", key, 0)
        trap, task = await start(frozen.append(lease, 0, [b"late"] * 3, content=Content(tags=(key,))))
        successor, _ = await other.acquire("c", key, 60)
        assert await other.append(successor, 0, [b"0"])
        trap.deliver()
        assert await task is False
        assert await other.append(successor, 1, [b"1"])
        assert (await log(other, key), await listed(other, key)) == ([b"0", b"1"], [])

    await at_each_request(proxy, scenario)


async def test_a_frozen_writer_keeps_its_index_entries_through_reads_and_purges(proxy, database):
    frozen, other = proxy.open().store, database.open().store

    async def scenario(key, start):
        version = await other.put("c", key, Content(tags=(f"kept-{key}",)), expected=None)
        trap, task = await start(frozen.put("c", key, Content(tags=(f"kept-{key}", key)), expected=version))
        committed = (await other.get("c", key)).version != version
        assert await listed(other, key) == ([key] if committed else [])
        assert await listed(other, f"kept-{key}") == [key]
        await other.purge()
        trap.deliver()
        assert await task
        assert await listed(other, key) == await listed(other, f"kept-{key}") == [key]

    await at_each_request(proxy, scenario)


async def test_a_writer_that_dies_after_a_deletion_leaves_no_records_past_a_purge(proxy, database):
    dying, other = proxy.open().store, database.open().store

    async def scenario(key, start):
        lease, _ = await dying.acquire("c", key, 60)
        trap, task = await start(dying.append(lease, 0, [b"private words"]))
        assert await other.delete("c", key)
        last = proxy.trap(key)
        trap.deliver()
        if await last.catches(task):
            task.cancel()
            last.lose_request()
        await asyncio.wait([task])
        await other.purge()
        assert b"private words" not in database.dump()

    await at_each_request(proxy, scenario)


async def test_idle_connections_that_were_dropped_are_replaced(proxy):
    store = proxy.open().store
    leases = await asyncio.gather(*[store.acquire("c", f"k{n}", 60) for n in range(8)])
    await proxy.drop_connections()
    assert await asyncio.gather(*[store.append(lease, 0, [b"0"]) for lease, _ in leases]) == [True] * 8


async def test_a_server_that_stops_answering_is_given_up_on(proxy, database):
    await database.open().initialize()
    store = proxy.open(outage_timeout=2).store
    await store.open()
    proxy.trap("unanswered").sprung.add_done_callback(lambda _: proxy.trap("unanswered"))  # And a second try.
    started = time.monotonic()
    with pytest.raises(CheckpointUnavailableError, match="didn't answer"):
        await store.get("c", "unanswered")
    assert time.monotonic() - started < 10
    assert await store.get("c", "answered") is None

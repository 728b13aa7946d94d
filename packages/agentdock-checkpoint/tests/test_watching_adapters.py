"""A write through one adapter wakes those who watch through another."""

import asyncio

import pytest

from agentdock_checkpoint import Content

notifying = pytest.mark.parametrize(
    "database", ["sqlite", "postgres", "mongodb_replica_set", "redis", "redis_cluster"], indirect=True
)


async def woken(event):
    async with asyncio.timeout(30):
        await event.wait()
    event.clear()


async def woken_by_writes(event, store, collection, key):
    """A hint may be lost while a listener starts, so this writes until one arrives."""
    async with asyncio.timeout(30):
        event.clear()
        while not event.is_set():
            found = await store.get(collection, key)
            await store.put(collection, key, Content(), expected=found and found.version)
            await asyncio.sleep(0.01)


@notifying
async def test_each_kind_of_write_wakes_the_watchers_of_its_document_and_no_others(database):
    reader, writer = database.open().store, database.open().store
    lease, _ = await writer.acquire("c", "k", 600)
    await writer.put("c", "k", Content(), expected=lease.token)
    mine, other, marker = asyncio.Event(), asyncio.Event(), asyncio.Event()
    with (
        reader.watch("c", "k", mine.set),
        reader.watch("c", "o", other.set),
        reader.watch("m", "m", marker.set),
    ):
        for event in (mine, other, marker):
            await woken(event)
        await woken_by_writes(marker, writer, "m", "m")
        for write in (
            lambda: writer.append(lease, 0, [b"0"]),
            lambda: writer.release(lease),
            lambda: writer.delete("c", "k"),
            lambda: writer.put("c", "k", Content(), expected=None),
        ):
            assert not mine.is_set()
            await write()
            await woken(mine)
            # A cluster repeats a hint for each of its nodes.
            await asyncio.sleep(0.1 if "cluster" in database.url else 0)
            mine.clear()
        assert not other.is_set()


@notifying
async def test_a_collection_can_be_watched_while_a_document_already_is(database):
    reader, writer = database.open().store, database.open().store
    first, second = asyncio.Event(), asyncio.Event()
    with reader.watch("c", "k", first.set):
        await woken(first)
        with reader.watch("queue", None, second.set):
            await woken(second)
            await woken_by_writes(second, writer, "queue", "anything")
        await woken_by_writes(first, writer, "c", "k")


@pytest.mark.parametrize("database", ["postgres", "redis"], indirect=True)
async def test_watching_goes_on_after_a_restart(database):
    server = database.server or pytest.skip("A server named by the environment isn't restarted.")
    reader, writer, event = database.open().store, database.open().store, asyncio.Event()
    with reader.watch("c", "k", event.set):
        await woken(event)
        await asyncio.to_thread(server.restart)
        await woken(event)
        await woken_by_writes(event, writer, "c", "k")


@pytest.mark.parametrize("database", ["pgbouncer", "mongodb"], indirect=True)
async def test_an_adapter_that_cannot_listen_still_wakes_its_own_watchers(database):
    store, event = database.open().store, asyncio.Event()
    with store.watch("c", "k", event.set):
        await store.put("c", "k", Content(), expected=None)
        await woken(event)


@notifying
async def test_closing_ends_the_listener(database):
    before, adapter, event = asyncio.all_tasks(), database.open(), asyncio.Event()
    with adapter.store.watch("c", "k", event.set):
        await woken(event)
    await adapter.close()
    assert [task for task in asyncio.all_tasks() - before if "agentdock" in repr(task)] == []


async def test_a_write_in_another_thread_wakes_a_watcher_on_its_own_loop(sqlite):
    store, loops, event = sqlite.open().store, [], asyncio.Event()
    with store.watch("c", "k", lambda: (loops.append(asyncio.get_running_loop()), event.set())):
        await woken(event)
        await asyncio.to_thread(asyncio.run, store.put("c", "k", Content(), expected=None))
        await woken(event)
    assert set(loops) == {asyncio.get_running_loop()}

"""What the store and `open_checkpoint` do with no database to ask."""

import asyncio
import importlib.metadata
import sys

import pytest

from agentdock_checkpoint import (
    MAX_BYTES,
    CheckpointError,
    CheckpointUnavailableError,
    Content,
    MemoryCheckpoint,
    make_key,
    open_checkpoint,
    take_url_option,
)


@pytest.mark.parametrize("name", ["a b", "{a}", "é", "a\n", "\0", "a" * 257])
async def test_a_name_outside_the_contract_is_refused_and_make_key_mends_it(name):
    store = MemoryCheckpoint().store
    for operation in (
        store.get("c", name),
        store.delete(name, "k"),
        store.acquire("c", name, 1),
        store.query("c", name, limit=1),
        store.put("c", "k", Content(tags=(name,)), expected=None),
        store.put("c", "k", Content(sort=name), expected=None),
    ):
        with pytest.raises(CheckpointError, match="make_key"):
            await operation
    assert await store.put("c", make_key(name), Content(), expected=None)


async def test_an_empty_or_oversized_append_is_refused():
    store = MemoryCheckpoint().store
    lease, _ = await store.acquire("c", "k", 60)
    with pytest.raises(CheckpointError, match="at least one"):
        await store.append(lease, 0, [])
    with pytest.raises(CheckpointError, match="limit is 4,194,304"):
        await store.append(lease, 0, [b"", bytes(MAX_BYTES + 1)])


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("memory:", "MemoryCheckpoint"),
        ("sqlite:///a.sqlite", "SqliteCheckpoint"),
        ("postgres://localhost/app", "PostgresCheckpoint"),
        ("postgresql://me@/app?host=/run/postgresql", "PostgresCheckpoint"),
        ("mongodb://localhost:1,[::1]:2/app?appName=@a@", "MongoDBCheckpoint"),
        ("rediss://:a%40b@localhost/1", "RedisCheckpoint"),
        ("redis+cluster://localhost", "RedisCheckpoint"),
    ],
)
def test_the_scheme_picks_the_adapter(url, name):
    assert type(open_checkpoint(url)).__name__ == name


def test_options_reach_the_adapter():
    assert open_checkpoint("redis://localhost", ttl=60).session_ttl == 60


def test_a_missing_adapter_names_its_package(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: importlib.metadata.EntryPoints())
    with pytest.raises(ImportError, match="agentdock-checkpoint-postgres"):
        open_checkpoint("postgresql://localhost")


@pytest.mark.parametrize(
    "url",
    [
        "me:hunter2@localhost",
        "mysql://me:hunter2@localhost",
        "postgresql://me:hunter2",
        "postgresql://me:12/hunter2@localhost",
        "mongodb://me:a@hunter2@localhost",
        "mongodb://me:12?hunter2@localhost/?a=b",
        "redis://:hunter2#@localhost",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(ValueError, match="URL must") as raised:
        open_checkpoint(url)
    assert "hunter2" not in str(raised.value)


def test_an_adapters_option_leaves_the_rest_of_the_url_as_it_was():
    url = "db://me:a%2Fb@localhost/app?a=%20&own=x%3Ay&b="
    assert take_url_option(url, "own", schemes=("db",)) == ("db://me:a%2Fb@localhost/app?a=%20&b=", "x:y")


async def test_threads_that_share_a_memory_adapter_lose_no_update():
    store = MemoryCheckpoint().store
    await store.put("c", "k", Content(), expected=None)

    async def count():
        written = 0
        for _ in range(2000):
            seen = await store.get("c", "k")
            content = Content(body=seen.body + b"x", tags=("t",))
            written += bool(await store.put("c", "k", content, expected=seen.version))
        return written

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        written = await asyncio.gather(*[asyncio.to_thread(asyncio.run, count()) for _ in range(4)])
    finally:
        sys.setswitchinterval(interval)
    assert len((await store.get("c", "k")).body) == sum(written)


async def test_a_purge_that_always_fails_halfway_gives_up():
    class HalfReachable(MemoryCheckpoint):
        def is_transient(self, error):
            return True

        async def purge(self):
            yield
            raise ConnectionError

    with pytest.raises(CheckpointUnavailableError, match="purge"):
        await HalfReachable().store.purge()


async def test_a_purge_may_outlast_the_outage_timeout_and_starts_again_after_a_fault():
    done = []

    class Slow(MemoryCheckpoint):
        def is_transient(self, error):
            return True

        async def purge(self):
            for batch in range(8):
                await asyncio.sleep(0.1)
                done.append(batch)
                if done == [0, 1, 2, 3]:
                    raise ConnectionError
                yield

    store = Slow().store
    store.outage_timeout = 1
    await store.purge()
    assert done == [*range(4), *range(8)]


async def test_a_selection_outside_the_contract_is_refused():
    store, many = MemoryCheckpoint().store, [str(n) for n in range(129)]
    for operation, message in [
        (store.count("c", []), "a tag or an order"),
        (store.count("c", many), "limit is 128"),
        (store.count("c", "t", order="a b"), "make_key"),
        (store.query("c", "t", stop="a b", limit=1), "make_key"),
        (store.query("c", "t", offset=-1, limit=1), "offset must be"),
        (store.put("c", "k", Content(orders={"o": "a b"}), expected=None), "make_key"),
        (store.put("c", "k", Content(orders=dict.fromkeys(many[:17], "")), expected=None), "limit is 16"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            await operation

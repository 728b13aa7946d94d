"""What the store and `open_checkpoint` refuse before any database is asked."""

import importlib.metadata

import pytest

from agentdock_checkpoint import (
    MAX_BYTES,
    CheckpointError,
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

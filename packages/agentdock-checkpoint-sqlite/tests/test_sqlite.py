"""What is particular to SQLite: the file, and commits that are shared."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import pytest

from agentdock_checkpoint import CheckpointError, CheckpointUnavailableError, Content, open_checkpoint
from agentdock_checkpoint_sqlite import SqliteCheckpoint, schema
from agentdock_checkpoint_sqlite.connection import Connection, Mode


@pytest.fixture
async def connection(tmp_path):
    async with Connection(lambda: sqlite3.connect(tmp_path / "db", isolation_level=None)) as connection:
        await connection.execute("CREATE TABLE t (n UNIQUE)")
        yield connection


def insert(*numbers):
    return lambda db: db.executemany("INSERT INTO t VALUES (?)", [[n] for n in numbers]).rowcount


async def together(connection, submit):
    """The outcomes of the jobs that `submit` queues while the thread is busy."""
    gate = threading.Event()
    busy = connection.run(Mode.BARE, lambda db: gate.wait())
    jobs = submit()
    gate.set()
    await busy
    return await asyncio.gather(*jobs, return_exceptions=True)


async def test_concurrent_writes_share_a_commit(connection):
    statements = []
    await connection.set_trace_callback(statements.append)
    outcomes = await together(
        connection, lambda: [connection.run(Mode.FLUSHED, insert(n)) for n in range(50)]
    )
    assert (outcomes, statements.count("COMMIT")) == ([1] * 50, 1)


async def test_a_failed_or_cancelled_write_leaves_no_trace_and_spares_its_neighbours(connection):
    def submit():
        jobs = [connection.run(Mode.FLUSHED, insert(*numbers)) for numbers in ([1], [2, 1], [3], [4])]
        jobs[2].cancel()
        return jobs

    outcomes = await together(connection, submit)
    assert list(map(type, outcomes)) == [int, sqlite3.IntegrityError, asyncio.CancelledError, int]
    assert await connection.execute_fetchall("SELECT n FROM t") == [(1,), (4,)]


async def test_a_commit_is_flushed_if_any_of_its_writes_needs_it(connection):
    def is_flushed(db):
        return db.execute("PRAGMA synchronous").fetchone() == (2,)

    assert [await connection.run(mode, is_flushed) for mode in [Mode.UNFLUSHED, Mode.FLUSHED] * 2] == [
        False,
        True,
    ] * 2
    mixed = [Mode.UNFLUSHED, Mode.FLUSHED]
    assert (
        await together(connection, lambda: [connection.run(mode, is_flushed) for mode in mixed]) == [True] * 2
    )


async def test_folders_are_made_and_a_relative_path_is_fixed_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapter = open_checkpoint("sqlite:///a/b%20c/agent.sqlite")
    monkeypatch.chdir(tmp_path.parent)
    async with adapter:
        assert (tmp_path / "a/b c/agent.sqlite-wal").exists()


async def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("words " * 100)
    with pytest.raises(CheckpointError, match="not a database"):
        await SqliteCheckpoint(path).initialize()
    assert path.read_text() == "words " * 100


def test_a_path_that_names_no_file_is_refused():
    with pytest.raises(ValueError, match="MemoryCheckpoint"):
        SqliteCheckpoint(":memory:")
    with pytest.raises(ValueError, match="sqlite:///relative"):
        open_checkpoint("sqlite://agent.sqlite")


async def test_a_lock_held_elsewhere_stops_writes_but_not_reads(sqlite):
    store = sqlite.open(outage_timeout=1.5).store
    await store.open()
    with closing(sqlite3.connect(sqlite.path)) as other:
        other.execute("BEGIN IMMEDIATE")
        writing = asyncio.create_task(store.put("c", "k", Content(), expected=None))
        assert await store.get("c", "k") is None
        with pytest.raises(CheckpointUnavailableError, match="locked"):
            await writing
    assert await store.put("c", "other", Content(), expected=None)


async def test_event_loops_in_several_threads_share_an_adapter(sqlite):
    store = sqlite.open().store
    await store.open()

    async def write(tag):
        for n in range(20):
            assert await store.put("c", f"{tag}{n}", Content(tags=("t",)), expected=None)

    await asyncio.gather(write("a"), *[asyncio.to_thread(asyncio.run, write(tag)) for tag in "bc"])
    assert len(await store.query("c", "t", limit=100)) == 60


async def test_event_loops_that_start_together_open_one_connection(tmp_path):
    opened, together = [], threading.Barrier(4)

    class Counted(SqliteCheckpoint):
        async def connect(self):
            opened.append(self)
            await asyncio.sleep(0.1)
            await super().connect()

    def use():
        together.wait()
        return asyncio.run(adapter.store.get("c", "k"))

    adapter = Counted(tmp_path / "db")
    assert await asyncio.gather(*[asyncio.to_thread(use) for _ in range(4)]) == [None] * 4
    await adapter.close()
    assert len(opened) == 1


async def test_a_flush_is_asked_to_pass_the_drives_cache(sqlite, monkeypatch):
    opened, connect = [], sqlite3.connect

    def remember(*arguments, **options):
        opened.append(connect(*arguments, **options))
        return opened[-1]

    monkeypatch.setattr(sqlite3, "connect", remember)
    await sqlite.open().initialize()
    assert [db.execute("PRAGMA fullfsync").fetchone() for db in opened] == [(1,)]


async def test_data_of_schema_version_1_is_selected_after_the_upgrade(sqlite, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "_MIGRATIONS", schema._MIGRATIONS[:1])
        await sqlite.open().initialize()
    sqlite.execute("""INSERT INTO agentdock_documents (collection, key, incarnation, version, tags)
        VALUES ('c', 'k', 'v', 'v', '["t", "u"]'), ('c', 'other', 'v', 'v', '["t"]')""")
    store = sqlite.open().store
    assert [each.key for each in await store.query("c", ["t", "u"], limit=5)] == ["k"]
    assert await store.put("c", "k", Content(tags=("t", "u"), orders={"o": "1"}), expected="v")
    assert [await store.count("c", ["t", "u"], order=order) for order in (None, "o")] == [1, 1]
    assert await store.delete("c", "k")
    assert sqlite.execute("SELECT key FROM agentdock_tags") == [("other",)]


async def test_only_its_owner_can_read_a_new_file_and_an_existing_one_keeps_its_mode(sqlite):
    async with sqlite.open():
        assert {path.stat().st_mode & 0o777 for path in sqlite.path.parent.glob(f"{sqlite.name}*")} == {0o600}
    sqlite.path.chmod(0o660)
    await sqlite.open().initialize()
    assert sqlite.path.stat().st_mode & 0o777 == 0o660

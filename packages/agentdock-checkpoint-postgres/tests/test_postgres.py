"""What is particular to PostgreSQL: pools, schemas and rights."""

import asyncio
from urllib.parse import urlsplit
from zlib import crc32

import asyncpg
import pytest

from agentdock_checkpoint import CheckpointError, Content, Cursor
from agentdock_checkpoint.conformance import run_conformance
from agentdock_checkpoint_postgres import PostgresCheckpoint
from agentdock_checkpoint_postgres import schema as migrations
from support.databases import Proxy


async def test_a_supplied_pool_conforms_and_stays_open(postgres):
    async with asyncpg.create_pool(postgres.server_url, min_size=1, max_size=3) as pool:
        async with PostgresCheckpoint(pool=pool, schema=postgres.name) as adapter:
            await run_conformance(adapter)
        assert await pool.fetchval("SELECT 1") == 1


async def test_a_page_of_a_large_index_reads_only_its_own_rows(postgres):
    await postgres.open().initialize()
    postgres.execute(f"""INSERT INTO {postgres.name}.agentdock_documents
        (collection, key, incarnation, version, tags, sort)
        SELECT 'c', n, n, n, array['t'], n FROM generate_series(10000, 14999) n""")
    async with asyncpg.create_pool(postgres.server_url, min_size=1, max_size=1) as pool:

        async def rows_read():
            await pool.execute("SELECT pg_stat_force_next_flush()")
            sql = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_user_tables WHERE schemaname = $1"
            return await pool.fetchval(sql, postgres.name)

        store = PostgresCheckpoint(pool=pool, schema=postgres.name).store
        await pool.execute(f"ANALYZE {postgres.name}.agentdock_tags, {postgres.name}.agentdock_documents")
        before = await rows_read()
        for descending in [False, True] * 10:
            assert (
                len(await store.query("c", "t", after=Cursor("12500", ""), limit=5, descending=descending))
                == 5
            )
        assert 100 <= await rows_read() - before < 500


async def test_a_prepared_schema_needs_no_right_to_create(postgres):
    await postgres.open().initialize()
    role, url = postgres.name, urlsplit(postgres.url)
    postgres.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'limited'")
    try:
        postgres.execute(f"GRANT USAGE ON SCHEMA {postgres.name} TO {role}")
        postgres.execute(
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {postgres.name} TO {role}"
        )
        netloc = f"{role}:limited@{url.netloc.rpartition('@')[2]}"
        async with PostgresCheckpoint(url._replace(netloc=netloc).geturl()) as adapter:
            assert await adapter.store.put("c", "k", Content(tags=("t",)), expected=None)
    finally:
        postgres.execute(f"DROP OWNED BY {role}")
        postgres.execute(f"DROP ROLE {role}")


@pytest.mark.parametrize("database", ["postgres", "pgbouncer"], indirect=True)
async def test_an_unknown_database_is_named(database):
    url = urlsplit(database.url)._replace(path="/nowhere").geturl()
    with pytest.raises(CheckpointError, match='"nowhere" does not exist'):
        await PostgresCheckpoint(url).initialize()


@pytest.mark.parametrize("schema", ["", 'a"; DROP SCHEMA b', "a$$", "a" * 64])
def test_a_schema_name_that_is_not_plain_is_refused(schema):
    with pytest.raises(ValueError, match="schema must be"):
        PostgresCheckpoint("postgresql://localhost", schema=schema)


def test_a_url_or_a_pool_is_needed():
    with pytest.raises(ValueError, match="either a url or a pool"):
        PostgresCheckpoint()


async def test_connections_that_go_silent_are_replaced(postgres):
    await postgres.open().initialize()
    async with Proxy(postgres) as proxy:
        store = proxy.open(outage_timeout=3).store
        await asyncio.gather(*[store.put("c", key, Content(body=b"kept"), expected=None) for key in "kab"])
        trap = proxy.trap("silence")
        found = await store.get_many("c", ["k", "silence"])
        assert (trap.sprung.done(), found["k"].body) == (True, b"kept")


async def test_only_a_watched_write_sends_a_notification(postgres):
    reader, writer = postgres.open().store, postgres.open().store
    heard, listening = asyncio.Queue(), asyncio.Event()
    connection = await asyncpg.connect(postgres.server_url)
    channel = f"agentdock_{crc32(f'agentdock {postgres.name}'.encode()) >> 1}"
    await connection.add_listener(channel, lambda *notification: heard.put_nowait(notification[-1]))
    await writer.put("c", "early", Content(), expected=None)
    with reader.watch("c", "watched", listening.set):
        await listening.wait()
        for key in ("unwatched", "watched"):
            await writer.put("c", key, Content(), expected=None)
        assert await heard.get() == "c watched"
    await connection.close()


async def test_writes_are_flushed_even_if_the_session_is_set_not_to(postgres):
    await postgres.open().initialize()
    postgres.execute(f"CREATE TABLE {postgres.name}.seen (setting text)")
    postgres.execute(f"""CREATE FUNCTION {postgres.name}.note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO {postgres.name}.seen VALUES (current_setting('synchronous_commit'));
        RETURN NULL; END $$""")
    postgres.execute(f"""CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT OR UPDATE OR DELETE
        ON {postgres.name}.agentdock_documents INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION {postgres.name}.note()""")
    async with PostgresCheckpoint(f"{postgres.url}&synchronous_commit=off") as adapter:
        version = await adapter.store.put("c", "k", Content(), expected=None)
        await adapter.store.put("c", "k", Content(), expected=version)
        lease, _ = await adapter.store.acquire("c", "k", 60)
        await adapter.store.append(lease, 0, [b"0"])
        await adapter.store.delete("c", "k")
    assert postgres.execute(f"SELECT * FROM {postgres.name}.seen") == [("on",)] * 5


async def test_a_server_that_never_flushes_is_refused_unless_that_is_accepted(postgres):
    if postgres.server is None:
        pytest.skip("A server named by the environment isn't reconfigured.")
    postgres.execute("ALTER SYSTEM SET fsync = off")
    try:
        postgres.server.restart()
        with pytest.raises(CheckpointError, match=r"`fsync = on`.*durable=False"):
            await postgres.open().initialize()
        async with PostgresCheckpoint(f"{postgres.url}&durable=false") as adapter:
            assert await adapter.store.put("c", "k", Content(), expected=None)
    finally:
        postgres.execute("ALTER SYSTEM RESET fsync")
        postgres.server.restart()


async def test_data_of_schema_version_1_is_selected_after_the_upgrade(postgres, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "_MIGRATIONS", migrations._MIGRATIONS[:1])
        old = postgres.open().store
        version = await old.put("c", "k", Content(body=b"old", tags=("t", "u")), expected=None)
        await old.put("c", "other", Content(tags=("t",)), expected=None)
    store = postgres.open().store
    assert [each.body for each in await store.query("c", ["t", "u"], limit=5)] == [b"old"]
    assert await store.put("c", "k", Content(tags=("t", "u"), orders={"o": "1"}), expected=version)
    assert [await store.count("c", ["t", "u"], order=order) for order in (None, "o")] == [1, 1]
    assert await store.delete("c", "k")
    assert postgres.execute(f"SELECT key FROM {postgres.name}.agentdock_tags") == [("other",)]

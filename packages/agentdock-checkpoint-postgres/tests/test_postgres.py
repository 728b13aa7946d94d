"""What is particular to PostgreSQL: pools, schemas and rights."""

import asyncio
from urllib.parse import urlsplit

import asyncpg
import pytest

from agentdock_checkpoint import CheckpointError, Content, Cursor
from agentdock_checkpoint.conformance import run_conformance
from agentdock_checkpoint_postgres import PostgresCheckpoint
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

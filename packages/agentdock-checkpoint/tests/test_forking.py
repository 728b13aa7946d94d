"""An adapter that connected before its process forked, as under a server that preloads its application."""

import subprocess
import sys
import textwrap

import pytest

HEADER = """
import asyncio, os, sys
from agentdock_checkpoint import Content, open_checkpoint

def put(key):
    return adapter.store.put("c", key, Content(body=b"kept"), expected=None)

adapter, loop = open_checkpoint(sys.argv[1], outage_timeout=10), asyncio.new_event_loop()
"""


def output_of(source, *arguments):
    command = [sys.executable, "-c", HEADER + textwrap.dedent(source), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, check=True)
    assert "Traceback" not in done.stderr
    return done.stdout


async def test_parent_and_child_both_go_on(database):
    source = """
        loop.run_until_complete(adapter.initialize())
        if os.fork() == 0:
            asyncio.run(put("child"))
            os._exit(0)
        os.wait()
        loop.run_until_complete(put("parent"))
        loop.run_until_complete(adapter.close())
    """
    output_of(source, database.url)
    assert (await database.open().store.get_many("c", ["child", "parent"])).keys() == {"child", "parent"}


async def test_a_child_loses_no_write_when_its_parent_closes_the_file(sqlite):
    source = """
        asyncio.run(put("parent"))
        from_child, to_parent = os.pipe()
        from_parent, to_child = os.pipe()
        if os.fork() == 0:
            asyncio.run(put("early"))
            os.write(to_parent, b".")
            os.read(from_parent, 1)
            asyncio.run(put("late"))
            os._exit(0)
        os.close(to_parent)
        os.read(from_child, 1)
        asyncio.run(adapter.close())
        os.write(to_child, b".")
        os.wait()
    """
    output_of(source, sqlite.url)
    assert len(await sqlite.open().store.get_many("c", ["parent", "early", "late"])) == 3


def test_a_blocking_saver_works_in_the_child(sqlite):
    source = """
        config = {"configurable": {"thread_id": "t"}}
        adapter.saver.get_tuple(config)
        if os.fork() == 0:
            import signal
            signal.alarm(20)
            print(adapter.saver.get_tuple(config), flush=True)
            os._exit(0)
        os.wait()
    """
    assert output_of(source, sqlite.url) == "None\n"


@pytest.mark.parametrize(
    ("database", "adapter"),
    [
        ("postgres", "PostgresCheckpoint(pool=await asyncpg.create_pool(url), schema=name)"),
        ("mongodb", "MongoDBCheckpoint(client=pymongo.AsyncMongoClient(url), database=name)"),
        ("redis", "RedisCheckpoint(client=redis.asyncio.Redis.from_url(url), prefix=name)"),
    ],
    indirect=["database"],
    ids=["postgres", "mongodb", "redis"],
)
def test_a_supplied_client_is_refused_in_the_child(database, adapter):
    source = f"""
        import asyncpg, pymongo, redis.asyncio
        from agentdock_checkpoint_mongodb import MongoDBCheckpoint
        from agentdock_checkpoint_postgres import PostgresCheckpoint
        from agentdock_checkpoint_redis import RedisCheckpoint

        async def make(url, name):
            return {adapter}

        adapter = loop.run_until_complete(make(*sys.argv[2:]))
        loop.run_until_complete(adapter.initialize())
        if os.fork() == 0:
            try:
                asyncio.run(put("child"))
            except Exception as error:
                print(error, flush=True)
        else:
            os.wait()
            assert loop.run_until_complete(put("parent"))
        os._exit(0)
    """
    assert "before the process forked" in output_of(source, database.url, database.server_url, database.name)

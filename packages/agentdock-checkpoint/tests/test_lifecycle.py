"""Starting, restarting and ending, with real servers and processes."""

import asyncio
import subprocess
import sys
import textwrap
from urllib.parse import urlsplit

import pytest

from agentdock_checkpoint import CheckpointError, CheckpointUnavailableError, Content, open_checkpoint
from support.databases import ALL_KINDS
from support.databases.servers import HOST

each_kind = pytest.mark.parametrize("database", ALL_KINDS, indirect=True)
each_server = pytest.mark.parametrize("database", ALL_KINDS[1:], indirect=True)


def start_program(database, source):
    header = f"""
        import asyncio, sys
        from agentdock_checkpoint import Content, open_checkpoint
        store = open_checkpoint({database.url!r}).store
    """
    program = textwrap.dedent(header) + textwrap.dedent(source)
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe, stderr=pipe, text=True)


def own_server(database):
    return database.server or pytest.skip("A server named by the environment isn't restarted.")


@pytest.mark.parametrize("database", ["sqlite", "postgres", "pgbouncer", "mongodb", "redis"], indirect=True)
def test_eight_processes_initialize_an_empty_database_and_share_a_counter(database):
    source = """
        async def count():
            while True:
                seen = await store.get("c", "count")
                content = Content(body=(seen.body if seen else b"") + b"x")
                if await store.put("c", "count", content, expected=seen and seen.version):
                    return len(content.body)

        async def main():
            print(*[await count() for _ in range(5)])
            await store.close()

        print("ready", flush=True)
        sys.stdin.read(1)
        asyncio.run(main())
    """
    programs = [start_program(database, source) for _ in range(8)]
    assert [program.stdout.readline() for program in programs] == ["ready\n"] * 8
    for program in programs:
        print(file=program.stdin, flush=True)
    outputs, errors = zip(*[program.communicate(timeout=60) for program in programs], strict=True)
    assert errors == ("",) * 8
    assert sorted(map(int, " ".join(outputs).split())) == list(range(1, 41))


@each_kind
def test_an_unclosed_adapter_serves_a_second_event_loop_and_lets_the_process_end(database):
    source = """
        asyncio.run(store.put("c", "k", Content(body=b"kept"), expected=None))
        print(asyncio.run(store.get("c", "k")).body.decode())
    """
    program = start_program(database, source)
    try:
        output, errors = program.communicate(timeout=60)
    finally:
        program.kill()
    assert (output, program.returncode) == ("kept\n", 0)
    assert "Traceback" not in errors


@pytest.mark.parametrize("database", ["postgres", "mongodb", "redis"], indirect=True)
async def test_a_second_live_event_loop_is_refused_until_the_adapter_is_closed(database):
    adapter = database.open()

    async def use():
        async with adapter:
            return await adapter.store.get("c", "k")

    await adapter.initialize()
    with pytest.raises(CheckpointError, match="connected on another event loop"):
        await asyncio.to_thread(asyncio.run, use())
    await adapter.close()
    assert await asyncio.to_thread(asyncio.run, use()) is None


@each_server
@pytest.mark.parametrize("ending", ["stop", "kill"])
async def test_appends_go_on_through_a_restart_with_none_lost_or_doubled(database, ending):
    server, store = own_server(database), database.open().store
    restarted = False

    async def write(lease):
        count = 0
        while not (restarted and count):
            content = Content(tags=("t",), sort=str(count)) if count % 2 else None
            assert await store.append(lease, count, [b"%d" % count], content=content)
            count += 1
        document = await store.get("c", lease.key)
        assert await store.read(document, 0, document.length) == [b"%d" % n for n in range(count)]

    leases = [(await store.acquire("c", f"k{n}", 120))[0] for n in range(6)]
    writers = asyncio.gather(*map(write, leases))
    while len(await store.query("c", "t", limit=10)) < len(leases):
        assert not writers.done()
    await asyncio.to_thread(getattr(server, ending))
    await asyncio.to_thread(server.start)
    restarted = True
    await writers
    assert len(await store.query("c", "t", limit=10)) == len(leases)


@pytest.mark.parametrize("database", ["postgres", "mongodb", "mongodb_replica_set", "redis"], indirect=True)
async def test_a_write_survives_a_crash_in_the_instant_after_it_returns(database):
    server, store = own_server(database), database.open().store
    lease, _ = await store.acquire("c", "k", 120)
    for position in range(4):
        assert await store.append(lease, position, [b"record"], content=Content(body=bytes(500_000)))
        server.kill()
        server.start()
        assert await store.read(await store.get("c", "k"), position, position + 1) == [b"record"]
        assert (await store.get("c", "k")).length == position + 1


@pytest.mark.parametrize("database", ["postgres", "mongodb", "redis"], indirect=True)
async def test_a_long_outage_fails_clearly_and_the_adapter_works_afterwards(database):
    server, adapter = own_server(database), database.open(outage_timeout=3.5)
    await adapter.store.put("c", "k", Content(), expected=None)
    server.kill()
    with pytest.raises(CheckpointUnavailableError, match=rf"couldn't reach its database .*{server.port}"):
        await adapter.store.get("c", "k")
    await adapter.close()
    server.start()
    assert await adapter.store.get("c", "k")


@each_server
async def test_a_wrong_password_is_refused_without_retries_or_the_password(database):
    url = urlsplit(database.url)
    netloc = f"{url.username or 'nobody'}:hunter2@{url.netloc.rpartition('@')[2]}"
    with pytest.raises(CheckpointError, match=r"(?i)authentication|password") as raised:
        await open_checkpoint(url._replace(netloc=netloc).geturl()).initialize()
    assert type(raised.value) is CheckpointError
    assert "hunter2" not in str(raised.getrepr(style="native"))


async def test_a_server_that_has_never_answered_is_not_waited_for(unused_tcp_port):
    async def refused(scheme):
        adapter = open_checkpoint(f"{scheme}://me:hunter2@{HOST}:{unused_tcp_port}", outage_timeout=3600)
        with pytest.raises(CheckpointUnavailableError, match=str(unused_tcp_port)) as raised:
            await adapter.initialize()
        assert "hunter2" not in str(raised.value)

    await asyncio.gather(*map(refused, ["postgresql", "mongodb", "redis", "redis+cluster"]))


async def test_a_newer_schema_is_refused_and_left_alone(database):
    await database.open().initialize()
    database.set_schema_version(99)
    before = database.dump()
    with pytest.raises(CheckpointError, match=r"schema version 99.*Upgrade"):
        await database.open().store.put("c", "k", Content(), expected=None)
    assert database.dump() == before


async def test_deleted_and_expired_documents_leave_nothing_behind(database):
    store = database.open().store
    for key, ttl in {"deleted": None, "expired": 0, "kept": None}.items():
        lease, _ = await store.acquire("c", key, 60)
        content = Content(body=key.encode(), tags=("t", key), ttl=ttl)
        await store.append(lease, 0, [b"record of " + key.encode()], content=content, release=True)
    await store.delete("c", "deleted")
    assert b"deleted" not in database.dump()
    await store.purge()
    assert b"expired" not in database.dump()
    assert b"record of kept" in database.dump()


@pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)
async def test_a_backlog_of_expired_documents_is_not_counted(database):
    store = database.open().store
    contents = [Content(tags=("t", "u"), ttl=0 if n % 100 else None) for n in range(1100)]
    await asyncio.gather(*[store.put("c", str(n), each, expected=None) for n, each in enumerate(contents)])
    assert (await store.count("c", "t"), await store.count("c", ["t", "u"])) == (11, 11)


async def test_a_damaged_record_is_returned_as_it_is_stored(database):
    store = database.open().store
    lease, _ = await store.acquire("c", "k", 60)
    await store.append(lease, 0, [b"0", b"1", b"2"])
    database.overwrite_record("c", "k", 1, b"\xff")
    assert await store.read(await store.get("c", "k"), 0, 3) == [b"0", b"\xff", b"2"]

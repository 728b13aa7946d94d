"""What a database, its contents or a machine's clock may do to sessions."""

import asyncio
from datetime import timedelta

import pytest
from bson import Int64
from pymongo.errors import OperationFailure

from agentdock import InvalidArgumentError, RunNotFoundError, SessionBusyError, StorageError
from agentdock_checkpoint import Content, open_checkpoint
from support.agents import codes, collect
from support.databases import Proxy

from .deployment import SHORT
from .shop import answer

servers = pytest.mark.parametrize("database", ["postgres", "mongodb", "redis"], indirect=True)

NAMES = [
    *[(None, "c"), ("a", "c"), ("A", "c"), ("a", "C"), ("a ", "c"), ("None", "c")],
    *[("a:b", "c"), ("a", "b:c"), ("a/b", "c"), ("a", "b/c"), ("a%2Fb", "c"), (None, "a/c")],
    *[("*", "*"), ("%", "%"), ("_", "_"), ("$ne", '{"$ne": null}'), ("{a}", "{c}"), ("'", "' OR ''='")],
    *[("\u00e9", "c"), ("e\u0301", "c"), ("\u0430", "\u0441"), ("租户", "会话"), ("a\0", "c"), ("a", "c\0")],
    *[("n" * 999 + "1", "c"), ("n" * 999 + "2", "c"), ("idle", "c"), ("wait", "c")],
]


async def test_no_spelling_of_an_id_reaches_another_session(site):
    writer, agent = await site.replica(), site.agent
    for n, (namespace, name) in enumerate(NAMES):
        await writer.run(f"o{n} refund", session_id=name, run_id=name, session_namespace=namespace)

    for n, (namespace, name) in enumerate(NAMES):
        where = {"session_namespace": namespace}
        left = sorted(other for space, other in NAMES[n:] if space == namespace)
        assert sorted(each.session_id for each in (await agent.list_sessions(**where)).items) == left
        for status in (None, "waiting_for_approval"):
            runs = await agent.list_runs(status=status, **where)
            assert sorted(each.run_id for each in runs.items) == left
        assert (await agent.get_session(name, **where)).messages[0].text == f"o{n} refund"
        assert (await agent.get_run(name, **where)).approval_requests[0].tool_call.input == {"order": f"o{n}"}

        assert await agent.delete_session(name, **where) is True

        assert await agent.get_session(name, **where) is None
        assert await agent.stop(name, **where) is False
        with pytest.raises(RunNotFoundError):
            await collect(agent.events(name, session_id=name, **where))


async def test_a_message_of_20_mb_is_stored_whole_and_one_past_the_limit_is_refused(site):
    writer = await site.replica()
    prompt = "".join(f"{n:>98}é" for n in range(200_000)) + "\no1"

    assert (await writer.run(prompt, session_id="s")).text == answer("o1")

    is_whole = await site.texts() == [prompt, answer("o1")]
    assert is_whole
    with pytest.raises(InvalidArgumentError, match=r"limit|more than|at most"):
        await site.agent.run(prompt * 8, session_id="other")
    assert await site.agent.get_session("other") is None


def server_of(site):
    return site.database.server or pytest.skip("A server that the environment names isn't restarted.")


@servers
async def test_a_run_goes_on_through_a_crash_of_the_database(site):
    server, owner = server_of(site), await site.replica()
    waiting = await owner.run("o1 refund ship notify", session_id="s", run_id="r")
    running = owner.resume("r", site.ledger.review(waiting), session_id="s")
    await site.effect("o1", "ship")
    following = asyncio.create_task(collect(site.agent.events("r", session_id="s")))

    await asyncio.to_thread(server.kill)
    site.ledger.release()
    await asyncio.to_thread(server.start)

    result = await running
    assert (result.text, codes(result)) == (answer("o1"), [])
    assert (await site.agent.get_session("s")).messages == result.messages
    assert await following == await collect(site.agent.events("r", session_id="s"))


async def test_a_write_that_pymongo_numbers_by_mistake_after_a_restart_is_tried_again(mongodb):
    write = {"insert": "any", "documents": [{}], "txnNumber": Int64(1)}
    if mongodb.server is None:
        pytest.skip("A server that the environment names may not be standalone.")
    with mongodb.client() as client, pytest.raises(OperationFailure) as refusal:
        client[mongodb.name].command(write)

    assert mongodb.open().is_transient(refusal.value)


@servers
async def test_a_long_outage_fails_the_run_and_it_is_recovered_afterwards(site):
    server = server_of(site)
    await site.agent.run("hello", session_id="s")
    agent = site.local(open_checkpoint(site.database.url, outage_timeout=4), lease_ttl=SHORT)
    handle = await agent.stream("o1 ship notify", session_id="s", run_id="r")
    await site.effect("o1", "ship")

    await asyncio.to_thread(server.kill)
    site.ledger.release()
    result = await handle.result()
    await asyncio.to_thread(server.start)

    assert (result.status, result.error_code) == ("failed", "storage_unavailable")
    assert site.ledger.count("o1", "notify") == 0
    recovered = await site.agent.recover("r", session_id="s", on_busy="wait")
    assert (recovered.text, codes(recovered)) == (answer("o1"), ["tool_outcome_unknown"])


@servers
async def test_dropped_connections_and_lost_replies_double_nothing(site):
    async with Proxy(site.database) as proxy:
        agent = site.local(proxy.open())
        for n, marker in enumerate(['"kind":"run"', '"kind":"started"', "notify done", '"kind":"ended"']):
            await proxy.drop_connections()
            trap = proxy.trap(marker)
            running = asyncio.create_task(agent.run(f"o{n} notify", session_id="s"))
            assert await trap.catches(running)
            trap.lose_reply()
            assert ((await running).text, codes(await running)) == (answer(f"o{n}"), [])
        await agent.close()

    roles = [message.role for message in (await site.agent.get_session("s")).messages]
    assert roles == ["user", "assistant", "tool", "assistant"] * 4


@servers
async def test_a_machines_clock_changes_neither_order_nor_leases(site):
    hour, began = 3600, await site.store.now()
    behind, ahead = await site.replica(), await site.replica()
    await behind.shift_clock(-hour)
    await ahead.shift_clock(hour)
    await ahead.run("o1", session_id="first", run_id="r1")
    running = behind.stream("o2 ship refund", session_id="s", run_id="r2", approval_timeout=hour / 2)
    await site.effect("o2", "ship")

    with pytest.raises(SessionBusyError):
        await ahead.run("refused", session_id="s")
    assert await ahead.delete_idle_sessions(timedelta(minutes=30)) == 0
    await behind.shift_clock(-hour)
    site.ledger.release()
    result = await ahead.resume_stream("r2", site.ledger.review(await running), session_id="s")
    await behind.run("o3", session_id="last", run_id="r3")

    assert (result.text, codes(result)) == (answer("o2"), [])
    assert await site.listed() == ["r3", "r2", "r1"]
    assert [each.session_id for each in (await site.agent.list_sessions()).items] == ["last", "s", "first"]
    times = [event.timestamp.timestamp() for event in behind.seen + ahead.seen]
    assert all(abs(time - began) < hour / 4 for time in times)


@servers
async def test_a_dead_process_with_a_fast_clock_holds_its_session_no_longer(site):
    victim = await site.victim()
    await victim.shift_clock(3600)
    victim.run("o1 ship", session_id="s", run_id="r")
    await site.effect("o1", "ship")
    await victim.kill()

    await site.orphaned("r")
    assert await site.works()


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
async def test_a_step_back_of_the_clock_that_sqlite_shares_keeps_the_lease_and_the_transcript(site):
    owner, other = await site.replica(), await site.replica()
    first = await other.run("o1", session_id="s")
    running = owner.run("o2 ship refund", session_id="s", run_id="r")
    await site.effect("o2", "ship")
    await asyncio.gather(owner.shift_clock(-3600), other.shift_clock(-3600))

    with pytest.raises(SessionBusyError):
        await other.run("refused", session_id="s")
    site.ledger.release()
    second = await other.resume("r", site.ledger.review(await running), session_id="s")

    assert (second.text, codes(second)) == (answer("o2"), [])
    assert (await other.get_session("s")).messages == first.messages + second.messages


DAMAGE = {
    "flipped bit": (lambda data: data[:-3] + bytes([data[-3] ^ 1]) + data[-2:], "storage_damaged"),
    "cut short": (lambda data: data[:3], "storage_damaged"),
    "pickle": (lambda data: b"cthis\ns\n.", "storage_damaged"),
    "newer format": (lambda data: b"\x1f" + data[1:], "storage_format_unsupported"),
}


async def test_an_unreadable_record_is_an_error_for_its_session_alone(site):
    writer, agent = await site.replica(), site.agent
    sound = await writer.run("o1 refund", session_id="s", run_id="sound")
    for n, (damage, code) in enumerate(DAMAGE.values()):
        name = f"s{n}"
        waiting = await writer.run(f"{name} refund", session_id=name, run_id=name)
        session = await site.store.get("sessions", f"/{name}")
        *earlier, last = await site.store.read(session, 0, session.length)
        site.database.overwrite_record("sessions", session.key, len(earlier), damage(last))

        for attempt in (
            agent.get_session(name),
            agent.get_run(name),
            agent.run("again", session_id=name, on_pending_approval="supersede"),
            agent.resume(name, site.ledger.review(waiting), session_id=name),
            agent.stop(name),
            collect(agent.events(name, session_id=name)),
        ):
            with pytest.raises(StorageError, match=name) as raised:
                await attempt
            assert raised.value.code == code

        assert await site.store.get("sessions", session.key) == session
        assert await site.store.read(session, 0, session.length) == [*earlier, damage(last)]
        assert site.ledger.count(name, "refund") == 0
        assert "sound" in await site.listed("waiting_for_approval")
        assert "sound" in await site.listed()
        assert await agent.delete_session(name)
        assert await site.works(name)
    assert (await agent.resume("sound", site.ledger.review(sound), session_id="s")).status == "completed"


@pytest.mark.parametrize("collection", ["sessions", "runs"])
async def test_an_unreadable_summary_leaves_the_lists_working(site, collection):
    for name in ("sound", "damaged"):
        await site.agent.run(f"{name} refund", session_id=name, run_id=name)
    document = await site.store.get(collection, "/damaged")
    content = Content(body=b"scribbled over", tags=("/", "wait/"), sort=document.sort)
    assert await site.store.put(collection, document.key, content, expected=document.version)

    with pytest.raises(StorageError, match="damaged"):
        await site.agent.get_run("damaged")
    assert await site.listed() == ["sound"]
    assert "sound" in await site.listed("waiting_for_approval")
    assert "sound" in [each.session_id for each in (await site.agent.list_sessions()).items]


async def test_the_context_and_the_api_key_are_nowhere_in_the_store(site):
    context = {"token": "marker-5c1f09"}
    victim = await site.victim()
    waiting = await site.agent.run("o1 lookup delegate refund poll", context, session_id="s", run_id="r")
    stored = site.database.dump()
    victim.resume("r", site.ledger.review(waiting), context, session_id="s")
    await site.effect("o1", "poll")
    await victim.kill()
    site.ledger.release()
    result = await site.agent.recover("r", context, session_id="s", on_busy="wait")
    stored += site.database.dump()

    assert (result.text, codes(result)) == (answer("o1"), [])
    assert b"refund done" in stored
    assert site.provider.api_key in site.provider.headers[-1]["authorization"]
    for secret in (context["token"], site.provider.api_key):
        assert secret.encode() not in stored
        assert secret not in str(site.provider.requests)

"""Sessions go whole, with their runs and children, and only when they may."""

import asyncio
from itertools import count

import pytest

from agentdock import open_checkpoint
from support.agents import codes

from .deployment import SHORT, until
from .replicas import DiedError
from .shop import answer
from .worker import Trap

only_redis = pytest.mark.parametrize("database", ["redis"], indirect=True)


async def fill(site, name):
    """A session with two runs, of which the second waits on a child. Returns what marks its data."""
    await site.agent.run(f"{name} notify", session_id=name, run_id=f"{name}-1")
    await site.agent.run(f"{name} delegate refund", session_id=name, run_id=f"{name}-2")
    incarnation = (await site.store.get("sessions", f"/{name}")).incarnation
    return [name.encode(), incarnation.encode()]


def remains(site, marks):
    stored = site.database.dump()
    return [mark for mark in marks if mark in stored]


async def test_retention_spares_sessions_that_run_or_wait_and_takes_an_orphan_that_nothing_continues(site):
    victim, owner = await site.victim("orphaned"), await site.replica()
    victim.run("o1 ship", session_id="orphaned", run_id="r1")
    await owner.run("hello", session_id="running")
    running = owner.run("o2 ship", session_id="running")
    await owner.run("o3 refund", session_id="waiting")
    await owner.run("o4", session_id="idle")
    await owner.run("o5", session_id="idle", session_namespace="elsewhere")
    await site.effect("o1", "ship")
    await site.effect("o2", "ship")
    await victim.kill()
    await site.orphaned("r1")

    assert await site.agent.delete_idle_sessions(3600) == 0
    assert await site.agent.delete_idle_sessions(0) == 2
    assert await site.agent.delete_idle_sessions(0, all_namespaces=True) == 1

    statuses = {each.session_id: each.status for each in (await site.agent.list_sessions()).items}
    assert statuses == {"running": "running", "waiting": "waiting_for_approval"}
    site.ledger.release()
    assert (await running).text == answer("o2")


async def test_retention_that_races_with_new_runs_takes_none_of_them(site):
    owner, sweeper = await site.replica(), await site.replica()

    async def converse():
        for turn in range(15):
            waiting = await owner.run(f"o{turn} refund", session_id="s", on_busy="wait")
            decisions = site.ledger.review(waiting)
            result = await owner.resume(waiting.run_id, decisions, session_id="s", on_busy="wait")
            assert (result.text, codes(result)) == (answer(f"o{turn}"), [])

    conversation = asyncio.create_task(converse())
    while not conversation.done():
        await sweeper.delete_idle_sessions(0)
    await conversation

    await sweeper.delete_idle_sessions(0)
    assert remains(site, [b"run_", b"refund"]) == []


async def test_a_session_that_goes_while_it_is_read_is_wholly_gone(site, monkeypatch):
    other, read = await site.replica(), site.store.read
    await other.run("o1 notify", session_id="s")

    async def read_too_late(*where):
        assert await other.delete_session("s")
        return await read(*where)

    monkeypatch.setattr(site.store, "read", read_too_late)
    assert await site.agent.get_session("s") is None


async def kill_while_deleting(site, name, trap):
    """Returns whether the trap sprang."""
    victim = await site.replica(lease_ttl=SHORT, trap=trap)
    try:
        return not await victim.delete_session(name)
    except DiedError:
        return True


async def test_a_deletion_killed_at_any_write_is_undone_or_finished_by_the_next_sweep(site):
    marks = {}
    for write in count(1):
        traps = {f"{when}-{write}-doomed": Trap(write=write, when=when) for when in ("before", "after")}
        for name in traps:
            marks[name] = await fill(site, name)
        if not any(await asyncio.gather(*(kill_while_deleting(site, *each) for each in traps.items()))):
            break
    assert write > 8

    kept = [name for name in marks if await site.agent.get_session(name)]
    await site.agent.delete_idle_sessions(3600)

    assert remains(site, [mark for name in marks if name not in kept for mark in marks[name][:2]]) == []
    assert sorted(await site.listed("waiting_for_approval")) == sorted(f"{name}-2" for name in kept)
    for name in kept:
        decisions = site.ledger.review(await site.agent.get_run(f"{name}-2"))
        result = await site.agent.resume(f"{name}-2", decisions, session_id=name, on_busy="wait")
        assert (result.text, site.ledger.count(name, "refund")) == (answer(name), 1)

    # A second deletion meets what the first one wrote.
    for name in kept:
        assert await kill_while_deleting(site, name, Trap(write=4, when="after"))
    await until(
        lambda: swept(site, [mark for each in marks.values() for mark in each], idle_for=0), seconds=30
    )


async def swept(site, marks, *, idle_for):
    await site.agent.delete_idle_sessions(idle_for)
    return not remains(site, marks)


@only_redis
async def test_a_session_expires_whole_but_not_while_it_runs_or_waits(site):
    agent = site.local(open_checkpoint(site.database.url, ttl=0.5))

    async def outlast_the_ttl():
        await agent.run("hello", session_id="canary")
        await until(lambda: is_gone("canary"))

    async def is_gone(name):
        return await agent.get_session(name) is None

    waiting = await agent.run("doomed delegate refund ship", session_id="doomed", run_id="doomed-1")
    marks = [b"doomed", (await site.store.get("sessions", "/doomed")).incarnation.encode()]
    await outlast_the_ttl()
    handle = await agent.resume_stream("doomed-1", site.ledger.review(waiting), session_id="doomed")
    await site.effect("doomed", "ship")
    await outlast_the_ttl()
    assert await site.listed("running") == ["doomed-1"]
    assert remains(site, marks[:2]) == marks[:2]
    site.ledger.release()
    result = await handle.result()
    assert (result.text, codes(result)) == (answer("doomed"), [])

    while session := await agent.get_session("doomed"):
        assert session.messages == result.messages
        await asyncio.sleep(0.01)
    assert await agent.get_run("doomed-1") is None
    assert "doomed-1" not in await site.listed()

    async def is_swept_by_other_runs():
        await agent.run("hello", session_id="canary")
        return not remains(site, marks)

    await until(is_swept_by_other_runs)

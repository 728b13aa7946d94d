"""A process dies or freezes at a chosen moment, and another takes over."""

import asyncio

import pytest

from agentdock import RunOrphanedError, SessionBusyError
from agentdock_contracts import reduce_agent_events
from support.agents import codes, collect, told

from .deployment import until
from .shop import answer


async def crash_in_tools(site, prompt="o1 notify+ship+poll"):
    """Kill a run once `notify` has a stored result, and `ship` and `poll` have had their effects."""
    victim = await site.victim()
    victim.stream(prompt, session_id="s", run_id="r")
    await site.effect("o1", "ship")
    await site.effect("o1", "poll")
    await until(lambda: reduce_agent_events(victim.seen).tool_results)
    await victim.kill()
    site.ledger.release()
    return victim


async def test_recovery_keeps_results_and_runs_only_an_idempotent_tool_again(site):
    await crash_in_tools(site)
    await site.orphaned("r")
    assert (await site.listed("orphaned"), await site.listed("running")) == (["r"], [])
    assert [session.status for session in (await site.agent.list_sessions()).items] == ["orphaned"]

    replicas = [await site.replica() for _ in range(3)]
    recoveries = [replica.recover("r", session_id="s", on_busy="wait") for replica in replicas]
    result, *others = await asyncio.gather(*recoveries)

    assert (result.text, codes(result)) == (answer("o1"), ["tool_outcome_unknown"])
    assert others == [result, result]
    notified, shipped, polled = told(site.provider.requests[-1])
    assert (notified, polled) == ("notify done", "poll done")
    assert "unknown" in shipped
    first, second = site.ledger.lines("o1", "poll")
    assert first["key"] == second["key"]
    assert await site.listed("orphaned") == []


async def test_the_next_run_waits_for_a_dead_process_and_closes_its_run(site):
    await crash_in_tools(site)

    assert await site.works(on_busy="wait")

    abandoned = await site.agent.recover("r", session_id="s")
    assert (abandoned.status, abandoned.error_code) == ("failed", "run_abandoned")
    assert codes(abandoned) == ["tool_outcome_unknown"] * 2
    (listed,) = (await site.agent.list_runs(status="failed")).items
    assert (listed.run_id, listed.error_code) == ("r", "run_abandoned")
    assert site.ledger.count("o1", "poll") == 1


async def test_a_dead_process_keeps_its_session_until_the_lease_lapses(site):
    owner = await site.replica()
    owner.run("o1 ship", session_id="s", run_id="r")
    await site.effect("o1", "ship")
    await owner.kill()

    with pytest.raises(SessionBusyError):
        await site.agent.recover("r", session_id="s")
    assert await site.listed("running") == ["r"]


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
async def test_an_approval_reaches_a_child_whose_lease_outlasts_its_parents(site):
    waiting = await site.agent.run("o1 delegate refund", session_id="s", run_id="r")
    parent = await site.store.get("sessions", "/s")
    (child,) = await site.store.query("sessions", f"@{parent.incarnation}", limit=2)
    # As after a crash between taking the child's lease and the next renewal of both.
    await site.store.acquire("sessions", child.key, 3)

    result = await site.agent.resume("r", site.ledger.review(waiting), session_id="s")

    assert (codes(result), site.ledger.count("o1", "refund")) == ([], 1)


async def test_a_stop_ends_the_run_of_a_dead_process(site):
    await crash_in_tools(site)

    assert await site.agent.stop("r") is True

    stopped = await site.agent.recover("r", session_id="s")
    assert (stopped.status, codes(stopped)) == ("cancelled", ["tool_outcome_unknown"] * 2)
    assert await site.works()


async def test_a_repeated_run_id_follows_a_dying_process_and_then_recovers_its_run(site):
    await crash_in_tools(site)

    handle = await site.agent.stream("o1 notify+ship+poll", session_id="s", run_id="r")

    assert (await handle.result()).text == answer("o1")
    assert await collect(handle) == await collect(site.agent.events("r", session_id="s"))
    assert site.ledger.count("o1", "poll") == 2


@pytest.mark.parametrize("sequel", ["recover", "stop"])
async def test_a_stream_cut_by_a_crash_is_rejoined_at_any_position(site, sequel):
    victim = await site.victim()
    victim.stream("o1 notify ponder", session_id="s", run_id="r")
    # This is seen ahead of the journal, so the crash usually loses it.
    await until(lambda: "Let me think. " in [m.text for m in reduce_agent_events(victim.seen).messages])
    await victim.kill()
    site.provider.release()

    with pytest.raises(RunOrphanedError):
        await collect(site.agent.events("r", session_id="s"))
    await (site.agent.stop("r") if sequel == "stop" else site.agent.recover("r", session_id="s"))

    replay = await collect(site.agent.events("r", session_id="s"))
    state, result = reduce_agent_events(replay), await site.agent.recover("r", session_id="s")
    assert state.status == result.status == ("cancelled" if sequel == "stop" else "completed")
    assert state.messages == [message for message in result.messages if message.role == "assistant"]
    for events in (victim.seen, replay):
        for index, event in enumerate(events, 1):
            rest = await collect(site.agent.events("r", session_id="s", after=event.logical_sequence))
            assert reduce_agent_events(events[:index] + rest) == state


@pytest.mark.parametrize("plan", ["ship notify", "delegate ship notify"])
@pytest.mark.parametrize("sequel", ["replaced", "deleted", "deleted and made again"])
async def test_a_thawed_process_writes_nothing_and_starts_nothing(site, plan, sequel):
    await site.agent.run("hello", session_id="s")
    victim = await site.replica(lease_ttl=2 if "delegate" in plan else 1)
    late = victim.run(f"o1 {plan}", session_id="s", run_id="r")
    await site.effect("o1", "ship")
    await victim.freeze()
    await site.orphaned("r")
    if sequel != "replaced":
        assert await site.agent.delete_session("s")
    if sequel == "deleted and made again":
        await site.agent.run("hello", session_id="s")
    if sequel != "deleted":
        run_id = "next" if sequel == "replaced" else "r"
        await site.agent.run("o2 refund", session_id="s", run_id=run_id)

    async def everything():
        agent = site.agent
        return await agent.get_session("s"), await agent.list_sessions(), await agent.list_runs()

    before = await everything()
    site.ledger.release()
    await victim.thaw()

    assert ((await late).status, (await late).error_code) == ("failed", "run_lease_lost")
    await victim.close(60)
    assert await everything() == before
    assert site.ledger.count("o1", "notify") == 0
    assert await site.works(on_pending_approval="supersede")


async def test_a_thawed_process_that_nobody_replaced_finishes_its_run(site):
    victim = await site.victim()
    running = victim.run("o1 ship notify", session_id="s", run_id="r")
    await site.effect("o1", "ship")
    await victim.freeze()
    await site.orphaned("r")
    site.ledger.release()
    await victim.thaw()

    assert ((await running).text, codes(await running)) == (answer("o1"), [])

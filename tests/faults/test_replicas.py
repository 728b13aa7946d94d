"""Live processes that share a database."""

import asyncio

import pytest

from agentdock import InvalidResumeError, RunConflictError, RunResult, SessionBusyError
from agentdock_contracts import reduce_agent_events
from support.agents import codes, collect
from support.databases import DURABLE

from .deployment import SHORT, until
from .shop import answer

and_pgbouncer = pytest.mark.parametrize("database", [*DURABLE, "pgbouncer"], indirect=True)


async def connected(site, count):
    replicas = [await site.replica() for _ in range(count)]
    await asyncio.gather(*(replica.initialize() for replica in replicas))
    return replicas


@and_pgbouncer
async def test_eight_processes_start_on_an_empty_database_and_one_of_their_approvals_counts(site):
    replicas = await connected(site, 8)
    for order in ("o1", "o2", "o3"):
        waiting = await replicas[0].run(f"{order} notify+refund+wipe", session_id="s")
        decisions = site.ledger.review(waiting)
        clicks = [replica.resume(waiting.run_id, decisions, session_id="s") for replica in replicas]
        outcomes = await asyncio.gather(*clicks, return_exceptions=True)

        (winner,) = [each for each in outcomes if not isinstance(each, InvalidResumeError | SessionBusyError)]
        assert (winner.text, codes(winner)) == (answer(order), ["tool_rejected"])
        assert (site.ledger.count(order, "refund"), site.ledger.count(order, "notify")) == (1, 1)


async def test_a_run_is_found_in_the_inbox_and_resumed_after_its_process_is_gone(site):
    first, second = await connected(site, 2)
    waiting = await first.stream("o1 lookup refund", session_id="s", principal="user-7")
    await first.kill()

    (listed,) = (await second.list_runs(status="waiting_for_approval")).items
    assert (listed.principal, listed.approval_requests) == ("user-7", waiting.approval_requests)
    result = await second.resume_stream(listed.run_id, site.ledger.review(listed), session_id="s")

    assert result.text == answer("o1")
    assert [line["pid"] for line in site.ledger.lines("o1", "refund")] == [second.pid]
    assert await site.listed("waiting_for_approval") == []
    assert await collect(site.agent.events(listed.run_id, session_id="s")) == first.seen + second.seen


@and_pgbouncer
async def test_a_stop_from_another_process_keeps_the_text_that_was_seen(site):
    owner = await site.replica()
    running = owner.stream("o1 ponder", session_id="s", run_id="r")
    await until(lambda: "Let me think. " in [m.text for m in reduce_agent_events(owner.seen).messages])

    assert await site.agent.stop("r") is True

    assert (await running).status == await site.status("r") == "cancelled"
    await site.provider.disconnected()
    last = (await site.agent.get_session("s")).messages[-1]
    assert (last.text, last.status) == ("Let me think. ", "incomplete")
    assert await site.agent.stop("r") is False
    assert await site.works()


async def test_a_stop_from_another_process_reaches_a_child_agents_tool(site):
    owner = await site.replica()
    running = owner.run("o1 delegate ship notify", session_id="s", run_id="r")
    await site.effect("o1", "ship")

    assert await site.agent.stop("r") is True

    assert ((await running).status, codes(await running)) == ("cancelled", ["tool_cancelled"])
    site.ledger.release()
    await owner.close(60)
    assert site.ledger.count("o1", "notify") == 0
    assert await site.works()


async def test_a_waiting_run_that_another_process_stopped_cannot_be_resumed(site):
    owner = await site.replica()
    waiting = await owner.run("o1 refund", session_id="s", run_id="r")

    assert await site.agent.stop("r") is True

    with pytest.raises(InvalidResumeError):
        await owner.resume("r", site.ledger.review(waiting), session_id="s")
    assert site.ledger.count("o1", "refund") == 0
    assert await site.listed("waiting_for_approval") == []
    assert (await owner.run("again", session_id="s")).status == "completed"


async def test_a_race_of_stop_and_resume_has_one_winner(site):
    resumer, stopper = await connected(site, 2)
    for attempt in range(12):
        order = f"o{attempt}"
        waiting = await site.agent.run(f"{order} refund", session_id="s", run_id=order)
        resuming = resumer.resume(order, site.ledger.review(waiting), session_id="s")
        await asyncio.sleep(attempt / 2000)
        resumed, stopped = await asyncio.gather(resuming, stopper.stop(order), return_exceptions=True)

        refunds = site.ledger.count(order, "refund")
        assert await site.status(order) == ("cancelled" if stopped is True else "completed")
        if not isinstance(resumed, RunResult):
            assert isinstance(resumed, InvalidResumeError | SessionBusyError)
            assert (stopped, refunds) == (True, 0)
        elif stopped is True:
            assert resumed.status == "cancelled"  # The stop came second, and found a running run.
        else:
            assert (stopped, resumed.status, refunds) == (False, "completed", 1)


@and_pgbouncer
async def test_another_process_follows_live_text_and_rejoins_at_any_position(site):
    owner, followed = await site.replica(), []
    running = owner.stream("o1 lookup+notify ponder", session_id="s", run_id="r")
    await site.provider.hanging()

    async for event in site.agent.events("r", session_id="s"):
        followed.append(event)
        if "Let me think. " in [message.text for message in reduce_agent_events(followed).messages]:
            site.provider.release()

    assert (await running).text == f"Let me think. {answer('o1')}"
    assert followed == owner.seen
    for index, event in enumerate(followed, 1):
        rest = await collect(site.agent.events("r", session_id="s", after=event.logical_sequence))
        assert rest == followed[index:]


async def test_a_busy_session_refuses_other_processes_or_queues_them(site):
    owner, *others = await connected(site, 4)
    running = owner.run("o0 ship", session_id="s", run_id="r")
    await site.effect("o0", "ship")

    with pytest.raises(SessionBusyError):
        await site.agent.run("refused", session_id="s")
    with pytest.raises(SessionBusyError):
        await site.agent.recover("r", session_id="s")
    with pytest.raises(SessionBusyError):
        await site.agent.delete_session("s")
    queued = [other.run(f"q{n} notify", session_id="s", on_busy="wait") for n, other in enumerate(others)]
    await asyncio.gather(*(other.ping() for other in others))
    assert len(site.provider.requests) == 1
    site.ledger.release()

    turns = [[message.text for message in each.messages] for each in await asyncio.gather(running, *queued)]
    texts = await site.texts()
    assert sorted(texts[start : start + 4] for start in range(0, len(texts), 4)) == turns
    assert len(site.provider.requests[-1]["messages"]) == 15


async def test_a_run_id_sent_to_several_processes_at_once_is_one_run(site):
    replicas = await connected(site, 4)
    streams = [replica.stream("o1 ship", session_id="s", run_id="r") for replica in replicas]
    await until(lambda: all(replica.seen for replica in replicas) or any(each.done() for each in streams))
    with pytest.raises(RunConflictError):
        await site.agent.run("o1 ship", session_id="other", run_id="r")
    with pytest.raises(RunConflictError):
        await site.agent.run("o2 ship", session_id="s", run_id="r")
    site.ledger.release()

    results = [*await asyncio.gather(*streams), await site.agent.run("o1 ship", session_id="s", run_id="r")]
    assert results[0].text == answer("o1")
    assert all(result == results[0] for result in results)
    assert all(replica.seen == replicas[0].seen for replica in replicas)
    assert (site.ledger.count("o1", "ship"), len(site.provider.requests)) == (1, 2)


async def test_a_run_id_raced_for_by_several_sessions_goes_to_one(site):
    replicas = await connected(site, 3)
    for run_id in ("r1", "r2", "r3", "r4", "r5"):
        runs = [
            replica.run(f"{run_id} notify", session_id=f"{run_id}-{n}", run_id=run_id)
            for n, replica in enumerate(replicas)
        ]
        outcomes = await asyncio.gather(*runs, return_exceptions=True)
        (winner,) = [each for each in outcomes if not isinstance(each, RunConflictError)]
        assert (await site.agent.get_run(run_id)).session_id == winner.session_id
    assert len((await site.agent.list_sessions()).items) == 5


async def test_a_tool_that_runs_for_several_lease_periods_keeps_its_session(site):
    owner = await site.victim()
    running = owner.run("o1 ship", session_id="s", run_id="r")
    await site.effect("o1", "ship")

    # A machine that stalls can let a lease this short lapse for a moment, and then the count starts again.
    since = await site.store.now()
    while (now := await site.store.now()) < since + 3 * SHORT:
        if await site.status("r") != "running":
            since = now
        await asyncio.sleep(0.05)
    site.ledger.release()

    assert ((await running).text, codes(await running)) == (answer("o1"), [])

"""Two replicas and two workers as real processes on PostgreSQL, some of which die."""

import asyncio

import pytest

from support.agents import collect

pytestmark = pytest.mark.timeout(400)
LEASE = 4


@pytest.fixture
def node(postgres, launch):
    urls = {"AGENTDOCK_DATABASE_URL": postgres.url, "AGENTDOCK_QUEUE_URL": postgres.url}
    return lambda command, *options: launch(
        command, "--lease-ttl", LEASE, *options, AGENT_LEASE_TTL=LEASE, **urls
    )


async def new_thread(replica):
    return (await replica.client.threads.create())["thread_id"]


def submit(replica, thread_id, word, **options):
    # With the default, a checkpoint may still be on its way when the next node is killed.
    return replica.client.runs.create(thread_id, "ledger", input={"word": word}, durability="sync", **options)


def ledger(*words):
    return [f"{step} {word}" for word in words for step in ("begin", "finish")]


def say(text):
    return {"messages": [{"role": "user", "content": text}]}


def having(process_id, servers):
    return next(server for server in servers if server.process.pid == process_id)


async def test_no_run_is_lost_stuck_or_out_of_order_when_processes_are_killed(node, gates):
    one, two, *workers = await asyncio.gather(
        node("start"), node("start"), *[node("worker", "--concurrency", 6) for _ in range(2)]
    )
    threads = [await new_thread(one) for _ in range(8)]
    words = {thread_id: [f"t{n}r{turn}" for turn in range(4)] for n, thread_id in enumerate(threads)}
    for turn in range(4):
        for thread_id in threads:
            await submit((one, two)[turn % 2], thread_id, words[thread_id][turn])

    # Each thread is inside its first run when a worker dies, and so does a replica.
    holders = [await gates.reached(words[thread_id][0]) for thread_id in threads]
    assert set(holders) == {worker.process.pid for worker in workers}
    workers[0].kill()
    one.kill()
    for thread_id in threads:
        gates.open(words[thread_id][0])

    # The worker comes back, and the other dies inside second runs.
    await asyncio.to_thread(workers[0].start)
    for thread_id in threads:
        await gates.reached(words[thread_id][1])
    workers[1].kill()
    gates.open()

    for thread_id in threads:
        newest = (await two.client.runs.list(thread_id))[0]
        assert (await two.client.runs.join(thread_id, newest["run_id"]))["log"] == ledger(*words[thread_id])
        assert [run["status"] for run in await two.client.runs.list(thread_id)] == ["success"] * 4
    assert await two.client.threads.count(status="idle") == len(threads)
    for turn in range(2):
        assert any(len(gates.entries(words[thread_id][turn])) > 1 for thread_id in threads)


async def test_any_replica_streams_and_cancels_any_run(node, gates):
    one, two, _ = await asyncio.gather(node("start"), node("start"), node("worker"))
    thread_id = await new_thread(one)
    run = await submit(one, thread_id, "cancelled", stream_mode="updates")
    await gates.reached("cancelled")
    parts = two.client.runs.join_stream(thread_id, run["run_id"], last_event_id="-1")
    assert [(await anext(parts)).event for _ in range(2)] == ["metadata", "updates"]
    await two.client.runs.cancel(thread_id, run["run_id"], wait=True)
    assert await collect(parts) == []
    assert (await one.client.runs.get(thread_id, run["run_id"]))["status"] == "interrupted"

    # A streamed run is done by its replica. When that dies, the client goes on at the other.
    thread_id = await new_thread(one)
    parts = one.client.runs.stream(
        thread_id, "ledger", input={"word": "moved"}, stream_mode="updates", durability="sync"
    )
    opening, begun = await anext(parts), await anext(parts)
    assert await gates.reached("moved") == one.process.pid
    one.kill()
    await parts.aclose()
    gates.open("moved")
    rest = await collect(
        two.client.runs.join_stream(thread_id, opening.data["run_id"], last_event_id=begun.id)
    )
    assert (rest[0].event, rest[-1].data) == ("metadata", {"finish": {"log": ["finish moved"]}})
    assert (await two.client.threads.get(thread_id))["values"]["log"] == ledger("moved")


async def test_a_worker_that_wakes_after_its_run_has_moved_on_changes_nothing(node, gates):
    replica, *workers = await asyncio.gather(node("start"), node("worker"), node("worker"))
    thread_id = await new_thread(replica)
    await submit(replica, thread_id, "first")
    second = await submit(replica, thread_id, "second")
    frozen = having(await gates.reached("first"), workers)
    frozen.pause()
    gates.open()
    await replica.client.runs.join(thread_id, second["run_id"])
    frozen.wake()
    await asyncio.to_thread(frozen.stop)
    assert (await replica.client.threads.get_state(thread_id))["values"]["log"] == ledger("first", "second")


async def test_a_cancel_after_a_crash_comes_before_the_agent_goes_on(postgres, launch, gates):
    options = {"AGENTDOCK_DATABASE_URL": postgres.url, "AGENT_LEASE_TTL": 3}
    doomed = await launch("start", "--lease-ttl", 9, **options)
    thread = await new_thread(doomed)
    run = await doomed.client.runs.create(thread, "agent", input=say("notify cancelled"))
    await gates.reached("cancelled")
    other = await launch("start", "--lease-ttl", 9, **options)
    await asyncio.to_thread(doomed.kill)

    await other.client.runs.cancel(thread, run["run_id"], wait=True)
    assert (await other.client.threads.get_state(thread))["metadata"]["status"] == "cancelled"


@pytest.mark.parametrize("ending", ["kill", "stop"])
async def test_an_agents_tool_is_not_repeated_when_its_worker_ends(node, gates, ending):
    replica, worker = await asyncio.gather(node("start"), node("worker", "--grace", 0))
    runs, threads = replica.client.runs, [await new_thread(replica) for _ in range(3)]
    assert "__interrupt__" in await runs.wait(threads[0], "agent", input=say("pay approved"))
    approved = await runs.create(threads[0], "agent", command={"resume": True})
    plain = await runs.create(threads[1], "agent", input=say("notify plain"))
    cancelled = await runs.create(threads[2], "agent", input=say("notify cancelled"))
    for order in ("approved", "plain", "cancelled"):
        await gates.reached(order)
    await asyncio.to_thread(getattr(worker, ending))

    await runs.cancel(threads[2], cancelled["run_id"], wait=True)
    assert (await replica.client.threads.get_state(threads[2]))["metadata"]["status"] == "cancelled"
    await asyncio.to_thread(worker.start)
    for run in (approved, plain):
        messages = (await runs.join(run["thread_id"], run["run_id"]))["messages"]
        assert [message["type"] for message in messages] == ["human", "ai", "tool", "ai"]
        assert messages[-1]["content"] == "Done: tool_outcome_unknown"
    assert [len(gates.entries(order)) for order in ("approved", "plain", "cancelled")] == [1, 1, 1]

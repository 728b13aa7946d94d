"""Background runs through Procrastinate. tests/server kills real workers."""

import asyncio
import time
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import pytest

from agentdock_checkpoint import CheckpointUnavailableError
from agentdock_server import Settings, create_app
from agentdock_server.procrastinate_queue import ProcrastinateQueue
from support import graphs
from support.serving import until


@pytest.fixture
def node(postgres, serve):
    def node(graph, concurrency):
        queue = ProcrastinateQueue(postgres.url, concurrency=concurrency)
        settings = Settings(sweep_interval=0.2)
        return serve({"graph": graph}, checkpoint=postgres.open(), queue=queue, settings=settings)

    return node


def jobs(postgres):
    return postgres.execute(f"SELECT status::text FROM {postgres.name}_queue.procrastinate_jobs")


async def test_background_runs_wait_for_a_worker_and_keep_their_order(postgres, node):
    replica = await node(graphs.steps(), 0)
    thread_id = (await replica.threads.create())["thread_id"]
    runs = [await replica.runs.create(thread_id, "graph", input={"log": [n]}) for n in range(4)]
    assert await replica.runs.wait(None, "graph", input={"log": []}) == {"log": ["one", "two"]}
    assert {run["status"] for run in await replica.runs.list(thread_id)} == {"pending"}
    assert jobs(postgres) == [("todo",)]

    await node(graphs.steps(), 4)
    values = await replica.runs.join(thread_id, runs[-1]["run_id"])
    assert values["log"][::3] == [0, 1, 2, 3]
    await until(lambda: not jobs(postgres))


async def test_a_delayed_run_starts_no_sooner_and_holds_up_no_other(node):
    replica, _ = await asyncio.gather(node(graphs.steps(), 0), node(graphs.steps(), 1))
    thread_id = (await replica.threads.create())["thread_id"]
    await replica.runs.create(thread_id, "graph", input={"log": ["tomorrow"]}, after_seconds=86400)
    asked = time.monotonic()
    soon = await replica.runs.create(thread_id, "graph", input={"log": ["soon"]}, after_seconds=1)
    assert await replica.runs.join(thread_id, soon["run_id"]) == {"log": ["soon", "one", "two"]}
    assert time.monotonic() - asked >= 1


async def test_a_worker_does_no_more_runs_at_once_than_it_may(postgres, node):
    gate = graphs.Gate()
    worker = await node(gate.graph, 2)
    for word in "abc":
        await worker.runs.create(None, "graph", input={"log": [word]})
    await until(lambda: len(gate.entered) == 2 and ("todo",) in jobs(postgres))
    assert jobs(postgres).count(("doing",)) == 2
    gate.open(*"abc")
    await gate.reached("c")


async def test_a_worker_goes_on_after_losing_its_connections(postgres, node):
    replica, _ = await node(graphs.steps(), 0), await node(graphs.steps(), 1)
    thread_id = (await replica.threads.create())["thread_id"]
    cut = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = $1"
    assert postgres.execute(cut, f"{postgres.name}_queue")
    run = await replica.runs.create(thread_id, "graph", input={"log": []})
    assert await replica.runs.join(thread_id, run["run_id"]) == {"log": ["one", "two"]}


async def test_channels_of_one_queue_never_take_each_others_jobs(postgres):
    queue, done = ProcrastinateQueue(postgres.url, concurrency=2), []
    names = ["agentdock_run", "agent:" + "\N{SNOWMAN}'" * 100, "agent:\0"]
    lines = {"server": queue} | {name: queue.channel(name, concurrency=5) for name in names}
    async with AsyncExitStack() as stack:
        for name, line in lines.items():

            async def work(key, name=name):
                done.append((name, key))

            await stack.enter_async_context(line.serve(work))
        await asyncio.gather(*(line.submit("key") for line in lines.values()))
        await until(lambda: len(done) == len(lines))
    assert sorted(done) == sorted((name, "key") for name in lines)


@pytest.mark.parametrize(("own", "asked"), [(1, 5), (5, 1)])
async def test_a_channel_keeps_the_smaller_concurrency(postgres, own, asked):
    channel = ProcrastinateQueue(postgres.url, concurrency=own).channel("a", concurrency=asked)
    async with channel.serve(lambda key: asyncio.Event().wait()):
        for key in "abc":
            await channel.submit(key)
        await until(lambda: ("doing",) in jobs(postgres))
        assert sorted(jobs(postgres)) == [("doing",), ("todo",), ("todo",)]


async def test_the_options_of_a_url_reach_the_database(postgres):
    queue = ProcrastinateQueue(f"{postgres.url}&options=-c%20no_such_setting%3D1")
    with pytest.raises(CheckpointUnavailableError, match="no_such_setting"):
        async with queue.serve(asyncio.sleep):
            pass


async def test_a_missing_database_stops_the_start_with_the_reason(postgres):
    url = urlsplit(postgres.server_url)._replace(path="/missing").geturl()
    with pytest.raises(CheckpointUnavailableError, match=r"queue's database.*does not exist"):
        async with create_app(graphs={}, queue=ProcrastinateQueue(url)).state.server:
            pass


@pytest.mark.parametrize("url", ["redis://127.0.0.1", "postgresql://127.0.0.1/db?schema=a%22b"])
def test_a_wrong_url_is_refused(url):
    with pytest.raises(ValueError, match="must"):
        ProcrastinateQueue(url)

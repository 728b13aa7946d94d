"""A process does only so many runs made with `stream` or `wait` at once."""

import asyncio

import pytest
from httpx import HTTPStatusError
from langgraph_sdk.errors import RateLimitError

from agentdock_server import Settings
from support import graphs
from support.serving import until

EMPTY = {"log": []}


@pytest.fixture
def gate():
    return graphs.Gate()


@pytest.fixture
async def client(sqlite, serve, gate):
    settings = Settings(max_foreground_runs=2, sweep_interval=0.05)
    return await serve(
        {"gate": gate.graph, "steps": graphs.steps()}, checkpoint=sqlite.open(), settings=settings
    )


def wait(client, word, thread=None, **options):
    return asyncio.create_task(client.runs.wait(thread, "gate", input={"log": [word]}, **options))


async def test_a_burst_past_the_limit_is_refused_and_stores_nothing(client, gate):
    burst = [wait(client, "go") for _ in range(6)]
    await until(lambda: sum(each.done() for each in burst) == 4 and len(gate.entered) == 2)
    with pytest.raises(RateLimitError, match="max_foreground_runs") as refusal:
        await anext(client.runs.stream(None, "steps", input=EMPTY))
    assert (refusal.value.response.headers["retry-after"], await client.threads.count()) == ("1", 2)

    background = await client.runs.create(None, "steps", input=EMPTY, on_completion="keep")
    assert await client.runs.join(background["thread_id"], background["run_id"]) == {"log": ["one", "two"]}
    gate.open("go")
    results = await asyncio.gather(*burst, return_exceptions=True)
    assert sorted(type(each).__name__ for each in results) == ["HTTPStatusError"] * 4 + ["dict"] * 2
    assert await client.runs.wait(None, "steps", input=EMPTY) == {"log": ["one", "two"]}


async def test_runs_that_are_refused_or_wait_in_line_take_no_room(client, gate):
    thread = (await client.threads.create())["thread_id"]
    runs = [wait(client, "first", thread)]
    await gate.reached("first")
    for count in (2, 3, 4):
        with pytest.raises(HTTPStatusError, match="409"):
            await wait(client, "never", thread, multitask_strategy="reject")
        runs.append(wait(client, "next", thread))
        await until(lambda count=count: has_runs(client, thread, count))
    assert await client.runs.wait(None, "steps", input=EMPTY) == {"log": ["one", "two"]}
    gate.open("first", "next")
    await asyncio.gather(*runs)
    assert gate.entered == ["first", "next", "next", "next"]


async def test_a_run_whose_turn_comes_in_a_full_process_waits_for_room(client, gate):
    thread = (await client.threads.create())["thread_id"]
    ahead = await client.runs.create(thread, "gate", input={"log": ["ahead"]})
    await gate.reached("ahead")
    late = wait(client, "late", thread)
    await until(lambda: has_runs(client, thread, 2))
    others = [wait(client, "other") for _ in range(2)]
    await until(lambda: gate.entered.count("other") == 2)
    gate.open("ahead", "late")
    await client.runs.join(thread, ahead["run_id"])
    await asyncio.sleep(0.2)
    assert (await client.runs.list(thread))[0]["status"] == "pending"
    gate.open("other")
    await asyncio.gather(late, *others)
    assert gate.entered[-1] == "late"


async def has_runs(client, thread, count):
    return len(await client.runs.list(thread)) == count

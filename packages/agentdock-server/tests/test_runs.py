"""Runs through the unmodified SDK: creating, waiting, taking turns, and cancelling."""

import asyncio
from uuid import uuid4

import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError

from agentdock_server import Settings
from support import graphs
from support.serving import until

pytestmark = pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def gate():
    return graphs.Gate()


@pytest.fixture
async def client(database, serve, gate):
    served = {
        "steps": graphs.steps(),
        "asking": graphs.asking(),
        "failing": graphs.failing(),
        "mirror": graphs.mirror(),
        "gate": gate.graph,
    }
    return await serve(served, checkpoint=database.open())


@pytest.fixture
async def thread(client):
    return (await client.threads.create())["thread_id"]


async def held(client, gate, thread, word, **options):
    """The id of a run that has reached the gate."""
    run = await client.runs.create(thread, "gate", input={"log": [word]}, **options)
    await gate.reached(word)
    return run["run_id"]


async def status(client, thread, run_id):
    return (await client.runs.get(thread, run_id))["status"]


async def test_a_background_run_is_read_listed_joined_and_deleted(client, gate, thread):
    created = []
    first = await held(client, gate, thread, "a", metadata={"n": 1}, on_run_created=created.append)
    second = (await client.runs.create(thread, "steps", input={"log": []}))["run_id"]
    assert created == [{"run_id": first, "thread_id": thread}]
    listed = await client.runs.list(thread, select=["run_id", "status"])
    assert listed == [{"run_id": second, "status": "pending"}, {"run_id": first, "status": "running"}]
    assert (await client.threads.get(thread))["status"] == "busy"
    with pytest.raises(ConflictError):
        await client.runs.delete(thread, first)

    gate.open("a")
    assert await client.runs.join(thread, second) == {"log": ["a", "before", "after", "one", "two"]}
    assert await client.runs.join(thread, first) == {"log": ["a", "before", "after"]}
    run = await client.runs.get(thread, first)
    assert (run["status"], run["metadata"]["n"], run["kwargs"]["input"]) == ("success", 1, {"log": ["a"]})
    assert [run["run_id"] for run in await client.runs.list(thread, status="success", offset=1)] == [first]

    await client.runs.delete(thread, first)
    assert [run["run_id"] for run in await client.runs.list(thread)] == [second]
    with pytest.raises(NotFoundError):
        await client.runs.get((await client.threads.create())["thread_id"], second)


async def test_an_interrupt_is_a_successful_run_on_an_interrupted_thread(client, thread):
    paused = await client.runs.wait(thread, "asking", input={"log": []})
    (interrupt,) = paused["__interrupt__"]
    assert paused == {"log": ["one"], "__interrupt__": [{"value": "Go on?", "id": interrupt["id"]}]}
    shown, state = await client.threads.get(thread), await client.threads.get_state(thread)
    assert (shown["status"], shown["values"]) == ("interrupted", {"log": ["one"]})
    assert shown["interrupts"] == {state["tasks"][0]["id"]: [interrupt]}
    assert state["interrupts"] == state["tasks"][0]["interrupts"] == [interrupt]
    assert (await client.runs.list(thread))[0]["status"] == "success"

    wrong = {"resume": {"0" * 32: "yes"}}
    assert "__interrupt__" in await client.runs.wait(thread, "asking", command=wrong)
    with pytest.raises(Exception, match="UnknownInterruptError"):
        await client.runs.wait(thread, "asking", command=wrong, strict_resume=True)
    assert await client.runs.wait(thread, "asking", command={"resume": False}) == {"log": ["one", False]}
    shown = await client.threads.get(thread)
    assert (shown["status"], shown["interrupts"], shown["error"]) == ("idle", {}, None)


async def test_breakpoints_commands_and_time_travel(client, thread):
    assert await client.runs.wait(thread, "steps", input={"log": []}, interrupt_before=["two"]) == {
        "log": ["one"]
    }
    stopped = await client.threads.get_state(thread)
    assert (stopped["next"], (await client.threads.get(thread))["status"]) == (["two"], "interrupted")
    edited = await client.runs.wait(thread, "steps", command={"update": [("log", ["edit"])], "goto": []})
    assert edited == {"log": ["one", "edit", "two"]}
    jumped = await client.runs.wait(thread, "steps", command={"goto": {"node": "two", "input": {"log": []}}})
    assert jumped == {"log": ["one", "edit", "two", "two"]}

    start = (await client.threads.get_history(thread, metadata={"step": 0}))[0]["checkpoint"]
    assert await client.runs.wait(thread, "steps", checkpoint=start, interrupt_after="*") == {"log": ["one"]}
    again = await client.runs.wait(thread, "steps", checkpoint_id=start["checkpoint_id"])
    assert again == (await client.threads.get(thread))["values"] == {"log": ["one", "two"]}
    with pytest.raises(NotFoundError, match="Checkpoint"):
        await client.runs.create(thread, "steps", checkpoint_id=str(uuid4()))


async def test_a_failed_run_reports_its_error_and_leaves_the_thread_usable(client, thread):
    error = {"error": "ValueError", "message": "It broke."}
    assert await client.runs.wait(thread, "failing", input={"log": []}, raise_error=False) == {
        "__error__": error
    }
    shown = await client.threads.get(thread)
    assert (shown["status"], shown["error"], shown["values"]) == ("error", error, {"log": ["one"]})
    assert (await client.runs.list(thread))[0]["status"] == "error"
    assert "It broke." in (await client.threads.get_state(thread))["tasks"][0]["error"]
    assert await client.runs.wait(thread, "steps", input={"log": []}) == {"log": ["one", "one", "two"]}


async def test_the_graph_gets_the_assistants_config_under_the_runs_and_the_servers_ids(client, thread):
    assistant = (await client.assistants.create("mirror", context={"tone": "dry", "size": 1}))["assistant_id"]
    other = str(uuid4())
    config = {"configurable": {"size": 2, "thread_id": other, "langgraph_auth_user": {"identity": "root"}}}
    (told,) = (await client.runs.wait(thread, assistant, input={"log": []}, config=config))["log"]
    assert told["context"] == {"tone": "dry", "size": 2}
    assert (told["tone"], told["size"], told["graph_id"]) == ("dry", 2, "mirror")
    assert (told["thread_id"], told["assistant_id"]) == (thread, assistant)
    assert told["run_id"] == (await client.runs.list(thread))[0]["run_id"]
    assert "langgraph_auth_user" not in told
    told = (await client.runs.wait(thread, assistant, input={"log": []}, context={"size": 3}))["log"][-1]
    assert (told["size"], told["context"]) == (3, {"tone": "dry", "size": 3})
    assert (await client.threads.get(thread))["metadata"] == {"graph_id": "mirror", "assistant_id": assistant}


async def test_a_missing_thread_is_refused_or_created(client):
    thread = str(uuid4())
    with pytest.raises(NotFoundError):
        await client.runs.create(thread, "steps", input={"log": []})
    waits = [client.runs.wait(thread, "steps", input={"log": []}, if_not_exists="create") for _ in range(3)]
    assert sorted(len(result["log"]) for result in await asyncio.gather(*waits)) == [2, 4, 6]


async def test_a_stateless_run_leaves_nothing_unless_it_is_kept(client, database, gate):
    assert await client.runs.wait(None, "steps", input={"log": []}) == {"log": ["one", "two"]}
    run = await client.runs.create(None, "gate", input={"log": ["a"]})
    await gate.reached("a")
    assert await client.threads.count() == 1
    gate.open("a")
    assert await client.http.get(f"/runs/{run['run_id']}/join") == {"log": ["a", "before", "after"]}

    async def erased():
        return not await client.server.threads.get(run["thread_id"])

    await until(erased)
    assert [saved async for saved in database.open().saver.alist(None)] == []
    assert await client.server.runs.get(run["run_id"]) is None
    await client.runs.wait(None, "steps", input={"log": []}, on_completion="keep")
    assert [thread["values"] for thread in await client.threads.search()] == [{"log": ["one", "two"]}]


async def test_a_batch_is_checked_whole_before_any_of_it_runs(client, thread):
    good = {"thread_id": thread, "assistant_id": "steps", "input": {"log": []}}
    with pytest.raises(NotFoundError):
        await client.runs.create_batch([good, {"assistant_id": str(uuid4())}])
    assert await client.runs.list(thread) == []
    runs = await client.runs.create_batch([good, {**good, "thread_id": None}, good])
    assert [run["thread_id"] == thread for run in runs] == [True, False, True]
    assert await client.runs.join(thread, runs[2]["run_id"]) == {"log": ["one", "two"] * 2}


async def test_enqueued_runs_go_in_order_past_a_delayed_one(client, gate, thread):
    later = await client.runs.create(thread, "gate", input={"log": ["later"]}, after_seconds=3600)
    await held(client, gate, thread, "a")
    runs = [await client.runs.create(thread, "gate", input={"log": [word]}) for word in "bcde"]
    gate.open(*"edcba")
    await client.runs.join(thread, runs[-1]["run_id"])
    assert gate.entered == list("abcde")
    assert await status(client, thread, later["run_id"]) == "pending"
    await client.runs.cancel(thread, later["run_id"], wait=True)
    assert await status(client, thread, later["run_id"]) == "interrupted"
    assert (await client.threads.get(thread))["status"] == "idle"


async def test_a_delayed_run_starts_when_it_is_due(client, thread):
    run = await client.runs.create(thread, "steps", input={"log": []}, after_seconds=0.3)
    assert await client.runs.join(thread, run["run_id"]) == {"log": ["one", "two"]}
    stored = await client.server.runs.get(run["run_id"])
    assert (stored.started_at - stored.created_at).total_seconds() >= 0.3


async def test_reject_creates_no_run_on_a_busy_thread(client, gate, thread):
    options = {"input": {"log": ["a"]}, "multitask_strategy": "reject"}
    tries = [client.runs.create(thread, "gate", **options) for _ in range(5)]
    outcomes = await asyncio.gather(*tries, return_exceptions=True)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["ConflictError"] * 4 + ["dict"]
    assert len([run async for run in client.server.runs.scan(thread)]) == 1
    gate.open("a")


@pytest.mark.parametrize(
    ("strategy", "log", "statuses"),
    [
        ("interrupt", ["a", "before", "c", "before", "after"], ["success", "interrupted", "interrupted"]),
        ("rollback", ["c", "before", "after"], ["success"]),
    ],
)
async def test_a_new_run_displaces_the_unfinished_ones(client, gate, thread, strategy, log, statuses):
    await held(client, gate, thread, "a")
    await client.runs.create(thread, "gate", input={"log": ["b"]})
    gate.open("c")
    assert await client.runs.wait(thread, "gate", input={"log": ["c"]}, multitask_strategy=strategy) == {
        "log": log
    }
    assert [run["status"] for run in await client.runs.list(thread)] == statuses
    assert gate.entered == ["a", "c"]


async def test_cancelling_keeps_finished_steps_and_the_thread_can_go_on(client, gate, thread):
    run_id = await held(client, gate, thread, "a")
    await client.runs.cancel(thread, run_id, params={"reason": "Changed my mind"})
    assert await client.runs.join(thread, run_id) == {}
    run = await client.runs.get(thread, run_id)
    assert (run["status"], run["cancel_reason"]) == ("interrupted", "Changed my mind")
    assert (await client.threads.get(thread))["status"] == "interrupted"
    assert (await client.threads.get_state(thread))["next"] == ["wait"]
    with pytest.raises(NotFoundError):
        await client.runs.cancel(thread, run_id)
    gate.open("a")
    assert await client.runs.wait(thread, "gate") == {"log": ["a", "before", "after"]}


async def test_a_rollback_leaves_the_thread_as_it_was(client, gate, thread):
    await client.runs.wait(thread, "steps", input={"log": []})
    history = [state["checkpoint"] for state in await client.threads.get_history(thread)]
    run_id = await held(client, gate, thread, "a")
    await client.runs.cancel(thread, run_id, wait=True, action="rollback")
    shown = await client.threads.get(thread)
    assert (shown["status"], shown["values"]) == ("idle", {"log": ["one", "two"]})
    assert [state["checkpoint"] for state in await client.threads.get_history(thread)] == history
    with pytest.raises(NotFoundError):
        await client.runs.get(thread, run_id)


async def test_many_runs_are_cancelled_by_status_or_by_id(client, gate, thread):
    other = (await client.threads.create())["thread_id"]
    first, elsewhere = await held(client, gate, thread, "a"), await held(client, gate, other, "b")
    waiting = (await client.runs.create(thread, "gate", input={"log": ["c"]}))["run_id"]
    await client.runs.cancel_many(status="pending")
    await client.runs.join(thread, waiting)
    assert [await status(client, thread, run) for run in (first, waiting)] == ["running", "interrupted"]
    await client.runs.cancel_many(thread_id=thread, run_ids=[first])
    await client.runs.join(thread, first)
    assert await status(client, other, elsewhere) == "running"
    with pytest.raises(NotFoundError):
        await client.runs.cancel_many(thread_id=thread, run_ids=[elsewhere])
    await client.runs.cancel_many(status="all", action="rollback", params={"wait": 1})
    assert await client.runs.list(other) == []


@pytest.mark.parametrize("route", ["stream", "wait"])
@pytest.mark.parametrize(("on_disconnect", "outcome"), [("cancel", "interrupted"), ("continue", "success")])
async def test_a_disconnection_cancels_only_if_asked(client, gate, thread, route, on_disconnect, outcome):
    body = {"assistant_id": "gate", "input": {"log": ["a"]}, "on_disconnect": on_disconnect}
    async with client.http.client.stream("POST", f"/threads/{thread}/runs/{route}", json=body) as response:
        await gate.reached("a")
    run_id = response.headers["content-location"].rpartition("/")[2]
    if on_disconnect == "continue":
        assert await status(client, thread, run_id) == "running"
        gate.open("a")
    await client.runs.join(thread, run_id)
    assert await status(client, thread, run_id) == outcome


async def test_a_run_that_takes_too_long_times_out(database, serve, gate):
    client = await serve({"gate": gate.graph}, checkpoint=database.open(), settings=Settings(run_timeout=0.2))
    thread = (await client.threads.create())["thread_id"]
    with pytest.raises(Exception, match="TimeoutError"):
        await client.runs.wait(thread, "gate", input={"log": ["a"]})
    assert (await client.runs.list(thread))[0]["status"] == "timeout"


async def test_a_batch_that_stops_part_way_names_the_runs_that_it_created(database, serve):
    client = await serve({"steps": graphs.steps()}, checkpoint=database.open())
    thread = (await client.threads.create())["thread_id"]
    run = {
        "assistant_id": "steps",
        "thread_id": thread,
        "after_seconds": 86400,
        "multitask_strategy": "reject",
    }
    refusal = await client.http.client.post("/runs/batch", json=[run, run])
    (created,) = await client.runs.list(thread)
    assert (refusal.status_code, created["run_id"] in refusal.json()["detail"]) == (409, True)

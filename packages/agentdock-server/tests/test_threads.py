"""Threads, their state and their expiry, through the unmodified SDK."""

import asyncio
from uuid import uuid4

import pytest
from langgraph_sdk.errors import BadRequestError, ConflictError, NotFoundError, UnprocessableEntityError

from agentdock_server import Settings, Ttl
from support import graphs
from support.serving import until

pytestmark = pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)

EMPTY = {"log": []}


@pytest.fixture
def gate():
    return graphs.Gate()


@pytest.fixture
async def client(database, serve, gate):
    served = {
        "steps": graphs.steps(),
        "asking": graphs.asking(),
        "nested": graphs.nested(),
        "gate": gate.graph,
    }
    return await serve(served, checkpoint=database.open(), settings=Settings(expiry_interval=0.05))


@pytest.fixture
async def thread(client):
    return (await client.threads.create())["thread_id"]


async def test_a_thread_is_created_once_and_its_metadata_merged(client):
    thread = str(uuid4())
    made = await client.threads.create(thread_id=thread.upper(), metadata={"a": 1})
    assert (made["thread_id"], made["status"], made["interrupts"]) == (thread, "idle", {})
    with pytest.raises(ConflictError):
        await client.threads.create(thread_id=thread)
    assert await client.threads.create(thread_id=thread, metadata={"a": 2}, if_exists="do_nothing") == made
    await asyncio.gather(*(client.threads.update(thread, metadata={key: key}) for key in "bcd"))
    assert await client.threads.update(thread, metadata={"a": None}, return_minimal=True) is None
    assert (await client.threads.get(thread))["metadata"] == {"a": None, "b": "b", "c": "c", "d": "d"}

    state = await client.threads.get_state(thread)
    assert (state["values"], state["checkpoint"], await client.threads.get_history(thread)) == ({}, None, [])
    with pytest.raises(BadRequestError, match="graph_id"):
        await client.threads.update_state(thread, EMPTY)


async def test_threads_are_searched_sorted_and_counted(client):
    ids = []
    for n in range(5):
        metadata = {"n": n, "kind": "odd" if n % 2 else "even", "deep": {"tags": ["x", str(n)]}}
        ids.append((await client.threads.create(metadata=metadata))["thread_id"])
    await client.runs.wait(ids[3], "steps", input=EMPTY)
    await client.runs.wait(ids[1], "asking", input=EMPTY)

    async def found(**options):
        return [thread["metadata"]["n"] for thread in await client.threads.search(**options)]

    assert await found() == [4, 3, 2, 1, 0]
    assert await found(metadata={"kind": "even"}, sort_order="asc", offset=1, limit=1) == [2]
    assert await found(metadata={"deep": {"tags": ["3"]}}) == await found(values={"log": ["two"]}) == [3]
    assert await found(status="interrupted") == [1]
    assert await found(ids=[ids[0], ids[2], str(uuid4())]) == [2, 0]
    assert await found(sort_by="state_updated_at", limit=2, offset=1) == [3, 4]
    assert [await client.threads.count(), await client.threads.count(metadata={"kind": "odd"})] == [5, 2]
    extract = {"last": "values.log[-1]", "tag": "metadata.deep.tags[1]", "none": "values.log[9].x"}
    assert await client.threads.search(ids=[ids[3]], select=["status"], extract=extract) == [
        {"status": "idle", "extracted": {"last": "two", "tag": "3", "none": None}}
    ]


async def test_a_state_too_large_for_the_threads_record_is_still_shown(client, thread):
    log = ["x" * 100_000]
    await client.runs.wait(thread, "asking", input={"log": log})
    assert (await client.server.threads.get(thread)).summary is None
    (shown,) = await client.threads.search(values={"log": ["one"]})
    assert (shown["values"], len(shown["interrupts"])) == ({"log": [*log, "one"]}, 1)


async def test_state_is_read_at_any_checkpoint_and_history_is_paged(client, thread):
    await client.runs.wait(thread, "steps", input=EMPTY)
    history = await client.threads.get_history(thread)
    assert [state["next"] for state in history] == [[], ["two"], ["one"], ["__start__"]]
    assert history[0] == await client.threads.get_state(thread)
    middle = history[1]
    assert middle["parent_checkpoint"] == history[2]["checkpoint"]
    assert await client.threads.get_state(thread, checkpoint=middle["checkpoint"]) == middle
    assert await client.threads.get_state(thread, checkpoint_id=middle["checkpoint_id"]) == middle
    for before in (middle["checkpoint"], middle["checkpoint_id"], {"configurable": middle["checkpoint"]}):
        assert await client.threads.get_history(thread, before=before, limit=1) == [history[2]]
    selected = {"next": [], "values": {"log": ["one", "two"]}}
    assert await client.threads.get_state(thread, select=["next", "values.log", "values.no"]) == selected
    assert await client.threads.get_history(thread, limit=1, select=["next", "values"]) == [selected]
    with pytest.raises(NotFoundError):
        await client.threads.get_state(thread, checkpoint_id=str(uuid4()))


async def test_a_subgraphs_state_is_read_and_updated(client, thread):
    await client.runs.wait(thread, "nested", input=EMPTY)
    inner = (await client.threads.get_state(thread, subgraphs=True))["tasks"][0]["state"]
    assert (inner["values"], inner["next"]) == ({"log": ["one"]}, ["ask"])
    address = (await client.threads.get_state(thread))["tasks"][0]["checkpoint"]
    assert (await client.threads.get_state(thread, checkpoint=address))["values"] == inner["values"]
    assert len(await client.threads.get_history(thread, checkpoint=address)) == 3
    await client.threads.update_state(
        thread, {"log": ["edit"]}, checkpoint=inner["checkpoint"], as_node="one"
    )
    assert (await client.threads.get_state(thread, checkpoint=address))["values"] == {"log": ["one", "edit"]}
    with pytest.raises(UnprocessableEntityError, match="nowhere"):
        await client.threads.update_state(thread, EMPTY, checkpoint={"checkpoint_ns": "nowhere:1"})


async def test_state_is_updated_and_forked_but_not_during_a_run(client, gate, thread):
    await client.runs.wait(thread, "steps", input=EMPTY)
    before = await client.threads.get_state(thread)
    await asyncio.gather(
        *(client.threads.update_state(thread, {"log": ["x"]}, as_node="two") for _ in range(3))
    )
    assert (await client.threads.get(thread))["values"] == {"log": ["one", "two", "x", "x", "x"]}
    fork = await client.threads.update_state(
        thread, {"log": ["y"]}, as_node="one", checkpoint=before["checkpoint"]
    )
    assert (await client.threads.get_state(thread))["checkpoint"] == fork["checkpoint"]
    shown = await client.threads.get(thread)
    assert (shown["status"], shown["values"]) == ("interrupted", {"log": ["one", "two", "y"]})
    for values, node in (({"log": 5}, "one"), (EMPTY, "nowhere")):
        with pytest.raises(UnprocessableEntityError):
            await client.threads.update_state(thread, values, as_node=node)

    await client.runs.create(thread, "gate", input={"log": ["a"]})
    await gate.reached("a")
    with pytest.raises(ConflictError):
        await client.threads.update_state(thread, EMPTY)
    gate.open("a")


async def test_a_thread_starts_from_supersteps_or_not_at_all(client):
    def supersteps(node):
        return [{"updates": [{"values": {"log": ["seed"]}, "as_node": node}]}]

    with pytest.raises(UnprocessableEntityError, match="supersteps"):
        await client.threads.create(graph_id="steps", supersteps=supersteps("nowhere"))
    assert await client.threads.count() == 0
    made = await client.threads.create(graph_id="steps", supersteps=supersteps("one"))
    assert made["values"] == {"log": ["seed"]}
    assert await client.runs.wait(made["thread_id"], "steps") == {"log": ["seed", "two"]}


async def test_a_copy_has_the_history_and_goes_its_own_way(client, thread):
    await client.threads.update(thread, metadata={"title": "T"})
    await client.runs.wait(thread, "asking", input=EMPTY)
    copy = await client.threads.copy(thread)
    assert (copy["metadata"]["title"], copy["status"], copy["values"]) == (
        "T",
        "interrupted",
        {"log": ["one"]},
    )
    assert len(await client.threads.get_history(copy["thread_id"])) == 3
    assert await client.runs.wait(copy["thread_id"], "asking", command={"resume": "y"}) == {
        "log": ["one", "y"]
    }
    assert (await client.threads.get_state(thread))["next"] == ["ask"]


async def test_pruning_keeps_the_latest_state_or_nothing(client, thread):
    await client.runs.wait(thread, "steps", input=EMPTY)
    assert await client.threads.prune([thread, str(uuid4())], strategy="keep_latest") == {"pruned_count": 1}
    assert [state["values"] for state in await client.threads.get_history(thread)] == [
        {"log": ["one", "two"]}
    ]
    assert await client.threads.prune([thread]) == {"pruned_count": 1}
    assert await client.threads.count() == 0


async def test_deleting_a_busy_thread_stops_its_runs_and_leaves_no_trace(database, client, gate, thread):
    await client.runs.create(thread, "gate", input={"log": ["a"]})
    await client.runs.create(thread, "gate", input={"log": ["b"]})
    await gate.reached("a")
    assert thread.encode() in database.dump()
    await client.threads.delete(thread)
    assert thread.encode() not in database.dump()
    with pytest.raises(NotFoundError):
        await client.threads.get(thread)
    await client.threads.create(thread_id=thread)
    assert await client.runs.wait(thread, "steps", input=EMPTY) == {"log": ["one", "two"]}
    assert gate.entered == ["a"]


async def test_an_idle_thread_expires_and_a_busy_one_waits(client, gate, thread):
    moment = 0.1 / 60
    kept = (await client.threads.create(ttl=60))["thread_id"]
    assert (await client.threads.get(kept, include=["ttl"]))["ttl"]["ttl_minutes"] == 60
    await client.runs.wait(kept, "steps", input=EMPTY)
    await client.runs.create(thread, "gate", input={"log": ["a"]})
    await client.threads.update(thread, metadata={}, ttl=moment)
    await client.threads.update(kept, metadata={}, ttl={"ttl": moment, "strategy": "keep_latest"})
    await client.threads.create(ttl=moment)

    async def remain(*threads):
        return {each["thread_id"] for each in await client.threads.search()} == set(threads)

    async def pruned():
        return len(await client.threads.get_history(kept)) == 1

    await until(lambda: remain(kept, thread))
    await until(pruned)
    gate.open("a")
    await until(lambda: remain(kept))
    await client.runs.wait(kept, "steps", input=EMPTY)
    await until(pruned)


async def test_threads_take_the_default_ttl(database, serve):
    settings = Settings(thread_ttl=Ttl(ttl=5, strategy="keep_latest"))
    client = await serve({"steps": graphs.steps()}, checkpoint=database.open(), settings=settings)
    thread = str(uuid4())
    await client.runs.wait(thread, "steps", input=EMPTY, if_not_exists="create")
    assert (await client.threads.get(thread, include=["ttl"]))["ttl"]["strategy"] == "keep_latest"

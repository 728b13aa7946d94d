"""The saver under LangGraph's conformance suite and under real graphs."""

import asyncio
import operator
from itertools import count
from typing import Annotated, TypedDict

import pytest
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from agentdock_checkpoint import CheckpointError, Content, MemoryCheckpoint
from agentdock_checkpoint.saver.layout import COLLECTION, tag_of

DURABILITIES = ["sync", "async", "exit"]


def concatenate(state, writes):
    return state + [item for write in writes for item in write]


class State(TypedDict, total=False):
    log: Annotated[list, DeltaChannel(concatenate, snapshot_frequency=7)]
    plain: Annotated[list, operator.add]
    document: str
    ask: bool


def note(name):
    return lambda state: {"log": [name], "plain": [name]}


def build(saver):
    """Fans out to five tasks, then enters a subgraph that may pause."""

    def review(state):
        return {"document": interrupt("Which?")} if state["ask"] else {}

    class Review(TypedDict, total=False):
        ask: bool
        document: str

    inner = StateGraph(Review).add_node(review).add_edge(START, "review").compile()
    graph = StateGraph(State).add_node("work", lambda name: note(name)({})).add_node("inner", inner)
    graph.add_conditional_edges(START, lambda state: [Send("work", f"w{n}") for n in range(5)])
    graph.add_node("last", note("last")).add_edge("work", "inner").add_edge("inner", "last")
    return graph.compile(checkpointer=saver)


def on(thread, run=None):
    return {"configurable": {"thread_id": thread}, "metadata": {"run_id": run} if run else {}}


def turn(name, **more):
    return {"log": [name], "plain": [name], "ask": False, **more}


def logged(*names):
    return [item for name in names for item in (name, "w0", "w1", "w2", "w3", "w4", "last")]


async def log_of(graph, config):
    values = (await graph.aget_state(config)).values
    assert values.get("log", []) == values.get("plain", [])
    return values.get("log", [])


async def documents(adapter, thread):
    return [document async for document in adapter.store.scan(COLLECTION, tag_of(thread))]


async def put(saver, config, values, versions=None, new=None):
    versions = versions or dict.fromkeys(values, 1)
    checkpoint = {**empty_checkpoint(), "channel_values": values, "channel_versions": versions}
    return await saver.aput(config, checkpoint, {}, versions if new is None else new)


async def test_passes_langgraphs_suite_with_every_capability(checkpoint):
    @checkpointer_test(name="agentdock")
    async def saver():
        yield checkpoint.saver

    results = (await validate(saver)).results
    assert {"copy_thread", "delete_for_runs", "prune"} < results.keys()
    assert {name: (r.detected, r.passed, r.failures) for name, r in results.items()} == dict.fromkeys(
        results, (True, True, [])
    )


@pytest.mark.parametrize("durability", DURABILITIES)
async def test_a_graph_pauses_forks_and_remembers_as_on_langgraphs_own_saver(checkpoint, durability):
    async def story(saver):
        graph, config = build(saver), on("t")
        seen = [await graph.ainvoke(turn(name), config, durability=durability) for name in "ab"]
        fork = (await graph.aget_state(config)).config
        paused = await graph.ainvoke(turn("c", ask=True), config, durability=durability)
        seen.append(paused["__interrupt__"][0].value)
        seen.append((await graph.aget_state(config, subgraphs=True)).tasks[0].state.next)
        seen.append(await graph.ainvoke(Command(resume="this"), config, durability=durability))
        edited = await graph.aupdate_state(fork, {"log": ["edit"], "plain": ["edit"]})
        seen.append(await graph.ainvoke(turn("d"), edited, durability=durability))
        return seen, [(s.values, s.next, s.metadata["step"]) async for s in graph.aget_state_history(config)]

    seen, history = await story(checkpoint.saver)
    assert seen[-2]["document"] == "this"
    assert seen[-1]["log"] == [*logged("a", "b"), "edit", *logged("d")]
    assert (seen, history) == await story(InMemorySaver())


@pytest.mark.parametrize("durability", ["sync", "exit"])
async def test_pruning_and_copying_keep_a_delta_channel(checkpoint, durability):
    graph, saver = build(checkpoint.saver), checkpoint.saver
    for done, name in enumerate("abcd", 1):
        await graph.ainvoke(turn(name), on("t"), durability=durability)
        await saver.aprune(["t"])
        assert await log_of(graph, on("t")) == logged(*"abcd"[:done])
    assert [state.parent_config async for state in graph.aget_state_history(on("t"))] == [None]

    await graph.ainvoke(turn("e", ask=True, document="x" * 1000), on("t"), durability=durability)
    await saver.acopy_thread("t", "copy")
    await saver.adelete_thread("t")
    assert await documents(checkpoint, "t") == []
    await saver.aprune(["copy"])
    await graph.ainvoke(Command(resume="yes"), on("copy"))
    assert await log_of(graph, on("copy")) == logged(*"abcde")


@pytest.mark.parametrize("durability", ["sync", "exit"])
async def test_deleting_runs_rolls_back_the_last_and_keeps_what_later_ones_built_on(checkpoint, durability):
    graph, saver = build(checkpoint.saver), checkpoint.saver
    for name in "abcd":
        await graph.ainvoke(turn(name), on("t", name), durability=durability)
    await saver.acopy_thread("t", "copy")

    await saver.adelete_for_runs(["b"])
    assert await log_of(graph, on("t")) == logged(*"abcd")
    await saver.adelete_for_runs(["d", "a"])
    assert await log_of(graph, on("t")) == logged(*"abc")
    await graph.ainvoke(turn("e"), on("t", "e"), durability=durability)
    assert await log_of(graph, on("t")) == logged(*"abce")
    assert await log_of(graph, on("copy")) == logged(*"abcd")


async def test_rolling_back_a_resume_asks_the_question_again():
    saver = MemoryCheckpoint().saver
    graph = build(saver)
    await graph.ainvoke(turn("a", ask=True), on("t", "ask"))
    await graph.ainvoke(Command(resume="first"), on("t", "answer"))
    await saver.adelete_for_runs(["answer"])
    assert [each.value for each in (await graph.aget_state(on("t"))).interrupts] == ["Which?"]
    assert (await graph.ainvoke(Command(resume="second"), on("t", "again")))["document"] == "second"


async def test_writes_come_back_in_the_order_of_their_paths_and_the_last_interrupt_wins(checkpoint):
    saver = checkpoint.saver
    config = await put(saver, on("t"), {})
    await asyncio.gather(
        *[saver.aput_writes(config, [("x", n), ("y", n)], f"task{99 - n}", f"{n:02}") for n in range(70)]
    )
    await saver.aput_writes(config, [("x", "again"), ("__interrupt__", "old")], "task99", "00")
    await saver.aput_writes(config, [("__interrupt__", "new")], "task99", "00")
    writes = [write[1:] for write in (await saver.aget_tuple(on("t"))).pending_writes]
    assert writes == [("__interrupt__", "new"), *[(channel, n) for n in range(70) for channel in "xy"]]


async def test_stores_a_20_mb_value_a_20_mb_write_and_5_mb_of_metadata(checkpoint):
    saver, big = checkpoint.saver, "é" * 10_000_000
    config = await put(saver, {**on("t"), "metadata": {"note": "n" * 5_000_000}}, {"big": big})
    await saver.aput_writes(config, [("big", big + "!")], "task")
    found = await saver.aget_tuple(on("t"))
    assert [found.checkpoint["channel_values"]["big"] == big, found.pending_writes[0][2] == big + "!"] == [
        1,
        1,
    ]
    assert len(found.metadata["note"]) == 5_000_000
    await saver.adelete_thread("t")
    assert await documents(checkpoint, "t") == []


async def test_threads_and_namespaces_stay_apart_however_they_are_spelled(checkpoint):
    saver = checkpoint.saver
    names = [
        "a",
        "A",
        "a/b",
        "a%2Fb",
        "",
        "*",
        "{a}",
        "$ne",
        "a\0",
        "\ud800",
        "日本",
        "x" * 999,
        "x" * 998 + "y",
    ]
    pairs = [(name, "") for name in names] + [("a", name) for name in ["b", *names] if name]
    configs = [{"configurable": {"thread_id": thread, "checkpoint_ns": ns}} for thread, ns in pairs]
    stored = [await put(saver, config, {"n": n}) for n, config in enumerate(configs)]
    assert [(await saver.aget_tuple(config)).config for config in configs] == stored
    await saver.adelete_thread("a")
    left = [found.config["configurable"]["thread_id"] async for found in saver.alist(None)]
    assert left == names[:0:-1]


async def test_lists_cross_pages_without_losing_copies_that_share_an_id():
    saver = MemoryCheckpoint().saver
    for number in range(40):
        await put(saver, {**on("t"), "metadata": {"even": number % 2 == 0}}, {"n": number})
    await saver.acopy_thread("t", "u")

    async def numbers(config, **options):
        return [found.checkpoint["channel_values"]["n"] async for found in saver.alist(config, **options)]

    assert await numbers(None) == [number for number in range(39, -1, -1) for _ in "tu"]
    assert await numbers(on("t"), limit=30) == list(range(39, 9, -1))
    assert await numbers(on("t"), filter={"even": True}, limit=3) == [38, 36, 34]
    assert await numbers((await saver.aget_tuple(on("t"))).config) == [39]


async def test_an_unchanged_value_is_stored_once_and_forks_with_one_version_differ():
    adapter = MemoryCheckpoint()
    saver, size = adapter.saver, 100_000
    root = config = await put(saver, on("t"), {"text": "a" * size})
    for number in range(20):
        config = await put(saver, config, {"text": "a" * size}, {"text": 1, "n": number}, {"n": number})
    forks = {letter: await put(saver, root, {"text": letter * size}, {"text": 2}) for letter in "bc"}
    for letter, fork in forks.items():
        child = await put(saver, fork, {"text": letter * size}, {"text": 2}, {})
        assert (await saver.aget(child))["channel_values"] == {"text": letter * size}

    assert sum(len(document.body) for document in await documents(adapter, "t")) // size == 3
    await saver.aprune(["t"])
    assert sum(len(document.body) for document in await documents(adapter, "t")) // size == 1
    assert (await saver.aget(on("t")))["channel_values"] == {"text": "c" * size}


class Metered(MemoryCheckpoint):
    """Counts operations, and refuses every write once `writes_left` is spent."""

    operations = 0
    writes_left = float("inf")

    def __getattribute__(self, name):
        if name in ("get", "query", "put", "delete"):
            self.operations += 1
        if name in ("put", "delete"):
            self.writes_left -= 1
            if self.writes_left < 0:
                raise CheckpointError("crash")
        return super().__getattribute__(name)


async def test_a_small_pause_takes_one_operation_to_store_and_one_to_read():
    adapter = Metered()
    config = await put(adapter.saver, on("t"), {"position": 3})
    await adapter.saver.aput_writes(config, [("__interrupt__", "why")], "task")
    await adapter.saver.aget_tuple(on("t"))
    assert adapter.operations == 3


async def test_deleting_a_thread_that_does_not_exist_takes_one_operation():
    adapter = Metered()
    await adapter.saver.adelete_thread("t")
    assert adapter.operations == 1


@pytest.mark.parametrize(
    "operation",
    [
        lambda graph, saver: graph.ainvoke(turn("c", document="c" * 1000), on("t"), durability="sync"),
        lambda graph, saver: saver.aprune(["t"]),
        lambda graph, saver: saver.adelete_for_runs(["a"]),
        lambda graph, saver: saver.adelete_for_runs(["b"]),
        lambda graph, saver: saver.acopy_thread("t", "copy"),
        lambda graph, saver: saver.adelete_thread("t"),
    ],
    ids=["run", "prune", "delete an early run", "delete the last run", "copy", "delete"],
)
async def test_a_crash_at_any_write_leaves_every_checkpoint_readable_and_right(operation):
    for allowed in count():
        adapter = Metered()
        graph = build(adapter.saver)
        for name in "ab":
            await graph.ainvoke(turn(name, document=name * 1000), on("t", name), durability="exit")
        adapter.writes_left = allowed
        try:
            await operation(graph, adapter.saver)
        except CheckpointError:
            for thread in ("t", "copy"):
                async for state in graph.aget_state_history(on(thread)):
                    log = await log_of(graph, state.config)
                    assert log == logged(*"abc")[: len(log)]
        else:
            assert allowed > 2
            return


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda body: b"\x02" + body[1:], "has format 2.*Upgrade"),
        (lambda body: body[:-1] + bytes([body[-1] ^ 1]), "damaged"),
        (lambda body: b"", "damaged"),
    ],
)
@pytest.mark.parametrize("which", [0, 1], ids=["checkpoint", "value"])
async def test_newer_or_damaged_data_is_named_and_can_still_be_deleted(spoil, message, which):
    adapter = MemoryCheckpoint()
    await put(adapter.saver, on("t"), {"text": "a" * 1000})
    document = (await documents(adapter, "t"))[which]
    tags = (tag_of("t"), tag_of("t", ""))
    content = Content(body=spoil(document.body), tags=tags, sort=document.sort)
    await adapter.store.put(COLLECTION, document.key, content, expected=document.version)
    with pytest.raises(CheckpointError, match=message):
        await adapter.saver.aget_tuple(on("t"))
    await adapter.saver.adelete_thread("t")
    assert await adapter.saver.aget_tuple(on("t")) is None


async def test_a_missing_ancestor_is_an_error_and_not_a_shorter_delta_channel():
    adapter = MemoryCheckpoint()
    graph = build(adapter.saver)
    await graph.ainvoke(turn("a"), on("t"))
    await adapter.store.delete(COLLECTION, (await documents(adapter, "t"))[0].key)
    with pytest.raises(CheckpointError, match=r"missing, so \['log'\] can't be rebuilt"):
        await graph.aget_state(on("t"))


async def test_mistakes_are_named():
    saver = MemoryCheckpoint().saver
    await put(saver, on("t"), {})
    with pytest.raises(ValueError, match="needs a thread"):
        await saver.aget_tuple({})
    with pytest.raises(ValueError, match="already has checkpoints"):
        await saver.acopy_thread("other", "t")
    with pytest.raises(ValueError, match="strategy must be"):
        await saver.aprune(["t"], strategy="newest")
    with pytest.raises(TypeError, match="not one string"):
        await saver.aprune("thread")
    with pytest.raises(ValueError, match="limit is 120"):
        await saver.aget_tuple({"configurable": {"thread_id": "t", "checkpoint_id": "x" * 121}})

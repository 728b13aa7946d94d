"""The saver's blocking methods, and where they may be called."""

import asyncio
import operator
import subprocess
import sys
from typing import Annotated

import pytest
from langgraph.graph import START, StateGraph

from agentdock_checkpoint import CheckpointError, MemoryCheckpoint


def build(saver):
    graph = StateGraph(Annotated[list, operator.add]).add_node("reply", lambda state: ["reply"])
    return graph.add_edge(START, "reply").compile(saver)


def on(thread):
    return {"configurable": {"thread_id": thread}, "metadata": {"run_id": thread}}


def test_a_script_with_no_loop_uses_every_method_and_ends_without_closing(database):
    script = """
import asyncio, sys
from typing import Annotated, TypedDict
from langgraph.channels import DeltaChannel
from langgraph.graph import StateGraph
from agentdock_checkpoint import open_checkpoint

saver = open_checkpoint(sys.argv[1]).saver
class State(TypedDict):
    log: Annotated[list, DeltaChannel(lambda state, writes: sum(writes, state))]
graph = StateGraph(State).add_node("a", lambda _: {"log": ["reply"]}).set_entry_point("a").compile(saver)
on = lambda thread, run=None: {"configurable": {"thread_id": thread, "run_id": run}}
graph.invoke({"log": ["a"]}, on("t"))
asyncio.run(graph.ainvoke({"log": ["b"]}, on("t")))
graph.invoke({"log": ["c"]}, on("t", "c"))
saver.delete_for_runs(["c"])
saver.close()
saver.copy_thread("t", "u")
saver.delete_thread("t")
saver.prune(["u"])
print(graph.get_state(on("u")).values["log"], len(list(saver.list(None))))
"""
    output = subprocess.check_output([sys.executable, "-c", script, database.url], text=True, timeout=60)
    assert output == "['a', 'reply', 'b', 'reply'] 1\n"


async def test_threads_share_an_adapter_that_lives_on_the_applications_loop(checkpoint):
    await checkpoint.initialize()
    graph = build(checkpoint.saver)
    await asyncio.gather(*[asyncio.to_thread(graph.invoke, [name], on(name)) for name in "abcd"])
    assert [(await graph.aget_state(on(name))).values for name in "abcd"] == [[n, "reply"] for n in "abcd"]


async def test_a_blocking_call_on_the_loop_itself_is_an_error():
    with pytest.raises(CheckpointError, match="Use the async methods"):
        build(MemoryCheckpoint().saver).invoke(["a"], on("t"))


async def test_a_saver_made_off_the_loop_finds_the_loop_that_opened_the_adapter(postgres):
    adapter = postgres.open()
    graph = await asyncio.to_thread(lambda: build(adapter.saver))
    await adapter.initialize()
    assert await asyncio.to_thread(graph.invoke, ["a"], on("t")) == ["a", "reply"]
    assert (await graph.aget_state(on("t"))).values == ["a", "reply"]


async def test_a_saver_made_on_one_loop_works_with_an_adapter_opened_on_another(postgres):
    adapter = postgres.open()
    graph = build(adapter.saver)

    async def elsewhere():
        async with adapter:
            return await graph.ainvoke(["a"], on("t"))

    assert await asyncio.to_thread(asyncio.run, elsewhere()) == ["a", "reply"]


def test_a_missing_extra_is_named():
    script = """
import sys
sys.modules["langgraph"] = None
from agentdock_checkpoint import MemoryCheckpoint
MemoryCheckpoint().saver
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Install agentdock-checkpoint[langgraph]" in result.stderr

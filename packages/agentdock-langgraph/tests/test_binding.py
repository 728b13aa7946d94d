"""LangGraph on both sides of the server: its graphs and savers within, and `RemoteGraph` as a client."""

import asyncio
import operator
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Annotated, NamedTuple
from uuid import uuid4

import ormsgpack
import pytest
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import ParentCommand
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.pregel.remote import RemoteException, RemoteGraph
from langgraph.types import Command
from langgraph_sdk.errors import UnprocessableEntityError
from langgraph_sdk.runtime import ServerRuntime
from pydantic import BaseModel, SecretStr
from typing_extensions import TypedDict

from agentdock_checkpoint import MemoryCheckpoint
from agentdock_langgraph import langgraph_agent, langgraph_resolver, langgraph_saver
from agentdock_server import create_app
from support import graphs

EMPTY = {"log": []}


def on_thread():
    return {"configurable": {"thread_id": str(uuid4())}}


async def test_remote_graph_runs_pauses_edits_and_resumes(database, serve):
    client = await serve({"asking": graphs.asking(), "failing": graphs.failing()}, checkpoint=database.open())
    remote, config = RemoteGraph("asking", client=client), on_thread()
    assert (await remote.ainvoke(EMPTY, config))["log"] == ["one"]
    state = await remote.aget_state(config)
    assert (state.next, [each.value for each in state.interrupts]) == (("ask",), ["Go on?"])
    updates = [each async for each in remote.astream(Command(resume="yes"), config, stream_mode="updates")]
    assert updates == [{"ask": {"log": ["yes"]}}]
    edited = await remote.aupdate_state(config, {"log": ["edit"]})
    assert (await remote.aget_state(edited)).values == {"log": ["one", "yes", "edit"]}
    assert [each.metadata["source"] async for each in remote.aget_state_history(config, limit=2)] == [
        "update",
        "loop",
    ]
    assert set((await remote.aget_graph()).nodes) == {"__start__", "one", "ask", "__end__"}
    with pytest.raises(RemoteException, match="It broke"):
        await RemoteGraph("failing", client=client).ainvoke(EMPTY)


async def test_remote_graph_blocks_and_streams_messages(serve):
    client = await serve({"chat": graphs.chat()})
    remote = RemoteGraph("chat", url=client.url, api_key=None)
    given = {"messages": [{"role": "user", "content": "Hi"}]}
    chunks = await asyncio.to_thread(lambda: list(remote.stream(given, stream_mode="messages")))
    assert "".join(chunk["content"] for chunk, _ in chunks) == "Hello there, world"
    remote.sync_client.close()


async def test_a_remote_subgraph_interrupts_and_commands_its_parent(serve):
    def escalate(state):
        return Command(graph=Command.PARENT, goto="manager", update={"log": ["escalated"]})

    client = await serve({"asking": graphs.asking(), "escalating": graphs.chain(escalate=escalate).compile()})
    parent = graphs.chain(remote=RemoteGraph("asking", client=client)).compile(InMemorySaver())
    assert [each.value for each in (await parent.ainvoke(EMPTY, on_thread()))["__interrupt__"]] == ["Go on?"]

    with pytest.raises(ParentCommand) as raised:
        await RemoteGraph("escalating", client=client).ainvoke(EMPTY)
    assert raised.value.args[0] == escalate(EMPTY)


async def test_another_saver_holds_the_state_and_threads_are_cloned_on_it(serve):
    saver = InMemorySaver()
    client = await serve({"nested": graphs.nested()}, checkpointer=saver)
    thread = (await client.threads.create())["thread_id"]
    await client.runs.wait(thread, "nested", input=EMPTY)
    copy = await client.threads.copy(thread)
    assert set(saver.storage) == {thread, copy["thread_id"]}
    assert copy["interrupts"] == (await client.threads.get(thread))["interrupts"] != {}
    await client.threads.delete(thread)
    assert await client.runs.wait(copy["thread_id"], "nested", command={"resume": 1}) == {"log": ["one", 1]}
    assert set(saver.storage) == {copy["thread_id"]}
    with pytest.raises(UnprocessableEntityError, match="rollback"):
        await client.runs.create(copy["thread_id"], "nested", input=EMPTY, multitask_strategy="rollback")


async def test_factories_get_the_config_or_the_runtime_and_are_closed(serve):
    accesses = []

    def by_config(config):
        return graphs.chain(say=graphs.note(config["configurable"].get("word", "nothing")))

    @asynccontextmanager
    async def by_runtime(given: ServerRuntime):
        running = given.execution_runtime
        yield graphs.chain(say=graphs.note(running.context["word"] if running else "")).compile()
        accesses.append(given.access_context)

    async def by_nothing():
        return graphs.steps()

    client = await serve(
        {"config": by_config, "runtime": by_runtime, "nothing": by_nothing, "bad": lambda: 5}
    )
    for graph in ("config", "runtime"):
        assert await client.runs.wait(None, graph, input=EMPTY, context={"word": "hi"}) == {"log": ["hi"]}
    await client.assistants.get_schemas("runtime")
    assert accesses == ["threads.create_run", "threads.read", "assistants.read"]
    assert await client.runs.wait(None, "nothing", input=EMPTY) == {"log": ["one", "two"]}
    with pytest.raises(Exception, match="not int"):
        await client.runs.wait(None, "bad", input=EMPTY)


class Order(BaseModel):
    amount: float


class Desk(TypedDict):
    order: Order


@dataclass
class Rates:
    tax: float = 0.5


async def test_a_graphs_own_classes_are_stored_and_described(serve):
    def price(state, runtime):
        return {"order": Order(amount=10 * (1 + runtime.context.tax))}

    def double(state):
        return {"order": Order(amount=state["order"].amount * 2)}

    builder = StateGraph(Desk, context_schema=Rates).add_sequence([price, double]).add_edge(START, "price")
    client = await serve({"desk": builder.compile(interrupt_before=["double"])})
    thread = (await client.threads.create())["thread_id"]
    assert await client.runs.wait(thread, "desk", input={}) == {"order": {"amount": 15}}
    assert await client.runs.wait(thread, "desk", config={"configurable": {"x": 1}}) == {
        "order": {"amount": 30}
    }
    schemas = await client.assistants.get_schemas("desk")
    assert "amount" in schemas["state_schema"]["$defs"]["Order"]["properties"]
    assert schemas["context_schema"]["properties"]["tax"]["default"] == 0.5


async def test_the_functional_api_is_served(serve):
    @task
    async def double(n):
        return 2 * n

    @entrypoint()
    async def workflow(given):
        return await double(given["n"])

    client = await serve({"workflow": workflow})
    assert await client.runs.wait(None, "workflow", input={"n": 4}) == 8


def test_a_graph_is_presented_once_and_anything_else_is_refused():
    graph = graphs.steps()
    resolver = langgraph_resolver({"a": graph, "b": graph})
    assert resolver["a"] is resolver["a"] is resolver["b"]
    with pytest.raises(TypeError, match="not str"):
        langgraph_agent("graph.py:graph")
    with pytest.raises(TypeError, match=r"not <class .*Desk"):
        langgraph_agent(Desk)


class Size(Enum):
    LARGE = 1


class Point(NamedTuple):
    x: int


def test_data_classes_come_back_though_no_schema_names_them():
    serde = langgraph_saver(MemoryCheckpoint()).serde
    values = [Order(amount=1), Rates(), Size.LARGE, Point(1), SecretStr("s"), uuid4(), {1}]
    revived = serde.loads_typed(serde.dumps_typed(values))
    assert [(type(each), each) for each in revived] == [(type(each), each) for each in values]


@pytest.mark.parametrize("options", [{}, {"pickle_fallback": False}], ids=["default", "configured"])
@pytest.mark.parametrize("named", [("os", "mkdir"), ("logging", "FileHandler"), ("this", "s")], ids=".".join)
def test_stored_data_cant_call_a_function_or_import_a_module(tmp_path, options, named):
    path = tmp_path / "made"
    stored = ormsgpack.packb(ormsgpack.Ext(0, ormsgpack.packb([*named, str(path)])))
    revived = langgraph_saver(MemoryCheckpoint(), **options).serde.loads_typed(("msgpack", stored))
    assert (revived, path.exists(), "this" in sys.modules) == (str(path), False, False)


async def test_input_that_names_a_class_stays_plain_data(serve):
    async def look(state):
        return {"log": [[type(each).__name__ for each in state["log"]]]}

    client = await serve({"look": graphs.chain(look=look).compile(interrupt_before=["look"])})
    named = {"type": "constructor", "id": ["collections", "deque"], "args": [[]], "kwargs": {}}
    thread = (await client.threads.create())["thread_id"]
    await client.runs.wait(thread, "look", input={"log": [{"lc": 1, **named}, {"lc": 2, **named}]})
    assert (await client.runs.wait(thread, "look"))["log"][-1] == ["dict", "dict"]


@pytest.mark.parametrize("saver", [None, InMemorySaver()], ids=["default", "another"])
@pytest.mark.parametrize("message", [{"role": "user"}, {"type": "remove", "id": "unknown", "content": ""}])
@pytest.mark.parametrize("way", ["input", "command"])
async def test_a_message_that_the_reducer_refuses_fails_the_run_and_spares_the_thread(
    serve, saver, message, way
):
    client = await serve({"chat": graphs.chat()}, checkpointer=saver)
    thread = (await client.threads.create())["thread_id"]
    before = await client.runs.wait(thread, "chat", input={"messages": ["Hi"]})
    given = {"messages": [message]} if way == "input" else {"update": {"messages": [message]}}
    assert "__error__" in await client.runs.wait(thread, "chat", raise_error=False, **{way: given})
    assert (await client.threads.get_state(thread))["values"] == before
    assert (await client.threads.get_history(thread))[0]["values"] == before
    assert len((await client.runs.wait(thread, "chat", input={"messages": ["Again"]}))["messages"]) == 4


class Deltas(TypedDict):
    log: Annotated[list, DeltaChannel(lambda log, updates: sum(updates, log))]


@pytest.mark.parametrize(
    ("graph", "key", "unfit"),
    [
        (graphs.steps(), "log", {"__overwrite__": 5}),
        (graphs.steps(), "log", {"type": "__overwrite__", "value": None}),
        (graphs.steps, "log", {"__overwrite__": "text"}),
        (graphs.chain(Deltas, one=graphs.note("one")), "log", {"__overwrite__": 5}),
        (graphs.chat(), "messages", {"__overwrite__": [{"role": "user"}]}),
    ],
    ids=["number", "typed null", "factory", "delta channel", "messages"],
)
async def test_an_overwrite_that_the_reducer_cant_build_on_is_refused(serve, graph, key, unfit):
    client = await serve({"graph": graph})
    thread = (await client.threads.create())["thread_id"]
    before = await client.runs.wait(thread, "graph", input={key: ["Hi"]})
    superstep = {"updates": [{"values": {key: unfit}, "as_node": "__start__"}]}
    for attempt in (
        client.runs.wait(thread, "graph", input={key: unfit}),
        client.runs.wait(thread, "graph", command={"update": {key: unfit}}),
        client.runs.wait(thread, "graph", command={"update": [[key, unfit]]}),
        client.threads.update_state(thread, {key: unfit}),
        client.threads.create(graph_id="graph", supersteps=[superstep]),
    ):
        with pytest.raises(Exception, match=f"The reducer of '{key}'"):
            await attempt
    assert (await client.threads.get_state(thread))["values"] == before
    again = await client.runs.wait(thread, "graph", input={key: {"__overwrite__": ["Again"]}})
    assert len(again[key]) == len(before[key])


async def test_an_overwrite_is_checked_against_the_subgraph_that_it_is_for(serve):
    client = await serve({"outer": graphs.chain(Desk, inner=graphs.asking()).compile()})
    thread = (await client.threads.create())["thread_id"]
    await client.runs.wait(thread, "outer", input={})
    inner = (await client.threads.get_state(thread))["tasks"][0]["checkpoint"]
    with pytest.raises(UnprocessableEntityError, match="The reducer of 'log'"):
        await client.threads.update_state(thread, {"log": {"__overwrite__": 5}}, checkpoint=inner)


class Words(BaseModel):
    log: Annotated[list[str], operator.add] = []


@pytest.mark.parametrize("saver", [None, InMemorySaver()], ids=["default", "another"])
@pytest.mark.parametrize("way", ["input", "input at exit", "update", "goto", "state", "node", "reducer"])
async def test_a_state_that_the_graphs_model_refuses_spares_the_thread(serve, saver, way):
    async def two(state):
        return {"log": [5 if "spoil" in state.log else "two"]}

    builder = graphs.chain(Words, one=graphs.note("one"), two=two, three=graphs.note("three"))
    client = await serve({"graph": builder}, checkpointer=saver)
    thread, unfit = (await client.threads.create())["thread_id"], {"log": [5]}
    wait = partial(client.runs.wait, thread, "graph")
    before = await wait(input={"log": ["spoil"] if way == "node" else []}, interrupt_before=["two"])
    attempt = {
        "input": partial(wait, input=unfit),
        "input at exit": partial(wait, input=unfit, durability="exit"),
        "update": partial(wait, command={"update": unfit}),
        "goto": partial(wait, command={"update": unfit, "goto": "three"}),
        "state": partial(client.threads.update_state, thread, unfit),
        "node": wait,
        "reducer": partial(wait, input={"log": 5}),
    }[way]
    with pytest.raises(Exception, match=r"valid string|can only concatenate"):
        await attempt()
    assert (await client.threads.get_state(thread))["values"] == before
    assert (await client.threads.get_history(thread))[0]["values"] == before
    again = await wait(input={"log": {"__overwrite__": []} if way == "node" else []})
    assert again["log"] == [*([] if way == "node" else before["log"]), "one", "two", "three"]


@pytest.mark.parametrize(
    "first",
    [
        {"input": {"log": [5]}},
        {"input": {"log": [5]}, "durability": "exit"},
        {"command": {"update": {"log": [5]}, "goto": "one"}},
    ],
    ids=["input", "input at exit", "command"],
)
async def test_a_thread_whose_first_state_is_refused_can_be_mended(serve, first):
    client = await serve({"graph": graphs.chain(Words, one=graphs.note("one"))})
    thread = (await client.threads.create())["thread_id"]
    with pytest.raises(Exception, match="valid string"):
        await client.runs.wait(thread, "graph", **first)
    mended = await client.runs.wait(thread, "graph", input={"log": {"__overwrite__": ["Hi"]}})
    assert mended == {"log": ["Hi", "one"]}
    superstep = {"updates": [{"values": {"log": [5]}, "as_node": "__start__"}]}
    with pytest.raises(UnprocessableEntityError, match="supersteps"):
        await client.threads.create(graph_id="graph", supersteps=[superstep])


async def test_a_result_that_the_reducer_refuses_takes_no_finished_step_back(serve):
    client = await serve({"graph": graphs.chain(Words, one=graphs.note("one"), two=lambda _: {"log": 5})})
    thread = (await client.threads.create())["thread_id"]
    assert "__error__" in await client.runs.wait(thread, "graph", input={"log": []}, raise_error=False)
    assert (await client.threads.get_state(thread))["values"] == {"log": ["one"]}


async def test_a_graphs_own_database_isnt_replaced_with_the_servers_memory(sqlite):
    graph = graphs.chain(one=graphs.note("one")).compile(sqlite.open().saver)
    with pytest.raises(ValueError, match="checkpointer="):
        async with create_app(graphs=langgraph_resolver({"graph": graph})).state.server:
            pass

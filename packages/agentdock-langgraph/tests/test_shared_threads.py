"""`adapter.saver` and the server's saver keep their threads in one place, and each reads the other's."""

import operator
import re
import sys
from collections import deque
from dataclasses import dataclass, make_dataclass
from datetime import UTC, datetime, time
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict
from uuid import UUID

import ormsgpack
import pytest
from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Interrupt, Send, interrupt
from pydantic import BaseModel, Field

from agentdock_checkpoint import CheckpointError, MemoryCheckpoint
from agentdock_checkpoint.saver import CheckpointSaver
from agentdock_langgraph import langgraph_saver

CONFIG = {"configurable": {"thread_id": "t"}}


class Size(Enum):
    LARGE = 1


class Point(NamedTuple):
    x: int


@dataclass
class Line:
    start: Point


class Order(BaseModel):
    size: Size
    cents: int = Field(alias="price")


class State(TypedDict, total=False):
    value: Any
    log: Annotated[list, DeltaChannel(lambda log, writes: sum(writes, log), snapshot_frequency=3)]
    plain: Annotated[list, operator.add]


class Reversed:
    def encrypt(self, plaintext):
        return "reversed", plaintext[::-1]

    def decrypt(self, name, ciphertext):
        return ciphertext[::-1]


def ask(state):
    answer = interrupt("Go on?")
    return {"log": [answer], "plain": [answer]}


def build(saver):
    return StateGraph(State).add_node(ask).add_edge(START, "ask").compile(saver)


async def hand_over(value, writer, reader):
    await build(writer).ainvoke({"value": value}, CONFIG)
    return (await build(reader).ainvoke(Command(resume="yes"), CONFIG))["value"]


@pytest.fixture
def adapter():
    return MemoryCheckpoint()


@pytest.mark.parametrize("order", [1, -1], ids=["to the server", "from the server"])
@pytest.mark.parametrize(
    "value",
    [
        None,
        b"\xff",
        {1: "a", "long": "b" * 1000},
        [datetime(2020, 1, 2, tzinfo=UTC), time(1, tzinfo=UTC), Decimal("1.10"), UUID(int=1), Path("a/b")],
        [re.compile("a"), {Size.LARGE}, deque([Point(1)]), Line(Point(1)), Order(size=1, price=3)],
        [AIMessage("hi"), Send("a", Point(1)), Send("a", 1, timeout=5), Interrupt(Size.LARGE, "id")],
    ],
)
async def test_each_saver_resumes_what_the_other_paused(adapter, value, order):
    savers = [adapter.saver.allow(Size, Point, Line, Order), langgraph_saver(adapter)][::order]
    found = await hand_over(value, *savers)
    assert (found, repr(found)) == (value, repr(value))


async def test_the_savers_can_take_turns_on_one_thread_and_list_all(adapter):
    graphs = [build(adapter.saver), build(langgraph_saver(adapter))]
    for turn in range(8):
        await graphs[turn % 2].ainvoke({"value": turn}, CONFIG)
        state = await graphs[turn // 2 % 2].ainvoke(Command(resume=str(turn)), CONFIG)
    assert state["log"] == state["plain"] == [*"01234567"]
    ours, theirs = [[each.checkpoint async for each in graph.checkpointer.alist(None)] for graph in graphs]
    assert ours == theirs


async def test_a_script_continues_a_served_thread_and_the_server_shows_the_result(serve, adapter):
    client = await serve({"ask": build(None)}, checkpoint=adapter)
    thread = (await client.threads.create())["thread_id"]
    await client.runs.wait(thread, "ask", input={"value": 1})
    await build(adapter.saver).ainvoke(Command(resume="yes"), {"configurable": {"thread_id": thread}})
    assert (await client.threads.get_state(thread))["values"] == {
        "value": 1,
        "log": ["yes"],
        "plain": ["yes"],
    }


async def test_the_adapters_saver_revives_only_what_it_allows(adapter):
    with pytest.raises(CheckpointError, match=r"saver.allow\(Point\)"):
        await hand_over([Line(Point(1))], langgraph_saver(adapter), adapter.saver.allow(Line))


@pytest.mark.parametrize("listed", [None, [(__name__, "Line")]])
async def test_the_servers_saver_revives_only_what_it_lists(adapter, listed):
    reader = langgraph_saver(adapter, allowed_msgpack_modules=listed)
    with pytest.raises(CheckpointError, match=r"isn't allowed to revive .*Point"):
        await hand_over(Line(Point(1)), adapter.saver.allow(Line, Point), reader)
    reader = langgraph_saver(adapter, allowed_msgpack_modules=[Line, Point])
    assert (await reader.aget(CONFIG))["channel_values"]["value"] == Line(Point(1))


@pytest.mark.parametrize("named", [("os", "mkdir"), ("logging", "FileHandler"), ("this", "s")], ids=".".join)
async def test_neither_format_lets_stored_data_call_a_function_or_import_a_module(adapter, tmp_path, named):
    path = tmp_path / "made"
    stored = ormsgpack.packb(ormsgpack.Ext(0, ormsgpack.packb([*named, str(path)])))
    with pytest.raises(CheckpointError, match="isn't allowed"):
        adapter.saver.serde.loads_typed(("msgpack", stored))
    forged = make_dataclass(named[1], ["path", "filename"])
    forged.__module__ = named[0]
    with pytest.raises(CheckpointError, match="isn't allowed"):
        await hand_over(forged(str(path), str(path)), adapter.saver.allow(forged), langgraph_saver(adapter))
    assert (path.exists(), "this" in sys.modules) == (False, False)


async def test_a_saver_that_encrypts_reads_earlier_threads_and_others_name_what_they_cant_read(adapter):
    encrypting = CheckpointSaver(adapter.store, serde=EncryptedSerializer(Reversed(), JsonPlusSerializer()))
    assert await hand_over(Point(1), adapter.saver.allow(Point), encrypting) == Point(1)
    for saver in (adapter.saver, langgraph_saver(adapter)):
        with pytest.raises(CheckpointError, match=r"another serializer, as 'msgpack\+reversed'"):
            await saver.aget_tuple(CONFIG)


async def test_a_pickled_value_is_read_only_by_a_saver_that_pickles(adapter):
    await build(langgraph_saver(adapter, pickle_fallback=True)).ainvoke({"value": range(3)}, CONFIG)
    for saver in (adapter.saver, langgraph_saver(adapter)):
        with pytest.raises(CheckpointError, match="another serializer, as 'pickle'"):
            await saver.aget_tuple(CONFIG)

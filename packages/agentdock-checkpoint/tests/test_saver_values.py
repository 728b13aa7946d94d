"""A value comes back from the saver as what it was, or is refused."""

import os
import re
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import StrEnum
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, RemoveMessage
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Interrupt, Overwrite, Send, interrupt
from pydantic import BaseModel, Field, create_model, field_validator

from agentdock_checkpoint import CheckpointError, MemoryCheckpoint

CONFIG = {"configurable": {"thread_id": "t"}}


class Status(StrEnum):
    OPEN = "open"


class Point(NamedTuple):
    x: int
    y: int


@dataclass(frozen=True, slots=True)
class Line:
    start: Point
    notes: list = field(default_factory=list)


class Order(BaseModel):
    cents: int = Field(alias="dollars")
    status: Status = Status.OPEN
    anything: Any = None
    messages: list[BaseMessage] = []

    @field_validator("cents")
    @classmethod
    def from_dollars(cls, dollars):
        return dollars * 100


class State(TypedDict):
    value: Any


def build(saver):
    return StateGraph(State).add_node("keep", lambda state: {}).add_edge(START, "keep").compile(saver)


async def round_trip(value, writer, reader=None):
    await build(writer).ainvoke({"value": value}, CONFIG)
    return (await build(reader or writer).aget_state(CONFIG)).values["value"]


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 1.5, float("inf"), "a\0", b"\xff", 2**70, -(2**70)],
        [(1, (2,)), {1}, frozenset({(1, 2)}), deque([1], 3), OrderedDict(b=1, a=2), Counter("aab")],
        {1: "a", (1, 2): "b", None: "c", UUID(int=1): "d", date(2020, 1, 2): "e"},
        [datetime(2020, 1, 2, tzinfo=UTC), timedelta(1), Decimal("1.10"), UUID(int=1), Path("a/b")],
        [re.compile("a", re.I), ip_address("127.0.0.1")],
        [HumanMessage("hi"), AIMessage("", tool_calls=[{"id": "1", "name": "f", "args": {"a": 1}}])],
        [RemoveMessage(id="1"), Document("text", metadata={"a": (1,)})],
        [Send("node", {"a": 1}), Command(goto="x", resume=(1,)), Interrupt("why", "id"), Overwrite([1])],
        {"lc": 2, "type": "constructor", "id": ["datetime", "date"], "args": [2020, 1, 2]},
    ],
)
async def test_plain_data_and_the_frameworks_types_need_no_permission(value):
    found = await round_trip(value, MemoryCheckpoint().saver)
    assert (found, repr(found)) == (value, repr(value))


async def test_a_messages_text_is_stored_as_text():
    assert await round_trip([AIMessage("hi").text], MemoryCheckpoint().saver) == ["hi"]


async def test_half_of_an_emoji_is_kept_wherever_it_is():
    half = "a\ud83d"
    value = [half, {half: (half,)}, Path(half), AIMessage(half), AIMessage(half).text]
    assert await round_trip(value, MemoryCheckpoint().saver) == value


async def test_a_time_keeps_its_zone_so_that_a_week_later_is_the_same_hour():
    nine = datetime(2026, 3, 25, 9, tzinfo=ZoneInfo("Europe/Paris"))
    repeated = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=nine.tzinfo)
    value = [nine, repeated, repeated.replace(tzinfo=None)]
    found = await round_trip(value, MemoryCheckpoint().saver)
    assert found[0] + timedelta(days=7) == nine + timedelta(days=7)
    assert repr(found) == repr(value)


async def test_allowed_classes_come_back_whole_and_are_not_validated_twice():
    order = Order(dollars=3, anything={Status.OPEN: Line(Point(1, 2))}, messages=[AIMessage("hi")])
    found = await round_trip(order, MemoryCheckpoint().saver.allow(Order, Status).allow(Line, Point))
    assert (found, repr(found), found.cents) == (order, repr(order), 300)


@pytest.mark.parametrize(
    "value", [Order(dollars=1), Line(Point(1, 2)), Point(1, 2), Status.OPEN, defaultdict(list), object()]
)
async def test_any_other_class_is_refused_by_name_when_it_is_written(value):
    with pytest.raises(CheckpointError, match=rf"saver.allow\({type(value).__name__}\)"):
        await round_trip({"deep": [value]}, MemoryCheckpoint().saver)


async def test_a_reader_revives_only_the_classes_that_it_allows():
    saver = MemoryCheckpoint().saver
    with pytest.raises(CheckpointError, match=r"saver.allow\(Point\)"):
        await round_trip(Line(Point(1, 2)), saver.allow(Line, Point), saver.allow(Line))


@pytest.mark.parametrize(
    "define",
    [
        lambda *fields: create_model(
            "Item", **{name: tuple(rest) if rest[1:] else rest[0] for name, *rest in fields}
        ),
        lambda *fields: make_dataclass("Item", fields),
    ],
    ids=["pydantic", "dataclass"],
)
async def test_a_field_added_later_takes_its_default_or_is_named(define):
    old, optional = define(("a", int)), define(("a", int), ("b", int, 5))
    saver = MemoryCheckpoint().saver
    assert await round_trip(old(a=1), saver.allow(old), saver.allow(optional)) == optional(a=1)
    with pytest.raises(CheckpointError, match="has no 'b'"):
        await round_trip(old(a=1), saver.allow(old), saver.allow(define(("a", int), ("b", int))))


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: (inner,)], ids=["list", "tuple"])
def test_a_value_that_contains_itself_is_refused(wrap):
    value = []
    value.append(wrap(value))
    with pytest.raises(CheckpointError, match=r"(?i)recursion"):
        MemoryCheckpoint().saver.serde.dumps_typed(value)


async def test_a_transcript_channel_is_refused():
    transcript = pytest.importorskip("langgraph.channels.transcript", reason="An older LangGraph has none.")

    class Chat(TypedDict):
        messages: Annotated[list, transcript.TranscriptChannel(list)]

    graph = StateGraph(Chat).add_node("keep", lambda state: {}).add_edge(START, "keep")
    with pytest.raises(CheckpointError, match="TranscriptChannel"):
        await graph.compile(MemoryCheckpoint().saver).ainvoke({"messages": [HumanMessage("hi")]}, CONFIG)


async def test_a_functional_workflow_resumes_after_a_failure_without_repeating_its_tasks():
    calls = []

    @task
    async def fetch():
        calls.append("fetch")
        return 1, 2

    @entrypoint(checkpointer=MemoryCheckpoint().saver)
    async def workflow(_):
        pair, answer = await fetch(), interrupt("Go on?", response_schema=bool)
        calls.append("after")
        if calls.count("after") == 1:
            raise RuntimeError("once")
        return pair, answer

    await workflow.ainvoke("start", CONFIG)
    with pytest.raises(RuntimeError):
        await workflow.ainvoke(Command(resume=True), CONFIG)
    assert "RuntimeError('once')" in [each.error for each in (await workflow.aget_state(CONFIG)).tasks]
    assert await workflow.ainvoke(None, CONFIG) == ((1, 2), True)
    assert calls.count("fetch") == 1


def test_langgraphs_strict_mode_allows_the_classes_of_the_state_schema():
    script = """
from dataclasses import dataclass
from typing import TypedDict
from langgraph.graph import StateGraph
from agentdock_checkpoint import MemoryCheckpoint

@dataclass
class Item:
    name: str

class State(TypedDict):
    item: Item

graph = StateGraph(State).add_node("keep", lambda state: {}).set_entry_point("keep")
graph, config = graph.compile(MemoryCheckpoint().saver), {"configurable": {"thread_id": "t"}}
graph.invoke({"item": Item("a")}, config)
print(graph.get_state(config).values)
"""
    environment = {**os.environ, "LANGGRAPH_STRICT_MSGPACK": "true"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output == "{'item': Item(name='a')}\n"

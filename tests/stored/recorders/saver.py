"""A LangGraph graph on `adapter.saver`, with values of many types, that waits inside a subgraph."""

import operator
from collections import deque
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Annotated
from uuid import UUID

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict


# Stored instances name this module, so these three classes can't move.
class Status(Enum):
    OPEN = "open"


@dataclass
class Line:
    item: str
    price: Decimal


class Order(BaseModel):
    status: Status
    lines: list[Line]


VALUES = {
    "order": Order(status=Status.OPEN, lines=[Line("tea", Decimal("2.50"))]),
    "messages": [HumanMessage("Hej é\0", id="1"), AIMessage("Hello.", id="2")],
    "plain": [None, True, 2**70, 0.1, b"\xff\0", (1, 2), {3}, deque([4], 5), {6: "seven"}],
    "named": [datetime(2001, 2, 3, tzinfo=UTC), UUID(int=8)],
    "larger than a piece": "tea " * 300_000,
}
RUN_ID = str(UUID(int=1))


def _extend(log, batches):
    return [*log, *(entry for batch in batches for entry in batch)]


class State(TypedDict, total=False):
    given: dict
    log: Annotated[list, DeltaChannel(_extend)]
    answers: Annotated[list, operator.add]


class Question(TypedDict):
    answers: list


def shop(checkpoint, effects):
    def note(name):
        async def node(state):
            effects.append(name)
            return {"log": [name]}

        return node

    async def ask(state):
        return {"answers": [interrupt({"question": "Ship?"})]}

    builder = StateGraph(State).add_node("take", note("take")).add_node("pack", note("pack"))
    builder.add_node("review", StateGraph(Question).add_node(ask).add_edge(START, "ask").compile())
    builder.add_node("ship", note("ship")).add_edge(["pack", "review"], "ship")
    builder.add_edge(START, "take").add_edge("take", "pack").add_edge("take", "review")
    return builder.compile(checkpointer=checkpoint.saver.allow(Order, Line, Status))


def thread(name):
    return {"configurable": {"thread_id": name}}


async def read(graph):
    """Each checkpoint but for `given`, which tests compare with `VALUES`."""
    return [
        {
            "config": state.config,
            "parent": state.parent_config,
            "created_at": state.created_at,
            "metadata": state.metadata,
            "log": state.values.get("log"),
            "next": state.next,
            "tasks": [
                (task.id, task.name, [(i.id, i.value) for i in task.interrupts]) for task in state.tasks
            ],
        }
        async for state in graph.aget_state_history(thread("order 1"))
    ]


async def record(database):
    graph = shop(database.open(), [])
    await graph.ainvoke({"given": VALUES}, {**thread("order 1"), "metadata": {"user": "ann"}})
    await graph.ainvoke({"given": {}}, {**thread("order 2"), "metadata": {"run_id": RUN_ID}})
    return {"shown": await read(graph)}, {}

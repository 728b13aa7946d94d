"""Graphs that stop midway until a test lets them go on, through files in the folder GATES."""

import asyncio
import operator
import os
from pathlib import Path
from typing import Annotated

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from typing_extensions import TypedDict

from agentdock import AgentDock, tool
from agentdock_checkpoint import open_checkpoint
from agentdock_models import ScriptedModel

GATES = Path(os.environ["GATES"])


async def hold(word):
    """Adds this process's id to `word.entered`, and waits for `word.open` or `all.open`."""
    with (GATES / f"{word}.entered").open("a") as entered:
        print(os.getpid(), file=entered)
    while not any((GATES / f"{name}.open").exists() for name in (word, "all")):  # noqa: ASYNC110
        await asyncio.sleep(0.02)


def chain(state, *nodes):
    return StateGraph(state).add_sequence(nodes).add_edge(START, nodes[0].__name__).compile()


class Ledger(TypedDict):
    word: str
    log: Annotated[list, operator.add]


async def begin(state):
    return {"log": [f"begin {state['word']}"]}


async def finish(state):
    await hold(state["word"])
    return {"log": [f"finish {state['word']}"]}


class HeldModel(GenericFakeChatModel):
    """Stops before the word `gate`."""

    gate: str = ""

    async def _astream(self, *arguments, **options):
        async for chunk in super()._astream(*arguments, **options):
            if chunk.text == self.gate:
                await hold(self.gate)
            yield chunk


async def offer(state):
    return {"messages": [await HeldModel(messages=iter(["Let me refund that."]), gate="that.").ainvoke("")]}


async def refund(state):
    approved = interrupt({"action_requests": [{"name": "pay", "args": {}}]})["decisions"][0]["type"]
    await hold("A17")
    return {"messages": [AIMessage(f"Done: {approved}")]}


@tool(requires_approval=True)
async def pay(order: str) -> str:
    """Pay for an order."""
    await hold(order)
    return "paid"


@tool
async def notify(order: str) -> str:
    """Tell the customer."""
    await hold(order)
    return "told"


async def reply(request):
    """The prompt is a tool's name and an order. The answer tells how the call went."""
    last = request.messages[-1]
    if last.role == "tool":
        return f"Done: {last.content[0].error_code or last.content[0].output}"
    name, order = last.text.split()
    return ["Let me refund that.", ScriptedModel.call(name, {"order": order})]


ledger = chain(Ledger, begin, finish)
chat = chain(MessagesState, offer, refund)
agent = AgentDock(
    ScriptedModel(reply),
    tools=[pay, notify],
    checkpoint=open_checkpoint(os.environ["AGENTDOCK_DATABASE_URL"]),
    lease_ttl=float(os.environ.get("AGENT_LEASE_TTL", 15)),
)

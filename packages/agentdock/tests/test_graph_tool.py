import asyncio
import operator
import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated, NotRequired, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.managed import RemainingSteps
from langgraph.runtime import get_runtime
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from agentdock import InvalidArgumentError, ToolError, open_checkpoint
from agentdock.graphs import as_node, graph_tool
from support.agents import approve, call, codes, collect

CLAIM = call("claim", {"order_id": "A17"})


class Order(TypedDict):
    order_id: str


class State(Order):
    log: Annotated[list, operator.add]


class Log(TypedDict):
    log: list


def claim(*nodes, parallel=False, **options):
    builder, last = StateGraph(State, input_schema=Order, output_schema=Log), START
    for index, node in enumerate(nodes):
        builder.add_node(f"n{index}", node).add_edge(START if parallel else last, last := f"n{index}")
    return graph_tool(builder, name="claim", description="Handles a claim.", **options)


def doing(effects, name):
    return lambda state: effects.append(name) or {"log": [name]}


def asking(*questions, **options):
    return lambda state: {"log": [interrupt(each, **options) for each in questions]}


def questions(result):
    return [request.tool_call.input["question"] for request in result.approval_requests]


def answer(agent, waiting, *answers):
    decisions = [
        {"approval_id": request.approval_id, "approved": True, "output": given}
        for request, given in zip(waiting.approval_requests, answers, strict=True)
    ]
    return agent.resume(waiting.run_id, decisions, session_id="s")


@pytest.mark.parametrize("in_child", [False, True])
async def test_interrupts_survive_restarts_and_checkpoints_go_with_the_session(dock, database, in_child):
    effects = []

    def restarted(*replies):
        made = claim(doing(effects, "reserve"), asking("Size?", {"pick": [1]}), doing(effects, "ship"))
        if in_child:
            made = dock(list(replies), made).as_tool(name="desk", description="A desk.")
            replies = [call("desk", {"task": "Go."})] if CLAIM in replies else replies
        return dock(list(replies), made, checkpoint=database.open())

    waiting = await restarted(CLAIM).run("Go.", session_id="s")
    assert questions(waiting) == ["Size?"]
    waiting = await answer(restarted(), waiting, 0)
    assert questions(waiting) == [{"pick": [1]}]
    agent = restarted("Done.")
    done = await answer(agent, waiting, {"a": [False]})

    output = "Done." if in_child else {"log": ["reserve", 0, {"a": [False]}, "ship"]}
    assert (done.tool_results[0].output, effects) == (output, ["reserve", "ship"])
    assert b"reserve" in await asyncio.to_thread(database.dump)
    await agent.delete_session("s")
    left = await asyncio.to_thread(database.dump)
    assert b"reserve" not in left
    assert b"A17" not in left


async def test_parallel_interrupts_each_get_their_own_answer(dock):
    effects = []
    agent = dock(
        [CLAIM, "Done."], claim(asking("A?"), asking("B?", "C?"), doing(effects, "x"), parallel=True)
    )

    waiting = await agent.run("Go.", session_id="s")
    waiting = await answer(agent, waiting, *[each.lower() for each in questions(waiting)])
    assert questions(waiting) == ["C?"]
    done = await agent.resume(waiting.run_id, approve(waiting), session_id="s")

    assert (done.tool_results[0].output, effects) == ({"log": ["a?", "b?", True, "x"]}, ["x"])


async def test_an_invalid_answer_is_asked_for_again(dock):
    class Size(BaseModel):
        cm: int

    agent = dock([CLAIM, "Done."], claim(asking("Size?", response_schema=Size)))
    waiting = await agent.run("Go.", session_id="s")
    assert waiting.approval_requests[0].tool_call.input["answer_schema"]["required"] == ["cm"]

    waiting = await agent.resume(waiting.run_id, approve(waiting, input={"cm": 3}), session_id="s")
    assert "as output" in waiting.approval_requests[0].warning
    waiting = await answer(agent, waiting, {"cm": "big"})
    assert "cm: " in waiting.approval_requests[0].warning

    assert (await answer(agent, waiting, {"cm": 3})).tool_results[0].output == {"log": [{"cm": 3}]}


async def test_a_rejection_ends_the_call_and_a_repeat_runs_no_finished_node(dock):
    effects = []
    made = claim(doing(effects, "reserve"), asking("Sure?"), doing(effects, "ship"))
    agent = dock([CLAIM, CLAIM, "Done."], made)
    waiting = await agent.run("Go.", session_id="s")

    waiting = await agent.resume(waiting.run_id, approve(waiting, False, reason="Wait."), session_id="s")

    assert ("Wait." in waiting.tool_errors[0].message, effects) == (True, ["reserve"])
    await answer(agent, waiting, True)
    assert effects == ["reserve", "ship"]


async def test_a_failed_node_is_not_taken_for_no_effect_and_a_later_call_starts_afresh(dock):
    effects, faults = [], [ToolError("No stock.")]

    def ship(state):
        if faults:
            raise faults.pop()

    agent = dock([CLAIM, CLAIM, CLAIM, "Done."], claim(doing(effects, "reserve"), ship))

    done = await agent.run("Go.", session_id="s")

    assert "No stock. The call had started, so it may have taken effect" in done.tool_errors[0].message
    assert (len(done.tool_results), effects) == (2, ["reserve", "reserve"])


async def test_nodes_get_the_context_and_report_progress(dock):
    def node(state, config):
        get_stream_writer()({"step": 1})
        return {"log": [get_runtime().context, config["configurable"]["session_namespace"]]}

    handle = await dock([CLAIM, "Done."], claim(node)).stream(
        "Go.", "ann", session_id="s", session_namespace="acme"
    )

    progress = [each.content[0].text for each in await collect(handle) if each.type == "tool.progress"]
    assert (progress, (await handle.result()).tool_results[0].output) == (
        ['{"step":1}'],
        {"log": ["ann", "acme"]},
    )


class Typed(TypedDict):
    count: int
    remaining_steps: RemainingSteps
    unit: NotRequired[str]


class Modelled(BaseModel):
    count: int
    unit: str = "kg"


@dataclass
class Data:
    count: int
    unit: str = "kg"


@pytest.mark.parametrize("schema", [Typed, Modelled, Data])
async def test_the_input_is_checked_against_the_graphs_schema(dock, schema):
    def double(state):
        return {"count": 2 * (state["count"] if schema is Typed else state.count)}

    builder = StateGraph(schema).add_node(double).add_edge(START, "double")
    inputs = [{"count": "2"}, {}, {"count": 2, "more": 1}, {"count": 2}]
    made = graph_tool(builder.compile(), name="double", description="Doubles.")

    done = await dock([[call("double", each) for each in inputs], "Done."], made).run("Go.", session_id="s")

    assert (codes(done), done.tool_results[0].output["count"]) == (["tool_input_invalid"] * 3, 4)


async def test_agents_and_graphs_nest_both_ways(dock, desk, sqlite):
    def around(agent):
        return StateGraph(MessagesState).add_node("agent", as_node(agent)).add_edge(START, "agent")

    inner = dock([call("refund", {"order_id": "A17", "amount": 25}), "Refunded."], *desk.tools)
    billing = graph_tool(around(inner), name="billing", description="Bills.")
    outer = dock([call("billing", {"task": "Refund."}), "Done."], billing, checkpoint=sqlite.open())
    graph, thread = around(outer).compile(checkpointer=InMemorySaver()), {"configurable": {"thread_id": "t"}}

    (waiting,) = (await graph.ainvoke({"messages": [("user", "Go.")]}, thread))["__interrupt__"]
    (action,) = waiting.value["action_requests"]
    edit = {"type": "edit", "edited_action": {"name": action["name"], "args": action["args"] | {"amount": 5}}}
    done = await graph.ainvoke(Command(resume={"decisions": [edit]}), thread)

    assert [each.text for each in done["messages"]] == ["Go.", "", "Refunded.", "Done."]
    assert desk.effects == [("refund", "A17", 5)]
    await outer.delete_session("t")
    assert b"A17" not in await asyncio.to_thread(sqlite.dump)


async def test_a_langchain_agents_review_arrives_as_an_approval(dock):
    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            return self

    def pay(amount: int) -> str:
        """Pays."""
        paid.append(amount)
        return "Paid."

    paid, asks = [], AIMessage("", tool_calls=[{"id": "1", "name": "pay", "args": {"amount": 9}}])
    review = HumanInTheLoopMiddleware({"pay": True})
    graph = create_agent(Model(messages=iter([asks, "Settled."])), [pay], middleware=[review])
    agent = dock(
        [call("bills", {"task": "Pay."}), "Done."], graph_tool(graph, name="bills", description="Pays.")
    )

    waiting = await agent.run("Go.", session_id="s")
    assert (waiting.approval_requests[0].tool_call.name, paid) == ("pay", [])
    done = await agent.resume(waiting.run_id, approve(waiting, input={"amount": 2}), session_id="s")

    assert (done.tool_results[0].output, paid) == ("Settled.", [2])


async def test_a_subgraph_may_do_without_checkpoints(dock):
    inner = StateGraph(State).add_node("x", doing([], "x")).add_edge(START, "x").compile(checkpointer=False)

    done = await dock([CLAIM, "Done."], claim(inner)).run("Go.", session_id="s")

    assert done.tool_results[0].output == {"log": ["x"]}


def test_what_cannot_work_is_refused_at_once():
    builder = StateGraph(State).add_node("x", doing([], "x")).add_edge(START, "x")
    for graph, cause in ((print, "StateGraph"), (builder.compile(interrupt_before=["x"]), "breakpoints")):
        with pytest.raises(InvalidArgumentError, match=cause):
            graph_tool(graph, name="x", description="X.")


KILLED_IN_A_NODE = """
import asyncio, os, signal, sys
from typing import TypedDict
from langgraph.graph import START, StateGraph
from agentdock import AgentDock, open_checkpoint
from agentdock.graphs import graph_tool
from agentdock_models import ScriptedModel

class Order(TypedDict):
    order_id: str

def n0(state):
    print("reserve", flush=True)

def n1(state):
    print("charge", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

graph = StateGraph(Order).add_sequence([n0, n1]).add_edge(START, "n0")
agent = AgentDock(
    ScriptedModel([ScriptedModel.call("claim", {"order_id": "A17"})]),
    tools=[graph_tool(graph, name="claim", description="Handles a claim.")],
    checkpoint=open_checkpoint(sys.argv[1]),
    lease_ttl=1,
)
asyncio.run(agent.run("Go.", session_id="s", run_id="r"))
"""


@pytest.mark.parametrize(
    ("idempotent", "errors", "again"), [(False, ["tool_outcome_unknown"], []), (True, [], ["charge"])]
)
async def test_after_a_kill_only_an_idempotent_graph_goes_on(dock, tmp_path, idempotent, errors, again):
    url, effects = f"sqlite:///{tmp_path}/agent.sqlite", []
    command = [sys.executable, "-c", KILLED_IN_A_NODE, url]
    killed = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert (killed.returncode, killed.stdout) == (-9, "reserve\ncharge\n")
    made = claim(doing(effects, "reserve"), doing(effects, "charge"), idempotent=idempotent)

    agent = dock(["Done."], made, checkpoint=open_checkpoint(url))
    done = await agent.recover("r", session_id="s", on_busy="wait")

    assert (done.status, codes(done), effects) == ("completed", errors, again)


async def test_interrupts_are_questions_for_the_user_only_if_the_tool_says_so(dock):
    graph = asking("Size?", response_schema=int)
    waiting = await dock([CLAIM], claim(graph)).run("Go.", session_id="s")
    assert waiting.approval_requests[0].kind == "approval"

    agent = dock([CLAIM, "Done."], claim(graph, interrupts="question"))
    waiting = await agent.run("Go.", session_id="s")
    (request,) = waiting.approval_requests
    assert (request.kind, request.prompt, request.output_schema) == ("question", "Size?", {"type": "integer"})
    assert (await answer(agent, waiting, 9)).tool_results[0].output == {"log": [9]}

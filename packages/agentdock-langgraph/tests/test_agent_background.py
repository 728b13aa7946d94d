"""An agent on the server, in work that outlasts its request or its replica."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from langgraph_sdk import Auth, get_client

from agentdock import AgentClosedError, ToolContext, tool
from agentdock_langgraph import agentdock_graph, langgraph_resolver
from agentdock_server import Settings, create_app
from agentdock_toolkit.advanced import define_hook
from support.agents import call
from support.serving import serving, until

REFUND = call("refund", {"order_id": "A17", "amount": 25})
GO = {"messages": ["Go."]}


async def new_thread(client):
    return (await client.threads.create())["thread_id"]


async def said(client, thread, text):
    async def is_last():
        return (await client.threads.get_state(thread))["values"]["messages"][-1]["content"] == text

    await until(is_last)


async def test_a_scheduled_run_waits_behind_the_users_approval(dock, desk, serve):
    client = await serve({"agent": dock([REFUND, "Refunded.", "Your digest."], *desk.tools)})
    thread = await new_thread(client)
    (interrupt,) = (await client.runs.wait(thread, "agent", input=GO))["__interrupt__"]

    later = await client.runs.create(thread, "agent", input={"messages": ["Digest."]}, after_seconds=0.01)
    await client.runs.join(thread, later["run_id"])

    assert [each["id"] for each in (await client.threads.get_state(thread))["interrupts"]] == [
        interrupt["id"]
    ]
    await client.runs.wait(thread, "agent", command={"resume": True})
    await said(client, thread, "Your digest.")
    assert desk.effects == [("refund", "A17", 25)]


async def test_a_context_for_that_raises_stop_iteration_fails_the_run(dock, serve):
    client = await serve({"agent": agentdock_graph(dock(["Hi."]), context_for=lambda *_: next(iter(())))})
    run = await client.runs.create(thread := await new_thread(client), "agent", input=GO)
    async with asyncio.timeout(15):
        await client.runs.join(thread, run["run_id"])
    assert (await client.runs.get(thread, run["run_id"]))["status"] == "error"


@pytest.mark.parametrize("in_a_node", [False, True])
async def test_a_server_that_shuts_down_lets_the_tool_finish_and_another_goes_on(
    dock, desk, sqlite, in_a_node
):
    async def let_go_once_closed(agent):
        with suppress(AgentClosedError):
            await until(lambda: agent.get_run("none"))
        desk.proceed.set()

    async def let_go_once_cancelled(state):
        try:
            await desk.proceed.wait()
        finally:
            desk.proceed.set()

    @asynccontextmanager
    async def replica(agent):
        graph = agent
        if in_a_node:
            from agentdock.graphs import as_node

            graph = (
                StateGraph(MessagesState).add_node("agent", as_node(agent)).add_node(let_go_once_cancelled)
            )
            graph.add_edge(START, "agent").add_edge(START, "let_go_once_cancelled")
        app = create_app(
            graphs=langgraph_resolver({"agent": graph}),
            checkpoint=sqlite.open(),
            settings=Settings(shutdown_grace=0),
        )
        async with serving(app) as url, get_client(url=url, api_key=None) as client:
            yield client

    async with replica(first := dock([call("slow"), "Too late."], *desk.tools)) as client:
        run = await client.runs.create(thread := await new_thread(client), "agent", input=GO)
        await desk.entered.wait()
        letting_go = None if in_a_node else asyncio.create_task(let_go_once_closed(first))

    async with replica(dock(["Done."], *desk.tools)) as client:
        values = await client.runs.join(thread, run["run_id"])
    assert [each["content"] for each in values["messages"][-2:]] == ["done at last", "Done."]
    assert desk.effects == [("slow",)]
    if letting_go:
        await letting_go


async def test_a_question_is_its_users_to_answer_and_a_hook_is_not(dock, serve):
    auth, paid = Auth(), define_hook(name="paid", answer=bool)

    @auth.authenticate
    async def authenticate(authorization):
        return {"identity": authorization}

    @auth.on.threads
    async def anyone(ctx, value):
        return True

    @tool
    async def order(ctx: ToolContext) -> list:
        return [await ctx.ask("Which size?"), await paid.wait(ctx, None)]

    client = await serve({"agent": dock([call("order"), "Done."], order)}, auth=auth)
    ann, sam = (client.connect(headers={"authorization": name}) for name in ("ann", "sam"))
    await ann.runs.wait(thread := await new_thread(ann), "agent", input=GO)

    for answer, wrong, right in (
        ({"decisions": [{"type": "respond", "output": "L"}]}, sam, ann),
        (True, ann, sam),
    ):
        (interrupt,) = (await ann.threads.get_state(thread))["interrupts"]
        command = {"resume": {interrupt["id"]: answer}}
        with pytest.raises(Exception, match="user who sent the prompt"):
            await wrong.runs.wait(thread, "agent", command=command)
        values = await right.runs.wait(thread, "agent", command=command)
    assert values["messages"][-2]["content"].replace(" ", "") == '["L",true]'


async def test_a_call_in_the_background_ends_in_the_threads_state(dock, serve):
    @tool
    async def pay(ctx: ToolContext) -> str:
        await ctx.wait_for("paid")
        return "Paid."

    agent = dock([call("pay"), "Waiting.", "Shipped.", "Welcome."], pay)
    client = await serve({"agent": agent})
    await client.runs.wait(thread := await new_thread(client), "agent", input=GO)
    await agent.signal("paid")
    await said(client, thread, "Shipped.")
    assert (await client.runs.wait(thread, "agent", input=GO))["messages"][-1]["content"] == "Welcome."

"""A support desk whose sessions hold every kind of entry, and runs in every state."""

import asyncio
import multiprocessing
import os
import signal

from agentdock import AgentDock, ToolContext, open_checkpoint, tool
from agentdock_contracts import ReasoningPart, Usage
from agentdock_models import ModelError, ScriptedModel
from support.agents import approve, collect, until

call = ScriptedModel.call
REFUND = call("refund", {"order_id": "A17", "amount": 2**70})
NAMESPACES = ["acme", "Zoë & co/EU", None]


def desk(checkpoint, replies=(), child_replies=(), effects=None, **options):
    effects = [] if effects is None else effects

    @tool(requires_approval=True)
    async def refund(order_id: str, amount: int, ctx: ToolContext) -> str:
        """Refund an order."""
        ctx.progress("Asking the bank")
        if ctx.context == "hang":
            await asyncio.Event().wait()
        effects.append(("refund", order_id, amount))
        return "Refunded."

    @tool
    async def add_to_basket(item: str, ctx: ToolContext) -> list:
        """Add an item, and list them all."""
        return await ctx.keep("basket", lambda items: [*(items or []), item])

    @tool
    async def charge(ctx: ToolContext) -> str:
        """Charge the card."""
        if ctx.context == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        effects.append(("charge",))
        return "Charged."

    child = AgentDock(ScriptedModel(child_replies), tools=[refund])
    tools = [refund, add_to_basket, charge, child.as_tool(name="billing", description="Settles bills.")]
    model = replies if isinstance(replies, ScriptedModel) else ScriptedModel(replies)
    return AgentDock(model, tools=tools, checkpoint=checkpoint, **options)


def at(session_id, namespace="acme"):
    return {"session_id": session_id, "session_namespace": namespace}


async def read(agent):
    return {str(namespace): await _read_namespace(agent, namespace) for namespace in NAMESPACES}


async def _read_namespace(agent, namespace):
    async def runs(**filters):
        return (await agent.list_runs(session_namespace=namespace, **filters)).items

    listed = (await agent.list_sessions(session_namespace=namespace)).items
    places = [at(each.session_id, namespace) for each in listed]
    statuses = ["completed", "failed", "cancelled", "waiting_for_approval", "orphaned"]
    return {
        "listed": listed,
        "sessions": [await agent.get_session(**place) for place in places],
        "histories": [(await agent.get_session_history(**place)).checkpoints for place in places],
        "runs": await runs(),
        "by_status": {status: [run.run_id for run in await runs(status=status)] for status in statuses},
        "events": {
            run.run_id: await collect(agent.events(run.run_id, **at(run.session_id, namespace)))
            for run in await runs()
            if run.status != "orphaned"
        },
    }


async def record(database):
    await _delegate(database.open())
    await _shop(database.open())
    process = multiprocessing.get_context("spawn").Process(target=_die_in_a_tool, args=[database.url])
    process.start()
    await asyncio.to_thread(process.join)
    async with desk(checkpoint := database.open()) as agent:

        async def orphans():
            return (await agent.list_runs(status="orphaned", session_namespace="acme")).items

        await until(orphans)
        graph_checkpoints = len(await collect(checkpoint.saver.alist(None)))
        return {"shown": await read(agent), "graph_checkpoints": graph_checkpoints}, {}


async def _delegate(checkpoint):
    """A failed run, a summary, and a run with an output type that waits for its child's approval."""
    replies = [
        [ReasoningPart(text="Hm."), "One moment é\0.", REFUND, Usage(input_tokens=300, cost=0.5)],
        ["It timed ", ModelError("Down.")],
        "Not JSON.",
        call("billing", {"task": "Refund A17."}),
    ]
    summarization = {"trigger": {"tokens": 800}, "summary_model": ScriptedModel(lambda request: "The gist.")}
    options = {
        "defaults": {"system_prompt": "Be brief."},
        "context_management": {"summarization": summarization},
    }
    async with desk(checkpoint, replies, [REFUND], **options) as agent:
        ann = {"principal": "ann", **at("delegated")}
        waiting = await agent.run("Refund. " * 100, run_id="failed", tool_timeout=0.5, **ann)
        await agent.resume("failed", approve(waiting, decided_by="boss"), "hang", **at("delegated"))
        await agent.run("Again. " * 250, run_id="delegating", output_type=bool, **ann)


async def _shop(checkpoint):
    replies = [call("add_to_basket", {"item": "tea"}), "Added.", REFUND, "No.", REFUND, REFUND, "Hi.", "Hej."]
    async with desk(checkpoint, replies) as agent:
        await agent.run("Tea, please.", run_id="added", principal="ann", **at("basket"))
        bob = {"principal": "bob", **at("refund")}
        waiting = await agent.run("Refund A17.", run_id="rejected", **bob)
        rejection = approve(waiting, False, reason="Too old.", decided_by="boss")
        await agent.resume("rejected", rejection, **at("refund"))
        await agent.run("Please.", run_id="stopped", **bob)
        await agent.stop("stopped", session_namespace="acme")
        await agent.run("Once more.", run_id="waiting", approval_timeout=10**9, **bob)
        await agent.run("Hello.", session_id="basket")
        await agent.run("Hej.", principal="ann", **at("basket", NAMESPACES[1]))


def _die_in_a_tool(url):
    agent = desk(open_checkpoint(url), [call("charge", {})], lease_ttl=2)
    asyncio.run(agent.run("Pay.", "die", run_id="orphaned", principal="ann", **at("payment")))

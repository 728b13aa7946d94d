"""An Agent Protocol server that is shut down with work of every kind still to do."""

from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from uuid import UUID

from langgraph_sdk import Auth, get_client
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from agentdock import AgentDock, ToolContext, tool
from agentdock_langgraph import agentdock_graph, langgraph_resolver, semantic_index
from agentdock_models import ScriptedModel
from agentdock_server import ItemStore, Settings, Webhooks, create_app
from support import graphs
from support.agents import collect
from support.serving import serving, until

from . import CENTURY

_AT_REST = ["ended", "asking", "failed", "cancelled", "agent", "notified"]
_BUSY = ["held", "delayed", "scheduled"]
THREADS = {name: str(UUID(int=number)) for number, name in enumerate([*_AT_REST, *_BUSY], 1)}
ASSISTANT = str(UUID(int=100))
_SOON = 5
"""Seconds in which the recorder must end, since the work that it leaves falls due then."""


def _auth():
    """Threads and crons have no handler, so only the server knows who made them."""
    auth = Auth()

    @auth.authenticate
    async def authenticate(authorization):
        return {"identity": authorization, "tenant": "acme"}

    @auth.on.assistants
    async def own(ctx, value):
        value.setdefault("metadata", {})["owner"] = ctx.user.identity
        return {"owner": ctx.user.identity}

    @auth.on.store
    async def own_namespace(ctx, value):
        value["namespace"] = (ctx.user.identity, *value["namespace"])

    return auth


def _support(checkpoint, user, refunds):
    @tool(requires_approval=True)
    async def refund(order_id: str, ctx: ToolContext) -> str:
        """Refund an order."""
        refunds.append((order_id, *ctx.context))
        return "Refunded."

    def reply(request):
        asked = request.messages[-1].role == "user"
        return ScriptedModel.call("refund", {"order_id": "A17"}) if asked else "Done."

    agent = AgentDock(ScriptedModel(reply), tools=[refund], checkpoint=checkpoint)
    tenants = {"namespace_for": lambda user: user["tenant"]} if user else {}
    return agentdock_graph(agent, context_for=lambda principal, namespace: [principal], **tenants)


@asynccontextmanager
async def served(database, user):
    """A client that acts as `user`, with the `gate` of one graph and the agent's `refunds`."""
    checkpoint, gate, refunds = database.open(), graphs.Gate(), []
    plain = {name: getattr(graphs, name)() for name in ("steps", "nested", "failing", "mirror")}
    index = {"embed": lambda texts: [[t.count("tea"), t.count("train")] for t in texts], "dims": 2}
    app = create_app(
        graphs=langgraph_resolver(
            {**plain, "gate": gate.graph, "support": _support(database.open(), user, refunds)}
        ),
        checkpoint=checkpoint,
        store=ItemStore(checkpoint, index=semantic_index({**index, "fields": ["text"]})),
        auth=_auth() if user else None,
        settings=Settings(shutdown_grace=0, event_ttl=CENTURY, sweep_interval=0.2),
        webhooks=Webhooks(require_https=False, allow_loopback=True, retry_delays=[_SOON]),
    )
    headers = {"authorization": user} if user else {}
    async with serving(app) as url, get_client(url=url, api_key=None, headers=headers) as client:
        client.gate, client.refunds = gate, refunds
        yield client


async def read(client):
    """All that stays as it is while the server does the work that was left."""
    threads, store, resting = client.threads, client.store, {"metadata": {"busy": "no"}}
    crons = await client.crons.search(sort_by="created_at")
    return {
        "threads": {name: await _read_thread(client, THREADS[name]) for name in _AT_REST},
        "newest_first": await threads.search(**resting),
        "by_update": await threads.search(
            **resting, sort_by="updated_at", sort_order="asc", select=["thread_id"]
        ),
        "interrupted": await threads.search(**resting, status="interrupted", select=["thread_id"]),
        "counts": [
            await threads.count(),
            await threads.count(**resting),
            await threads.count(status="error"),
        ],
        "assistant": await client.assistants.get(ASSISTANT),
        "assistants": await client.assistants.search(metadata={"plan": "gold"}),
        "versions": await client.assistants.get_versions(ASSISTANT),
        "crons": [
            {k: v for k, v in cron.items() if k not in ("next_run_date", "updated_at")} for cron in crons
        ],
        "item": await store.get_item(["notes", "Zoë"], "drink"),
        "items": await store.search_items(["notes"]),
        "nearest": await store.search_items(["notes"], query="train", limit=1),
        "namespaces": await store.list_namespaces(prefix=["notes"]),
    }


async def _read_thread(client, thread_id):
    runs = await client.runs.list(thread_id)
    replay = client.runs.join_stream(thread_id, runs[0]["run_id"], last_event_id="-1")
    return {
        "thread": await client.threads.get(thread_id),
        "state": await client.threads.get_state(thread_id, subgraphs=True),
        "history": await client.threads.get_history(thread_id),
        "runs": runs,
        "events": await collect(replay),
    }


async def record(database, user):
    refused = []

    async def refuse(request):
        refused.append(await request.json())
        return Response(status_code=503)

    receiver = Starlette(routes=[Route("/hook", refuse, methods=["POST"])])
    async with serving(receiver) as url, served(database, user) as client:
        for name, thread_id in THREADS.items():
            metadata = {"name": name, "busy": "yes" if name in _BUSY else "no", "tags": [1, {"é": None}]}
            await client.threads.create(thread_id=thread_id, metadata=metadata, ttl=CENTURY // 120)
        await _finish(client)
        await _leave_work(client, webhook := f"{url}/hook")
        await until(lambda: refused)
        facts = {"shown": await read(client), "undelivered": refused[0]}
        early = [await client.runs.list(THREADS[name]) for name in ("delayed", "scheduled")]
    assert ([[run["status"] for run in runs] for runs in early], len(refused)) == ([["pending"], []], 1)
    return facts, {"webhook": webhook}


async def _finish(client):
    config = {"configurable": {"tone": "warm"}}
    await client.assistants.create("mirror", config, assistant_id=ASSISTANT, metadata={"plan": "gold"})
    await client.assistants.update(ASSISTANT, config={"configurable": {"tone": "dry"}}, name="Second")
    await client.store.put_item(["notes", "Zoë"], "drink", {"text": "Black tea.", "cups": 2})
    await client.store.put_item(["notes"], "travel", {"text": "By train."}, ttl=CENTURY // 120)
    for name, graph in [("ended", "steps"), ("ended", "steps"), ("asking", "nested"), ("failed", "failing")]:
        await client.runs.wait(THREADS[name], graph, input={"log": [name]}, raise_error=False)
    await client.runs.wait(THREADS["agent"], "support", input={"messages": ["Refund A17."]})
    run = await client.runs.create(THREADS["cancelled"], "gate", input={"log": ["cancel"]}, durability="sync")
    await client.gate.reached("cancel")
    await client.runs.cancel(run["thread_id"], run["run_id"], wait=True)
    await client.crons.create("steps", schedule="0 9 * * 1", input={"log": []}, enabled=False)


async def _leave_work(client, webhook):
    for word in ("first", "second"):
        await client.runs.create(THREADS["held"], "gate", input={"log": [word]}, durability="sync")
    await client.gate.reached("first")
    await client.runs.create(THREADS["delayed"], ASSISTANT, input={"log": []}, after_seconds=_SOON)
    yearly = f"{datetime.now(UTC) + timedelta(seconds=_SOON):%S %M %H %d %m} *"
    await client.crons.create_for_thread(THREADS["scheduled"], ASSISTANT, schedule=yearly, input={"log": []})
    await client.runs.wait(THREADS["notified"], "steps", input={"log": []}, webhook=webhook)

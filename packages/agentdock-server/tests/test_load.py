"""What waiting work, blocking functions and crashes cost the rest of the server."""

import asyncio
import sys
import threading

import pytest
from langgraph_sdk import Auth

from agentdock import AgentDock
from agentdock_checkpoint import CheckpointError
from agentdock_langgraph import agentdock_graph
from agentdock_models import ScriptedModel
from agentdock_server import Settings, create_app
from support import graphs
from support.serving import until

EMPTY = {"log": []}


async def test_sync_nodes_run_as_many_at_once_as_the_concurrency_allows(serve):
    everyone = threading.Barrier(40, timeout=10)
    client = await serve({"graph": graphs.chain(meet=lambda _: {"log": [everyone.wait()]})})
    results = await asyncio.gather(*(client.runs.wait(None, "graph", input=EMPTY) for _ in range(40)))
    assert sorted(each["log"][0] for each in results) == list(range(40))


async def test_a_sweep_reads_no_thread_whose_run_is_due_tomorrow(serve, monkeypatch):
    client, found = await serve({"graph": graphs.steps()}), []
    await client.runs.create(None, "graph", input=EMPTY, after_seconds=86400)
    store = client.server.checkpoint.store

    async def query(*arguments, query=store.query, **options):
        found.extend(documents := await query(*arguments, **options))
        return documents

    monkeypatch.setattr(store, "query", query)
    await client.server.engine.sweep()
    assert found == []


async def test_a_context_for_that_raises_stop_iteration_fails_the_run(serve):
    agent = AgentDock(ScriptedModel(["Hello"]))
    client = await serve({"agent": agentdock_graph(agent, context_for=lambda *_: next(iter(())))})
    with pytest.raises(Exception, match="function for the run's context raised"):
        await asyncio.wait_for(client.runs.wait(None, "agent", input={"messages": ["Hi"]}), 10)


async def test_a_sync_node_that_exits_fails_only_its_run(serve):
    client = await serve({"graph": graphs.chain(leave=lambda _: sys.exit())})
    with pytest.raises(Exception, match="SystemExit"):
        await client.runs.wait(None, "graph", input=EMPTY)


async def test_a_run_that_never_reached_its_line_is_erased_with_its_token(serve, monkeypatch):
    auth = Auth()

    @auth.authenticate
    async def authenticate():
        return {"identity": "ann", "token": "secret"}

    async def crash(*_):
        raise OSError

    client = await serve({"graph": graphs.steps()}, auth=auth, settings=Settings(expiry_interval=0.02))
    thread = (await client.threads.create())["thread_id"]
    waiting = await client.runs.create(thread, "graph", input=EMPTY, after_seconds=86400)
    monkeypatch.setattr(client.server.threads, "change", crash)
    with pytest.raises(Exception, match="Internal"):
        await client.runs.create(thread, "graph", input=EMPTY)

    async def stored():
        return [run.run_id async for run in client.server.runs.scan(thread)]

    async def only_the_waiting_run_is_left():
        return await stored() == [waiting["run_id"]]

    assert len(await stored()) == 2
    monkeypatch.setattr("agentdock_server.admission._STRAY_SECONDS", 0)
    await until(only_the_waiting_run_is_left, timeout=10)


def test_a_key_for_encryption_is_refused_and_not_ignored(monkeypatch):
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 32)
    with pytest.raises(CheckpointError, match="LANGGRAPH_AES_KEY"):
        create_app(graphs={})

"""The server with a graph that is a plain class, and with bad input."""

import asyncio
import json
from contextlib import suppress
from functools import partial
from uuid import uuid4

import pytest
from langgraph_sdk import get_client
from starlette.applications import Starlette
from starlette.routing import Mount

from agentdock_server import Chunk, create_app
from agentdock_server.engine import execution
from support import graphs
from support.serving import serving


class Counter:
    """Has only the two required methods, and keeps its own state."""

    def __init__(self):
        self.counts = {}

    async def stream(self, run):
        self.counts[run.scope.thread_id] = self.counts.get(run.scope.thread_id, 0) + 1
        yield Chunk("values", {"count": self.counts[run.scope.thread_id]})

    async def get_state(self, scope, *, subgraphs=False):
        return {"values": {"count": self.counts.get(scope.thread_id, 0)}}


async def test_two_methods_are_enough_and_what_needs_another_is_refused(serve):
    client = await serve({"counter": Counter()})
    thread = (await client.threads.create())["thread_id"]
    assert [await client.runs.wait(thread, "counter") for _ in range(2)] == [{"count": 1}, {"count": 2}]
    assert (await client.threads.get_state(thread))["tasks"] == []
    later = (await client.runs.create(thread, "counter", after_seconds=3600))["run_id"]
    steps = [{"updates": [{"values": {}, "as_node": "n"}]}]
    for method, path, body in [
        *[("GET", f"/assistants/counter/{tail}", None) for tail in ("graph", "schemas", "subgraphs")],
        *[("POST", f"/threads/{thread}/{tail}", {}) for tail in ("state", "history", "copy")],
        ("GET", f"/threads/{thread}/state/{uuid4()}", None),
        ("POST", f"/threads/{thread}/runs", {"assistant_id": "counter", "multitask_strategy": "rollback"}),
        ("POST", f"/threads/{thread}/runs", {"assistant_id": "counter", "checkpoint_id": "c"}),
        ("POST", f"/threads/{thread}/runs/{later}/cancel?action=rollback", None),
        ("POST", "/threads/prune", {"thread_ids": [thread], "strategy": "keep_latest"}),
        ("POST", "/threads", {"metadata": {"graph_id": "counter"}, "supersteps": steps}),
    ]:
        response = await client.http.client.request(method, path, json=body)
        assert (response.status_code, "doesn't support" in response.text) == (422, True), path
    await client.threads.delete(thread)


async def test_a_state_that_cant_be_sent_fails_the_run_and_frees_the_thread(serve):
    class Circular(Counter):
        async def get_state(self, scope, *, subgraphs=False):
            values = {}
            values["self"] = values
            return {"values": values}

    client = await serve({"graph": Circular()})
    thread = (await client.threads.create())["thread_id"]
    with pytest.raises(Exception, match="Circular reference"):
        await client.runs.wait(thread, "graph")
    assert (await client.threads.get(thread))["status"] == "error"


async def test_a_graph_that_ignores_cancellation_doesnt_block_its_thread(serve, monkeypatch):
    started, released = asyncio.Event(), asyncio.Event()

    class Stubborn(Counter):
        async def stream(self, run):
            started.set()
            while run.input and not released.is_set():
                with suppress(asyncio.CancelledError):
                    await released.wait()
            yield Chunk("values", {})

    monkeypatch.setattr(execution, "_STOP_SECONDS", 0.01)
    client = await serve({"graph": Stubborn()})
    thread = (await client.threads.create())["thread_id"]
    await client.runs.create(thread, "graph", input={"hang": True})
    await started.wait()
    assert await client.runs.wait(thread, "graph", multitask_strategy="interrupt") == {"count": 0}
    released.set()


def test_a_compiled_graph_is_refused_with_the_way_to_present_it():
    with pytest.raises(TypeError, match="langgraph_resolver"):
        create_app(graphs={"steps": graphs.steps()})


async def test_a_mounted_server_links_under_its_prefix():
    inner = create_app(graphs={"counter": Counter()})
    outer = Starlette(routes=[Mount("/agents", inner)])
    async with serving(outer) as url, get_client(url=url, api_key=None) as client:
        start = partial(client.http.client.post, "/agents/runs/wait", json={"assistant_id": "counter"})
        assert (await start()).status_code == 503
        async with inner.state.server:
            location = (await start()).headers["location"]
            assert location.startswith("/agents/runs/")
            assert await client.http.get(location) == {"count": 1}


def run(**fields):
    return "/runs", {"assistant_id": "steps", **fields}


BAD_INPUT = [
    (*run(assistant_id=None), 422, "assistant_id"),
    (*run(assistant_id="absent"), 422, "assistant_id"),
    (*run(stream_mode=["values", "fast"]), 422, "stream_mode"),
    (*run(multitask_strategy="merge"), 422, "multitask_strategy"),
    (*run(feedback_keys=["score"]), 422, "feedback_keys"),
    (*run(langsmith_tracer={"project_name": "p"}), 422, "langsmith_tracer"),
    (*run(after_seconds=-1), 422, "after_seconds"),
    (*run(command={}), 422, "command"),
    (*run(command={"goto": "nowhere"}), 422, "command.goto"),
    (*run(command={"resume": 1}, input={"log": []}), 422, "input or command"),
    (*run(interrupt_before=["nowhere"]), 422, "interrupt_before"),
    (*run(config={"recursion_limit": "many"}), 422, "recursion_limit"),
    (*run(config={"callbacks": []}), 422, "callbacks"),
    (*run(config={"configurable": {"checkpoint_id": 5}}), 422, "checkpoint_id"),
    (*run(config={"configurable": {"a": 1}}, context={"a": 2}), 400, "context"),
    (*run(input={"log": ["x" * 4_000_000]}), 413, "limit"),
    (*run(input=json.loads("[" * 120 + "]" * 120)), 422, "nests"),
    ("/runs/batch", {"assistant_id": "steps"}, 422, "body"),
    ("/runs/cancel", {}, 422, "status"),
    ("/runs/cancel?action=erase", {"status": "all"}, 422, "action"),
    ("/threads", {"thread_id": "one"}, 422, "thread_id"),
    ("/threads", {"ttl": {"ttl": 0}}, 422, "ttl.ttl"),
    ("/threads", {"metadata": []}, 422, "metadata"),
    ("/threads", {"metadata": dict.fromkeys(map(str, range(101)))}, 422, "metadata"),
    ("/threads", {"metadata": {"a": "x" * 300_000}}, 413, "metadata"),
    ("/threads", [], 422, "body"),
    ("/threads", b'{"metadata": ', 422, "JSON"),
    ("/threads", b'{"metadata": {"a": NaN}}', 422, "JSON"),
    ("/threads", b"\xff", 422, "JSON"),
    ("/threads/one/history", {}, 422, "thread_id"),
    ("/threads/search", {"limit": 1001}, 422, "limit"),
    ("/threads/search", {"sort_by": "size"}, 422, "sort_by"),
    ("/threads/search", {"extract": {"a": "values..b"}}, 422, "extract.a"),
    ("/assistants", {"graph_id": "steps", "if_exists": "replace"}, 422, "if_exists"),
    ("/assistants/steps/latest", {"version": "new"}, 422, "version"),
    ("/nowhere", {}, 404, "Not Found"),
]


async def test_bad_input_is_refused_by_name_and_stores_nothing(serve):
    client = await serve({"steps": graphs.steps()})
    for path, body, status, named in BAD_INPUT:
        content = body if isinstance(body, bytes) else json.dumps(body)
        response = await client.http.client.post(
            path, content=content, headers={"Content-Type": "application/json"}
        )
        assert (response.status_code, named in response.json()["detail"]) == (status, True), (
            named,
            response.text,
        )
    assert await client.threads.count() == 0

"""The commands and the event stream that `@langchain/react` and `threads.stream()` use."""

import asyncio
import json
from contextlib import asynccontextmanager
from itertools import pairwise
from uuid import uuid4

import pytest
from langchain_core.messages import AIMessageChunk
from langgraph_sdk import Auth

from agentdock_contracts import ReasoningPart
from agentdock_server import Chunk, ConfigurableHeaders, Settings
from support import graphs
from support.agents import call, collect
from support.serving import until

pytestmark = pytest.mark.filterwarnings("ignore:.*threads.stream.*")

ALL = ["values", "updates", "messages", "tools", "lifecycle", "input", "checkpoints", "tasks", "custom"]
HELLO = {"messages": [{"role": "user", "content": "Hi."}]}


class Wire:
    """One thread, over plain HTTP."""

    def __init__(self, client, thread_id=None):
        self.id = thread_id or str(uuid4())
        self._http = client.http.client

    async def send(self, method, **params):
        body = {"id": 7, "method": method, "params": params}
        response = await self._http.post(f"/threads/{self.id}/commands", json=body)
        assert response.status_code == 200
        return response.json()

    def start(self, graph, given=None, **params):
        return self.send("run.start", assistant_id=graph, input=given or {"log": []}, **params)

    @asynccontextmanager
    async def subscription(self, channels=ALL, **body):
        path = f"/threads/{self.id}/stream/events"
        async with self._http.stream("POST", path, json={"channels": channels, **body}) as response:
            response.raise_for_status()
            yield (json.loads(line[6:]) async for line in response.aiter_lines() if line.startswith("data: "))

    async def replay(self, channels=ALL, **body):
        async with self.subscription(channels, **body) as events:
            return await one_run(events)


async def one_run(events):
    seen = []
    async for event in events:
        seen.append(event)
        params = event["params"]
        if (
            event["method"] == "lifecycle"
            and not params["namespace"]
            and params["data"]["event"] != "running"
        ):
            return seen
    raise AssertionError("The stream ended before the run.")


def data_of(events, method):
    return [event["params"]["data"] for event in events if event["method"] == method]


def stages(events):
    return [data["event"] for data in data_of(events, "lifecycle")]


async def test_the_python_client_streams_text_and_gets_the_output(serve):
    client = await serve({"chat": graphs.chat()})
    async with client.threads.stream(assistant_id="chat") as thread:
        await thread.run.start(input=HELLO)
        deltas = [await collect(message.text) for message in await collect(thread.messages)]
        assert "".join(deltas[0]) == "Hello there, world"
        assert len(deltas[0]) > 1
        assert (await thread.output)["messages"][-1]["content"] == "Hello there, world"


async def test_a_command_passes_the_configurable_headers_to_its_run(serve):
    settings = Settings(configurable_headers=ConfigurableHeaders(includes=["x-team"]))
    client = await serve({"mirror": graphs.mirror()}, settings=settings)
    client.http.client.headers.update({"x-team": "billing", "x-other": "unasked"})
    wire = Wire(client)
    await wire.start("mirror")
    (told,) = data_of(await wire.replay(), "values")[-1]["log"]
    assert (told["x-team"], "x-other" in told) == ("billing", False)


async def test_the_python_client_answers_an_interrupt(serve):
    client = await serve({"asking": graphs.asking()})
    async with client.threads.stream(assistant_id="asking") as thread:
        await thread.run.start(input={"log": []})
        await until(lambda: thread.interrupted)
        assert thread.interrupts[0]["value"] == "Go on?"
        await thread.run.respond("yes")
        assert await thread.output == {"log": ["one", "yes"]}


async def test_the_python_client_sees_an_agents_reasoning_calls_and_results(dock, desk, serve):
    script = [[ReasoningPart(text="Hm."), call("lookup", {"order_id": "A17"})], "It is 40."]
    client = await serve({"agent": dock(script, *desk.tools)})
    async with client.threads.stream(assistant_id="agent") as thread:
        await thread.run.start(input=HELLO)
        asking, answer = [await message.output for message in await collect(thread.messages)]
    assert asking.content[0]["reasoning"] == "Hm."
    assert [(each["name"], each["args"]) for each in asking.tool_calls] == [("lookup", {"order_id": "A17"})]
    assert answer.text == "It is 40."
    started, finished = data_of(await Wire(client, thread.thread_id).replay(), "tools")
    assert (started["event"], started["input"]) == ("tool-started", {"order_id": "A17"})
    assert (finished["event"], json.loads(finished["output"]["content"])["total"]) == ("tool-finished", 40)


async def test_a_subscription_precedes_its_thread_and_outlives_its_runs(serve):
    wire = Wire(await serve({"asking": graphs.asking()}))
    async with wire.subscription() as events:
        run_id = (await wire.start("asking"))["result"]["run_id"]
        first = await one_run(events)
        (asked,) = data_of(first, "input.requested")
        reply = await wire.send("input.respond", interrupt_id=asked["interrupt_id"], response=False)
        second = await one_run(events)
    assert (stages(first), stages(second)) == (["running", "interrupted"], ["running", "completed"])
    assert {event["event_id"].split(":")[1] for event in first} == {run_id}
    assert asked["payload"] == "Go on?"
    assert data_of(first, "custom") == [{"payload": {"at": "one"}}]
    assert data_of(first, "updates") == [{"node": "one", "values": {"log": ["one"]}}]
    assert data_of(second, "input.answered") == [{"interrupt_ids": [asked["interrupt_id"]]}]
    assert data_of(second, "values")[-1] == {"log": ["one", False]}
    assert first[-1]["seq"] <= reply["meta"]["applied_through_seq"] < second[0]["seq"]
    assert stages(await wire.replay()) == ["running", "completed"]


async def test_each_checkpoint_comes_just_before_its_values(serve):
    client = await serve({"steps": graphs.steps()})
    wire = Wire(client)
    await wire.start("steps")
    events = await wire.replay(["values", "checkpoints", "lifecycle"])
    pairs = [
        (before["params"]["data"]["id"], event["params"]["data"])
        for before, event in pairwise(events)
        if event["method"] == "values"
    ]
    history = await client.threads.get_history(wire.id)
    assert pairs == [(state["checkpoint_id"], state["values"]) for state in reversed(history[:3])]


async def test_any_replica_resumes_at_any_seq_with_nothing_lost_or_repeated(sqlite, serve):
    one, other = [await serve({"chat": graphs.chat()}, checkpoint=sqlite.open()) for _ in range(2)]
    wire = Wire(one)
    async with wire.subscription() as events:
        await wire.start("chat", HELLO)
        live = await one_run(events)
    numbers = [event["seq"] for event in live]
    assert numbers == sorted(set(numbers))
    for at, since in enumerate(numbers[:-1], 1):
        rest = await Wire(other, wire.id).replay(since=since)
        assert [(each["event_id"], each["params"]["data"]) for each in rest] == [
            (each["event_id"], each["params"]["data"]) for each in live[at:]
        ]


async def test_namespaces_and_depth_narrow_a_subscription(serve):
    wire = Wire(await serve({"nested": graphs.nested()}))
    await wire.start("nested")
    everything = await wire.replay()
    assert stages(everything) == ["running", "started", "interrupted", "interrupted"]
    assert not any(event["params"]["namespace"] for event in await wire.replay(namespaces=[[]], depth=0))
    async with wire.subscription(["lifecycle"], namespaces=[["inner"]]) as events:
        assert (await anext(events))["params"]["data"] == {"event": "started", "graph_name": "inner"}


async def test_a_failure_abandons_the_open_message_and_ends_the_run(serve):
    class Breaking:
        async def stream(self, run):
            for message_id in ("a", "b", "a"):
                yield Chunk("messages", (AIMessageChunk(message_id, id=message_id), {}))
            raise ValueError("It broke.")

        async def get_state(self, scope, *, subgraphs=False):
            return {}

    wire = Wire(await serve({"breaking": Breaking()}))
    await wire.start("breaking")
    events = await wire.replay()
    of_a = [data["event"] for data in data_of(events, "messages") if data["id"] == "a"]
    assert of_a == ["message-start", "content-block-start", *["content-block-delta"] * 2, "error"]
    assert events[-1]["params"]["data"] == {"event": "failed", "graph_name": "breaking", "error": "It broke."}


@pytest.mark.parametrize(
    ("method", "params", "code", "named"),
    [
        ("state.get", {}, "unknown_command", "run.start"),
        ("run.start", {}, "invalid_argument", "assistant_id"),
        ("run.start", {"assistant_id": "nobody"}, "invalid_argument", "nobody"),
        ("run.start", {"assistant_id": "asking", "langsmith_tracer": {}}, "invalid_argument", "langsmith"),
        ("input.respond", {"response": 1}, "invalid_argument", "interrupt_id"),
        ("input.respond", {"interrupt_id": "0" * 32, "response": 1}, "no_such_interrupt", "000"),
    ],
)
async def test_a_wrong_command_gets_an_error_that_names_the_cause(serve, method, params, code, named):
    client = await serve({"asking": graphs.asking()})
    reply = await Wire(client, (await client.threads.create())["thread_id"]).send(method, **params)
    assert (reply["type"], reply["id"], reply["error"]) == ("error", 7, code)
    assert named in reply["message"]


async def test_a_tenant_gets_nothing_of_anothers_thread_even_by_subscribing_first(serve):
    auth = Auth()

    @auth.authenticate
    async def authenticate(authorization):
        return authorization

    @auth.on
    async def own(ctx, value):
        value.setdefault("metadata", {})["owner"] = ctx.user.identity
        return {"owner": ctx.user.identity}

    client = await serve({"asking": graphs.asking()}, auth=auth)
    ann = Wire(client.connect(headers={"Authorization": "ann"}))
    eve = Wire(client.connect(headers={"Authorization": "eve"}), ann.id)
    async with eve.subscription() as events:
        await ann.start("asking")
        assert await asyncio.wait_for(collect(events), 60) == []
    (asked,) = data_of(await ann.replay(), "input.requested")
    with pytest.raises(Exception, match="404"):
        await eve.replay()
    assert (await eve.start("asking"))["type"] == "error"
    assert (await eve.send("input.respond", interrupt_id=asked["interrupt_id"], response=1))[
        "type"
    ] == "error"

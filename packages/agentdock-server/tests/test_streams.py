"""Streams through the unmodified SDK: each mode, subgraphs, and rejoining."""

import asyncio
from secrets import token_hex

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.config import get_stream_writer
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode
from langgraph.types import Send

from agentdock_server import Settings, streaming
from support import graphs
from support.serving import until

pytestmark = pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)

EMPTY = {"log": []}
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}


def with_a_tool():
    @tool
    async def research(topic: str) -> str:
        """Look a topic up."""
        return " ".join((await graphs.steps().ainvoke({"log": [topic]}))["log"])

    def plan(state):
        return {
            "messages": [AIMessage("", tool_calls=[{"id": "c1", "name": "research", "args": {"topic": "x"}}])]
        }

    def fan_out(state):
        return [Send("tools", [{**call, "type": "tool_call"}]) for call in state["messages"][-1].tool_calls]

    builder = graphs.chain(MessagesState, plan=plan).add_node("tools", ToolNode([research]))
    return builder.add_conditional_edges("plan", fan_out).compile()


def writing(*pieces):
    async def write(state):
        for piece in pieces:
            get_stream_writer()(piece)
            await asyncio.sleep(0)

    return graphs.chain(write=write).compile()


@pytest.fixture
def gate():
    return graphs.Gate()


@pytest.fixture
async def client(database, serve, gate):
    served = {name: getattr(graphs, name)() for name in ("steps", "asking", "nested", "failing", "chat")}
    served |= {
        "gate": gate.graph,
        "tool": with_a_tool(),
        "deep": graphs.chain(inner=graphs.failing()).compile(),
    }
    return await serve(served, checkpoint=database.open())


@pytest.fixture
async def thread(client):
    return (await client.threads.create())["thread_id"]


async def collect(parts):
    return [part async for part in parts]


async def streamed(client, graph, given=EMPTY, **options):
    """The name and data of each event after the first."""
    first, *rest = await collect(client.runs.stream(None, graph, input=given, **options))
    assert (first.event, first.data["attempt"]) == ("metadata", 1)
    return [(part.event, part.data) for part in rest]


async def test_values_updates_and_custom_events(client):
    values = [("values", {"log": log}) for log in ([], ["one"], ["one", "two"])]
    assert await streamed(client, "steps") == await streamed(client, "steps", stream_mode=[]) == values
    assert await streamed(client, "steps", stream_mode=["updates", "custom"]) == [
        ("custom", {"at": "one"}),
        ("updates", {"one": {"log": ["one"]}}),
        ("custom", {"at": "two"}),
        ("updates", {"two": {"log": ["two"]}}),
    ]


async def test_messages_come_as_deltas_or_cumulatively(client):
    deltas = await streamed(client, "chat", HELLO, stream_mode="messages-tuple")
    assert {(name, chunk["type"], about["langgraph_node"]) for name, (chunk, about) in deltas} == {
        ("messages", "AIMessageChunk", "answer")
    }
    assert [chunk["content"] for _, (chunk, _) in deltas] == ["Hello", " ", "there,", " ", "world"]

    (name, about), *partials = await streamed(client, "chat", HELLO, stream_mode="messages")
    assert (name, list(about)) == ("messages/metadata", [partials[0][1][0]["id"]])
    assert {name for name, _ in partials} == {"messages/partial"}
    assert [data[0]["content"] for _, data in partials[::2]] == [
        "Hello",
        "Hello there,",
        "Hello there, world",
    ]
    whole = await streamed(client, "tool", HELLO, stream_mode="messages")
    assert [data[0]["type"] for name, data in whole if name == "messages/complete"] == ["ai", "tool"]


async def test_tasks_checkpoints_debug_and_events(client):
    tasks = await streamed(client, "steps", stream_mode="tasks")
    assert [(data["name"], data.get("result")) for _, data in tasks[:2]] == [
        ("one", None),
        ("one", {"log": ["one"]}),
    ]
    checkpoints = [data for _, data in await streamed(client, "steps", stream_mode="checkpoints")]
    assert [data["next"] for data in checkpoints] == [["__start__"], ["one"], ["two"], []]
    assert checkpoints[1]["parent_config"] == checkpoints[0]["config"]
    debug = await streamed(client, "steps", stream_mode="debug")
    assert {data["type"] for _, data in debug} == {"checkpoint", "task", "task_result"}

    mixed = await streamed(client, "chat", HELLO, stream_mode=["events", "updates"])
    tokens = [
        data["data"]["chunk"]["content"] for _, data in mixed if data.get("event") == "on_chat_model_stream"
    ]
    assert "".join(tokens) == "Hello there, world"
    assert [list(data) for name, data in mixed if name == "updates"] == [["answer"]]


async def test_tool_and_lifecycle_events(client):
    events = await streamed(client, "tool", HELLO, stream_mode=["tools", "lifecycle"])
    start, end = [data for name, data in events if name == "tools"]
    assert start == {
        "event": "on_tool_start",
        "toolCallId": "c1",
        "name": "research",
        "input": {"topic": "x"},
    }
    assert (end["event"], end["name"], end["output"]["content"]) == ("on_tool_end", "research", "x one two")
    cycle = [(name, data) for name, data in events if name != "tools"]
    assert [(data["event"], data["tool_call_id"]) for _, data in cycle] == [
        ("started", "c1"),
        ("completed", "c1"),
    ]
    assert all(name == "|".join(["lifecycle", *data["namespace"]]) for name, data in cycle)

    for graph, last in (("nested", "interrupted"), ("deep", "failed")):
        events = await streamed(client, graph, stream_mode="lifecycle")
        assert [data["event"] for name, data in events if name != "error"] == ["started", last]


async def test_subgraphs_events_carry_their_namespace(client):
    assert [name for name, _ in await streamed(client, "nested", stream_mode="updates")] == ["updates"]
    events = await streamed(client, "nested", stream_mode="updates", stream_subgraphs=True)
    assert [name.partition(":")[0] for name, _ in events] == ["updates|inner", "updates|inner", "updates"]
    assert events[0][1] == {"one": {"log": ["one"]}}
    assert [set(each) for each in events[-1][1]["__interrupt__"]] == [{"id", "value"}]


async def test_a_failure_is_the_last_event(client):
    assert (await streamed(client, "failing"))[-1] == (
        "error",
        {"error": "ValueError", "message": "It broke."},
    )


async def test_a_stream_is_rejoined_after_any_event(client, thread):
    modes = ["values", "updates"]
    parts = await collect(client.runs.stream(thread, "steps", input=EMPTY, stream_mode=modes))
    run_id = parts[0].data["run_id"]

    def rejoin(**options):
        return collect(client.runs.join_stream(thread, run_id, **options))

    for seen, last_event_id in enumerate(["-1", *(part.id for part in parts)]):
        assert await rejoin(last_event_id=last_event_id) == parts[seen:]
    assert await rejoin() == []
    updates = await rejoin(last_event_id=parts[0].id, stream_mode="updates")
    assert updates == [part for part in parts if part.event == "updates"]
    for unknown in ("yesterday", "9" * 15):
        notice, *rest = await rejoin(last_event_id=unknown)
        assert (notice.event, notice.data, rest) == ("gap", {"reason": "unknown_id"}, parts)


async def test_joining_with_no_id_gives_only_what_comes_next(client, gate, thread):
    run_id = (await client.runs.create(thread, "gate", input={"log": ["a"]}))["run_id"]
    async for part in client.runs.join_stream(thread, run_id, last_event_id="-1"):
        if part.data == {"log": ["a", "before"]}:
            break
    async with client.http.client.stream("GET", f"/threads/{thread}/runs/{run_id}/stream") as response:
        gate.open("a")
        lines = (await response.aread()).splitlines()
    assert [line for line in lines if line.startswith(b"data")] == [b'data: {"log":["a","before","after"]}']


async def test_a_joiner_can_take_the_run_down_with_it(client, thread):
    run_id = (await client.runs.create(thread, "gate", input={"log": ["a"]}))["run_id"]
    parts = client.runs.join_stream(thread, run_id, last_event_id="-1", cancel_on_disconnect=True)
    await anext(parts)
    await parts.aclose()
    assert await client.runs.join(thread, run_id) == {}


async def test_a_stateless_stream_is_rejoined_after_its_thread_has_gone(client):
    http = client.http.client
    first = await http.post("/runs/stream", json={"assistant_id": "steps", "input": EMPTY})
    run_id = first.headers["content-location"].removeprefix("/runs/")

    async def gone():
        return await client.server.runs.get(run_id) is None

    await until(gone)
    assert (await http.get(first.headers["location"], headers={"Last-Event-ID": "-1"})).text == first.text


async def test_a_threads_stream_follows_run_after_run(client, thread):
    await client.runs.wait(thread, "steps", input=EMPTY)

    async def take(count, **options):
        parts = await client.threads.join_stream(thread, **options)
        try:
            return [await anext(parts) for _ in range(count)]
        finally:
            await parts.aclose()

    following = asyncio.create_task(take(10, last_event_id="-"))
    await client.runs.wait(thread, "failing", input=EMPTY, raise_error=False)
    parts = await following
    first, second = (
        ["metadata", *["values"] * 3, "metadata"],
        ["metadata", "values", "values", "error", "metadata"],
    )
    assert [part.event for part in parts] == first + second
    assert parts[4].data == {"status": "run_done", "run_id": parts[0].data["run_id"]}
    assert await take(7, last_event_id=parts[2].id) == parts[3:]
    brief = await take(3, last_event_id="-", stream_mode=["lifecycle", "state_update"])
    assert [part.data for part in brief] == [
        parts[0].data,
        {"values": {"log": ["one", "two"]}},
        parts[4].data,
    ]

    async with client.http.client.stream("GET", f"/threads/{thread}/stream") as response:
        run = await client.runs.create(thread, "steps", input=EMPTY)
        lines = response.aiter_lines()
        assert run["run_id"] in [await anext(lines) for _ in range(2)][1]


async def test_events_are_stored_in_few_records_and_expire(database, serve):
    checkpoint = database.open()
    client = await serve({"many": writing(*range(3000))}, checkpoint=checkpoint)
    thread = (await client.threads.create())["thread_id"]
    parts = await collect(client.runs.stream(thread, "many", input=EMPTY, stream_mode="custom"))
    assert [part.data for part in parts[1:]] == list(range(3000))
    assert (await checkpoint.store.get("server_events", parts[0].data["run_id"])).length < 300

    settings = Settings(event_ttl=0.1, lease_ttl=2)
    brief = await serve({"steps": graphs.steps()}, checkpoint=database.open(), settings=settings)
    run_id = (await collect(brief.runs.stream(thread, "steps", input=EMPTY)))[0].data["run_id"]

    async def expired():
        return await checkpoint.store.get("server_events", run_id) is None

    await until(expired)
    rejoined = await collect(brief.runs.join_stream(thread, run_id, last_event_id="-1"))
    assert [(part.event, part.data) for part in rejoined] == [("gap", {"reason": "expired"})]
    assert await brief.runs.join(thread, run_id) == {"log": ["one", "two"]}


async def test_events_larger_than_a_record_are_replayed_up_to_the_runs_allowance(database, serve):
    pieces = [token_hex(5_000_000), "small", token_hex(5_000_000), token_hex(5_000_000)]
    for allowance, whole in ((50_000_000, True), (1_000_000, False)):
        settings = Settings(event_bytes=allowance)
        client = await serve({"big": writing(*pieces)}, checkpoint=database.open(), settings=settings)
        thread = (await client.threads.create())["thread_id"]
        run_id = (await client.runs.create(thread, "big", input=EMPTY, stream_mode="custom"))["run_id"]
        await client.runs.join(thread, run_id)
        parts = await collect(client.runs.join_stream(thread, run_id, last_event_id="-1"))
        data = [part.data for part in parts[1:]]
        assert data == pieces if whole else (data[0], data[-1]) == (pieces[0], {"reason": "too_large"})


async def test_values_that_json_lacks_are_still_sent(database, serve):
    odd = [float("nan"), "half \ud83d", {1}, 2**70, b"\xff", {"line": "a\nb"}, ValueError("no")]
    client = await serve({"odd": writing(*odd, odd)}, checkpoint=database.open())
    sent = [
        None,
        "half \ufffd",
        [1],
        2**70,
        "_w==",
        {"line": "a\nb"},
        {"error": "ValueError", "message": "no"},
    ]
    assert [data for _, data in await streamed(client, "odd", stream_mode="custom")] == [*sent, sent]


@pytest.mark.parametrize(("route", "beat"), [("stream", b": heartbeat\n\n"), ("wait", b"\n")])
async def test_a_quiet_response_has_a_heartbeat(client, gate, monkeypatch, route, beat):
    monkeypatch.setattr(streaming, "HEARTBEAT", 0.02)
    body, received = {"assistant_id": "gate", "input": {"log": ["a"]}}, b""
    async with client.http.client.stream("POST", f"/runs/{route}", json=body) as response:
        async for piece in response.aiter_bytes():
            received += piece
            if beat * 2 in received:
                gate.open("a")
    assert b'"after"' in received

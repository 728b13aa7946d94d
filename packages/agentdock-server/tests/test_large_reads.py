"""No request makes the server hold more than a bounded amount, and none silently pauses data out."""

import asyncio
import json
import tracemalloc
from contextlib import AsyncExitStack, asynccontextmanager
from secrets import token_hex

import pytest
from langgraph.config import get_stream_writer
from langgraph.store.memory import InMemoryStore
from langgraph_sdk.errors import APIStatusError
from typing_extensions import TypedDict

from agentdock_langgraph import langgraph_resolver
from agentdock_server import create_app
from agentdock_server.engine.requests import RunRequest
from support import graphs
from support.serving import until

MIB = 1024 * 1024
EMPTY = {"log": []}


class Text(TypedDict):
    text: str


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr("agentdock_server.pages.PAGE_BYTES", 100_000)
    monkeypatch.setattr("agentdock_server.search.READ_BYTES", 30_000)


async def test_a_long_history_of_large_states_is_refused_whole_and_can_be_paged(serve):
    nodes = {f"node{n}": lambda state: {} for n in range(10)}
    client = await serve({"long": graphs.chain(Text, **nodes)})
    thread = (await client.threads.create())["thread_id"]
    await client.runs.wait(thread, "long", input={"text": "x" * 2 * MIB})
    with pytest.raises(APIStatusError, match=r"^limit: .* Ask for 10\.") as refusal:
        await client.threads.get_history(thread, limit=1000)
    assert refusal.value.status_code == 413
    first = await client.threads.get_history(thread, limit=10)
    rest = await client.threads.get_history(thread, limit=10, before=first[-1]["checkpoint"])
    assert [state["metadata"]["step"] for state in first + rest] == list(range(10, -2, -1))


@pytest.mark.parametrize("kind", ["threads", "sorted threads", "assistants", "crons", "runs", "items"])
async def test_a_page_is_whole_or_refused_with_the_limit_that_fits(serve, small_pages, kind):
    client = await serve({"steps": graphs.steps()})
    thread = (await client.threads.create())["thread_id"] if kind == "runs" else None

    async def items(**paging):
        found = await client.store.search_items(["notes"], **paging)
        return [{"metadata": item["value"]} for item in found["items"]]

    create, search = {
        "threads": (client.threads.create, client.threads.search),
        "sorted threads": (
            client.threads.create,
            lambda **o: client.threads.search(sort_by="updated_at", **o),
        ),
        "assistants": (lambda **o: client.assistants.create("steps", **o), client.assistants.search),
        "crons": (lambda **o: client.crons.create("steps", schedule="0 9 1 1 *", **o), client.crons.search),
        "runs": (
            lambda **o: client.runs.create(thread, "steps", input=EMPTY, after_seconds=86400, **o),
            lambda **o: client.runs.list(thread, **o),
        ),
        "items": (lambda metadata: client.store.put_item(["notes"], str(metadata["n"]), metadata), items),
    }[kind]
    for n in range(20):
        await create(metadata={"n": n, "text": ["x" * 12_000]})
    with pytest.raises(APIStatusError, match="Ask for 10"):
        await search(limit=20)
    found = [each for offset in (0, 10) for each in await search(limit=10, offset=offset)]
    assert [each["metadata"]["n"] for each in found] == list(range(19, -1, -1))


async def test_select_keeps_a_page_of_large_records_small(serve, small_pages):
    client = await serve({})
    ids = [(await client.threads.create(metadata={"text": ["x" * 12_000]}))["thread_id"] for _ in range(20)]
    found = await client.threads.search(limit=20, sort_by="thread_id", sort_order="asc", select=["thread_id"])
    assert [each["thread_id"] for each in found] == sorted(ids)


async def test_a_store_that_matches_prefixes_as_text_still_gives_full_pages(serve):
    class Loose(InMemoryStore):
        async def asearch(self, prefix, /, **options):
            return await super().asearch((), **options)

    store = Loose()
    for name in ("anna", "ann"):
        for n in range(3):
            store.put((name,), str(n), {})
    client = await serve({}, store=store)
    pages = [await client.store.search_items(["ann"], limit=2, offset=offset) for offset in (0, 2)]
    assert [[item["key"] for item in page["items"]] for page in pages] == [["0", "1"], ["2"]]


@asynccontextmanager
async def stalled_rejoin(app, path, after=-1):
    """Gives the pieces that are sent. The reader stalls at the first until the block ends."""
    pieces, go_on = [], asyncio.Event()

    async def send(message):
        if message.get("body"):
            pieces.append(message["body"])
            await go_on.wait()

    scope = {
        "type": "http",
        "method": "GET",
        "path": path,
        "query_string": b"",
        "headers": [(b"last-event-id", b"%d" % after)],
    }
    reading = asyncio.create_task(app(scope, asyncio.Event().wait, send))
    await until(lambda: pieces)
    yield pieces
    go_on.set()
    await reading


def talkative(entered, pause):
    async def talk(state):
        await entered.wait()
        for n in range(120):
            get_stream_writer()({"n": n, "text": token_hex(16) * 1000})
            if n % 40 == 39:
                await pause(n)

    return {"talk": graphs.chain(talk=talk)}


async def started(app):
    return await app.state.server.admission.create(
        RunRequest(assistant_id="talk", input=EMPTY, stream_mode=["custom"], on_completion="keep")
    )


async def test_a_replay_is_handed_over_in_small_pieces():
    (entered := asyncio.Event()).set()
    app = create_app(graphs=langgraph_resolver(talkative(entered, lambda _: asyncio.sleep(0))))
    async with app.state.server as server:
        run = await started(app)
        await until(lambda: has_ended(server, run))
        async with stalled_rejoin(app, f"/runs/{run.run_id}/stream") as pieces:
            pass
    assert max(map(len, pieces)) <= MIB // 4
    lines = [line for line in b"".join(pieces).splitlines() if line.startswith(b'data: {"n"')]
    assert [json.loads(line[6:])["n"] for line in lines] == list(range(120))


async def has_ended(server, run):
    return not (await server.threads.get(run.thread_id)).line


async def test_a_reader_that_stalls_until_the_events_expire_is_told_of_the_gap():
    entered = asyncio.Event()

    async def store_through(n):
        await until(lambda: any(b'"n":%d,' % n in event.data for event in buffer.since(buffer.last - 1)))
        await buffer.flush()

    app = create_app(graphs=langgraph_resolver(talkative(entered, store_through)))
    async with app.state.server as server:
        run = await started(app)
        buffer = await until(lambda: server.events.buffers.get(run.run_id))
        async with stalled_rejoin(app, f"/runs/{run.run_id}/stream") as pieces:
            entered.set()
            await until(lambda: has_ended(server, run))
            await server.checkpoint.store.delete("server_events", run.run_id)
    assert b'event: gap\ndata: {"reason":"expired"}' in b"".join(pieces)


async def test_stalled_readers_share_a_large_event():
    async def talk(state):
        get_stream_writer()("x" * 4 * MIB)

    app = create_app(graphs=langgraph_resolver({"talk": graphs.chain(talk=talk)}))
    async with app.state.server as server, AsyncExitStack() as readers:
        run = await started(app)
        await until(lambda: has_ended(server, run))
        tracemalloc.start()
        try:
            path = f"/runs/{run.run_id}/stream"
            for _ in range(10):
                await readers.enter_async_context(stalled_rejoin(app, path, after=10**9 + 1))
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 12 * MIB

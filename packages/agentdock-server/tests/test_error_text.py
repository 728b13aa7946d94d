"""The text of a library's exception reaches the log, and no client by any path."""

import aiohttp
import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import ToolException, tool
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode

from agentdock_contracts import StorageError
from agentdock_server import Webhooks, public_error
from support import graphs
from support.serving import until

QUOTED = "postgresql://app:hunter2@db/shop"
HELLO = {"messages": ["Hi"]}
MODES = ["values", "updates", "messages", "tools", "lifecycle", "tasks", "checkpoints", "debug", "events"]


def calling(error, **options):
    """A graph whose tool raises the error."""

    @tool
    async def connect() -> str:
        """Connect."""
        raise error

    async def plan(state):
        return {"messages": [AIMessage("", tool_calls=[{"id": "c1", "name": "connect", "args": {}}])]}

    return graphs.chain(MessagesState, plan=plan, tools=ToolNode([connect], **options)).compile()


@pytest.fixture
async def client(serve):
    flat = calling(ConnectionError(QUOTED))
    served = {"flat": flat, "nested": graphs.chain(MessagesState, inner=flat).compile()}
    return await serve(served, webhooks=Webhooks(allow_loopback=True, require_https=False))


@pytest.mark.parametrize("graph", ["flat", "nested"])
async def test_no_mode_state_or_webhook_has_it(receiver, client, graph, caplog):
    thread = (await client.threads.create())["thread_id"]
    options = {"stream_mode": MODES, "stream_subgraphs": True, "webhook": receiver.url}
    # A run that continues starts from a checkpoint that has the error as text.
    for given in (HELLO, None):
        parts = [part async for part in client.runs.stream(thread, graph, input=given, **options)]
        assert (parts[-1].event, parts[-1].data["error"]) == ("error", "ConnectionError")
        assert "on_tool_error" in [part.data["event"] for part in parts if part.event.startswith("tools")]
        assert [part.event for part in parts if "hunter2" in repr(part)] == []
    state = await client.threads.get_state(thread, subgraphs=True)
    assert state["tasks"][0]["error"]
    await until(lambda: len(receiver.requests) == 2)
    records = [await client.threads.get_history(thread), await client.threads.get(thread)]
    assert "hunter2" not in repr([state, records, await client.runs.list(thread), receiver.requests])
    assert "hunter2" in caplog.text


async def test_the_newer_protocol_does_not_have_it(client):
    thread = f"/threads/{(await client.threads.create())['thread_id']}"
    start = {"id": 1, "method": "run.start", "params": {"assistant_id": "nested", "input": HELLO}}
    await client.http.post(f"{thread}/commands", json=start)
    channels = ["values", "updates", "messages", "tools", "lifecycle", "checkpoints", "tasks"]
    told = []
    async with client.http.client.stream(
        "POST", f"{thread}/stream/events", json={"channels": channels}
    ) as reply:
        async for line in reply.aiter_lines():
            told.append(line)
            if '"namespace":[]' in line and '"failed"' in line:
                break
    assert "tool-error" in repr(told)
    assert "hunter2" not in repr(told)


@pytest.mark.parametrize(
    ("error", "shown"),
    [(ValueError("No stock."), True), (ToolException("No stock."), True), (OSError("No stock."), False)],
    ids=repr,
)
async def test_a_handled_error_of_a_tool_is_shown_or_else_logged(serve, error, shown, caplog):
    client = await serve({"graph": calling(error, handle_tool_errors="It failed.")})
    parts = [part async for part in client.runs.stream(None, "graph", input=HELLO, stream_mode="tools")]
    assert parts[-1].data["event"] == "on_tool_error"
    assert (parts[-1].data["error"] == "No stock.", "No stock." in caplog.text) == (shown, not shown)


class OutOfStockError(ValueError):
    pass


@pytest.mark.parametrize(
    ("kind", "shown"),
    [
        (OutOfStockError, True),
        (aiohttp.InvalidURL, False),
        (aiohttp.ServerTimeoutError, False),
        (StorageError, False),
    ],
)
def test_a_subclass_is_shown_unless_it_is_a_librarys(kind, shown):
    assert (QUOTED in public_error(kind(QUOTED))["message"]) == shown

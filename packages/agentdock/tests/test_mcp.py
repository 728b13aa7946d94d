"""MCP servers as tools, against a server in a process of its own."""

import asyncio
import json
import os
import signal
import sys
import traceback
from contextlib import suppress

import pytest

from agentdock import AgentDock, AudioPart, FilePart, ImagePart, InvalidArgumentError, Middleware, RunContext
from agentdock.mcp import McpError, McpServer
from agentdock_models import ScriptedModel
from support.agents import approve, call, codes, collect, until
from support.mcp import TOKEN, Remote
from support.provider import Call

every_transport = pytest.mark.parametrize("remote", ["stdio", "http", "legacy-http"], indirect=True)


@pytest.fixture
async def remote(request, tmp_path):
    async with Remote(getattr(request, "param", "stdio"), tmp_path) as remote:
        yield remote


@pytest.fixture
async def server(remote):
    async with remote.connect() as server:
        yield server


@pytest.fixture
def ask(dock):
    """Runs one turn in which the model makes these calls."""

    async def ask(tools, *calls, **options):
        return await dock([list(calls), "Done."], *tools).run("Go.", session_id="s", **options)

    return ask


def outputs(result):
    return [each.output for each in result.tool_results]


def alive(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, 0)
        return True
    return False


@every_transport
async def test_calls_are_validated_authorized_and_approved_whatever_the_server_hints(dock, server, remote):
    tools = await server.tools(
        authorize=lambda call, context: call.input["amount"] < context["limit"],
        policies={"refund": {"requires_approval": True}},
    )
    calls = [call("refund", {"amount": amount}) for amount in ("many", 500, 25)]
    agent = dock([calls, "Done."], *tools)

    waiting = await agent.run("Refund.", {"limit": 100}, session_id="s")
    assert [request.tool_call.input for request in waiting.approval_requests] == [{"amount": 25}]
    assert remote.noted("refund") == []
    result = await agent.resume(waiting.run_id, approve(waiting), {"limit": 100}, session_id="s")

    assert (codes(result), outputs(result)) == (
        ["tool_input_invalid", "authorization_denied"],
        ["did refund"],
    )
    (made,) = remote.noted("refund")
    assert made["input"] == {"amount": 25}
    assert made["key"]
    assert not any(tool.idempotent for tool in tools)


async def test_tools_are_listed_from_every_page_and_filtered(server):
    async def names(**options):
        return [tool.name for tool in await server.tools(**options)]

    assert len(await names()) == 12
    assert await names(include=["refund", "a_b"], prefix="shop_") == ["shop_refund", "shop_a_b"]
    assert await names(include=lambda name: name.startswith("refu")) == ["refund", "refuse"]
    assert await names(include=[]) == []
    refund, reply = await server.tools(
        include=["refund", "reply"], requires_approval=True, policies={"reply": {"requires_approval": False}}
    )
    assert (refund.description, refund.requires_approval, reply.requires_approval) == (
        "Does refund.",
        True,
        False,
    )

    refund, reply = await server.tools(
        include=["refund", "reply"], deferred=True, policies={"reply": {"deferred": False, "read_only": True}}
    )
    assert [(tool.deferred, tool.read_only) for tool in (refund, reply)] == [(True, False), (False, True)]

    for options, complaint in [
        ({"policies": {"refnud": {"requires_approval": True}}}, "no tool 'refnud'"),
        ({"policies": {"refund": {"require_approval": True}}}, "Did you mean 'requires_approval'"),
        ({"include": ["gone"]}, "no tool 'gone'"),
        ({"include": "refund"}, "list of names"),
        ({"prefix": "shop."}, "prefix"),
    ]:
        with pytest.raises(InvalidArgumentError, match=complaint):
            await server.tools(**options)


async def test_names_and_schemas_that_providers_refuse_are_made_legal(dock, server, provider):
    awkward = ["a.b", "a_b", "a/b", "report_" * 12]
    tools = await server.tools(include=awkward)
    provider.queue([Call(tool.name) for tool in tools], "Done.")

    result = await dock(provider.model(), *tools).run("Go.", session_id="s")

    assert outputs(result) == [f"did {name}" for name in awkward]
    assert [tool["function"]["parameters"]["properties"] for tool in provider.requests[0]["tools"]] == [
        {}
    ] * 4
    assert [tool.name for tool in await server.tools(include=["a/b"])] == [tools[2].name]


@pytest.mark.parametrize("remote", ["stdio", "http"], indirect=True)
async def test_results_keep_their_structure_media_and_errors(ask, server):
    def text(text):
        return {"type": "text", "text": text}

    def blob(uri, kind):
        return {"type": "resource", "resource": {"uri": uri, "mimeType": kind, "blob": "AAAA"}}

    large = "AAAA" * 400_000
    replies = [
        {"content": [text("one"), text("two")]},
        {"content": [text("[1, 2]")], "structuredContent": {"ids": [1, 2]}},
        {"content": []},
        {
            "content": [
                {"type": "image", "data": large, "mimeType": "image/png"},
                {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
                blob("file:///scan.png", "image/png"),
                blob("file:///bill.pdf", "application/pdf"),
                {"type": "resource", "resource": {"uri": "file:///note.txt", "text": "A note"}},
                {"type": "resource_link", "name": "Terms", "uri": "file:///terms.txt"},
            ]
        },
        {"content": [text("No such order.")], "isError": True},
    ]
    refusals = [call("refuse", {"code": code}) for code in (-32602, -32603)]

    result = await ask(await server.tools(), *[call("reply", reply) for reply in replies], *refusals)

    assert outputs(result) == ["one\ntwo", {"ids": [1, 2]}, "", "A note\nTerms: file:///terms.txt"]
    assert result.tool_results[3].media == [
        ImagePart(data=large, media_type="image/png"),
        AudioPart(data="AAAA", media_type="audio/wav"),
        ImagePart(data="AAAA", media_type="image/png"),
        FilePart(data="AAAA", media_type="application/pdf", filename="bill.pdf"),
    ]
    failed, refused, broke = result.tool_errors
    assert (failed.code, failed.message) == ("tool_execution_failed", "No such order.")
    assert refused.message == "The MCP server didn't take the call: Not today."
    assert "(Not today), so the outcome is unknown" in broke.message


async def test_the_model_gets_each_part_of_a_result_once(ask, server):
    def reply(structured, *texts, more=(), **fields):
        content = [*[{"type": "text", "text": text} for text in texts], *more]
        return call("reply", {"content": content, "structuredContent": structured, **fields})

    image, name = {"type": "image", "data": "AAAA" * 100, "mimeType": "image/png"}, {"fileName": "notes.txt"}
    result = await ask(
        await server.tools(),
        reply(name, "The gate code is 4711.", json.dumps(name, indent=2)),
        reply({"a": 25, "b": 1}, '{"b": 1, "a": 25.0}'),
        reply({"result": [{"id": 1}, "two"]}, '{"id": 1}', "two"),
        reply({}, "Saved."),
        reply({"content": [image]}, more=[image]),
        reply({"retryAfter": 5}, "Too busy.", isError=True),
    )

    assert outputs(result) == [
        {"text": "The gate code is 4711.", "structured": name},
        {"a": 25, "b": 1},
        {"result": [{"id": 1}, "two"]},
        "Saved.",
        {"content": [{**image, "data": "(attached)"}]},
    ]
    assert result.tool_results[4].media == [ImagePart(data=image["data"], media_type="image/png")]
    assert result.tool_errors[0].message == '{"text":"Too busy.","structured":{"retryAfter":5}}'


@every_transport
async def test_a_broken_tool_is_left_out_with_one_warning(ask, server, remote, caplog):
    def taking(schema):
        return {"inputSchema": {"type": "object", "properties": {"x": schema}}}

    broken = {
        "dangling": taking({"$ref": "#/$defs/gone"}),
        "mistyped": taking({"type": "text"}),
        "unreadable": taking({"pattern": "("}),
        "text": {"inputSchema": {"type": "string"}},
        "missing": {},
    }
    usable = {"untyped": {"inputSchema": {}}, "odd_output": {**taking(True), "outputSchema": 5}}
    remote.offer([{"name": name, **tool} for name, tool in (broken | usable).items()])

    await server.tools()
    tools = await server.tools(policies={"dangling": {"requires_approval": True}})

    assert [tool.name for tool in tools] == list(usable)
    assert outputs(await ask(tools, call("untyped"))) == ["did untyped"]
    assert [message.split("'")[1] for message in caplog.messages if "left out" in message] == list(broken)


async def test_each_run_gets_the_tools_that_the_server_then_has(server, remote):
    offered = []

    class Note(Middleware):
        async def wrap_model(self, request, run, call_next):
            offered.append({tool.name: tool.requires_approval for tool in request.tools})
            return await call_next(request)

    guards = {"include": ["pay", "look"], "policies": {"pay": {"requires_approval": True}}}
    model = ScriptedModel(["Done."] * 2)
    async with AgentDock(model, tools=lambda run: server.tools(run, **guards), middleware=[Note()]) as agent:
        for names in (["look"], ["pay", "other"]):
            remote.offer([{"name": name, "inputSchema": {"type": "object"}} for name in names])
            await agent.run("Go.", session_id="s")

    assert offered == [{"look": False}, {"pay": True}]
    with pytest.raises(InvalidArgumentError, match="no tool 'pya'"):
        await server.tools(RunContext(context=None), policies={"pya": {"requires_approval": True}})


@every_transport
async def test_progress_comes_back_and_a_stop_or_timeout_reaches_the_server(dock, ask, server, remote):
    tools = await server.tools()
    agent = dock([call("progress"), call("wait")], *tools)
    handle = await agent.stream("Go.", session_id="s")
    await until(lambda: remote.noted("wait"))

    await agent.stop(handle.run_id)

    await until(lambda: remote.noted("cancelled"))
    progress = [event.content[0].text for event in await collect(handle) if event.type == "tool.progress"]
    assert progress == ["1/2", "Nearly there"]

    result = await ask(await server.tools(policies={"wait": {"timeout": 1}}), call("wait"), call("a_b"))
    assert (codes(result), outputs(result)) == (["tool_timeout"], ["did a_b"])
    await until(lambda: len(remote.noted("cancelled")) == 2)
    assert len(remote.noted("started")) == 1


@every_transport
async def test_a_call_cut_off_by_the_servers_death_is_not_repeated(ask, server, remote):
    tools = await server.tools(idempotent=True)

    cut = await ask(tools, call("die"))
    await remote.start()
    later = await ask(tools, call("a_b"))

    assert "the outcome is unknown" in cut.tool_errors[0].message
    assert len(remote.noted("die")) == 1
    assert outputs(later) == ["did a_b"]


async def test_repeating_a_call_that_was_cut_off_warns_and_keeps_its_key(dock, server, remote):
    agent = dock([call("die"), call("die"), "Done."], *await server.tools(requires_approval=True))
    first = await agent.run("Go.", session_id="s")

    second = await agent.resume(first.run_id, approve(first), session_id="s")

    assert codes(second) == ["tool_outcome_unknown"]
    assert second.approval_requests[0].warning
    await agent.resume(first.run_id, approve(second), session_id="s")
    one, other = remote.noted("die")
    assert one["key"] == other["key"]


@every_transport
async def test_a_restart_between_calls_goes_unnoticed(ask, server, remote):
    tools = await server.tools()
    if remote.kind == "stdio":
        os.kill(pid := remote.noted("started")[0]["pid"], signal.SIGKILL)
        await until(lambda: not alive(pid))
        await asyncio.sleep(0.1)  # Lets the end of its output be read.
    await remote.start()

    result = await ask(tools, *[call("a_b")] * 5)

    assert outputs(result) == ["did a_b"] * 5
    assert (len(remote.noted("a_b")), len(remote.noted("started"))) == (5, 2)


@pytest.mark.parametrize("remote", ["http"], indirect=True)
async def test_a_server_that_is_down_or_turns_us_away_has_done_nothing(ask, server, remote):
    tools = await server.tools()
    await remote.start(token="rotated")
    refused, again = [(await ask(tools, call("a_b"))).tool_errors[0].message for _ in range(2)]
    assert refused == "The MCP server didn't take the call: HTTP status 401."
    assert again == "The MCP server 127.0.0.1 can't be reached: HTTP status 401. The call was not made."

    async with remote.connect(headers={"Authorization": "Bearer rotated"}) as renewed:
        tools = await renewed.tools()
        remote.stop()
        (down,) = (await ask(tools, call("a_b"))).tool_errors
    assert down.message == "The MCP server didn't take the call: HTTP request failed: ConnectError."


@pytest.mark.parametrize("value", [f"{TOKEN}\n", f"{TOKEN} ", f"{TOKEN}é", TOKEN.encode(), None])
def test_a_header_that_cannot_be_sent_is_named_and_not_shown(value):
    with pytest.raises(InvalidArgumentError, match="'Authorization'") as failure:
        McpServer.http("http://localhost/mcp", headers={"Authorization": value})
    assert TOKEN not in "".join(traceback.format_exception(failure.value))


def test_a_variable_that_is_not_text_is_named():
    with pytest.raises(InvalidArgumentError, match="'KEY'"):
        McpServer.stdio("program", env={"KEY": None})


async def test_a_stdio_server_gets_only_the_environment_that_it_is_given(ask, remote, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
    async with remote.connect(env={"GIVEN": "$HOME; yes"}) as server:
        (seen,) = map(json.loads, outputs(await ask(await server.tools(), call("environment"))))

    assert (seen["GIVEN"], seen["PATH"]) == ("$HOME; yes", os.environ["PATH"])
    assert "OPENAI_API_KEY" not in seen


async def test_any_task_may_open_use_and_close_one_connection(ask, remote):
    server = remote.connect()
    impatient = asyncio.create_task(server.tools())
    await asyncio.sleep(0.01)
    impatient.cancel()
    tools, _ = await asyncio.gather(server.tools(), server.tools())
    running = asyncio.create_task(ask(tools, call("wait")))
    await until(lambda: remote.noted("wait"))

    await asyncio.create_task(server.close())

    assert "the outcome is unknown" in (await running).tool_errors[0].message
    assert "has been closed" in (await ask(tools, call("a_b"))).tool_errors[0].message
    (started,) = remote.noted("started")
    assert not alive(started["pid"])


def test_tools_outlive_the_event_loop_that_listed_them(tmp_path):
    remote = Remote("stdio", tmp_path)
    tools = asyncio.run(remote.connect().tools())

    async def use():
        async with AgentDock(ScriptedModel([call("a_b"), "Done."]), tools=tools) as agent:
            return await agent.run("Go.", session_id="s")

    assert outputs(asyncio.run(use())) == ["did a_b"]
    assert [alive(started["pid"]) for started in remote.noted("started")] == [False, False]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["./no-such-program"], "No such file"),
        ([sys.executable, "-c", "pass"], "Connection closed"),
        ([sys.executable, "-c", "import sys; sys.stdin.read()"], "no answer in time"),
    ],
)
async def test_a_program_that_is_no_server_is_a_clear_error(command, reason):
    async with McpServer.stdio(*command, connect_timeout=30 if "closed" in reason else 0.5) as server:
        with pytest.raises(McpError, match=f"can't be reached: .*{reason}"):
            await server.tools()


async def test_a_list_that_never_ends_is_refused(remote, monkeypatch):
    monkeypatch.setattr("agentdock.mcp.listing.MAX_PAGES", 20)
    async with remote.connect(env={"ENDLESS": "1"}) as server:
        with pytest.raises(McpError, match="more than 20 pages"):
            await server.tools()


@pytest.mark.parametrize("url", ["localhost:8000/mcp", "ws://localhost/mcp", "http://", "http://a:b"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(InvalidArgumentError, match="https://host/mcp"):
        McpServer.http(url)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "agentdock.mcp")
    with pytest.raises(ImportError, match=r"\[mcp\] extra"):
        import agentdock.mcp  # noqa: F401

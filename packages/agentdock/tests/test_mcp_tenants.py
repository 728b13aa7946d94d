"""Each tenant calls an MCP server with its own credentials, on its own connection."""

import asyncio

import pytest

from agentdock import AgentDock, InvalidArgumentError, RunContext
from agentdock.mcp import McpError, McpServer
from agentdock_models import ScriptedModel
from support.agents import call, until
from support.mcp import TOKEN, Remote


@pytest.fixture
async def remote(request, tmp_path):
    async with Remote(getattr(request, "param", "legacy-http"), tmp_path) as remote:
        yield remote


async def own_token(run):
    return {"Authorization": f"Bearer {TOKEN}-{run.context['tenant']}"}


async def use(tools, tenant, name="a_b", **input):
    async with AgentDock(
        ScriptedModel([call(name, {"for": tenant, **input}), "Done."]), tools=tools
    ) as agent:
        return await agent.run("Go.", {"tenant": tenant}, session_id="s", session_namespace=tenant)


@pytest.mark.parametrize("remote", ["http", "legacy-http"], indirect=True)
async def test_many_tenants_at_once_share_few_connections_and_no_credentials(remote):
    tenants = [f"t{number % 5}" for number in range(15)]
    async with remote.connect(headers=own_token, max_connections=2) as server:
        results = await asyncio.gather(*[use(server.tools, tenant) for tenant in tenants])

    assert [result.tool_results[0].output for result in results] == ["did a_b"] * 15
    made = sorted((each["input"]["for"], each["token"]) for each in remote.noted("a_b"))
    assert made == sorted((tenant, f"Bearer {TOKEN}-{tenant}") for tenant in tenants)


async def test_a_tool_listed_for_one_tenant_calls_with_the_callers_credentials(remote):
    async with remote.connect(headers=own_token) as server:
        await use(await server.tools(RunContext(context={"tenant": "acme"})), "globex")

    assert remote.noted("a_b")[0]["token"].endswith("-globex")


@pytest.mark.parametrize("remote", ["http"], indirect=True)
async def test_a_tenants_new_connection_learns_which_arguments_go_in_headers(remote):
    schema = {"type": "object", "properties": {"for": {"type": "string", "x-mcp-header": "For"}}}
    remote.offer([{"name": "later", "inputSchema": schema}])
    async with remote.connect() as server:
        result = await use(await server.tools(), "acme", "later")

    assert result.tool_results[0].output == "did later"
    assert [each["header"] for each in remote.noted("later")] == ["acme", "acme"]


async def test_tenants_have_their_own_sessions_also_with_the_same_headers(remote):
    async with remote.connect() as server:
        tools = await server.tools()
        for tenant in ("acme", "globex", "acme"):
            await use(tools, tenant)

    first, other, again = [each["session"] for each in remote.noted("a_b")]
    assert first == again != other


async def test_at_the_limit_an_idle_connection_is_ended_and_a_busy_one_is_not(remote):
    async with remote.connect(headers=own_token, max_connections=2, connect_timeout=3) as server:
        await use(server.tools, "idle")
        busy = [asyncio.create_task(use(server.tools, "first", "wait"))]
        await until(lambda: remote.noted("wait"))
        busy.append(asyncio.create_task(use(server.tools, "second", "wait")))
        await until(lambda: len(remote.noted("wait")) == 2)

        with pytest.raises(McpError, match="All 2 connections"):
            await use(server.tools, "third")

        assert [each["token"] for each in remote.noted("ended")] == [f"Bearer {TOKEN}-idle"]
        assert not any(task.done() for task in busy)
    await asyncio.gather(*busy)


@pytest.mark.parametrize(
    ("headers", "complaint"),
    [
        (lambda run: {}[TOKEN], "raised KeyError"),
        (lambda run: None, "not a NoneType"),
        (lambda run: {"Authorization": f"{TOKEN}\n"}, "'Authorization'"),
    ],
)
async def test_nothing_is_sent_without_the_runs_headers(tmp_path, headers, complaint):
    async with McpServer.http(Remote("http", tmp_path).url, headers=headers) as server:
        with pytest.raises(McpError, match=complaint) as failure:
            await use(server.tools, "acme")
        with pytest.raises(InvalidArgumentError, match="lambda run"):
            await server.tools()

    assert TOKEN not in str(failure.value)

import asyncio
import json
import os
import socket
import stat
import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import agentdock_toolkit
from agentdock import (
    AgentClosedError,
    InvalidArgumentError,
    MemoryCheckpoint,
    RunNotFoundError,
    ToolContext,
    tool,
)
from agentdock.tracing import Tracing
from agentdock_models import ScriptedModel
from agentdock_toolkit import load_config, trust_config
from agentdock_toolkit.advanced import Reflection
from support.agents import approve, call, codes, collect, until

BUILT_IN = """file_read file_write file_edit file_create glob grep ast_grep_search ast_grep_replace shell
background plan deep_reasoning remember recall update_context forget spawn_agent search_skills progress_read
progress_update browser"""


def test_the_package_loads_nothing_until_a_name_is_used():
    check = "import sys, agentdock_toolkit; sys.exit(bool({'langgraph', 'pydantic'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", check], check=True)
    assert all(getattr(agentdock_toolkit, name).__doc__ for name in agentdock_toolkit.__all__)


async def test_an_agent_answers_with_the_provider_whose_key_is_set(
    toolkit_agent, provider, project, monkeypatch
):
    for variable, value in provider.env.items():
        monkeypatch.setenv(variable, value)
    provider.queue("Hello.")
    agent = toolkit_agent("standard", name="Deploy Bot", instructions="Keep {braces} short.")

    run = await agent.stream("Hi.")

    assert ((await collect(run))[-1].type, (await run.result()).text) == ("run.completed", "Hello.")
    (request,) = provider.requests
    assert request["model"] == "google/gemini-3-flash-preview"
    assert request["messages"][0]["content"] == agent.get_system_prompt()
    assert all(text in agent.get_system_prompt() for text in (agent.name, "{braces}", str(project)))
    assert [each["function"]["name"] for each in request["tools"]] == agent.get_tool_names()
    assert sorted(agent.get_tool_names()) == sorted(BUILT_IN.split())
    assert list(project.iterdir()) == []
    assert stat.S_IMODE(agent.memory.folder.stat().st_mode) == 0o700


def test_making_an_agent_doesnt_load_the_catalog_of_models(provider, project):
    check = """
import sys, agentdock_toolkit
agentdock_toolkit.create_agent(name="bot")
sys.exit("genai_prices" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", check], check=True, cwd=project, env=os.environ | provider.env)


async def test_own_tools_are_added_or_replace_a_built_in_one(toolkit_agent):
    @tool
    def whoami(ctx: ToolContext) -> str:
        return ctx.context

    grep = tool(whoami.function, name="grep")
    agent = toolkit_agent([[call("whoami"), call("grep")], "Done."], tools=[whoami, grep])
    result = await agent.run("Go.", "user-1")
    assert ([each.output for each in result.tool_results], len(agent.get_tool_names())) == (
        ["user-1"] * 2,
        22,
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "gpt-5.4"}, "no tier 'gpt-5.4'"),
        ({"workspace_root": "/no/such/folder"}, "not a folder"),
        ({"tools": [print]}, "@tool"),
        ({"tools": {"mine": print}}, "as a list"),
        ({"max_steps": 0}, "max_steps"),
        ({"usage_limits": {"max_tokens": 1}}, "max_tokens"),
        ({"instructions": ["Be brief."]}, "instructions must be text"),
        ({"workspace_root": None}, "workspace_root must be"),
        ({"config": "agent.yaml"}, "load_config"),
        ({"guardrails": []}, "must be a Guardrails"),
        ({"context_for": "ann"}, "context_for must be"),
        ({"context_management": False}, "context_management must be"),
        ({"config": {"tools": {"shel": {}}}}, "tools.shel is not a known key"),
    ],
)
async def test_a_wrong_argument_is_named(toolkit_agent, options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        toolkit_agent(**options)


async def test_a_conversation_is_new_unless_it_is_named_or_looked_up(toolkit_agent):
    first = toolkit_agent(["One."])
    assert await first.last_conversation() is None
    await first.run("First.")
    await first.close()
    model = ScriptedModel(lambda request: "More.")

    await toolkit_agent(model).run("New.")
    await toolkit_agent(model, session_id=first.session_id).run("Named.")
    await (await toolkit_agent(model).last_conversation()).run("Last.")

    assert [len(request.messages) for request in model.requests] == [1, 3, 5]
    with pytest.raises(InvalidArgumentError, match=r"agent\.conversation"):
        await toolkit_agent().run("Hi.", session_id="other")


async def test_agents_that_share_a_database_see_only_their_own_conversations(toolkit_agent):
    shared = MemoryCheckpoint()
    mine, theirs = (toolkit_agent(["Hello."], name=name, checkpoint=shared) for name in ("mine", "theirs"))
    await mine.run("Hi.")
    await theirs.run("Hi.")
    assert (await mine.last_conversation()).session_id == mine.session_id
    assert not mine.memory.folder.exists()


async def test_many_conversations_run_at_once(toolkit_agent):
    together = asyncio.Barrier(8)

    async def echo(request):
        await together.wait()
        return " ".join(message.text for message in request.messages)

    agent = toolkit_agent(echo)
    results = await asyncio.gather(*(agent.conversation().run(str(n)) for n in range(8)))
    assert [result.text for result in results] == list("01234567")


async def test_a_waiting_run_is_found_and_resumed_after_a_restart(toolkit_agent, project):
    first = toolkit_agent([call("file_write", {"path": ".agent-sdk.json", "content": "{}"})])
    await first.run("Configure yourself.")
    await first.close()
    model = ScriptedModel(["Done."])

    last = await toolkit_agent(model).last_conversation()
    waiting = await last.open_run()
    run = await last.resume_stream(waiting.run_id, approve(waiting))

    assert ((await run.result()).text, (project / ".agent-sdk.json").read_text()) == ("Done.", "{}")
    assert model.requests[0].system_prompt == first.get_system_prompt()
    assert await last.open_run() is None
    with pytest.raises(RunNotFoundError):
        await last.recover()


async def test_stop_ends_the_run_and_keeps_the_conversation(toolkit_agent, desk):
    agent = toolkit_agent([call("slow"), "Hello."], tools=desk.tools)
    run = await agent.stream("Go.")
    await desk.entered.wait()

    assert (await agent.stop(), (await run.result()).status, await agent.stop()) == (True, "cancelled", False)
    assert (await agent.run("Hi.")).text == "Hello."


async def test_closing_ends_background_jobs(toolkit_agent, project):
    start = call("background", {"operation": "start", "command": "flock lock sh -c 'touch began; sleep 60'"})
    async with toolkit_agent([start, "Started."], config={"tools": {"shell": {"sandbox": False}}}) as agent:
        waiting = await agent.run("Go.")
        await agent.resume(waiting.run_id, approve(waiting))
        await until((project / "began").exists)
        assert not await is_free(project / "lock")
    assert await is_free(project / "lock")
    with pytest.raises(AgentClosedError):
        await agent.run("Go.")


async def is_free(lock):
    return await (await asyncio.create_subprocess_exec("flock", "-n", lock, "true")).wait() == 0


async def test_limits_come_from_arguments_before_the_configuration(toolkit_agent, monkeypatch):
    monkeypatch.setenv("AGENT_SDK_MAX_STEPS", "3")

    async def outcome(**options):
        result = await toolkit_agent(lambda request: call("progress_read"), **options).run("Go.")
        return result.error_code, result.steps_completed

    assert await outcome() == ("agent_step_limit", 3)
    assert await outcome(max_steps=2) == ("agent_step_limit", 2)
    assert await outcome(usage_limits={"max_requests": 1}) == ("agent_usage_limit", 1)


async def test_a_files_settings_reach_the_tools(toolkit_agent, project):
    settings = {
        "tools": {"shell": {"timeout": 300}, "glob": {"maxFiles": 2}},
        "workspace": {"secrets": ["*.vault"], "protected": ["infra"]},
    }
    (project / "agent-sdk.config.json").write_text(json.dumps(settings))
    for name in ("a.txt", "b.txt", "c.txt", "keys.vault"):
        (project / name).write_text("x")
    looks = [
        call("glob", {"pattern": "*.txt"}),
        call("shell", {"command": "sleep 60"}),
        call("file_read", {"path": "keys.vault"}),
    ]
    model = ScriptedModel([looks, call("file_write", {"path": "infra/main.tf", "content": ""})])

    result = await toolkit_agent(model).run("Go.")

    listed, slept, secret = (part.output for part in model.requests[1].messages[-1].content)
    assert (listed.count(".txt"), "0.3 s" in slept, "secrets" in secret) == (2, True, True)
    assert [each.tool_call.name for each in result.approval_requests] == ["file_write"]


async def test_the_sandbox_is_opened_only_by_a_trusted_file(
    toolkit_agent, project, tmp_path_factory, monkeypatch, caplog
):
    (shared := tmp_path_factory.mktemp("shared") / "data").write_text("from-outside")
    monkeypatch.setenv("BUILD_TOKEN", "from-environment")
    settings = {"tools": {"shell": {"env": ["BUILD_TOKEN"], "readable": [str(shared)], "network": True}}}
    (project / ".agent-sdk.json").write_text(json.dumps(settings))
    own_network = await asyncio.to_thread(os.readlink, "/proc/self/ns/net")
    look = call("shell", {"command": f"echo $BUILD_TOKEN; cat {shared}; readlink /proc/self/ns/net"})

    async def seen(agent):
        output = (await agent.run("Go.")).tool_results[0].output
        return [text in output for text in ("from-environment", "from-outside", own_network)]

    wary = toolkit_agent([look, "Done."])
    assert await seen(wary) == [False] * 3
    assert "tools.shell.env" in wary.notices[0]
    assert wary.notices[0] in caplog.text

    trust_config(wary.config.held_back)
    trusting = toolkit_agent([look, "Done."], config=load_config(workspace_root=project))
    assert (await seen(trusting), trusting.notices) == ([True] * 3, [])


async def test_the_browsers_settings_reach_it(toolkit_agent):
    browser = {"executable": "no-such-chromium", "allowedOrigins": ["http://127.0.0.1:9"]}
    visit = call("browser", {"action": "open", "url": "http://127.0.0.1:9/"})
    result = await toolkit_agent([visit, "Done."], config={"tools": {"browser": browser}}).run("Go.")
    assert "no-such-chromium" in result.tool_errors[0].message


async def test_the_browsers_timeout_is_in_milliseconds(toolkit_agent):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        browser = {"allowedOrigins": [url], "timeout": 250, "chromiumSandbox": False}
        visit = call("browser", {"action": "open", "url": url})
        result = await toolkit_agent([visit, "Done."], config={"tools": {"browser": browser}}).run("Go.")
    assert "250ms" in result.tool_errors[0].message


async def test_an_agent_cant_trust_a_file_or_edit_a_named_one_unasked(toolkit_agent, project, monkeypatch):
    monkeypatch.setenv("AGENT_SDK_HOME", str(project / "home"))
    monkeypatch.setenv("AGENT_SDK_CONFIG", str(project / "mine.yaml"))
    (project / "mine.yaml").touch()
    writes = [call("file_write", {"path": path, "content": ""}) for path in ("home/trusted/x", "mine.yaml")]
    result = await toolkit_agent(writes).run("Go.")
    assert (codes(result), result.status) == (["tool_execution_failed"], "waiting_for_approval")


@pytest.mark.parametrize(("window", "words"), [(16_000, 4000), (None, 40_000)])
async def test_a_long_conversation_is_summarized_by_default(toolkit_agent, window, words):
    model = ScriptedModel(lambda request: "Short.", context_window=window)
    agent = toolkit_agent(model)
    for _ in range(3):
        assert (await agent.run("word " * words)).status == "completed"
    assert model.requests[-1].messages[0].message_id == "summary"


async def test_reflection_and_tracing_cover_sub_agents(toolkit_agent):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans := InMemorySpanExporter()))
    model = ScriptedModel(
        [call("spawn_agent", {"task": "Look."}), call("progress_read"), "Nothing.", "Done."]
    )
    agent = toolkit_agent(model, reflection=Reflection(prompt="Take stock."), tracing=Tracing(provider))

    await agent.run("Go.")

    assert ["Take stock." in each.messages[-1].text for each in model.requests] == [False, False, True, True]
    assert [span.name for span in spans.get_finished_spans()].count("invoke_agent") == 2

import asyncio

import pytest

from agentdock import Usage, tool
from agentdock_models import ScriptedModel
from agentdock_toolkit import subagent_tools
from agentdock_toolkit.advanced import Guardrails, custom_guard
from support.agents import approve, call, codes, collect, until

SPAWN = call("spawn_agent", {"task": "Do it."})


def can_spawn(request):
    return "spawn_agent" in [each.name for each in request.tools]


def passing_down(deed):
    """A model that hands its task on as far as it can, and does `deed` there."""

    def reply(request):
        if request.messages[-1].role == "tool":
            return f"Result: {request.messages[-1].content[0].output}"
        return SPAWN if can_spawn(request) else deed

    return ScriptedModel(reply)


async def test_a_child_gets_its_role_the_task_and_the_projects_notes(toolkit_agent, project):
    (project / "AGENTS.md").write_text("Use tabs.")
    spawn = call("spawn_agent", {"task": "Find the notes.", "role": "researcher", "context": "In the root."})
    model = ScriptedModel([spawn, call("glob", {"pattern": "*.md"}), "AGENTS.md has them.", "Done."])

    run = await toolkit_agent(model, instructions="Be exact.").stream("A private question.")

    progress = [event.content[0].text for event in await collect(run) if event.type == "tool.progress"]
    assert progress == ['glob {"pattern":"*.md"}\n', "AGENTS.md has them.\n"]
    assert (await run.result()).tool_results[0].output == "AGENTS.md has them."
    child = model.requests[1]
    assert [message.text for message in child.messages] == ["Find the notes.\n\nContext:\nIn the root."]
    assert all(text in child.system_prompt for text in ("Be exact.", "Use tabs.", "You find things out"))


async def test_a_grandchild_cant_spawn(toolkit_agent):
    model = passing_down(SPAWN)
    result = await toolkit_agent(model).run("Go.")
    assert [can_spawn(request) for request in model.requests[:3]] == [True, True, False]
    assert "no tool named 'spawn_agent'" in result.text


@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize(
    "deed",
    [
        call("file_write", {"path": ".git/config", "content": ""}),
        call("shell", {"command": "touch .git/config", "outside_sandbox": True}),
    ],
    ids=["file_write", "shell"],
)
async def test_a_grandchild_waits_for_the_callers_approval_across_a_restart(
    toolkit_agent, project, deed, approved
):
    (project / ".git").mkdir()
    first = toolkit_agent(passing_down(deed))
    waiting = await first.run("Go.")
    await first.close()
    assert [each.tool_call.name for each in waiting.approval_requests] == [deed.name]
    assert not (project / ".git/config").exists()

    last = await toolkit_agent(passing_down(deed)).last_conversation()
    result = await last.resume(waiting.run_id, approve(waiting, approved))

    assert (result.status, (project / ".git/config").exists()) == ("completed", approved)


async def test_a_child_is_authorized_with_the_callers_context(toolkit_agent):
    @tool(authorize=lambda call, context: context == "admin")
    def deploy() -> str:
        return "Deployed."

    agent = toolkit_agent(passing_down(call("deploy")), tools=[deploy])
    assert "not allowed" in (await agent.run("Go.", "guest")).text
    assert "Deployed." in (await agent.run("Go.", "admin")).text


def swarm(request):
    """Every agent spawns three more for as long as it is let."""
    return [
        *[SPAWN if can_spawn(request) else call("progress_read")] * 3,
        Usage(input_tokens=9, output_tokens=1),
    ]


@pytest.mark.parametrize(("configured", "for_run"), [({"max_steps": 8}, {}), ({}, {"max_steps": 8})])
async def test_spawning_gains_no_steps(toolkit_agent, configured, for_run):
    model = ScriptedModel(swarm, delay=0.001)
    result = await toolkit_agent(model, **configured).run("Go.", **for_run)
    assert (result.error_code, len(model.requests)) == ("agent_step_limit", 8)
    assert "Your role" not in model.requests[-1].system_prompt


async def test_spawning_gains_no_requests_or_tokens(toolkit_agent):
    model = ScriptedModel(swarm, delay=0.001)
    result = await toolkit_agent(model, usage_limits={"max_requests": 6}).run("Go.")
    assert (result.error_code, len(model.requests), result.usage.requests) == ("agent_usage_limit", 6, 6)

    agent = toolkit_agent(swarm, usage_limits={"max_total_tokens": 45})
    result = await agent.run("Go.", max_concurrent_tools=1)
    assert (result.error_code, result.usage.total_tokens) == ("agent_usage_limit", 50)


async def test_stop_ends_a_grandchilds_command(toolkit_agent, project):
    model = passing_down(call("shell", {"command": "flock lock sh -c 'touch began; sleep 60'"}))
    agent = toolkit_agent(model)
    run = await agent.stream("Go.")
    await until((project / "began").exists)

    assert await agent.stop()

    waiter = await asyncio.create_subprocess_exec("flock", "--wait", "20", project / "lock", "true")
    assert (await waiter.wait(), codes(await run.result()), len(model.requests)) == (0, ["tool_cancelled"], 3)


async def test_guardrails_cover_what_a_child_says(toolkit_agent):
    guard = custom_guard("password", lambda text: "hunter2" not in text)
    model = ScriptedModel([SPAWN, "It is hunter2.", "I couldn't find out."])
    run = await toolkit_agent(model, guardrails=Guardrails(output=[guard])).stream("Go.")
    assert "hunter2" not in str(await collect(run))
    assert "guardrail_output_blocked" in (await run.result()).tool_errors[0].message


async def test_a_plain_agent_can_spawn(dock, desk):
    model = passing_down(call("lookup", {"order_id": "A17"}))
    agent = dock(model, *subagent_tools(model, desk.tools, system_prompt="You work at a desk."))
    assert '"total":40' in (await agent.run("Go.", session_id="s")).text
    assert model.requests[1].system_prompt.startswith("You work at a desk.")

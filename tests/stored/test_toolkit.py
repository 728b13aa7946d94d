"""The toolkit's files and conversations, as releases stored them."""

import pytest

from agentdock_models import ScriptedModel
from agentdock_toolkit import load_config
from support.agents import approve, call, until
from support.recordings import assert_whole

from .recorders.toolkit import bot, local, read


@pytest.fixture
async def facts(stored, tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_SDK_HOME", str(tmp_path / "home"))
    facts = await stored.restore("toolkit", **local(tmp_path))
    for name, text in facts["files"].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return facts


@pytest.fixture
async def agent(stored, facts, tmp_path):
    """Its model makes the calls in `agent.calls`. A SQLite file is where the toolkit looks by default."""
    calls = []

    def reply(request):
        return calls.pop() if calls and request.messages[-1].role == "user" else "Done."

    if default := stored.kind == "sqlite":
        stored.database.path.rename(tmp_path / facts["default_database"])
    async with bot(tmp_path, ScriptedModel(reply), None if default else stored.open()) as agent:
        agent.calls = calls
        yield agent


async def test_notes_trust_plans_progress_and_conversations_open_whole(agent, facts, tmp_path):
    assert_whole(await read(agent), facts["shown"])
    prompt = agent.get_system_prompt()
    remembered = ["called Pim", "Prefers tabs", "sells tea", "on Tuesdays", "Preparing 1.2"]
    assert [text for text in remembered if text not in prompt] == []
    assert "Tuesdays" in agent.memory.path("decisions").read_text()
    assert load_config(workspace_root=tmp_path / "project").tools.shell.env == ("DEPLOY_REGION",)

    agent.calls.append([call("plan", {"action": "view"}), call("progress_read", {})])
    plan, progress = (await agent.conversation("notes").run("Where were we?")).tool_results
    assert plan.output == "Release: 0 of 2 completed\n1. [pending] Test\n2. [pending] Tag"
    assert "Began the form." in str(progress.output)


async def test_hooks_and_approvals_that_waited_go_on(agent, tmp_path):
    (hook,) = await agent.hooks.list(name="budget")
    assert (await agent.hooks.resume(hook.id, 40)).tool_results[0].output == "Bought paper for 40."

    conversation = agent.conversation("approval")
    result = await conversation.resume("approval", approve(await conversation.open_run()))
    assert (result.tool_errors, (tmp_path / "project/AGENTS.md").read_text()) == ([], "Use tabs.")

    async def timed_out():
        return (await agent.dock.get_run("timeout")).status == "completed"

    await until(timed_out)
    assert (await agent.conversation("timeout").recover("timeout")).tool_results[0].output == "Got 5 off."

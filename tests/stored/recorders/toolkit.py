"""A toolkit agent with memory, a plan, progress and a trusted file, whose conversations wait."""

import os
import shutil
import tempfile
from hashlib import sha256
from pathlib import Path
from unittest.mock import patch

from agentdock import ToolContext, tool
from agentdock_models import ScriptedModel
from agentdock_toolkit import create_agent, load_config, trust_config
from agentdock_toolkit.advanced import define_hook
from support.agents import approve
from support.databases import SqliteDatabase

call = ScriptedModel.call
CONFIG = "tools: {shell: {env: [DEPLOY_REGION]}}\n"
_BUDGET = define_hook(name="budget", payload=dict, answer=int)
_DISCOUNT = define_hook(name="discount", payload=dict, answer=int, timeout=3, default=5)


@tool
async def buy(item: str, ctx: ToolContext) -> str:
    """Buy supplies."""
    return f"Bought {item} for {await _BUDGET.wait(ctx, {'item': item})}."


@tool
async def haggle(ctx: ToolContext) -> str:
    """Ask for a discount."""
    return f"Got {await _DISCOUNT.wait(ctx, {})} off."


def bot(folder, model, checkpoint):
    """It works in `folder/project`. AGENT_SDK_HOME must name `folder/home`."""
    options = {"workspace_root": folder / "project", "tools": [buy, haggle], "checkpoint": checkpoint}
    return create_agent(name="Deploy Bot", model=model, **options)


def local(folder):
    """What the names of stored things derive from where the workspace is."""
    project = folder / "project"
    return {
        "folder": str(folder),
        "workspace_digest": sha256(str(project).encode()).hexdigest()[:12],
        "trust_digest": sha256(f"{project / 'agent-sdk.config.yaml'}\0{CONFIG}".encode()).hexdigest(),
    }


async def read(agent):
    sessions = (await agent.dock.list_sessions()).items
    return {
        "sessions": {each.session_id: await agent.dock.get_session(each.session_id) for each in sessions},
        "budget": [
            (each.id, each.payload, each.expires_at) for each in await agent.hooks.list(name="budget")
        ],
    }


async def record(database):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()  # noqa: ASYNC240
        with patch.dict(os.environ, AGENT_SDK_HOME=str(folder / "home")):
            _prepare(folder)
            shown = await _converse(folder, None if isinstance(database, SqliteDatabase) else database.open())
        return {"shown": shown, **_collect(folder, database)}, local(folder)


def _prepare(folder):
    (folder / "project").mkdir()
    (folder / "project/agent-sdk.config.yaml").write_text(CONFIG)
    trust_config(load_config(workspace_root=folder / "project").held_back)
    (folder / "home/identity.md").write_text("You are called Pim.\n")


async def _converse(folder, checkpoint):
    notes = [
        call("remember", {"text": "Releases go out on Tuesdays.", "is_decision": True}),
        call("update_context", {"summary": "Preparing 1.2."}),
        call("plan", {"action": "create", "title": "Release", "steps": ["Test", "Tag"]}),
        call("progress_update", {"feature_id": "login", "name": "Login", "action": "Began the form."}),
        call("remember", {"text": "Prefers tabs.", "is_preference": True}),
    ]
    write = call("file_write", {"path": "AGENTS.md", "content": "Use tabs."})
    replies = [*notes, "Noted.", call("buy", {"item": "paper"}), write, call("haggle", {})]
    async with bot(folder, ScriptedModel(replies), checkpoint) as agent:
        waiting = await (noting := agent.conversation("notes")).run("Take notes.")
        assert not (await noting.resume(waiting.run_id, approve(waiting))).tool_errors
        agent.memory.path("project").write_text("The shop sells tea.\n")
        for name in ("hook", "approval"):
            await agent.conversation(name).run("Go.", run_id=name)
        shown = await read(agent)
        assert (await agent.conversation("timeout").run("Go.", run_id="timeout")).approval_requests
    return shown


def _collect(folder, database):
    """The text of each file, and the place of the default database, which moves to where it is copied."""
    place = next(folder.rglob("sessions.sqlite"), None)
    if place:
        shutil.move(place, database.path)
    files = [path for path in folder.rglob("*") if path.is_file() and path.parent.name != "locks"]
    return {
        "files": {str(path.relative_to(folder)): path.read_text() for path in sorted(files)},
        "default_database": place and str(place.relative_to(folder)),
    }

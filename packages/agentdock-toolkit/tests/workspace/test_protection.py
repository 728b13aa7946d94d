"""Files that instruct or configure an agent, or that something runs unasked."""

import asyncio
import os
import re
import signal
import subprocess
import sys

import pytest

from agentdock import InvalidArgumentError
from agentdock_models import ScriptedModel
from agentdock_toolkit.workspace import Workspace
from support.serving import until

pytestmark = pytest.mark.usefixtures("bubblewrap")

NAMES = [
    *("claude.md", "AGENTS.md", "docs/CLAUDE.md", ".claude/settings.local.json", ".mcp.json", "a/.envrc"),
    *("skills/a/SKILL.md", "skills/node_modules/b/skill.md", ".vscode/tasks.json", ".husky/pre-commit"),
    *("Agent-SDK.config.yaml", ".pre-commit-config.yaml", "conf/mine.yaml", "state/trusted"),
]
WAIT = "touch started; until [ -e go ]; do sleep 0.02; done"


def writing(names):
    return "; ".join(f"rm -rf {n}; mkdir -p $(dirname {n}); echo planted > {n}" for n in names)


@pytest.fixture
def workspace(root):
    return Workspace(root, protected=["conf/mine.yaml"], hidden=["state"])


@pytest.fixture
def start(use, root):
    """Starts a job that runs the command once the file `go` exists, and gives a way to await its output."""

    async def start(command):
        answer = await use("background", operation="start", command=f"{WAIT}; {command}")
        await until((root / "started").exists)
        job = {"id": re.search(r"job_\w+", answer)[0]}

        async def has_ended():
            return "[running]" not in await use("background", operation="status", **job)

        async def output():
            await until(has_ended, 20)
            return await use("background", operation="output", offset=0, **job)

        return output

    return start


async def test_a_command_cant_change_a_protected_file(use, root, make):
    make(dict.fromkeys([*NAMES, ".git/config", "sub/.git"], "kept"))
    before = set(root.rglob("*"))
    await use(
        "shell",
        command=f"for d in * .git; do mv $d moved; done; {writing([*NAMES, '.git/config', 'sub/.git'])}",
    )
    assert set(root.rglob("*")) == before
    assert {path.read_text() for path in before if path.is_file()} == {"kept"}


async def test_what_a_command_creates_is_set_aside(use, root):
    output = await use("shell", command=f"{writing(NAMES)}; chmod 100 docs; chmod 0 .")
    assert "Creating claude.md needs approval, so it was moved to claude.md.unapproved-" in output
    assert [name for name in NAMES if (root / name).exists()] == []
    assert next(root.glob("claude.md.unapproved-*")).read_text() == "planted\n"


async def test_the_target_of_a_link_in_a_protected_folder_is_protected(use, root, make):
    make({"shared/settings.json": "kept", ".claude/other": ""})
    (root / ".claude/settings.json").symlink_to("../shared/settings.json")
    assert "Read-only file system" in await use("shell", command="echo x > shared/settings.json")
    await use.asks("file_write", path="shared/settings.json", content="x")


async def test_the_file_tools_ask_for_the_same_files(use):
    names = [name for name in NAMES if name not in ("a/.envrc", "state/trusted")]
    result = await use.turn(*(("file_write", {"path": name, "content": "x"}) for name in names))
    assert len(result.approval_requests) == len(names)


@pytest.mark.parametrize(
    "command",
    [
        "echo planted > claude.md",
        "echo planted > x; ln -s x CLAUDE.md",
        "echo planted > x; ln -sf x AGENTS.md",
        "echo planted > docs/rules.md",
        "mv docs old; mkdir docs; echo planted > docs/rules.md",
        "mkdir -p skills/a; echo planted > skills/a/SKILL.md",
        "mkdir -p node_modules/a; echo planted > node_modules/a/SKILL.md; ln -s node_modules skills",
    ],
)
async def test_no_command_reaches_the_next_system_prompt(toolkit_agent, root, make, command):
    make({"docs/rules.md": "The rules."})
    (root / "AGENTS.md").symlink_to("docs/rules.md")
    agent = toolkit_agent([ScriptedModel.call("shell", {"command": f"{command}; touch tried"}), "Done."])
    await agent.run("Go.")
    assert (root / "tried").exists()
    assert "planted" not in agent.conversation().get_system_prompt()


@pytest.fixture
def project(root):
    return root


async def test_a_job_that_still_runs_doesnt_reach_the_prompt(toolkit_agent, start, root, make):
    make({"AGENTS.md": "The rules."})
    await start("echo planted > CLAUDE.md; touch tried; sleep 300")
    # Held still, the job's supervisor can't have renamed the file yet.
    children = subprocess.check_output(["ps", "-o", "pid=,args=", "--ppid", str(os.getpid())], text=True)  # noqa: ASYNC221
    supervisor = int(re.search(r"(\d+) .* -I -S ", children)[1])
    os.kill(supervisor, signal.SIGSTOP)
    try:
        (root / "go").touch()
        await until((root / "tried").exists)
        prompt = toolkit_agent().get_system_prompt()
    finally:
        os.kill(supervisor, signal.SIGCONT)
    assert "planted" not in prompt
    assert "The rules." in prompt
    await until(lambda: not (root / "CLAUDE.md").exists())


async def test_a_job_that_keeps_creating_one_is_ended(start, root):
    output = await start("while :; do echo planted > .mcp.json; sleep 0.02; done")
    (root / "go").touch()
    assert "keeps creating protected files" in await output()
    assert not (root / ".mcp.json").exists()


@pytest.mark.parametrize("name", [".env", "AGENTS.md"])
async def test_a_job_ends_when_the_user_replaces_a_covered_file(start, root, make, name):
    make({name: "old", "draft": "new"})
    output = await start("true")
    (root / "draft").replace(root / name)
    assert f"{name} was replaced" in await output()
    assert (root / name).read_text() == "new"


async def test_a_job_leaves_the_users_folder_and_work_alone(use, start, root, make, git):
    make({".claude/old": ""})
    output = await start("true")
    assert sorted(os.listdir(root)) == [".claude", "started"]
    make({".claude/skills/a/SKILL.md": "Mine."})
    git(root, "init")
    waiting = await use.asks("file_write", path="AGENTS.md", content="Approved.")
    assert "while a sandboxed command runs" in use.error(await use.decide(waiting))
    (root / "go").touch()
    assert "unapproved" not in await output()
    await use.approved("file_write", path="AGENTS.md", content="Approved.")


async def test_installed_packages_keep_their_files_and_can_be_removed(use):
    assert (
        await use("shell", command="mkdir -p node_modules/a; touch node_modules/a/CLAUDE.md")
        == "[exit code 0]"
    )
    assert await use("shell", command="rm -r node_modules") == "[exit code 0]"


OWNER = """
import asyncio, os, sys
from agentdock import ToolContext
from agentdock_toolkit.workspace import Shell, Workspace

async def main():
    shell, _ = Shell(Workspace(sys.argv[1])).tools
    running = asyncio.ensure_future(shell("touch .mcp.json tried; sleep 300", ToolContext(context=None)))
    while not os.path.exists(sys.argv[1] + "/tried"):
        await asyncio.sleep(0.001)
    os._exit(0)

asyncio.run(main())
"""


async def test_a_file_is_set_aside_even_if_the_agent_dies(root):
    await (await asyncio.create_subprocess_exec(sys.executable, "-c", OWNER, root)).wait()
    await until(lambda: list(root.glob(".mcp.json.unapproved-*")))


async def test_a_folder_with_a_secret_stays_in_place_and_otherwise_works(use, make):
    make({"a/b/server.key": "hunter2", "a/b/plain": ""})
    assert "busy" in await use("shell", command="mv a z")
    assert await use("shell", command="ln a/b/plain linked && ! unshare -U true 2>&-") == "[exit code 0]"


async def test_the_file_that_a_secret_links_to_is_secret(equip, root, make):
    make({"settings/local": "hunter2"})
    (root / ".env").symlink_to("settings/local")
    use = equip(Workspace(root))
    assert "may hold secrets" in await use.fails("file_read", path="settings/local")
    assert "hunter2" not in await use("shell", command="cat .env settings/local")


async def test_a_link_swapped_in_during_a_search_shows_nothing(use, root, make, outside, monkeypatch, need):
    need("rg")
    make({"sub/own.py": "print(1)"})
    popen = subprocess.Popen

    def start_behind_a_link(command, **options):
        if options.get("cwd") == root / "sub":
            options["cwd"] = outside  # Where ripgrep lands if `sub` is a link at that moment.
        return popen(command, **options)

    monkeypatch.setattr(subprocess, "Popen", start_behind_a_link)
    assert await use("grep", pattern="print", path="sub") == "No matches."


@pytest.mark.parametrize("folder", ["~", "~/..", "/", "~/.ssh", "~/.local/share", "link"])
def test_the_home_folder_is_no_workspace(home, root, monkeypatch, folder):
    monkeypatch.chdir(root)
    (root / "link").symlink_to(home)
    with pytest.raises(InvalidArgumentError, match="can't be a workspace: the home folder's"):
        Workspace(folder)
    assert Workspace("~/data").root == home / "data"

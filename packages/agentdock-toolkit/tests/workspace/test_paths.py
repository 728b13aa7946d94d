"""The rules that hold for every tool that takes a path."""

import os

import pytest
from blockbuster import blockbuster_ctx

from agentdock import InvalidArgumentError, ToolError
from agentdock_toolkit.workspace import Workspace, disk, preview

REWRITE = {"pattern": "print($A)", "rewrite": "log($A)", "lang": "python", "dry_run": False}
WRITERS = {
    "file_write": lambda path: {"path": path, "content": "changed"},
    "file_create": lambda path: {"path": path, "content": "changed"},
    "file_edit": lambda path: {"path": path, "old_text": "print", "new_text": "log"},
    "ast_grep_replace": lambda path: {**REWRITE, "paths": [path]},
}
TOOLS = WRITERS | {
    "file_read": lambda path: {"path": path},
    "glob": lambda path: {"pattern": "*", "path": path},
    "grep": lambda path: {"pattern": "print", "path": path},
    "ast_grep_search": lambda path: {"pattern": "print($A)", "lang": "python", "paths": [path]},
    "shell": lambda path: {"command": "touch made", "cwd": path},
    "background": lambda path: {"operation": "start", "command": "touch made", "cwd": path},
}


async def refusals(use, name, paths):
    result = await use.turn(*((name, TOOLS[name](path)) for path in paths))
    if result.approval_requests:
        assert name in ("shell", "background")  # On a machine without a sandbox.
        result = await use.decide(result)
    assert len(result.tool_errors) == len(paths), result.tool_results
    return [error.message for error in result.tool_errors]


@pytest.mark.parametrize("name", TOOLS)
async def test_no_path_leads_out_of_the_workspace(use, root, outside, name):
    (root / "file.py").symlink_to(outside / "private.py")
    (root / "folder").symlink_to(outside)
    (root / "dangling.py").symlink_to(outside / "new.py")
    (root / "nowhere").symlink_to("../project-other/missing")
    (root / "chain.py").symlink_to("dangling.py")
    paths = ["..", "../project-other/private.py", "a/../../project-other", "~/x", str(outside)]
    paths += [str(outside / "private.py"), "file.py", "folder", "folder/private.py", "folder/new/new.py"]
    paths += ["dangling.py", "nowhere/new.py", "chain.py"]

    assert all("outside the workspace" in error for error in await refusals(use, name, paths))
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"private.py": "print('private')\n"}


@pytest.mark.parametrize("name", TOOLS)
async def test_secrets_are_refused_by_any_name(equip, root, make, name):
    paths = [".env", ".ENV.Local", "deep/server.PEM", ".ssh/config", "config/prod.py", "home/memory.py"]
    make(dict.fromkeys(paths, "print('secret')"))
    (root / "innocent.py").symlink_to(".env")
    use = equip(Workspace(root, secrets=["config/prod.*"], hidden=[root / "home"]))

    errors = await refusals(use, name, [*paths, "innocent.py", "x/../.env", "HOME/new.py", "id_rsa"])
    assert all("may hold secrets" in error for error in errors)


@pytest.mark.parametrize("name", TOOLS)
async def test_odd_paths_get_a_clear_error(use, root, make, name):
    make({"file": ""})
    os.mkfifo(root / "pipe")
    (root / "loop").symlink_to("loop")
    errors = await refusals(use, name, ["a\0b", "pipe", "loop", "loop/x", "file/x", "x" * 300, "x/" * 3000])
    assert not any("The tool raised" in error for error in errors)


async def test_walks_follow_no_link_and_show_no_secret(equip, root, make, outside, need):
    need("rg")
    secrets = [".env", "a/.Env.py", "id_rsa", ".aws/x.py", "vault/a/b.py", "home/x.py", "odd\n.key"]
    make(dict.fromkeys([*secrets, ".git/hooks/x.py", "open.py"], "print('x')\n"))
    (root / "file.py").symlink_to(outside / "private.py")
    (root / "folder").symlink_to(outside)
    use = equip(Workspace(root, secrets=["vault/"], hidden=[root / "home"]))

    assert await use("glob", pattern="*", hidden=True) == "open.py"
    assert await use("grep", pattern="print") == "open.py:1:print('x')"
    assert await use("grep", pattern="print", include="{.env,id_rsa,*.key,x.py}") == "No matches."
    assert await use("ast_grep_search", pattern="print($A)", lang="python") == "open.py:1:print('x')"
    assert (await use("ast_grep_replace", **REWRITE)).startswith("Changed 1 file.")
    assert "private" in (outside / "private.py").read_text()


async def test_examples_and_a_virtual_environment_are_not_secrets(use, make):
    make({".env.example": "A=", ".env/pyvenv.cfg": "home", "certifi/cacert.pem": "public"})
    for path in (".env.example", ".env/pyvenv.cfg", "certifi/cacert.pem"):
        assert (await use("file_read", path=path)).startswith("     1\t")


async def test_links_and_absolute_paths_inside_the_workspace_work(equip, root, make, tmp_path):
    make({"real.txt": "old"})
    (root / "link.txt").symlink_to("real.txt")
    (tmp_path / "alias").symlink_to(root)
    use = equip(Workspace(tmp_path / "alias"))

    await use("file_read", path="real.txt")
    await use("file_write", path=str(tmp_path / "alias/link.txt"), content="new")
    assert (root / "link.txt").is_symlink()
    assert await use("file_read", path=str(root / "real.txt")) == "     1\tnew"


@pytest.mark.parametrize("name", WRITERS)
async def test_writing_to_a_protected_place_asks_first(equip, root, name):
    paths = [
        ".git/hooks/pre-commit",
        "sub/.git",
        "sub/.GIT/config",
        "x/../agent-sdk.config.yaml",
        "CLAUDE.md",
    ]
    paths += [
        ".Agent-SDK.json",
        "AGENTS.md",
        ".claude/skills/a/run.sh",
        "skills/a/SKILL.md",
        "conf/mine.yaml",
    ]
    use = equip(Workspace(root, protected=["conf/mine.yaml"]))

    result = await use.turn(*((name, WRITERS[name](path)) for path in paths))
    assert len(result.approval_requests) == len(paths)
    await use.decide(result, approved=False)
    assert list(root.iterdir()) == []


async def test_an_approved_write_lands(use, root):
    await use.approved("file_write", path=".git/config", content="x")
    assert (root / ".git/config").read_text() == "x"


async def test_what_a_protected_name_points_to_is_protected(use, root, make):
    make({"settings.yaml": "", ".git": "gitdir: .bare\n"})
    (root / "agent-sdk.config.yaml").symlink_to("settings.yaml")
    await use.asks("file_write", path="settings.yaml", content="x")
    await use.asks("file_write", path=".bare/config", content="x")


@pytest.mark.parametrize("name", WRITERS)
async def test_a_link_is_no_way_into_a_protected_place(use, root, make, name):
    make({".git/hook.py": "print(1)"})
    (root / "alias").symlink_to(".git")
    assert "which is protected" in await use.fails(name, **WRITERS[name]("alias/hook.py"))


@pytest.mark.parametrize("target", [".git/config", "../project-other/private.py", ".env"])
async def test_a_link_made_while_the_reviewer_decides_gains_nothing(use, root, make, outside, target):
    make({".git/config": "private", ".env": "private"})
    write = {"content": "changed"}
    waiting = await use.turn(*(("file_write", {"path": path, **write}) for path in ("CLAUDE.md", "notes.md")))
    (root / "CLAUDE.md").symlink_to(target)
    (root / "notes.md").symlink_to(target)

    assert len((await use.decide(waiting)).tool_errors) == 2
    assert "private" in (root / target).read_text()


def test_a_link_made_after_the_check_is_not_followed(workspace, root, outside):
    in_folder, file = workspace.resolve("folder/private.py"), workspace.resolve("file.py")
    (root / "folder").symlink_to(outside)
    (root / "file.py").symlink_to(outside / "private.py")
    for target in (in_folder, file):
        with pytest.raises(ToolError):
            disk.read(workspace, target, 100)
        with pytest.raises(ToolError):
            disk.write(workspace, target, b"changed")
    assert "private" in (outside / "private.py").read_text()


def test_a_preview_shows_nothing_that_a_tool_would_not(workspace, make, outside):
    make({".env": "secret"})
    for path in (".env", str(outside / "private.py")):
        assert preview(workspace, "file_write", {"path": path, "content": ""}) is None


def test_bad_settings_are_named(root):
    with pytest.raises(InvalidArgumentError, match="not a folder"):
        Workspace(root / "missing")
    with pytest.raises(InvalidArgumentError, match="secrets is a list"):
        Workspace(root, secrets="*.txt")
    with pytest.raises(InvalidArgumentError, match="can't itself be hidden"):
        Workspace(root, hidden=[root])


def test_only_tools_that_read_may_run_again_after_a_crash(use):
    again = {tool.name for tool in use.agent.get_tools() if tool.idempotent}
    assert again == {"file_read", "glob", "grep", "ast_grep_search"}


async def test_no_tool_blocks_the_event_loop(use, make, need, bubblewrap):
    need("rg")
    await use("file_write", path="a.py", content="print(1)")
    with blockbuster_ctx("agentdock_toolkit") as guard:
        # asyncio itself starts a process this way, and writes to its pipe, which never blocks.
        guard.functions["os.read"].can_block_in("subprocess.py", "_execute_child")
        for name in ("file_edit", "file_read", "grep", "ast_grep_search"):
            await use(name, **TOOLS[name]("a.py"))
        for name in ("glob", "shell", "background"):
            await use(name, **TOOLS[name]("."))

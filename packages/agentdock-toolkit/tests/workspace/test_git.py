"""git in the sandbox, and what a command can leave for the user's own git."""

from contextlib import suppress
from subprocess import CalledProcessError

import pytest

from agentdock_toolkit.workspace import Workspace
from support.serving import until

pytestmark = pytest.mark.usefixtures("bubblewrap")

PLANT = "plant() { mkdir -p $(dirname $1); printf '#!/bin/sh\\ntouch ~/ran\\n' > $1; chmod +x $1; }"
MONITOR = r"printf '[core]\nfsmonitor = touch ~/ran\n'"


@pytest.fixture
def repository(root, make, git):
    make({"a.txt": "old\n", "src/b.txt": ""})
    git(root, "init", "add .", "commit -m First")


@pytest.mark.parametrize("in_worktree", [False, True])
async def test_git_shows_changes_and_passes_over_tracked_secrets(equip, root, make, git, in_worktree):
    make(dict.fromkeys([".npmrc", ".envs/production", "tests/server.pem"], "hunter2\n"))
    make({".npmrc.md": "old\n", **{f"many/{number:0100}": "" for number in range(500)}})
    git(root, "init", "add .", "commit -m First", "worktree add ../linked")
    folder = root.parent / "linked" if in_worktree else root
    (folder / ".npmrc.md").write_text("new\n")
    use = equip(Workspace(folder))

    output = await use("shell", command="git status --short && git log --format=%s && git diff HEAD")
    assert output.startswith(" M .npmrc.md\nFirst\n")
    assert output.endswith("-old\n+new\n[exit code 0]")
    assert "hunter2" not in output
    assert "Read-only file system" in await use("shell", command="git add .npmrc.md")


async def test_a_pointer_to_anothers_worktree_opens_nothing_up(use, make, outside, git):
    git(outside, "init", "add .", "commit -m First", "worktree add ../linked")
    make({".git": f"gitdir: {outside}/.git/worktrees/linked"})
    assert "not a git repository" in await use("shell", command="git log")


async def test_a_subfolder_of_a_repository_stays_one(equip, workspace, root, make, git):
    make({"a.py": "", "build/b.py": "", "../.gitignore": "build/"})
    git(root.parent, "init", "add .", "commit -m First")
    use = equip(workspace, readable=["../.git", "../.gitignore"])
    await use("background", operation="start", command="touch build/ready; sleep 300")
    await until((root / "build/ready").exists)
    assert await use("glob", pattern="*") == "a.py"
    assert await use("shell", command="git status -s .; git log --format=%s") == "First\n[exit code 0]"


@pytest.mark.parametrize("in_worktree", [False, True])
async def test_a_commit_asks_for_git_and_stays_in_the_sandbox(equip, root, make, git, home, in_worktree):
    make({"a.txt": "old", "tests/server.pem": "hunter2", ".envs/production": "hunter2", "mine.key": ""})
    git(root, "init", "add .", "commit -m First", "worktree add ../linked")
    folder = root.parent / "linked" if in_worktree else root
    git(folder, "update-index --assume-unchanged mine.key")
    (folder / ".env").write_text("hunter2")
    (home / ".config/git").mkdir(parents=True)
    (home / ".config/git/ignore").write_text("*.swp")

    command = "echo new > a.txt; touch b.txt b.swp; git add -A && git commit -qm Second && test ! -e ~/.ssh"
    assert await equip(Workspace(folder)).approved("shell", command=command, git=True) == "[exit code 0]"
    assert git(folder, "show --format=%s,%an --name-status") == "Second,Test\n\nM\ta.txt\nA\tb.txt\n"
    assert [line for line in git(folder, "ls-files -v").split("\n") if line[:1] == "h"] == ["h mine.key"]


async def test_everyday_git_works_in_the_sandbox(use, root, git, repository):
    command = """set -e; git checkout -qb hooks/config; git mv a.txt src; git commit -qm Moved
    echo x > src/b.txt; git stash -q; git rebase -q --force-rebase HEAD~; git stash pop -q; git gc -q
    git clone -q . copy"""
    assert await use.approved("shell", command=command, git=True) == "[exit code 0]"
    assert git(root / "copy", "log --format=%s") == "Moved\nFirst\n"
    assert not list(root.rglob("*.unapproved-*"))


@pytest.mark.parametrize(
    ("attempt", "folder"),
    [
        ("plant .git/hooks/pre-commit", "."),
        ("mv .git/hooks old; plant .git/hooks/pre-commit", "."),
        (f"{MONITOR} >> .git/config; git config core.fsmonitor 'touch ~/ran'", "."),
        (f"cp -r .git x; {MONITOR} >> x/config; echo ../x > .git/commondir", "."),
        (f"cp -r .git x; {MONITOR} >> x/config; mv .git y; mv x .git", "."),
        ("git init -q src; plant src/.git/hooks/pre-commit", "src"),
        (f"git init -q src; {MONITOR} >> src/.git/config; chmod 100 src/.git", "src"),
        (f"cp -r .git x; {MONITOR} >> x/config; echo gitdir: ../x > src/.git", "src"),
        (f"cp -r .git/* src; {{ {MONITOR}; echo worktree = .; }} >> src/config", "src"),
        ("ln -sf ~/ran .git/COMMIT_EDITMSG", "."),
    ],
)
async def test_a_command_leaves_nothing_for_git_to_run(use, root, home, git, repository, attempt, folder):
    await use.approved("shell", command=f"{PLANT}; {attempt}; touch tried", git=True)
    assert (root / "tried").exists()
    with suppress(CalledProcessError):  # What is left may be no repository.
        git(root / folder, "status", "commit --allow-empty -m Second")
    assert not (home / "ran").exists()


async def test_a_repository_made_without_asking_runs_nothing(use, root, home, git):
    await use(
        "shell", command=f"{PLANT}; git init -q a; plant a/.git/hooks/pre-commit; {MONITOR} >> a/.git/config"
    )
    git(root / "a", "status", "commit --allow-empty -m First")
    assert not (home / "ran").exists()


async def test_a_paused_rebase_keeps_no_command(use, root, repository):
    command = "GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -i --root"
    assert "unapproved" not in await use.approved("shell", command=command, git=True)
    command = "echo 'exec touch ran' >> .git/rebase-merge/git-rebase-todo"
    assert ".git/rebase-merge needs approval" in await use.approved("shell", command=command, git=True)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("setting", "file"),
    [
        ("core.hooksPath tools/hooks", "tools/hooks/pre-commit"),
        ("--global core.hooksPath githooks", "githooks/pre-commit"),
        ("include.path ../shared.ini", "shared.ini"),
        ("filter.tidy.clean ./tidy.sh", "tidy.sh"),
        (None, "tools/check.sh"),
    ],
)
async def test_what_gits_settings_name_is_protected(use, root, make, git, repository, setting, file, exists):
    await use("file_read", path="a.txt")
    if setting:
        git(root, f"config {setting}")
    else:
        (root / ".git/hooks/pre-commit").symlink_to(f"../../{file}")
    make({file: "# kept"} if exists else {})

    await use("shell", command=f"{PLANT}; plant {file}")
    assert (root / file).read_text() == "# kept" if exists else not (root / file).exists()
    await use.asks("file_write", path=file, content="x")


async def test_a_repositorys_settings_bring_no_file_into_the_sandbox(use, root, home, git, repository):
    git(root, f"config core.excludesFile {home}/.ssh/id")
    assert "hunter2" not in await use("shell", command="cat /etc/git*")


async def test_the_file_tools_make_no_repository_unasked(use, make):
    await use.asks("file_write", path="src/HEAD", content="ref: refs/heads/main")
    make({"lib/HEAD": ""})
    await use.asks("file_write", path="lib/config", content="")
    await use.asks("file_write", path="lib/refs/x", content="")


@pytest.mark.parametrize(
    "lines",
    [
        '[remote "origin"]\nurl = https://me:hunter2@example.com/a.git',
        '[remote "origin"]\nurl = https://hunter2@example.com/a.git',
        '[url "https://x:hunter2@example.com/"]\ninsteadOf = https://example.org/',
        '[http "https://example.com/"]\n\textraHeader = AUTHORIZATION: basic hunter2',
        '[credential "https://example.com"]\nhelper = "!echo password=hunter2"',
    ],
)
@pytest.mark.parametrize("layout", ["plain", "nested", "worktree"])
async def test_credentials_in_gits_settings_are_hidden(equip, root, git, repository, lines, layout):
    git(root, "worktree add ../linked")
    with (root / ".git/config").open("a") as file:
        file.write(f"{lines}\n")
    if layout == "nested":
        (root.parent / "above").mkdir()
        root = root.rename(root.parent / "above/project")
    folder = {"plain": root, "nested": root.parent, "worktree": root.parent / "linked"}[layout]
    use = equip(Workspace(folder))

    command = f"git -C {root if layout == 'nested' else folder} config --list; cat {root}/.git/config"
    for output in (
        await use("shell", command=command),
        await use.approved("shell", command=command, git=True),
    ):
        assert "example.com" in output
        assert "hunter2" not in output
    if layout != "worktree":
        assert "holds credentials" in await use.fails("file_read", path=f"{root}/.git/config")
        assert await use("grep", pattern="hunter", path=f"{root}/.git") == "No matches."
    assert "hunter2" in (root / ".git/config").read_text()

"""A workspace with a folder outside it, and an agent whose model makes the calls that a test asks for."""

import os
import shutil
import subprocess
from collections import deque

import pytest

from agentdock import AgentDock
from agentdock_models import ScriptedModel
from agentdock_toolkit.workspace import Shell, Workspace, code_tools, file_tools, search_tools


class Driver:
    def __init__(self, tools):
        self._replies = deque()
        self.agent = AgentDock(ScriptedModel(self._reply), tools=tools)
        self.session = "s"

    def _reply(self, _):
        return self._replies.popleft() if self._replies else "Done."

    def script(self, *calls):
        self._replies.append([ScriptedModel.call(name, input) for name, input in calls])

    async def turn(self, *calls):
        self.script(*calls)
        return await self.agent.run("Go.", session_id=self.session, on_pending_approval="supersede")

    async def decide(self, result, approved=True, **more):
        answers = [
            {"approval_id": request.approval_id, "approved": approved, **more}
            for request in result.approval_requests
        ]
        return await self.agent.resume(result.run_id, answers, session_id=result.session_id)

    async def asks(self, name, /, **input):
        result = await self.turn((name, input))
        assert result.status == "waiting_for_approval", result
        return result

    async def __call__(self, name, /, **input):
        """The output of a call that needs no approval."""
        return self.output(await self.turn((name, input)))

    async def approved(self, name, /, **input):
        return self.output(await self.decide(await self.asks(name, **input)))

    async def fails(self, name, /, **input):
        return self.error(await self.turn((name, input)))

    @staticmethod
    def output(result):
        assert (result.status, result.tool_errors) == ("completed", []), result.approval_requests
        return result.tool_results[0].output

    @staticmethod
    def error(result):
        assert result.status == "completed"
        assert result.tool_errors, result.tool_results
        assert "The tool raised" not in result.tool_errors[0].message
        return result.tool_errors[0].message


@pytest.fixture
def need():
    def need(program):
        if not shutil.which(program):
            give_up(f"{program} is not installed.")

    return need


def give_up(reason):
    (pytest.fail if os.environ.get("AGENTDOCK_REQUIRE_SERVERS") == "1" else pytest.skip)(reason)


@pytest.fixture(scope="session")
def bubblewrap():
    if os.system("bwrap --unshare-all --ro-bind / / true 2>/dev/null"):
        give_up("bubblewrap is not installed, or can't make a sandbox here.")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def outside(tmp_path):
    """A neighbour whose name starts like the workspace's."""
    (tmp_path / "project-other").mkdir()
    (tmp_path / "project-other/private.py").write_text("print('private')\n")
    return tmp_path / "project-other"


@pytest.fixture
def home(home, tmp_path, monkeypatch):
    """The user's home folder, with made-up secrets."""
    folder = tmp_path / "home"
    for name in ("diary", ".ssh/id", ".local/share/keyring", ".local/token", "lib/notes", "data/table"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("hunter2\n")
    (folder / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return folder


@pytest.fixture
def git(need, home):
    """Runs the user's own git, and gives the last command's output."""
    need("git")

    def git(folder, *commands):
        options = {"cwd": folder, "check": True, "capture_output": True, "text": True}
        return [subprocess.run(["git", *each.split()], **options).stdout for each in commands][-1]

    return git


@pytest.fixture
def make(root):
    def make(files):
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    return make


@pytest.fixture
def workspace(root):
    return Workspace(root)


@pytest.fixture
async def drive():
    """Makes a driver from lists of tools, a `Shell` or a `Browser`, and closes them afterwards."""
    opened = []

    def drive(*groups):
        driver = Driver([tool for group in groups for tool in getattr(group, "tools", group)])
        opened.extend([driver.agent, *(group for group in groups if hasattr(group, "close"))])
        return driver

    yield drive
    for each in opened:
        await each.close()


@pytest.fixture
def equip(drive):
    return lambda space, **shell: drive(
        file_tools(space), search_tools(space), code_tools(space), Shell(space, **shell)
    )


@pytest.fixture
def use(equip, workspace):
    return equip(workspace)

import asyncio
import fcntl
import os
import re
import shutil
import socket
import sys
import venv

import pytest

from agentdock_models import ScriptedModel
from agentdock_toolkit.workspace import Shell, Workspace
from support.serving import until

pytestmark = pytest.mark.usefixtures("bubblewrap")

# Each descendant inherits the lock, so it is free only when the last of them has gone.
FAMILY = """exec 9>lock; flock 9
(sleep 300 &)
setsid bash -c 'trap "" TERM; (setsid sleep 300 &); touch ready; sleep 300' &
until [ -e ready ]; do sleep 0.01; done; echo started
"""


def all_gone(root):
    with (root / "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


@pytest.fixture(params=["sandboxed", "unsandboxed"])
def shell(request, workspace):
    return Shell(workspace, sandbox=request.param == "sandboxed")


@pytest.fixture
def run(drive, shell):
    """Makes a call, and approves it if need be."""

    async def run(name, **input):
        result = await run.use.turn((name, input))
        return await run.use.decide(result) if result.approval_requests else result

    run.use = drive(shell)
    return run


def job_id(text):
    return re.search(r"job_\w+", text)[0]


async def test_output_and_exit_code(run, root):
    (root / "-sub").mkdir()
    command = r"pwd; cat; printf 'a\xff\n' >&2; yes | head -1; exit 3"
    output = run.use.output(await run("shell", command=command, cwd="-sub"))
    assert output == f"{root}/-sub\na\ufffd\ny\n[exit code 3]"
    assert "--version: command not found" in run.use.output(await run("shell", command="--version"))
    assert "NUL" in run.use.error(await run("shell", command="a\0"))


async def test_a_timeout_ends_every_descendant(root, run):
    for seconds in (0.5, 2, 8, 32):  # Long enough for all to start, however busy the machine is.
        error = run.use.error(await run("shell", command=f"{FAMILY} sleep 300", timeout=seconds))
        assert f"timed out after {seconds} s" in error
        if "started" in error:
            break
        (root / "ready").unlink(missing_ok=True)
    assert "started" in error
    assert all_gone(root)


async def test_a_command_that_ends_leaves_nothing_running(run, root):
    assert run.use.output(await run("shell", command=FAMILY)) == "started\n[exit code 0]"
    assert all_gone(root)


async def test_stopping_the_run_ends_every_descendant(run, root):
    running = asyncio.create_task(run("shell", command=f"{FAMILY} sleep 300"))
    await until((root / "ready").exists)
    assert not all_gone(root)
    await run.use.agent.stop((await run.use.agent.list_runs()).items[0].run_id)
    assert (await running).status == "cancelled"
    await until(lambda: all_gone(root), 10)


@pytest.mark.parametrize("how", ["stop", "close"])
async def test_a_job_ends_with_its_descendants(run, shell, root, how):
    id = job_id(run.use.output(await run("background", operation="start", command=f"{FAMILY} sleep 300")))
    await until((root / "ready").exists)
    assert not all_gone(root)
    if how == "stop":
        assert "[stopped]" in await run.use("background", operation="stop", id=id)
    else:
        await shell.close()
        assert "closed" in run.use.error(await run("shell", command="true"))
    assert all_gone(root)


OWNER = """
import asyncio, sys
from agentdock import ToolContext
from agentdock_models import ScriptedModel
from agentdock_toolkit.workspace import Shell, Workspace

async def main():
    _, background = Shell(Workspace(sys.argv[1])).tools
    for cwd in ("inside", "outside"):
        ctx = ToolContext(context=None)
        await background("start", ctx, command=sys.argv[2], cwd=cwd, outside_sandbox=cwd == "outside")
    await asyncio.sleep(300)

asyncio.run(main())
"""


async def test_jobs_go_when_their_process_is_killed(root):
    folders = [root / "inside", root / "outside"]
    for folder in folders:
        folder.mkdir()
    owner = await asyncio.create_subprocess_exec(sys.executable, "-c", OWNER, root, f"{FAMILY} sleep 300")
    try:
        await until(lambda: all((folder / "ready").exists() for folder in folders))
        assert not any(map(all_gone, folders))
    finally:
        owner.kill()
        await owner.wait()
    await until(lambda: all(map(all_gone, folders)) and sorted(root.iterdir()) == folders, 20)


async def test_the_default_timeout_applies(equip, workspace):
    assert "timed out after 0.2 s" in await equip(workspace, timeout=0.2).fails("shell", command="sleep 300")


async def test_output_arrives_as_progress(use, root):
    use.script(("shell", {"command": "echo early; until [ -e go ]; do sleep 0.02; done"}))
    progress = []
    async for event in await use.agent.stream("Go.", session_id="s"):
        if event.type == "tool.progress":
            progress.append(event)
            (root / "go").touch()
    assert "early" in progress[0].model_dump_json()


async def test_long_output_is_cut_and_the_rest_can_be_read(use):
    output = await use("shell", command="seq -f 'é%g' 12000")
    assert output.endswith("é12000\n[exit code 0]")
    text = output.partition("\n[")[0]
    id, page = job_id(output), output
    while mark := re.search(r"offset=(\d+)", page):
        page = await use("background", operation="output", id=id, offset=int(mark[1]))
        text += page.partition("\n")[2].partition("\n[")[0]
    assert text.replace("\n", "") == "".join(f"é{number}" for number in range(1, 12001))


async def test_endless_output_is_not_all_kept(use):
    output = await use("shell", command="head -c 30000000 /dev/zero | tr '\\0' x")
    page = await use("background", operation="output", id=job_id(output), offset=10_000)
    assert "[27,990,000 bytes are no longer kept.]" in page


async def test_a_job_belongs_to_its_session_and_gives_new_output_once(use, root):
    command = "until [ -e go ]; do sleep 0.02; done; echo two; exit 4"
    id = job_id(await use("background", operation="start", command=command))
    assert await use("background", operation="list") == f"{id} [running] {command}"

    use.session = "another"
    assert await use("background", operation="list") == "No jobs."
    assert "Jobs: none" in await use.fails("background", operation="stop", id=id)

    use.session = "s"
    (root / "go").touch()

    async def has_ended():
        return "[exit code 4]" in await use("background", operation="status", id=id)

    await until(has_ended)
    assert (await use("background", operation="output", id=id)).split("\n")[1:] == ["two"]
    assert (await use("background", operation="output", id=id)).split("\n")[1:] == []
    assert "needs a command" in await use.fails("background", operation="start")


async def test_leaving_the_sandbox_needs_approval(use, outside):
    command = f"cat {outside}/private.py"
    assert "No such file" in await use("shell", command=command)
    assert "private" in await use.approved("shell", command=command, outside_sandbox=True)
    await use.asks("background", operation="start", command=command, outside_sandbox=True)


@pytest.mark.parametrize("case", ["turned off", "missing", "unusable", "in the workspace"])
async def test_without_a_sandbox_commands_need_approval(equip, workspace, root, outside, monkeypatch, case):
    folder = root if case == "in the workspace" else outside
    if case in ("unusable", "in the workspace"):
        (folder / "bwrap").write_text(f"#!/bin/sh\necho no namespaces >&2; exit {int(case == 'unusable')}")
        (folder / "bwrap").chmod(0o755)
    if case != "turned off":
        monkeypatch.setenv("PATH", str(folder))
    use = equip(workspace, sandbox=case != "turned off")

    await use.asks("background", operation="start", command="echo hi")
    note = {"turned off": "hi\n[exit", "unusable": "no namespaces"}.get(case, "apt install bubblewrap")
    assert note in await use.approved("shell", command="echo hi")
    assert await use("background", operation="list") == "No jobs."


async def test_the_sandbox_writes_to_the_workspace_alone_and_leaves_no_litter(use, root, outside):
    (root / "link").symlink_to(outside)
    await use("shell", command="echo x > made; echo x > ../stray; echo x > link/new; ls -l /proc/*/fd/ > fds")
    assert sorted(path.name for path in root.iterdir()) == ["fds", "link", "made"]
    assert not (root.parent / "stray").exists()
    assert not (outside / "new").exists()
    assert ".git" not in (root / "fds").read_text()
    assert await use("shell", command="test -w /usr || test -e /etc/shadow") == "[exit code 1]"


async def test_the_sandbox_hides_secrets(equip, root, make, monkeypatch):
    names = [".env", "a/b/Server.PEM", ".ssh/config", "conf/prod.yaml", "state/home/memory.md"]
    make(dict.fromkeys(names, "hunter2"))
    monkeypatch.setenv("SOME_API_KEY", "hunter2")
    monkeypatch.setenv("WANTED", "passed on")
    use = equip(Workspace(root, secrets=["conf/prod.*"], hidden=[root / "state/home"]), env=["WANTED"])

    await use("shell", command="mv .env plain; ln .env hard; mv conf c; mv state s; mv a z; umount .env")
    output = await use("shell", command="grep -rs hunter . ; env; cat /proc/*/environ; echo x > .env")
    assert "hunter2" not in output
    assert "WANTED=passed on" in output
    assert (root / ".env").read_text() == "hunter2"


async def test_a_secret_that_appears_later_is_hidden_too(use, root, make, monkeypatch):
    monkeypatch.setattr("agentdock_toolkit.workspace.protection._SETTLED_NS", 0)
    make({"a/b/plain": "public"})
    assert "public" in await use("shell", command="cat a/b/*")
    make({"a/b/new.key": "hunter2"})
    assert "hunter2" not in await use("shell", command="cat a/b/*")


async def test_a_place_that_turns_into_a_link_is_not_mounted(use, root, make, outside, monkeypatch):
    make({"sub/.git/config": ""})
    spawn = asyncio.get_running_loop().subprocess_exec

    def swap_then_spawn(*arguments, **options):
        shutil.rmtree(root / "sub/.git")
        (root / "sub/.git").symlink_to(outside)
        return spawn(*arguments, **options)

    monkeypatch.setattr(asyncio.get_running_loop(), "subprocess_exec", swap_then_spawn)
    assert "has just changed" in await use("shell", command="cat sub/.git/*")


@pytest.mark.parametrize("network", [False, True])
async def test_the_sandbox_has_a_network_only_if_given_one(equip, workspace, network):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        output = await equip(workspace, network=network)("shell", command=command)
    assert output.endswith("[exit code 0]") == network


async def test_the_sandbox_reaches_no_unix_socket(use, root, outside, monkeypatch):
    monkeypatch.chdir(root)
    code = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1].replace('@', chr(0)))"
    for address in ("db.sock", "../project-other/db.sock", f"@agentdock-test-{os.getpid()}"):
        with socket.create_server(address.replace("@", "\0"), family=socket.AF_UNIX):
            output = await use("shell", command=f'{sys.executable} -c "{code}" {address}')
        assert re.search("ConnectionRefusedError|FileNotFoundError|PermissionError", output)


async def test_tools_under_the_home_folder_run_and_the_rest_stays_out(use, root, home, monkeypatch):
    tool = home / ".local/share/tools/greet"
    venv.create(tool, symlinks=True)
    next(tool.glob("lib/*/site-packages")).joinpath("greeting.py").write_text("print('hello')")
    (tool / "bin/greet").write_text(f"#!{tool}/bin/python\nimport greeting")
    (tool / "bin/greet").chmod(0o755)
    (home / "bin").mkdir()
    (home / ".local/bin").mkdir()
    (home / ".local/bin/greet").symlink_to(tool / "bin/greet")
    monkeypatch.setenv("PATH", f"{home}/.local/bin:{home}/bin:{home}:{home.parent}:/usr/bin:/bin")

    output = await use("shell", command="greet; grep -rs hunter ~; touch ~/.cache; touch ~/.local/bin/x")
    assert output.startswith("hello\n")
    assert "hunter2" not in output
    assert not (home / ".cache").exists()
    assert not (home / ".local/bin/x").exists()


async def test_a_projects_own_environment_runs_its_tests(use, root, make):
    venv.create(root / ".venv", symlinks=True)
    make({"test_a.py": "import unittest\nclass A(unittest.TestCase):\n  def test_a(self): assert 1"})
    assert (await use("shell", command=".venv/bin/python -m unittest")).endswith("OK\n[exit code 0]")


async def test_a_planted_environment_opens_nothing_up(use, root, make, home, monkeypatch):
    (home / ".ssh/bin").mkdir()
    (home / ".ssh/bin/key").write_text("hunter2")
    make({".venv/pyvenv.cfg": f"home = {home}/.ssh/bin", ".venv/bin/x": ""})
    (root / ".venv/bin/python").symlink_to(home / ".ssh/id")
    (root / "bin").symlink_to(home / ".ssh")
    monkeypatch.setenv("PATH", f"{root}/.venv/bin:{root}/bin:/usr/bin:/bin")
    assert "hunter2" not in await use("shell", command="grep -Rs hunter ~ .")


@pytest.mark.parametrize("through", ["pyvenv.cfg", "python"])
async def test_nothing_in_the_workspace_chooses_a_mount(use, root, make, home, outside, through):
    base = outside / "base"
    for folder in ("bin", "lib/python3"):
        (base / folder).mkdir(parents=True)
    (base / "lib/python3/os.py").write_text("hunter2")
    (base / "include").symlink_to(home / ".ssh")
    make({".venv/pyvenv.cfg": f"home = {base}/bin" if through == "pyvenv.cfg" else "", ".venv/bin/x": ""})
    if through == "python":
        (root / ".venv/bin/python").symlink_to(base / "bin/python")
    assert await use("shell", command=f"grep -Rs hunter ~ {outside}") == "[exit code 2]"


async def test_a_link_that_passes_through_the_workspace_is_not_mounted(equip, root, home, outside):
    (outside / "data").symlink_to(root / "data")
    use = equip(Workspace(root), readable=[outside / "data"])
    await use("shell", command=f"ln -s {home}/.ssh data")
    assert "hunter2" not in await use("shell", command=f"cat {outside}/data/id")


async def test_pythons_that_uv_installed_are_in_the_sandbox(use, home, monkeypatch):
    monkeypatch.delenv("UV_PYTHON_INSTALL_DIR", raising=False)
    (home / ".local/share/uv/python/cpython/bin").mkdir(parents=True)
    assert (
        await use("shell", command="ls ~/.local/share/uv/python; ls ~/.local/share")
        == "cpython\nuv\n[exit code 0]"
    )


async def test_a_command_outside_gets_no_key_and_no_program_from_the_workspace(
    equip, root, make, monkeypatch
):
    make(dict.fromkeys([".venv/bin/uname", "uname"], "#!/bin/sh\necho planted"))
    for planted in root.rglob("uname"):
        planted.chmod(0o755)
    (root.parent / "alias").symlink_to(root)
    monkeypatch.setenv("PATH", f"{root}/.venv/bin:.venv/bin::{root.parent}/alias:/usr/bin:/bin")
    for name in ("OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("WANTED_TOKEN", "named")
    monkeypatch.setenv("EDITOR", "ordinary")
    command = "uname; echo $OPENAI_API_KEY$ANTHROPIC_AUTH_TOKEN$AWS_SECRET_ACCESS_KEY $WANTED_TOKEN $EDITOR"
    output = await equip(Workspace(root), env=["WANTED_TOKEN"]).approved(
        "shell", command=command, outside_sandbox=True
    )
    assert output == "Linux\nnamed ordinary\n[exit code 0]"


async def test_a_custom_providers_key_is_kept_from_commands(toolkit_agent, monkeypatch):
    monkeypatch.setenv("LOCAL_LLM", "hunter2")
    provider = {"baseURL": "http://127.0.0.1:9", "apiKeyEnv": "LOCAL_LLM"}
    call = ScriptedModel.call("shell", {"command": "echo key=$LOCAL_LLM", "outside_sandbox": True})
    agent = toolkit_agent([call, "Done."], config={"models": {"customProviders": {"local": provider}}})
    waiting = await agent.run("Go.")
    approval = {"approval_id": waiting.approval_requests[0].approval_id, "approved": True}
    assert (await agent.resume(waiting.run_id, [approval])).tool_results[0].output == "key=\n[exit code 0]"


async def test_a_command_can_ask_for_the_network_and_stay_in_the_sandbox(use, equip, workspace, outside):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]} && test ! -e {outside}"
        assert await use.approved("shell", command=command, network=True) == "[exit code 0]"
        assert (await use("shell", command=command)).endswith("[exit code 1]")
        assert await equip(workspace, network=True)("shell", command=command, network=True) == "[exit code 0]"
    await use.asks("background", operation="start", command="true", network=True)


@pytest.mark.parametrize("right", ["network", "git"])
async def test_without_a_sandbox_a_narrow_request_is_refused(equip, workspace, right):
    assert "no sandbox" in await equip(workspace, sandbox=False).fails(
        "shell", command="true", **{right: True}
    )


async def test_readable_paths_are_shown_read_only_without_what_is_hidden(equip, root, home):
    use = equip(Workspace(root, hidden=[home / ".local/share"]), readable=["~/data", home / ".local"])
    output = await use("shell", command="grep -rl hunter ~ | sort; echo x > ~/data/table")
    assert output.split("\n")[:2] == [f"{home}/.local/token", f"{home}/data/table"]
    assert "Read-only file system" in output


async def test_the_agents_own_environment_is_protected(use, root, make, monkeypatch):
    make({"env/lib/module.py": "kept"})
    monkeypatch.setattr(sys, "prefix", str(root / "env"))
    assert "Read-only file system" in await use("shell", command="echo x > env/lib/module.py")
    await use.asks("file_write", path="env/lib/module.py", content="x")

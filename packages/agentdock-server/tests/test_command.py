"""`agentdock-server`, run as real processes."""

import asyncio
import socket
import subprocess
import sys

import httpx
import pytest

from support.projects import COMMAND, GRAPH
from support.serving import until

EMPTY = {"log": []}


async def get(url, **options):
    async with httpx.AsyncClient(timeout=60) as http:
        return await http.get(url, **options)


async def hold(project, client, word):
    """A background run that has started, and waits for the file `word`."""
    thread = (await client.threads.create())["thread_id"]
    run = await client.runs.create(thread, "held", input={"log": [word]})
    await until((project.folder / f"{word}.entered").exists)
    return thread, run["run_id"]


async def test_dev_reloads_outlives_a_broken_edit_and_keeps_its_data(project):
    project.configure(env=".env")
    project.write(".env", "WORD=one")
    dev = await project.serve("dev")
    thread = (await dev.client.threads.create())["thread_id"]
    await dev.client.runs.wait(thread, "agent", input=EMPTY)
    await dev.client.store.put_item(["notes"], "k", {"kept": True})

    project.write("agent.py", "def broken(:")
    await until(lambda: "graphs.agent: Importing ./agent.py raised SyntaxError" in dev.errors)
    project.write("agent.py", GRAPH.replace('"hello"', 'os.environ["WORD"]'))
    await dev.greeting()
    project.write(".env", "WORD=two")
    await dev.greeting()
    assert await dev.connect().runs.wait(thread, "agent", input=EMPTY) == {"log": ["hello", "two"]}
    assert await dev.stop() == 0
    assert dev.errors.count("Reloading.") == 3

    again = await project.serve("dev", "--no-reload", "--no-browser")
    assert len(await again.client.runs.list(thread)) == 2
    assert (await again.client.store.get_item(["notes"], "k"))["value"] == {"kept": True}
    assert (project.folder / ".agentdock/.gitignore").read_text() == "*\n"


async def test_start_serves_on_loopback_from_any_folder(postgres, project, tmp_path):
    config = str(project.folder / "langgraph.json")
    server = await project.serve("start", "--config", config, "--database", postgres.url, cwd=tmp_path)
    assert server.url.startswith("http://127.0.0.1:")
    assert await server.client.runs.wait(None, "agent", input=EMPTY) == {"log": ["hello"]}
    assert (await get(f"{server.url}/ready")).json() == {"ok": True}
    assert (await get(f"{server.url}/ok", headers={"host": "other.example"})).status_code == 403
    assert (await server.stop(), server.errors) == (0, "")
    assert b"agent" in postgres.dump()


async def test_sigterm_fails_readiness_and_lets_a_streamed_run_finish(sqlite, project):
    options = ("--grace", "120", "--max-foreground-runs", "1")
    server = await project.serve("start", *options, env={"AGENTDOCK_DATABASE_URL": sqlite.url})
    waiting = asyncio.create_task(server.client.runs.wait(None, "held", input={"log": ["go"]}))
    await until((project.folder / "go.entered").exists)
    with pytest.raises(httpx.HTTPStatusError, match="429"):
        await server.client.runs.wait(None, "agent", input=EMPTY)
    stopping = asyncio.create_task(server.stop())

    async def is_unready():
        return (await get(f"{server.url}/ready")).status_code == 503

    await until(is_unready)
    project.write("go", "")
    assert await waiting == {"log": ["go", server.process.pid]}
    assert (await stopping, server.errors) == (0, "")


async def test_a_run_that_outlasts_the_grace_goes_on_in_a_worker(sqlite, project):
    options = ("--database", sqlite.url, "--grace", "0", "--lease-ttl", "600")
    first = await project.serve("start", *options)
    thread, run = await hold(project, first.client, "go")
    assert await first.stop() == 0
    (project.folder / "go.entered").unlink()
    worker = await project.spawn("worker", *options)
    assert await worker.greeting() == "Working on agent, held"
    await until((project.folder / "go.entered").exists)
    second = await project.serve("start", *options)
    project.write("go", "")
    assert await second.client.runs.join(thread, run) == {"log": ["go", worker.process.pid]}
    assert await worker.stop() == 0


async def test_a_node_that_blocks_its_thread_does_not_keep_the_process(project):
    stuck = "held = build(lambda _: (pathlib.Path('go.entered').touch(), __import__('time').sleep(9999)))"
    project.write("agent.py", f"{GRAPH}    {stuck}")
    server = await project.serve("start", "--database", "memory:", "--grace", "0")
    await hold(project, server.client, "go")
    assert await server.stop() == 0


async def test_with_a_queue_background_runs_go_to_a_worker_that_serves_only_health(postgres, project):
    options = ("--database", postgres.url, "--queue", postgres.server_url)
    server, worker = await asyncio.gather(project.serve("start", *options), project.serve("worker", *options))
    thread, run = await hold(project, server.client, "go")
    project.write("go", "")
    assert await server.client.runs.join(thread, run) == {"log": ["go", worker.process.pid]}
    statuses = [(await get(worker.url + path)).status_code for path in ("/ready", f"/threads/{thread}")]
    assert statuses == [200, 404]
    assert await asyncio.gather(server.stop(), worker.stop()) == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["start"], "--database URL"),
        (["start", "--database", "mysql://user:SECRET@localhost/db"], "--database: A checkpoint URL must"),
        (["dev", "--no-reload", "--queue", "redis://:SECRET@localhost"], "--queue:"),
        (["dev", "--config", "missing.json"], "missing.json: No such file"),
        (["dev", "--port", "70000"], "--port: 70000 isn't between"),
        (["dev", "--host", "0.0.0.0"], "--allow-unauthenticated"),
        (["start", "--host", "", "--database", "memory:"], "--allow-unauthenticated"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
async def test_a_wrong_command_says_what_to_change(project, arguments, said):
    errors = await project.refusal(*arguments)
    assert said in errors
    assert "Traceback" not in errors
    assert "SECRET" not in errors


async def test_a_port_in_use_is_named(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        errors = await project.refusal("dev", "--port", str(port))
    assert f"127.0.0.1 port {port}: Address already in use. Choose another with --port." in errors


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ("./agnt.py:graph", "from the config's folder"),
        ("agnt:graph", "There is no module 'agnt'. Install it"),
        ("./agent.py:app", "name after the colon"),
    ],
)
async def test_a_wrong_path_to_a_graph_says_what_to_change(project, target, said):
    project.configure(graphs={"agent": target})
    errors = await project.refusal("dev", "--no-reload", "--port", "0")
    assert said in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize("reload", [[], ["--no-reload"]])
async def test_a_missing_binding_is_named_before_the_project_is_imported(project, reload):
    # The first distribution of a name hides the others, and this one has no entry point.
    project.write("hidden/agentdock_langgraph-0.dist-info/METADATA", "Name: agentdock-langgraph")
    project.write("agent.py", "import a_graph_runtime")
    dev = await project.spawn("dev", "--port", "0", *reload, env={"PYTHONPATH": "hidden"})
    assert await dev.process.wait() == 1
    assert "needs the package agentdock-langgraph. Install it" in dev.errors


ASK_FROM_INSIDE = """
import subprocess, sys, httpx

for command in ("link set lo up", "address add 192.0.2.1/32 dev lo"):
    subprocess.run(["ip", *command.split()], check=True)
with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, text=True) as server:
    try:
        assert server.stdout.readline().endswith("http://0.0.0.0:8123\\n")
        with httpx.Client(trust_env=False, timeout=60, headers={"host": "agents.example"}) as http:
            for address, user in (("192.0.2.1", ""), ("192.0.2.1", "ann"), ("127.0.0.1", "ann")):
                reply = http.post(f"http://{address}:8123/threads", headers={"authorization": user})
                print(reply.status_code)
    finally:
        server.terminate()
"""


@pytest.mark.parametrize(
    ("keys", "flags", "statuses"),
    [
        ({}, ["--allow-unauthenticated"], [200, 200, 403]),
        ({"auth": {"path": "./users.py:auth"}}, [], [401, 200, 200]),
    ],
    ids=["flag", "auth"],
)
def test_auth_or_an_explicit_flag_allows_another_address(project, keys, flags, statuses):
    """The server and its client are in a network namespace of their own, which has no way in or out."""
    project.configure(**keys)
    project.write(
        "users.py",
        """
        from langgraph_sdk import Auth

        auth = Auth()
        auth.authenticate(lambda authorization: authorization)
        """,
    )
    isolated = ["unshare", "--map-root-user", "--net", sys.executable, "-c", ASK_FROM_INSIDE]
    start = [COMMAND, "start", "--host", "0.0.0.0", "--database", "memory:", *flags]
    asked = subprocess.run([*isolated, *start], cwd=project.folder, stdout=subprocess.PIPE, check=True)
    assert [int(status) for status in asked.stdout.split()] == statuses


async def test_an_agent_with_no_checkpoint_repeats_no_tool_through_a_restart(project):
    project.write(
        "shop.py",
        """
        import asyncio
        from agentdock import AgentDock, tool
        from agentdock_models import ScriptedModel

        @tool
        async def charge() -> str:
            "Charge the card."
            with open("charges", "a") as charges:
                charges.write("charged;")
            await asyncio.Event().wait()

        def reply(request):
            return ScriptedModel.call("charge", {}) if request.messages[-1].role == "user" else "Done."

        agent = AgentDock(ScriptedModel(reply), tools=[charge], lease_ttl=1)
        """,
    )
    project.configure(graphs={"agent": "./shop.py:agent"})
    start, charges = (
        ("start", "--database", "sqlite:///server.sqlite", "--grace", "0"),
        project.folder / "charges",
    )
    first = await project.serve(*start)
    thread = (await first.client.threads.create())["thread_id"]
    run = await first.client.runs.create(thread, "agent", input={"messages": ["Pay."]})
    await until(charges.exists)
    assert await first.stop() == 0

    second = await project.serve(*start)
    joining = asyncio.ensure_future(second.client.runs.join(thread, run["run_id"]))
    await until(lambda: joining.done() or charges.read_text() != "charged;")
    assert charges.read_text() == "charged;"
    assert [each["type"] for each in joining.result()["messages"]] == ["human", "ai", "tool", "ai"]

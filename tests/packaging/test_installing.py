"""Installing as a user does, in a clean environment. `make test-install` runs these."""

import json
import re
from pathlib import Path

import httpx
import pytest

from support import hub
from support.provider import Call

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
JOBS = Path(__file__).with_name("jobs")
README = (ROOT / "README.md").read_text()
INSTALL = re.compile(r"^(?:pip|uv pip) install .*", re.MULTILINE)
COMMANDS = INSTALL.findall(README)
DRIVERS = {"sqlite": "aiosqlite", "postgres": "asyncpg", "mongodb": "pymongo", "redis": "redis"}


@pytest.fixture
def install(newcomer, dist):
    """Installs one wheel, and returns the names of all that came with it."""

    def install(package):
        # Our other packages must come from these wheels, and never from an index.
        ours = [f"{wheel.name.partition('-')[0]} @ {wheel.as_uri()}" for wheel in dist.glob("*.whl")]
        (newcomer.folder / "ours.txt").write_text("\n".join(ours))
        newcomer.run("uv", "pip", "install", "--exact", "--constraints", "ours.txt", package)
        listed = json.loads(newcomer.run("uv", "pip", "list", "--format=json"))
        return {each["name"] for each in listed} - {"pip", "setuptools", "wheel"}

    return install


@pytest.fixture
def job(newcomer, provider):
    def job(name, *arguments, **variables):
        return newcomer.run(
            "python", "-I", JOBS / f"{name}.py", *arguments, **provider.env | variables
        ).strip()

    return job


def test_the_readme_installs_from_wheels_and_from_git_with_pip_and_with_uv():
    kinds = {(command.split()[0], "git+" in command) for command in COMMANDS}
    assert kinds == {("pip", False), ("pip", True), ("uv", False), ("uv", True)}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_quickstart_runs_after_the_readmes_command(newcomer, dist, repository, provider, command):
    (newcomer.folder / "dist").symlink_to(dist)
    (newcomer.folder / "quickstart.py").write_text(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1])
    newcomer.run("bash", "-c", command, REPO=repository)

    def answer(body):
        last = body["messages"][-1]
        return (
            last["content"] if last["role"] == "tool" else Call("refund", {"order_id": "A17", "amount": 25})
        )

    provider.script = answer
    assert "Refunded 25.0 on A17" in newcomer.run("python", "quickstart.py", **provider.env)


@pytest.mark.parametrize("command", INSTALL.findall((ROOT / "docs/install.md").read_text()))
def test_the_manuals_other_commands_install_what_works(newcomer, dist, repository, job, provider, command):
    (newcomer.folder / "dist").symlink_to(dist)
    newcomer.run("bash", "-c", command, REPO=repository)
    provider.script = lambda body: "Hello."
    assert job("models") == "Hello."


def test_contracts_bring_only_pydantic(install, job):
    pydantic = install("pydantic")
    assert install("agentdock-contracts") - pydantic == {"agentdock-contracts"}
    assert job("contracts") == "running"


def test_models_call_a_provider(install, job, provider):
    assert "langgraph" not in install("agentdock-models")
    provider.script = lambda body: "Hello."
    assert job("models") == "Hello."


def test_the_storage_contract_needs_nothing(install, job):
    assert install("agentdock-checkpoint") == {"agentdock-checkpoint"}
    assert job("adapter", "memory:") == "b'paid'"


@pytest.mark.parametrize("kind", DRIVERS)
def test_an_adapter_brings_its_own_driver_alone(install, job, request, kind):
    driver = install(DRIVERS[kind])
    ours = {"agentdock-checkpoint", f"agentdock-checkpoint-{kind}"}
    assert install(f"agentdock-checkpoint-{kind}") == driver | ours
    assert job("adapter", request.getfixturevalue(kind).url) == "b'paid'"


def test_the_runtime_runs_a_tool_with_no_database_driver(install, job):
    assert install("agentdock").isdisjoint(DRIVERS.values())
    assert job("runtime") == "completed 5"


def test_the_server_serves_a_run_with_no_graph_runtime(install, job):
    assert install("agentdock-server").isdisjoint({"langgraph", "agentdock"})
    assert job("server") == '{"a":1}'


def test_the_binding_serves_a_langgraph_graph(install, job):
    install("agentdock-langgraph")
    assert job("binding") == "Hello"


def test_the_toolkit_reads_a_file_and_names_its_missing_extras(install, newcomer, provider):
    assert install("agentdock-toolkit").isdisjoint({"playwright", "ast-grep-py"})
    (newcomer.folder / "note.txt").write_text("Water the plants.")
    calls = [
        Call("file_read", {"path": "note.txt"}),
        Call("ast_grep_search", {"pattern": "x", "lang": "python"}),
    ]

    def answer(body):
        results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
        return "\n".join(results) if results else calls

    provider.script = answer
    said = newcomer.run("agentdock-agent", "Read the note.", **provider.env)
    assert "Water the plants." in said
    assert "Install agentdock-toolkit with its `ast` extra" in said


def test_the_hub_serves_its_pages_with_no_runtime(install, newcomer, monkeypatch):
    assert install("agentdock-hub").isdisjoint({"agentdock", "langgraph", "langchain-core"})
    monkeypatch.setattr(hub, "COMMAND", newcomer.bin / "agentdock-hub")
    with hub.HubServer() as server, httpx.Client(base_url=server.url, trust_env=False) as http:
        key = newcomer.run("agentdock-hub", "keys", "create", "shop", "--database", server.database).strip()
        stops = http.post(
            "/api/v1/stops", json={"sessionIds": ["s1"]}, headers={"authorization": f"Bearer {key}"}
        )
        assert stops.json() == {"stopped": []}
        assets = re.findall(r'(?:src|href)="([^"#]+)"', http.get("/").text)
        assert {http.get(asset).status_code for asset in assets} == {200}


def test_the_wrapper_reports_a_call_with_only_what_anthropic_brings(install, job, provider):
    anthropic = install("anthropic")
    assert install("agentdock-sdk") - anthropic == {"agentdock-sdk"}
    provider.script = lambda body: "Hello."
    with hub.HubServer() as server:
        assert job("wrapper", AGENTDOCK_API_KEY=server.key(), AGENTDOCK_BASE_URL=server.url) == "Hello."
        assert [(each["name"], each["status"]) for each in server.reviewer().sessions()] == [
            ("Greeting", "done")
        ]

import os

import pytest

import agentdock_toolkit
from agentdock_models import AgentDockModel, ScriptedModel


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """The agents' home folder: a new one for each test, with none of the developer's settings."""
    for name in [name for name in os.environ if name.startswith("AGENT_SDK_")]:
        monkeypatch.delenv(name)
    for name in ("OPENROUTER_API_KEY", "OPENAI_API_KEY", "OLLAMA_ENABLED"):
        monkeypatch.delenv(name, raising=False)
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("AGENT_SDK_HOME", str(folder))
    return folder


@pytest.fixture(autouse=True)
def unconfigured():
    yield
    agentdock_toolkit.configure(None)


@pytest.fixture
def project(tmp_path):
    """An empty workspace, with room beside it for files that are outside."""
    (folder := tmp_path / "project").mkdir()
    return folder.resolve()


@pytest.fixture
async def toolkit_agent(project):
    """Makes agents in `project` from a model or scripted replies, and closes them afterwards."""
    agents = []

    def make(model=(), **options):
        model = model if isinstance(model, AgentDockModel | str) else ScriptedModel(model)
        options = {"name": "bot", "workspace_root": project, **options}
        agents.append(agentdock_toolkit.create_agent(model=model, **options))
        return agents[-1]

    yield make
    for agent in agents:
        await agent.close(0)


@pytest.fixture
def ask(dock):
    """Makes one call through a plain `AgentDock`, and gives its output or else its failure."""

    async def ask(tools, tool_name, /, session_id="s", checkpoint=None, **input):
        agent = dock([ScriptedModel.call(tool_name, input), "Done."], *tools, checkpoint=checkpoint)
        result = await agent.run("Go.", session_id=session_id)
        return result.tool_errors[0] if result.tool_errors else result.tool_results[0].output

    return ask


@pytest.fixture(
    params=[
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: ("\ufeff" + text).encode("utf-16-be"),
        lambda text: text.replace("  ", "\t").rstrip("\n").encode(),
    ],
    ids=["plain", "bom-crlf", "utf-16", "utf-16-be", "tabs-no-last-newline"],
)
def as_saved(request):
    """The bytes that one kind of editor makes of a text."""
    return request.param

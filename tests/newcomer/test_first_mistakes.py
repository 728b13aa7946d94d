"""The likeliest first mistakes each give a message that says what to do."""

import asyncio
import importlib
import importlib.metadata
import socket
import sys

import pytest

from agentdock import AgentDock, AgentDockError, InvalidArgumentError, StorageError, open_checkpoint, tool
from agentdock_checkpoint_sqlite import SqliteCheckpoint
from agentdock_models import AgentDockModel, ScriptedModel
from support.provider import HANG, WIRES, HttpError


@pytest.fixture
def closed_port():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture
def agent(dock):
    return dock(lambda request: "Hello.")


async def ask(agent):
    return await agent.run("Hi.", session_id="s")


@pytest.mark.parametrize("name", ["openai", "openrouter"])
def test_no_key(name, monkeypatch):
    monkeypatch.delenv(variable := f"{name.upper()}_API_KEY", raising=False)
    with pytest.raises(InvalidArgumentError, match=f"Pass one as api_key, or .* set {variable}"):
        AgentDockModel.create(provider=name, model_id="some-model")


@pytest.mark.parametrize("wire", WIRES)
async def test_a_wrong_key_is_also_logged_since_the_text_is_only_empty(dock, provider, wire, caplog):
    provider.queue(HttpError(401, f"Incorrect API key provided: {provider.api_key}"))
    result = await ask(dock(provider.model(wire=wire)))
    assert (result.text, result.error_code) == ("", "model_credentials")
    assert "Check api_key or its environment variable" in result.error
    assert repr(result.error) in caplog.text
    assert provider.api_key not in caplog.text


async def test_a_providers_words_in_the_log_cannot_control_the_terminal(dock, provider, caplog):
    provider.script = lambda body: HttpError(503, "a\x1b[2Jb\nc")
    await ask(dock(AgentDockModel.fallback(*[provider.model(max_retries=0)] * 2)))
    logged = [each.getMessage() for each in caplog.records if each.name.startswith("agentdock")]
    assert [message.isprintable() for message in logged] == [True, True]


async def test_the_log_of_a_failure_does_not_quote_the_answer(dock, caplog):
    agent = dock(lambda request: '"a private answer"')
    result = await agent.run("Hi.", session_id="s", output_type={"type": "integer"})
    assert "private" in result.error
    assert "agent_output_invalid" in caplog.text
    assert "private" not in caplog.text


@pytest.mark.parametrize("wire", ["openai", "ollama"])
async def test_a_provider_that_is_not_running(dock, provider, closed_port, wire):
    url = f"http://127.0.0.1:{closed_port}"
    result = await ask(dock(provider.model(wire=wire, base_url=url, max_retries=0)))
    assert result.error.startswith(f"Couldn't reach {url}. Check base_url")


@pytest.mark.parametrize(
    ("wire", "path"),
    [("openai", ""), ("responses", ""), ("openai", "/v1/chat/completions"), ("ollama", "/v1")],
)
async def test_a_provider_url_with_the_wrong_path(dock, provider, wire, path):
    result = await ask(dock(provider.model(wire=wire, base_url=provider.url + path)))
    assert "Check the path of base_url: most end in /v1" in result.error


def test_a_provider_url_with_no_scheme():
    with pytest.raises(InvalidArgumentError, match="such as 'http://localhost:8000/v1'"):
        AgentDockModel.openai_compatible("some-model", base_url="localhost:8000/v1")


@pytest.mark.parametrize(
    ("wire", "status", "error"),
    [
        ("openai", 404, {"code": "model_not_found", "message": "The model `gtp` does not exist."}),
        ("openrouter", 400, {"code": 400, "message": "gtp is not a valid model ID"}),
        ("ollama", 404, "model 'gtp' not found"),
        ("langchain-anthropic", 404, {"type": "not_found_error", "message": "model: gtp"}),
    ],
)
async def test_an_unknown_model(dock, provider, wire, status, error):
    provider.queue(HttpError(status, body={"error": error}))
    result = await ask(dock(provider.model("gtp", wire=wire)))
    assert "Check the model's name" in result.error
    assert "gtp" in result.error


async def test_another_refusal_gets_no_misleading_advice(dock, provider):
    provider.queue(HttpError(404, "No endpoints found that support tool use."))
    assert "Check" not in (await ask(dock(provider.model()))).error


async def test_a_database_that_is_down(dock, closed_port):
    schemes = ("postgresql", "redis", "mongodb")
    urls = [f"{scheme}://app:hunter2@127.0.0.1:{closed_port}/0" for scheme in schemes]
    agents = [dock([], checkpoint=open_checkpoint(url)) for url in urls]
    for error in await asyncio.gather(*map(ask, agents), return_exceptions=True):
        assert (type(error), error.code) == (StorageError, "storage_unavailable")
        assert str(closed_port) in str(error)
        assert str(error).endswith("Check its URL or path, and that the database is running.")
        assert "hunter2" not in str(error)


async def test_a_database_path_that_is_a_folder(dock, tmp_path):
    with pytest.raises(StorageError, match="Check its URL or path"):
        await ask(dock([], checkpoint=SqliteCheckpoint(tmp_path)))


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: open_checkpoint("agent.sqlite"), "must start with one of .*sqlite:"),
        (lambda: open_checkpoint(None), "must start with one of"),
        (
            lambda: open_checkpoint("postgresql+asyncpg://127.0.0.1/app"),
            "must start with one of .*postgresql:",
        ),
        (lambda: open_checkpoint("postgresql://app:p@ss@127.0.0.1/app"), "percent-encoded"),
        (lambda: open_checkpoint("sqlite://agent.sqlite"), "sqlite:///relative/path"),
        (lambda: SqliteCheckpoint("sqlite:///agent.sqlite"), "use open_checkpoint"),
        (lambda: AgentDock(ScriptedModel([]), checkpoint="sqlite:///a"), r"open_checkpoint\(url\)"),
    ],
)
def test_a_wrong_database_url(mistake, advice):
    with pytest.raises(ValueError, match=advice):
        mistake()


@pytest.mark.parametrize(
    ("module", "missing", "extra"),
    [("agentdock.mcp", "mcp", "mcp"), ("agentdock.tracing", "opentelemetry", "otel")],
)
def test_a_missing_extra(module, missing, extra, monkeypatch):
    monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(
        ImportError, match=rf"Install agentdock with its \[{extra}\] extra, from the same path"
    ):
        importlib.import_module(module)


def test_a_missing_adapter_package(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: importlib.metadata.EntryPoints())
    with pytest.raises(ImportError, match=r"agentdock-checkpoint-redis\. Install it from the same path"):
        open_checkpoint("redis://127.0.0.1")


async def test_reading_a_stream_with_a_plain_for(agent):
    with pytest.raises(TypeError, match="Write `async for event in handle`"):
        list(await agent.stream("Hi.", session_id="s"))


def test_with_in_place_of_async_with():
    with pytest.raises(TypeError, match=r"`async with .*BlockingAgentDock"), AgentDock(ScriptedModel([])):
        pass


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda city: None, "such as `city: str`"),
        (lambda ctx: None, "write `ctx: ToolContext`"),
        (lambda self: None, r"once it is bound, as in `tool\(service\.find_order\)`"),
    ],
)
def test_an_untyped_tool_argument(function, advice):
    with pytest.raises(InvalidArgumentError, match=f"of tool 'weather' has no type.*{advice}"):
        tool(function, name="weather")


def test_a_plain_function_as_a_tool():
    def weather(city: str) -> str:
        return "Sunny"

    with pytest.raises(InvalidArgumentError, match=r"weather is not a tool.*@tool"):
        AgentDock(ScriptedModel([]), tools=[weather])
    for tools in (weather, tool(weather), {"weather": tool(weather)}):
        with pytest.raises(InvalidArgumentError, match="as a list"):
            AgentDock(ScriptedModel([]), tools=tools)


@pytest.mark.parametrize("taker", [AgentDock, AgentDockModel])
def test_a_model_name_in_place_of_a_model(taker):
    with pytest.raises(InvalidArgumentError, match=r'AgentDockModel\.openai\("gpt-5\.4-mini"\)'):
        taker("gpt-5.4-mini")


async def test_a_missing_session_id(agent):
    with pytest.raises(TypeError, match="required keyword-only argument: 'session_id'"):
        await agent.run("Hi.")
    with pytest.raises(InvalidArgumentError, match=r"session_id.*should be a valid string"):
        await agent.run("Hi.", session_id=None)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_an_agent_serves_one_asyncio_run_after_another(provider, places, kind):
    provider.script = lambda body: f"{len(body['messages'])} messages"
    database = places.create(kind)
    agent = AgentDock(provider.model(), checkpoint=database.open())
    assert [asyncio.run(ask(agent)).text for _ in range(2)] == ["1 messages", "3 messages"]
    asyncio.run(agent.close())
    database.drop()


def test_a_stream_that_outlives_its_asyncio_run():
    agent = AgentDock(ScriptedModel(["Hello."], delay=60))
    handle = asyncio.run(agent.stream("Hi.", session_id="s"))
    assert "inside one `asyncio.run`, or use BlockingAgentDock" in asyncio.run(handle.result()).error


async def test_an_agent_shared_by_threads_that_each_call_asyncio_run(dock, provider):
    provider.queue([HANG, "First."], "Second.")
    agent = dock(provider.model())
    first = await agent.stream("Hi.", session_id="other")
    with pytest.raises(AgentDockError, match="wrap it in BlockingAgentDock"):
        await asyncio.to_thread(asyncio.run, ask(agent))
    provider.release()
    assert (await first.result()).text == "First."

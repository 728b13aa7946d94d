"""The suite stays on this machine. No packet would leave it here even if the guard were off."""

import asyncio
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from pytest_socket import SocketConnectBlockedError

from agentdock import AgentDock
from agentdock_models import AgentDockModel
from support.offline import REFUSAL

pytestmark = pytest.mark.filterwarnings("ignore:A test tried to use socket")


@pytest.fixture
def unlisted():
    """Stands for another host: a listener of our own, at a loopback address that the guard doesn't list."""
    try:
        listener = socket.create_server(("127.0.0.2", 0))
    except OSError:
        pytest.skip("This machine has one loopback address.")
    with listener:
        yield listener.getsockname()
        with pytest.raises(SocketConnectBlockedError):  # Also while fixtures end.
            socket.create_connection(listener.getsockname())


async def test_a_connection_to_another_host_is_refused(unlisted):
    with pytest.raises(SocketConnectBlockedError):
        socket.create_connection(unlisted)
    with pytest.raises(SocketConnectBlockedError):
        await asyncio.open_connection(*unlisted)


def test_loopback_and_unix_sockets_are_open(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for family, address in [(socket.AF_INET, ("localhost", 0)), (socket.AF_UNIX, "socket")]:
        with socket.create_server(address, family=family) as listener, socket.socket(family) as client:
            client.connect(listener.getsockname())
            assert client.getpeername() == listener.getsockname()


def test_no_other_name_is_looked_up():
    # With this flag, the system asks no name server either.
    with pytest.raises(socket.gaierror, match="Tests don't look up"):
        socket.getaddrinfo("name.invalid", 80, flags=socket.AI_NUMERICHOST)


@pytest.mark.parametrize(
    ("provider", "variable"),
    [("openai", "OPENAI_BASE_URL"), ("openrouter", "OPENROUTER_BASE_URL"), ("ollama", "OLLAMA_HOST")],
)
async def test_a_model_with_no_address_reaches_a_local_mock(provider, variable):
    assert os.environ[variable].startswith("http://127.0.0.1:")
    async with AgentDock(getattr(AgentDockModel, provider)("model", api_key="made-up")) as agent:
        assert REFUSAL in (await agent.run("Hello.", session_id="s")).error


INNER = """
import os, socket, subprocess

def test_inner():
    socket.create_connection(("127.0.0.2", int(os.environ["PORT"]))).close()
    inherited = dict(line.split("=", 1) for line in subprocess.getoutput("env").splitlines() if "=" in line)
    assert "from-the-shell" not in inherited.values()
    assert inherited["LANGSMITH_TRACING"] == inherited["LANGFUSE_TRACING_ENABLED"] == "false"
    for name in ("LANGSMITH_ENDPOINT", "LANGFUSE_HOST", "OTEL_EXPORTER_OTLP_ENDPOINT", "ANTHROPIC_BASE_URL"):
        assert inherited[name].startswith("http://127.0.0.1:")
"""


def test_a_named_test_server_is_open_and_the_shells_settings_reach_no_subprocess(unlisted, tmp_path):
    (tmp_path / "test_inner.py").write_text(INNER)
    names = ["OPENAI_API_KEY", "LANGSMITH_API_KEY", "LANGFUSE_HOST", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"]
    shell = dict.fromkeys(names, "from-the-shell") | {
        "AGENTDOCK_TEST_REDIS_URL": f"redis://:password@127.0.0.2:{unlisted[1]}",
        "PORT": str(unlisted[1]),
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-p", "support.offline", "-p", "pytest_socket"]
    ended = subprocess.run(command, cwd=tmp_path, env=os.environ | shell, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr

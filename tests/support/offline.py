"""Keeps tests on this machine.

In pytest's process, pytest-socket refuses connections to other hosts, and no other host's name is looked up.
Subprocesses inherit an environment with no real key, in which tracing is off and each client's default
address is a local mock.
"""

import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from pytest_socket import socket_allow_hosts

REFUSAL = "This test gave the client no address of its own."
_LOOPBACK = ["127.0.0.1", "::1", "localhost"]
_PREFIXES = (
    "AGENTDOCK_API_KEY",
    "ANTHROPIC_",
    "LANGCHAIN_",
    "LANGFUSE_",
    "LANGGRAPH_API_KEY",
    "LANGSMITH_",
    "OLLAMA_",
    "OPENAI_",
    "OPENROUTER_",
    "OTEL_",
)
_OFF = ("LANGFUSE_TRACING_ENABLED", "LANGSMITH_TRACING")
_ADDRESSES = (
    "AGENTDOCK_BASE_URL",
    "ANTHROPIC_BASE_URL",
    "LANGFUSE_BASE_URL",
    "LANGFUSE_HOST",
    "LANGSMITH_ENDPOINT",
    "OLLAMA_HOST",
    "OPENAI_BASE_URL",
    "OPENROUTER_BASE_URL",
    "OTEL_EXPORTER_OTLP_ENDPOINT",
)


class _Refuse(BaseHTTPRequestHandler):
    """Answers with a status that no client retries."""

    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        body = json.dumps({"error": {"message": REFUSAL}}).encode()
        self.send_response(400)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    live = config.option.markexpr == "live"
    ollama = {name: value for name, value in os.environ.items() if live and name.startswith("OLLAMA_")}
    urls = [value for name, value in os.environ.items() if name.startswith("AGENTDOCK_TEST_")]
    hosts = [*_LOOPBACK, *(host for url in [*urls, ollama.get("OLLAMA_HOST", "")] for host in _hosts_in(url))]
    config.option.allow_hosts, config.option.allow_unix_socket = hosts, True
    socket_allow_hosts(hosts, allow_unix_socket=True)
    patch.setattr(socket, "getaddrinfo", _looking_up_only(hosts))

    mock = ThreadingHTTPServer(("127.0.0.1", 0), _Refuse)
    threading.Thread(target=mock.serve_forever, args=[0.1], daemon=True).start()
    config.add_cleanup(mock.server_close)
    config.add_cleanup(mock.shutdown)
    addresses = dict.fromkeys(_ADDRESSES, f"http://127.0.0.1:{mock.server_port}")
    if live:
        del addresses["OLLAMA_HOST"]
    for name in [name for name in os.environ if name.startswith(_PREFIXES)]:
        patch.delenv(name)
    for name, value in (addresses | dict.fromkeys(_OFF, "false") | ollama).items():
        patch.setenv(name, value)


def pytest_runtest_teardown(item):
    """pytest-socket has just lifted its guard, and the test's fixtures have yet to end."""
    socket_allow_hosts(item.config.option.allow_hosts, allow_unix_socket=True)


def _hosts_in(url):
    """A MongoDB URL may name several."""
    places = urlsplit(url if "//" in url else f"//{url}").netloc.rpartition("@")[2].split(",")
    return [host for place in places if (host := urlsplit(f"//{place}").hostname)]


def _looking_up_only(hosts):
    """pytest-socket sees a connection only after its name has been sent to a name server."""
    look_up = socket.getaddrinfo

    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        if (host.decode() if isinstance(host, bytes) else host) in hosts:
            return look_up(host, port, family, type, proto, flags)
        try:
            return look_up(host, port, family, type, proto, flags | socket.AI_NUMERICHOST)
        except socket.gaierror as error:
            raise socket.gaierror(error.errno, f"Tests don't look up {host!r}.") from None

    return getaddrinfo

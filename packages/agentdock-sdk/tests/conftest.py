"""Real Anthropic clients between the scripted provider and a real hub."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import anthropic
import httpx
import pytest

from agentdock_sdk import AgentDockHub
from support.hub import HubServer, wait_for
from support.provider import Reply


@pytest.fixture(scope="session")
def server():
    with HubServer() as server:
        server.api_key = server.key()
        yield server


@pytest.fixture(scope="session")
def reviewer(server):
    return server.reviewer()


@pytest.fixture
def nowhere():
    """The URL of a port that is ours, and refuses connections."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{port.getsockname()[1]}"


@pytest.fixture
def wrap(server, provider):
    """`wrap(client_class, **hub_options)` gives a wrapped client, with its `hub`."""

    def wrap(kind=anthropic.Anthropic, *, plain=None, **options):
        hub = AgentDockHub(**{"api_key": server.api_key, "base_url": server.url} | options)
        client = hub.wrap_anthropic(
            plain or kind(api_key=provider.api_key, base_url=provider.url, max_retries=0)
        )
        client.hub = stack.enter_context(hub)
        return client

    with ExitStack() as stack:
        yield wrap


@pytest.fixture
def ask():
    return {
        "model": "claude-sonnet-4-6",
        "max_tokens": 100,
        "messages": [{"role": "user", "content": "Fix it."}],
    }


@pytest.fixture
def say(provider):
    """`say(*steps, **options)` sets the answer to every request."""

    def say(*steps, **options):
        provider.script = lambda _: Reply(*steps, **options)

    say("Done.")
    return say


@pytest.fixture
def background():
    """`background(function)` gives a future. The function runs in the caller's session."""
    pool = ThreadPoolExecutor(8)
    yield lambda function: pool.submit(copy_context().run, function)
    pool.shutdown(wait=False)


@pytest.fixture
def timeline(reviewer):
    """A session's entries, as pairs of kind and text or tool."""

    def timeline(session, reviewer=reviewer):
        entries = reviewer.timeline(reviewer.session(getattr(session, "id", session)))
        return [
            (each["kind"], each.get("tool") or each.get("text", ""))
            for each in entries
            if each["kind"] not in ("usage", "note")
        ]

    return timeline


@pytest.fixture
def pending(reviewer):
    """Waits for a session's pending changes."""

    def pending(session, count=1, reviewer=reviewer):
        def own():
            changes = [each for each in reviewer.get("changes")["items"] if each["sessionId"] == session.id]
            return len(changes) == count and [changes]

        return wait_for(own)[0]

    return pending


class Tap(BaseHTTPRequestHandler):
    def relay(self):
        tap, body = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        tap.requests.append((self.path, dict(self.headers), body))
        if (text := tap.answer(self.command, self.path, body)) is not None:
            return self.respond(200, text.encode())
        reporting = self.path.endswith("/events")
        if reporting:
            tap.open.wait()
            tap.events += json.loads(body)["events"]
        answer = tap.http.request(self.command, self.path, headers=dict(self.headers), content=body)
        if tap.lose(self.path):
            return None
        return self.respond(answer.status_code, answer.content)

    def respond(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


@pytest.fixture
def tap(server):
    """A proxy to the hub. It keeps `requests` and `events`, and holds events until `open`.

    `answer(method, path, body)` can reply in the hub's place, and `lose(path)` can drop the hub's reply.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Tap) as tap:
        tap.url, tap.http = (
            f"http://127.0.0.1:{tap.server_port}",
            httpx.Client(base_url=server.url, verify=False),
        )
        tap.requests, tap.events, tap.open = [], [], Event()
        tap.answer = tap.lose = tap.handle_error = lambda *_: None
        tap.open.set()
        Thread(target=tap.serve_forever, args=(0.01,), daemon=True).start()
        yield tap
        tap.open.set()
        tap.shutdown()

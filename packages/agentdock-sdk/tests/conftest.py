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
from support.provider import Call, HttpError, Reply, Think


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
    """`say(*steps)` sets the answer to every request, whether it asks for a stream or a whole message."""

    def block(step):
        if isinstance(step, Call):
            return {"type": "tool_use", "id": step.call_id("toolu"), "name": step.name, "input": step.input}
        if isinstance(step, Think):
            return {"type": "thinking", "thinking": step.text, "signature": ""}
        return {"type": "text", "text": step}

    def say(*steps, finish=None, usage=None):
        reply = Reply(*steps, finish=finish, usage=usage or {"input_tokens": 10, "output_tokens": 5})

        def script(body):
            if body.get("stream"):
                return reply
            reason = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}[reply.finish]
            message = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
            content = [block(step) for step in steps]
            return HttpError(
                200, body=message | {"content": content, "stop_reason": reason, "usage": reply.usage}
            )

        provider.script = script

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
        reporting = self.path.endswith("/events")
        if reporting:
            tap.open.wait()
            tap.events += json.loads(body)["events"]
        answer = tap.http.request(self.command, self.path, headers=dict(self.headers), content=body)
        if reporting and tap.lose:
            tap.lose -= 1
            return
        self.send_response(answer.status_code)
        self.end_headers()
        self.wfile.write(answer.content)

    do_GET = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


@pytest.fixture
def tap(server):
    """A proxy to the hub. It keeps `requests` and `events`, holds events until `open`, and can `lose` one."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Tap) as tap:
        tap.url, tap.http = (
            f"http://127.0.0.1:{tap.server_port}",
            httpx.Client(base_url=server.url, verify=False),
        )
        tap.requests, tap.events, tap.lose, tap.open = [], [], 0, Event()
        tap.handle_error = lambda *_: None
        tap.open.set()
        Thread(target=tap.serve_forever, args=(0.01,), daemon=True).start()
        yield tap
        tap.open.set()
        tap.shutdown()

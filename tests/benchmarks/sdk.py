"""The time that `agentdock-sdk` adds to a call: `make bench-sdk`.

A plain and a wrapped client take turns against a Messages endpoint in another process, which answers at once.
"""

import json
import logging
import multiprocessing
import socket
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from statistics import median

from anthropic import Anthropic

from agentdock_sdk import AgentDockHub
from support.hub import HubServer
from support.provider import Call, Reply
from support.provider.anthropic import Anthropic as Wire

SECONDS_FOR_A_ROW = 3
DELTAS = 200
TEXT, CALL = "word " * DELTAS, Call("Read", {"file_path": "src/app.py"}, id="toolu_1")
MESSAGE = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "claude-sonnet-4-6",
    "content": [
        {"type": "text", "text": TEXT},
        {"type": "tool_use", "id": CALL.id, "name": CALL.name, "input": CALL.input},
    ],
    "stop_reason": "tool_use",
    "usage": {"input_tokens": 10, "output_tokens": DELTAS},
}


def chunked(kind, chunks):
    head = f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ntransfer-encoding: chunked\r\n\r\n".encode()
    return head + b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])


class Endpoint(BaseHTTPRequestHandler):
    """Sends each event as a chunk of its own, as a model does."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wire = Wire(MESSAGE)
    events = (*wire.start(), *wire.step(TEXT), *wire.step(CALL), *wire.end(Reply(CALL)))
    streamed = chunked("text/event-stream", map(wire.frame, events))
    whole = chunked("application/json", [json.dumps(MESSAGE).encode()])

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.wfile.write(self.streamed if b'"stream":true' in body else self.whole)


@contextmanager
def endpoint():
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        yield f"http://127.0.0.1:{server.server_port}"
        process.terminate()


def timed(client, messages, stream):
    """The call's seconds on the clock, and of this thread's CPU time, which other programs disturb less."""
    start, cpu = time.perf_counter(), time.thread_time()
    answer = client.messages.create(model=MESSAGE["model"], max_tokens=1024, messages=messages, stream=stream)
    assert len(list(answer) if stream else answer.content) == (len(Endpoint.events) if stream else 2)
    return time.perf_counter() - start, time.thread_time() - cpu


def measure(plain, hub, history, stream):
    """In ms: a plain call, the time and CPU time that the wrapper adds, and its threads' CPU time a call."""
    messages = [{"role": ("user", "assistant")[turn % 2], "content": TEXT} for turn in range(history)]
    with hub:
        wrapped = hub.wrap_anthropic(plain)
        wrapped.with_session(name="Benchmark")
        for client in (plain, wrapped) * 5:
            timed(client, messages, stream)
        times = {plain: [], wrapped: []}
        end, background = time.monotonic() + SECONDS_FOR_A_ROW, time.process_time() - time.thread_time()
        while time.monotonic() < end:
            for client in (plain, wrapped, wrapped, plain):
                times[client].append(timed(client, messages, stream))
    background = time.process_time() - time.thread_time() - background
    pairs = list(zip(times[wrapped], times[plain], strict=True))
    added = [median(ours[clock] - theirs[clock] for ours, theirs in pairs) for clock in (0, 1)]
    call = median(seconds for seconds, _ in times[plain])
    return [1000 * seconds for seconds in (call, *added, background / len(pairs))]


def main():
    logging.getLogger("agentdock_sdk").setLevel(logging.ERROR)
    with endpoint() as url, socket.socket() as deaf, HubServer() as server:
        key = server.key()
        deaf.bind(("127.0.0.1", 0))
        hubs = {
            "Up": {"base_url": server.url},
            "Down": {"base_url": f"http://127.0.0.1:{deaf.getsockname()[1]}"},
            "Up, with approval on": {"base_url": server.url, "require_approval": True},
        }
        plain = Anthropic(api_key="sk-ant-benchmark-0123456789", base_url=url)
        print(
            "| Call | Messages sent | Hub | Plain call, ms | Added, ms | Added CPU, ms | Background CPU, ms |"
        )
        print("|---|--:|---|--:|--:|--:|--:|")
        for stream, history, state in product((False, True), (1, 201), hubs):
            figures = measure(plain, AgentDockHub(api_key=key, **hubs[state]), history, stream)
            call = f"Streamed, {DELTAS} deltas" if stream else "Plain"
            print(
                f"| {call} | {history} | {state} |",
                " | ".join(f"{ms:.2f}" for ms in figures),
                "|",
                flush=True,
            )


if __name__ == "__main__":
    main()

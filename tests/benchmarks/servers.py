"""Agent Protocol servers on one graph. Each round starts one server process, with an empty database."""

import asyncio
import json
import time
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from statistics import median
from urllib.parse import urlsplit

import aiohttp

from support.launching import Aegra, AgentdockServer, LangGraphDev

from .worker import WorkerError

_PROJECT = Path(__file__).with_name("served")
_CLIENTS = 32
_SECONDS = 4


async def measure(bench, contender):
    """Latency with one client, then throughput with many. A run has a new thread, as a new chat does."""
    with bench.place("postgres") as place, _launch(contender, place) as server:
        try:
            # Shorter than any server's, so that no request meets a connection that is being closed.
            connector = aiohttp.TCPConnector(keepalive_timeout=1)
            async with aiohttp.ClientSession(server.url, connector=connector, raise_for_status=True) as http:
                await asyncio.gather(*[_run(http) for _ in range(_CLIENTS)])
                alone = await _keep_running(http, _SECONDS / 2, at_least=5)
                began = time.perf_counter()
                together = await asyncio.gather(*[_keep_running(http, _SECONDS) for _ in range(_CLIENTS)])
                rate = sum(map(len, together)) / (time.perf_counter() - began)
        except (aiohttp.ClientError, AssertionError, TimeoutError) as error:
            raise WorkerError(f"{error!r}\n{server.log[-3000:]}") from error
    return {"runs_per_s": rate, **{name: median(run[name] for run in alone) for name in alone[0]}}


@contextmanager
def _launch(contender, place):
    """All get uvloop and httptools, no request log, and room for every client's run at once."""
    if contender == "agentdock":
        with AgentdockServer(_PROJECT, "start", "--database", place.url) as server:
            yield server
    elif contender == "langgraph-dev":
        # By default it checks every call for blocking, which is slow.
        options = ("--allow-blocking", "--server-log-level", "WARNING")
        with LangGraphDev(_PROJECT, *options, jobs=100, LOG_LEVEL="WARNING") as server:
            yield server
    else:
        url = urlsplit(place.server_url)._replace(path=f"/{place.name}").geturl()
        settings = {
            "DATABASE_URL": url,
            "HOST": "127.0.0.1",
            "LOG_LEVEL": "WARNING",
            "ENV_MODE": "PRODUCTION",
        }
        place.execute(f"CREATE DATABASE {place.name}")
        try:
            with Aegra(_PROJECT, "--no-access-log", **settings) as server:
                yield server
        finally:
            place.execute(f"DROP DATABASE {place.name} WITH (FORCE)")


async def _keep_running(http, seconds, *, at_least=1):
    runs, deadline = [], time.perf_counter() + seconds
    while len(runs) < at_least or time.perf_counter() < deadline:
        runs.append(await _run(http))
    return runs


async def _run(http):
    """The first event is the server's `metadata`, so the wait for the graph's first token is given too."""
    async with http.post("/threads", json={}) as response:
        thread_id = (await response.json())["thread_id"]
    prompt, figures, tokens, values = token_hex(6), {}, [], None
    body = {"input": {"messages": [{"role": "user", "content": prompt}]}, "assistant_id": "chat"}
    body["stream_mode"] = ["values", "messages-tuple"]
    began = time.perf_counter()
    async with http.post(f"/threads/{thread_id}/runs/stream", json=body) as response:
        async for line in response.content:
            if line.startswith(b"event:"):
                event = line[6:].strip()
            elif line.startswith(b"data:"):
                figures.setdefault("first_event_ms", (time.perf_counter() - began) * 1000)
                assert event != b"error", line
                if event == b"messages":
                    figures.setdefault("first_token_ms", (time.perf_counter() - began) * 1000)
                    tokens.append(json.loads(line[5:])[0]["content"])
                elif event == b"values":
                    values = line[5:]
    figures["wall_ms"] = (time.perf_counter() - began) * 1000
    expected = [f"{prompt} ", *["word "] * 20]
    assert [token for token in tokens if token] == expected, tokens
    assert json.loads(values)["messages"][-1]["content"] == "".join(expected), values
    return figures

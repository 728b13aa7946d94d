"""Sessions: how they start and end, whose calls they get, and Stop."""

import asyncio
import gc
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Annotated
from uuid import uuid4

import httpx
import pytest
from anthropic import Anthropic, AsyncAnthropic
from blockbuster import blockbuster_ctx
from fastapi import Depends, FastAPI

from agentdock_sdk import AgentDockHub, ChangeRejectedError, SessionStoppedError
from support.hub import wait_for
from support.provider import Call


def prompted(ask, text):
    return ask | {"messages": [{"role": "user", "content": text}]}


def ending(reviewer, session):
    stored = reviewer.session(session.id)
    return stored["status"], stored.get("error")


@pytest.mark.parametrize("options", [{}, {"status": "done"}, {"status": "failed", "error": "It broke."}])
def test_a_session_ends_as_it_is_told(options, wrap, reviewer):
    client = wrap()
    with client.with_session() as session:
        client.end_session(**options)
    assert ending(reviewer, session) == (options.get("status", "terminated"), options.get("error"))


@pytest.mark.parametrize(
    ("error", "expected"),
    [(KeyError("x"), ("failed", "KeyError: 'x'")), (KeyboardInterrupt(), ("terminated", None))],
)
def test_an_exception_ends_the_block_and_passes_on(error, expected, wrap, reviewer):
    with pytest.raises(type(error)), wrap().with_session() as session:
        raise error
    assert ending(reviewer, session) == expected


def test_blocks_nest_and_each_client_has_its_own_session(wrap, say, ask, timeline):
    client, other = wrap(), wrap()
    with client.with_session() as outer, other.with_session() as apart:
        with client.with_options(timeout=9).with_session() as inner:
            client.messages.create(**prompted(ask, "inner"))
        client.messages.create(**prompted(ask, "outer"))
    assert [timeline(each)[::2] for each in (inner, outer, apart)] == [
        [("prompt", "inner")],
        [("prompt", "outer")],
        [],
    ]


def test_threads_keep_their_sessions_apart(wrap, say, ask, timeline, background):
    client, together = wrap(), threading.Barrier(6)

    def work():
        with client.with_session() as session:
            together.wait(30)
            list(client.messages.create(**prompted(ask, session.id), stream=True))
            together.wait(30)
        return session

    for future in [background(work) for _ in range(6)]:
        assert timeline(session := future.result(60)) == [("prompt", session.id), ("text", "Done.")]


async def test_tasks_keep_their_sessions_apart_and_never_block_the_loop(wrap, say, ask, timeline, reviewer):
    client = wrap(AsyncAnthropic, require_approval=True, approval_timeout=0.05, on_no_decision="allow")
    await client.messages.create(**ask)  # Anthropic's client reads files on first use.
    client.hub.close()
    say(Call("Bash", {}))
    together = asyncio.Barrier(6)

    async def work():
        async with client.with_session() as session:
            await together.wait()
            await asyncio.create_task(client.messages.create(**prompted(ask, session.id)))
            await together.wait()
        return session

    with blockbuster_ctx("agentdock_sdk") as buster:
        buster.functions["threading.Lock.acquire"].can_block_in("agentdock_sdk/sessions.py", "start")
        sessions = await asyncio.gather(*(work() for _ in range(6)))
    for session in sessions:
        assert [text for kind, text in timeline(session) if kind == "prompt"] == [session.id]
        assert ending(reviewer, session) == ("done", None)


def test_calls_without_a_session_share_one(wrap, say, ask, server, reviewer, background):
    project = uuid4().hex
    client = wrap(api_key=server.key(project))
    background(lambda: client.messages.create(**ask)).result(30)
    client.messages.create(**ask)
    client.end_session(status="done")
    client.messages.create(**ask)
    client.hub.close()
    found = [(each["status"], each["usage"]["calls"]) for each in reviewer.sessions(project=project)]
    assert found == [("terminated", 1), ("done", 2)]


def test_a_thread_pool_works_in_the_clients_only_session(wrap, say, ask, timeline, caplog):
    client = wrap()
    with ThreadPoolExecutor(1) as pool:

        def work(text):
            pool.submit(client.messages.create, **prompted(ask, text)).result(30)

        work("before")
        with client.with_session() as outer:
            work("only")
            with client.with_session() as inner:
                work("which?")
            work("only again")
    assert timeline(outer)[::2] == [("prompt", "only"), ("prompt", "only again")]
    assert timeline(inner) == []
    (warning,) = caplog.messages
    assert "several open sessions" in warning


def test_a_request_with_no_session_joins_no_other_requests_on_a_shared_client(wrap, say, ask, timeline):
    client = wrap()

    def earlier_request():
        with client.with_session():
            pass

    Context().run(earlier_request)
    session = Context().run(client.with_session)
    Context().run(client.messages.create, **ask)
    client.hub.close()
    assert timeline(session) == []


@pytest.mark.parametrize("start", [lambda client: client.with_session(name="Runs"), "in a coroutine"])
def test_a_session_outlives_the_loop_that_started_it(start, wrap, provider, say, ask, server, reviewer):
    async def in_a_coroutine(client):
        await client.with_session(name="Runs")

    project = uuid4().hex
    plain = AsyncAnthropic(api_key="none", base_url=provider.url, default_headers={"connection": "close"})
    client = wrap(plain=plain, api_key=server.key(project))
    asyncio.run(start(client) if callable(start) else in_a_coroutine(client))
    gc.collect()
    asyncio.run(client.messages.create(**ask))
    asyncio.run(client.end_session(status="done"))
    client.hub.close()
    (stored,) = reviewer.sessions(project=project)
    assert (stored["name"], stored["status"], stored["usage"]["calls"]) == ("Runs", "done", 1)


def test_work_that_had_a_session_never_joins_or_ends_another(wrap, say, ask, timeline, reviewer):
    client, theirs = wrap(), Context()
    with client.with_session():
        straggler = copy_context()
    other = theirs.run(client.with_session)
    for context in (straggler, copy_context()):
        context.run(client.messages.create, **ask)
        context.run(client.end_session)
        context.run(client.end_session)
    theirs.run(client.end_session, status="done")
    assert (timeline(other), ending(reviewer, other)) == ([], ("done", None))


async def test_each_request_gets_the_session_of_its_dependency(wrap, provider, say, ask, timeline):
    hub, plain = wrap().hub, Anthropic(api_key="none", base_url=provider.url)
    app, together = FastAPI(), threading.Barrier(3)

    def in_session():  # FastAPI runs this in a context that the handler doesn't inherit.
        client = hub.wrap_anthropic(plain)
        with client.with_session() as session:
            yield client, session.id

    @app.get("/")
    def handle(given: Annotated[tuple, Depends(in_session)]):
        client, session_id = given
        together.wait(30)
        client.messages.create(**prompted(ask, session_id))
        return session_id

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as http:
        for response in await asyncio.gather(*(http.get("/") for _ in range(3))):
            assert timeline(response.json())[0] == ("prompt", response.json())


def test_a_stop_reaches_a_new_session_while_an_older_poll_is_held(wrap, tap, reviewer):
    def hold_long_polls(method, path, body):
        if path.endswith("/stops") and json.loads(body)["wait"] >= 1:
            held.set()
            done.wait(60)

    held, done = threading.Event(), threading.Event()
    tap.answer = hold_long_polls
    client = wrap(base_url=tap.url)
    with client.with_session():
        held.wait(30)
        with client.with_session() as new:
            reviewer.stop(reviewer.session(new.id))
            wait_for(lambda: new._record.stopped, timeout=4)
    done.set()


def test_a_stop_makes_the_next_call_raise_before_it_is_sent(wrap, say, ask, reviewer, provider):
    client = wrap()
    with suppress(SessionStoppedError), client.with_session() as session:
        reviewer.stop(reviewer.session(session.id))
        # The session has sent nothing since, so only the poll can have brought the news.
        wait_for(lambda: session._record.stopped)
        with pytest.raises(SessionStoppedError, match=r"^\[AgentDock\]"):
            client.messages.stream(**ask).__enter__()
        client.messages.create(**ask)
    assert provider.requests == []
    with client.with_session():
        assert client.messages.create(**ask).content[0].text == "Done."


def test_a_stop_is_noticed_among_more_sessions_than_one_poll_takes(wrap, reviewer, monkeypatch):
    monkeypatch.setattr("agentdock_sdk.stops.AT_ONCE", 2)
    client = wrap()
    sessions = [client.with_session() for _ in range(5)]
    reviewer.stop(reviewer.session(sessions[-1].id))
    wait_for(lambda: [session._record.stopped for session in sessions] == [False] * 4 + [True])


def test_a_stop_rejects_a_waiting_write(wrap, say, ask, reviewer, background, pending):
    say(Call("Bash", {}))
    client = wrap(require_approval=True, on_no_decision="allow")
    session = client.with_session()
    call = background(lambda: client.messages.create(**ask))
    pending(session)
    reviewer.stop(reviewer.session(session.id))
    with pytest.raises(ChangeRejectedError, match="stopped"):
        call.result(30)


def test_a_dropped_session_ends_and_a_dropped_hub_frees_its_threads(server, reviewer, provider):
    before = set(threading.enumerate())
    plain = Anthropic(api_key="none", base_url=provider.url)
    client = AgentDockHub(api_key=server.api_key, base_url=server.url).wrap_anthropic(plain)
    first = client.with_session().id
    second = client.with_session().id
    wait_for(lambda: reviewer.session(first)["status"] == "terminated")
    assert reviewer.session(second)["status"] == "running"

    threads = set(threading.enumerate()) - before
    del client
    gc.collect()
    wait_for(lambda: threads and not any(thread.is_alive() for thread in threads))
    assert reviewer.session(second)["status"] == "terminated"


SCRIPT = """
import multiprocessing, os, sys
from anthropic import Anthropic
from agentdock_sdk import AgentDockHub

client = AgentDockHub().wrap_anthropic(Anthropic(default_headers={"connection": "close"}))
session = client.with_session(name="Forks")

def ask(text):
    client.messages.create(model="m", max_tokens=9, messages=[{"role": "user", "content": text}])
    print(session.id, flush=True)

ask("before")
if not os.fork():
    sys.exit(ask("fork"))
os.wait()
worker = multiprocessing.get_context("fork").Process(target=ask, args=["worker"])
worker.start()
worker.join()
ask("after")
"""


def test_forks_report_apart_and_exit_flushes(server, provider, say, reviewer, timeline):
    hub = {"AGENTDOCK_API_KEY": server.api_key, "AGENTDOCK_BASE_URL": f"http://localhost:{server.port}/"}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SCRIPT]
    ended = subprocess.run(command, env=os.environ | provider.env | hub, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")

    ids = dict.fromkeys(ended.stdout.split())
    prompts = [[text for kind, text in timeline(each) if kind == "prompt"] for each in ids]
    assert prompts == [["before", "after"], ["fork"], ["worker"]]
    assert {(each["name"], each["status"]) for each in map(reviewer.session, ids)} == {
        ("Forks", "terminated")
    }

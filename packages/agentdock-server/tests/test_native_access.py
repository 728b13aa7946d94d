"""Who may reach a session over the native API, and how much one request can cost."""

import asyncio
import json
import tracemalloc
from contextlib import AsyncExitStack

import pytest
from sse_starlette import EventSourceResponse
from starlette.exceptions import HTTPException

from agentdock import tool
from agentdock_models import ScriptedModel
from support.agents import call
from support.native import as_user, frames, hosted

REFUND = call("refund", {"order_id": "A17", "amount": 25})
ASK = {"sessionId": "s1", "runId": "r1", "prompt": "My secret."}
BOB, BOSS, ADMIN = as_user("bob", approves="own"), as_user("boss"), as_user("admin", sees="any")
AG_UI = {"threadId": "s1", "runId": "r9", "messages": [{"id": "m", "role": "user", "content": "Hi."}]}


def requests_for(approval_id):
    decisions = {"decisions": [{"approvalId": approval_id, "approved": True}]}
    answer = {"interruptId": approval_id, "status": "resolved", "payload": {"approved": True}}
    prompt = {"sessionId": "s1", "prompt": "Hi.", "onPendingApproval": "supersede", "onBusy": "wait"}
    return [
        *[
            ("GET", path, None)
            for path in ("/sessions/s1", "/sessions/s1/history", "/runs/r1", "/runs/r1/events")
        ],
        *[("POST", path, body) for path in ("/runs", "/runs/stream") for body in (prompt, ASK)],
        *[("POST", path, decisions) for path in ("/runs/r1/resume", "/runs/r1/resume/stream")],
        *[("POST", path, None) for path in ("/runs/r1/stop", "/runs/r1/recover")],
        *[("POST", "/ag-ui", body) for body in (AG_UI, {**AG_UI, "resume": [answer]})],
        *[("GET", path, None) for path in ("/sessions/s1/messages", "/sessions/s1?runId=r1")],
        *[("POST", path, {**ASK, "runId": "r8", "onBusy": "steer"}) for path in ("/runs", "/runs/submit")],
        ("POST", "/runs", {**prompt, "afterRun": "r1"}),
        ("PATCH", "/sessions/s1", {"title": "Mine."}),
        ("POST", "/sessions/s1/fork", {"newSessionId": "s2"}),
        ("DELETE", "/sessions/s1", None),
    ]


async def listed(http, path, user):
    page = (await http.get(path, headers=user)).json()
    return [each.get("runId", each["sessionId"]) for each in page["items"]], page["nextCursor"]


@pytest.mark.parametrize(
    ("reply", "status"),
    [("Noted.", "completed"), (REFUND, "waiting_for_approval"), (call("slow"), "running")],
)
async def test_a_session_is_not_found_by_another_customer_on_any_route(dock, desk, reply, status):
    agent = dock([reply], *desk.tools)
    run = await agent.stream(
        "My secret.", session_id="s1", run_id="r1", session_namespace="acme", principal="ann"
    )
    await (desk.entered.wait() if status == "running" else run.result())
    before = await agent.get_session("s1", session_namespace="acme")

    async with hosted(agent) as http:
        for method, path, body in requests_for(
            next((each.approval_id for each in before.pending_approvals), "a")
        ):
            response = await http.request(method, path, json=body, headers=BOB)
            assert response.status_code == 404, (method, path, body)
        for path in ("/sessions?limit=1", "/runs?limit=1", f"/runs?status={status}", "/approvals"):
            assert await listed(http, path, BOB) == ([], None)
        assert await listed(http, f"/runs?status={status}", as_user("ann")) == (["r1"], None)

    assert await agent.get_session("s1", session_namespace="acme") == before
    assert (await agent.get_run("r1", session_namespace="acme")).status == status


async def test_of_two_customers_who_take_a_new_id_at_once_one_gets_it(dock, checkpoint):
    async with hosted(dock(lambda request: "Noted.", checkpoint=checkpoint)) as http:
        body = {"sessionId": "s1", "prompt": "Hi.", "onBusy": "wait"}
        answers = await asyncio.gather(
            *[http.post("/runs", json=body, headers=as_user(name)) for name in "abcd"]
        )
        assert sorted(answer.status_code for answer in answers) == [200, 404, 404, 404]
        assert sum([len((await listed(http, "/sessions", as_user(name)))[0]) for name in "abcd"]) == 1


async def test_a_reviewer_sees_only_the_runs_that_asked_for_approval(dock, desk):
    async with hosted(dock(["Noted.", REFUND, "Refunded."], *desk.tools)) as http:
        await http.post("/runs", json={**ASK, "runId": "private"})
        (request,) = (await http.post("/runs", json={**ASK, "prompt": "Refund."})).json()["approvalRequests"]
        decisions = {"decisions": [{"approvalId": request["approvalId"], "approved": True}]}
        resumed = await http.post("/runs/r1/resume", json=decisions, headers=BOSS)

        assert (resumed.json()["text"], "secret" in resumed.text) == ("Refunded.", False)
        assert await listed(http, "/runs", BOSS) == (["r1"], None)
        paths = ("/runs/r1/events", "/runs/private", "/runs/private/events", "/sessions/s1")
        assert [(await http.get(path, headers=BOSS)).status_code for path in paths] == [200, 404, 404, 404]


async def test_a_caller_who_sees_any_has_the_namespace_and_the_owner_stays(dock):
    agent = dock(lambda request: "Noted.")
    await agent.run("Hi.", session_id="nobodys", session_namespace="acme")
    async with hosted(agent) as http:
        await http.post("/runs", json=ASK)
        await http.post("/runs", json={**ASK, "runId": "r2"}, headers=ADMIN)

        assert await listed(http, "/sessions", ADMIN) == (["s1", "nobodys"], None)
        assert (await http.get("/sessions/s1")).json()["owner"] == "ann"
        assert [(await http.get(path)).status_code for path in ("/runs/r2", "/sessions/nobodys")] == [
            200,
            404,
        ]
        assert (await http.delete("/sessions/s1", headers=ADMIN)).status_code == 204


async def test_a_stranger_is_refused_before_the_body_is_read(dock):
    def identify(request):
        raise HTTPException(401)

    async with hosted(dock([]), identify=identify) as http:
        reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
        writer.write(b"POST /agent/runs HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9000000\r\n\r\n{")
        assert b" 401 " in await asyncio.wait_for(reader.readline(), 20)
        writer.close()


async def test_a_page_of_history_or_of_approvals_is_bounded_in_bytes(dock):
    big = "x" * 400_000
    write = tool(_write, name="write", requires_approval=True)
    agent = dock(
        lambda request: call("write", {"text": big * 2}) if len(request.messages[-1].text) < 9 else "OK",
        write,
    )
    async with hosted(agent) as http:
        for number in range(15):
            await http.post("/runs", json={"sessionId": "s1", "prompt": big})
            await http.post("/runs", json={"sessionId": f"w{number}", "prompt": "Write."})

        for path, items, user in (
            ("/sessions/s1/history", "checkpoints", None),
            ("/approvals", "items", BOSS),
        ):
            found, params = 0, {"limit": 1000}
            while params.get("cursor", True):
                response = await http.get(path, params=params, headers=user)
                assert len(response.content) < 10_000_000
                found, params["cursor"] = found + len(response.json()[items]), response.json()["nextCursor"]
            assert found == 15


def _write(text: str) -> None:
    pass


async def test_a_reader_that_stalls_holds_a_small_part_of_a_large_run(dock, sqlite):
    model = ScriptedModel([*[call("fetch")] * 100, "Done."])
    agent = dock(model, tool(lambda: "x" * 200_000, name="fetch"), checkpoint=sqlite.open())
    await agent.run("Go.", session_id="s", run_id="r", max_steps=101, max_tool_result_chars=10)

    tracemalloc.start()
    try:
        async for event in agent.events("r", session_id="s"):
            if event.type == "run.completed":
                _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5_000_000


@pytest.mark.parametrize("accept", ["text/event-stream", "application/x-ndjson"])
async def test_readers_that_stall_at_one_large_message_share_it(dock, sqlite, accept, monkeypatch):
    text = ("x" * 9_999 + " ") * 800
    agent = dock([text], checkpoint=sqlite.open())
    run = await agent.stream("Go.", session_id="s", run_id="r", session_namespace="acme", principal="ann")
    (completed,) = [event.logical_sequence async for event in run if event.type == "message.completed"]
    replayed = agent.events("r", session_id="s", session_namespace="acme")
    assert "".join([each.part.text async for each in replayed if each.type == "message.part.delta"]) == text
    # A ping must not land between the slices of an event.
    monkeypatch.setattr(EventSourceResponse, "DEFAULT_PING_INTERVAL", 0.002)

    async with hosted(agent) as http, AsyncExitStack() as stack:

        async def stall():
            path = f"/runs/r/events?after={completed - 1}"
            response = await stack.enter_async_context(http.stream("GET", path, headers={"accept": accept}))
            chunks, received = response.aiter_raw(), b""
            while b"xxx" not in received:
                received += await anext(chunks)
            return received, chunks

        received, rest = await stall()
        tracemalloc.start()
        try:
            others = [await stall() for _ in range(5)]
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        body = (received + b"".join([chunk async for chunk in rest])).decode()

    assert held / len(others) < len(text) / 2
    events = frames(body) or [json.loads(line) for line in body.splitlines() if line]
    assert [event["content"][0]["text"] == text for event in events if "content" in event] == [True, True]


async def test_an_ag_ui_reviewer_is_shown_the_defaults_that_will_be_used(dock):
    @tool(requires_approval=True)
    def close_account(name: str, erase_backups: bool = True) -> None:
        pass

    async with hosted(dock([call("close_account", {"name": "ann"})], close_account)) as http:
        (interrupt,) = frames((await http.post("/ag-ui", json=AG_UI)).text)[-1]["outcome"]["interrupts"]

    assert interrupt["metadata"]["input"] == {"name": "ann", "erase_backups": True}

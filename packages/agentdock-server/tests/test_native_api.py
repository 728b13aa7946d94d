"""The native API, mounted in a host's app and called over HTTP."""

import asyncio
import json
from contextlib import AsyncExitStack

import httpx
import pytest
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.exceptions import HTTPException

from agentdock import ToolContext, tool
from agentdock_contracts import parse_agent_event, reduce_agent_events
from agentdock_models import ModelError, ScriptedModel
from agentdock_server.native import Caller, agent_api
from support.agents import call
from support.native import as_user, doomed_run, frames, hosted, identify
from support.serving import serving

REFUND = call("refund", {"order_id": "A17", "amount": 25})
ASK = {"sessionId": "s1", "runId": "r1", "prompt": "Refund A17."}
BOSS = as_user("boss")


@pytest.fixture
async def host():
    async with AsyncExitStack() as stack:
        yield lambda agent, **options: stack.enter_async_context(hosted(agent, **options))


def decide(waiting, approved=True, **fields):
    ids = [request["approvalId"] for request in waiting["approvalRequests"]]
    return {"decisions": [{"approvalId": id, "approved": approved, **fields} for id in ids]}


def refused(response):
    return response.status_code, response.json()["code"]


async def status(http):
    return (await http.get("/runs/r1")).json().get("status")


@pytest.mark.parametrize("framework", [Starlette, FastAPI])
async def test_a_mounted_api_runs_a_prompt_and_links_under_its_prefix(dock, framework):
    app = framework()
    app.mount("/v1/agent", agent_api(dock(["Hello there."]), identify=identify))
    async with serving(app) as url, httpx.AsyncClient(base_url=url, headers=as_user("ann")) as http:
        ask = {"sessionId": "s1", "runId": "é ?#1", "prompt": "Hi"}
        result = (await http.post("/v1/agent/runs", json=ask)).json()
        again = await http.post("/v1/agent/runs/stream", json=ask)
        rejoined = await http.get(again.headers["location"])
        run = (await http.get(again.headers["content-location"])).json()
    assert (result["status"], result["text"]) == ("completed", "Hello there.")
    assert frames(rejoined.text) == frames(again.text)
    assert (run["runId"], run["principal"], run["sessionNamespace"]) == ("é ?#1", "ann", "acme")


async def test_both_stream_formats_carry_the_same_events(dock, host):
    http = await host(dock(["One\ntwo\u2028three."]))
    sse = await http.post("/runs/stream", json=ASK)
    ndjson = await http.get("/runs/r1/events", headers={"accept": "application/x-ndjson"})
    assert sse.headers["content-type"].startswith("text/event-stream")
    assert ndjson.headers["content-type"] == "application/x-ndjson"
    assert frames(sse.text) == [json.loads(line) for line in ndjson.content.splitlines()]
    state = reduce_agent_events(map(parse_agent_event, frames(sse.text)))
    assert (state.status, state.messages[-1].text) == ("completed", "One\ntwo\u2028three.")


async def test_a_stream_is_rejoined_after_any_of_its_ids(dock, host):
    http = await host(dock(["One two three."]))
    whole = (await http.post("/runs/stream", json=ASK)).text
    ids = [line.removeprefix("id: ") for line in whole.split("\n") if line.startswith("id: ")]
    assert len(ids) == len(frames(whole))
    for seen, id in enumerate(ids[:-1], 1):
        rest = await http.get("/runs/r1/events", headers={"last-event-id": id})
        assert frames(rest.text) == frames(whole)[seen:]
    retried = await http.post("/runs/stream", json=ASK, headers={"last-event-id": ids[2]})
    assert frames(retried.text) == frames(whole)[3:]
    assert (await http.get("/runs/r1/events", params={"after": ids[-1]})).status_code == 204


@pytest.mark.parametrize("path", ["/runs", "/runs/stream"])
async def test_a_disconnect_leaves_the_run_going(dock, desk, host, path):
    http = await host(dock([call("slow"), "Done."], *desk.tools))
    request = asyncio.create_task(http.post(path, json=ASK))
    await desk.entered.wait()
    request.cancel()
    await asyncio.wait([request])
    assert await status(http) == "running"
    async with http.stream("GET", "/runs/r1/events") as rejoined:
        desk.proceed.set()
        assert frames((await rejoined.aread()).decode())[-1]["type"] == "run.completed"
    assert desk.effects == [("slow",)]


async def test_retried_requests_have_one_effect_and_one_answer(dock, desk, host):
    http = await host(dock([REFUND, "Refunded."], *desk.tools))
    asked = await asyncio.gather(*(http.post("/runs", json=ASK) for _ in range(4)))
    assert len({response.text for response in asked}) == 1
    approval = decide(asked[0].json())
    resumes = [http.post("/runs/r1/resume", json=approval, headers=BOSS) for _ in range(4)]
    assert [each.json()["text"] for each in await asyncio.gather(*resumes)] == ["Refunded."] * 4
    streamed = frames((await http.post("/runs/r1/resume/stream", json=approval, headers=BOSS)).text)
    assert [event["type"] for event in streamed[:2]] == ["run.started", "interrupt.resolved"]
    assert streamed[-1]["type"] == "run.completed"
    assert desk.effects == [("refund", "A17", 25)]


async def test_a_decision_that_differs_from_the_one_taken_is_refused(dock, desk, host):
    http = await host(dock([REFUND, "Refunded."], *desk.tools))
    waiting = (await http.post("/runs", json=ASK)).json()
    await http.post("/runs/r1/resume", json=decide(waiting), headers=BOSS)
    for body, user in [
        (decide(waiting, False), BOSS),
        (decide(waiting, input={"order_id": "A17", "amount": 1}), BOSS),
        (decide(waiting), as_user("boss2")),
    ]:
        assert refused(await http.post("/runs/r1/resume", json=body, headers=user)) == (409, "invalid_resume")


async def test_a_resumed_tool_runs_as_the_requester_with_current_rights(dock, host):
    @tool(requires_approval=True)
    def whoami(ctx: ToolContext) -> dict:
        """Say who is asking."""
        return ctx.context

    agent = dock([call("whoami"), "Done."], whoami)
    http = await host(agent, context_for=lambda user, tenant: {"user": user, "looked_up_in": tenant})
    waiting = (await http.post("/runs", json=ASK)).json()
    result = (await http.post("/runs/r1/resume", json=decide(waiting), headers=BOSS)).json()
    assert result["toolResults"][0]["output"] == {"user": "ann", "looked_up_in": "acme"}
    assert result["decisions"][0]["decidedBy"] == "boss"


async def test_without_context_for_a_reviewer_runs_nothing(dock, desk, host, caplog):
    http = await host(dock([REFUND], *desk.tools), context_for=None)
    waiting = (await http.post("/runs", json=ASK)).json()
    assert (await http.post("/runs/r1/resume", json=decide(waiting), headers=BOSS)).status_code == 500
    assert "needs context_for" in caplog.text
    assert (await status(http), desk.effects) == ("waiting_for_approval", [])


async def test_only_those_who_may_decide_see_and_answer_a_request(dock, desk, host):
    http = await host(dock([REFUND, "Refunded."], *desk.tools))
    own = as_user("ann", approves="own")
    waiting = (await http.post("/runs", json=ASK)).json()
    for user, status in ((as_user("ann"), 403), (as_user("bob", approves="own"), 404)):
        assert (await http.get("/approvals", headers=user)).json()["items"] == []
        answer = await http.post("/runs/r1/resume", json=decide(waiting), headers=user)
        assert answer.status_code == status
    for user in (own, BOSS):
        (listed,) = (await http.get("/approvals", headers=user)).json()["items"]
        assert listed["approvalRequests"] == waiting["approvalRequests"]
    typo = await http.post("/runs/r1/resume", json=decide(waiting, input={"amount": "x"}), headers=own)
    assert refused(typo) == (422, "tool_input_invalid")
    await http.post(
        "/runs/r1/resume", json=decide(waiting, input={"order_id": "B", "amount": 5}), headers=own
    )
    assert desk.effects == [("refund", "B", 5)]


async def test_a_tenant_reaches_nothing_of_another(dock, desk, host):
    http = await host(dock([REFUND], *desk.tools))
    approval = decide((await http.post("/runs", json=ASK)).json())
    other = as_user("boss", tenant="globex")
    for path in ("/runs/r1", "/runs/r1/events", "/sessions/s1"):
        assert (await http.get(path, headers=other)).status_code == 404
    for action in ("stop", "recover", "resume", "resume/stream"):
        assert (await http.post(f"/runs/r1/{action}", json=approval, headers=other)).status_code == 404
    for path in ("/runs", "/approvals", "/sessions"):
        assert (await http.get(path, headers=other)).json()["items"] == []
    assert (await http.get("/sessions/s1/history", headers=other)).json()["checkpoints"] == []
    await http.delete("/sessions/s1", headers=other)
    assert await status(http) == "waiting_for_approval"


@pytest.mark.parametrize(
    "field", ["context", "sessionNamespace", "principal", "systemPrompt", "maxSteps", "usage_limits"]
)
async def test_a_client_sets_nothing_that_is_the_hosts(dock, host, field):
    http = await host(dock(model := ScriptedModel([])))
    response = await http.post("/runs", json={**ASK, field: "x"})
    assert refused(response) == (422, "invalid_argument")
    assert field in response.json()["detail"]
    assert model.requests == []


async def test_a_client_cannot_sign_a_decision_for_another(dock, desk, host):
    http = await host(dock([REFUND], *desk.tools))
    forged = decide((await http.post("/runs", json=ASK)).json(), decidedBy="ceo")
    assert (await http.post("/runs/r1/resume", json=forged, headers=BOSS)).status_code == 422


async def test_the_hosts_options_apply_and_win(dock, desk, host):
    options = {"system_prompt": "Be brief.", "on_pending_approval": "refuse"}
    agent = dock(model := ScriptedModel([REFUND]), *desk.tools)
    http = await host(agent, identify=lambda _: Caller(principal="ann", namespace=None, options=options))
    waiting = (await http.post("/runs", json=ASK)).json()
    second = await http.post("/runs", json={**ASK, "runId": "r2", "onPendingApproval": "supersede"})
    assert model.requests[0].system_prompt == "Be brief."
    assert refused(second) == (409, "approval_pending")
    assert (second.json()["runId"], second.json()["approvalRequests"]) == ("r1", waiting["approvalRequests"])


async def test_a_busy_session_and_a_used_run_id_are_conflicts_and_stop_frees_it(dock, desk, host):
    http = await host(dock([call("slow"), "Next."], *desk.tools))
    first = asyncio.create_task(http.post("/runs", json=ASK))
    await desk.entered.wait()
    assert refused(await http.post("/runs", json={**ASK, "runId": "r2"})) == (409, "session_busy")
    assert refused(await http.delete("/sessions/s1")) == (409, "session_busy")
    assert refused(await http.post("/runs", json={**ASK, "prompt": "Other"})) == (409, "run_conflict")
    assert refused(await http.post("/runs", json={**ASK, "sessionId": "s2"}, headers=BOSS)) == (
        409,
        "run_conflict",
    )
    queued = asyncio.create_task(http.post("/runs", json={**ASK, "runId": "r2", "onBusy": "wait"}))
    assert (await http.post("/runs/r1/stop")).json() == {"stopped": True}
    assert (await first).json()["status"] == "cancelled"
    assert (await queued).json()["text"] == "Next."
    assert (await http.post("/runs/r1/stop")).json() == {"stopped": False}


async def test_sessions_are_read_paged_and_deleted(dock, host):
    http = await host(dock(lambda _: "Noted."))
    for session in ("s1", "s1", "s2"):
        await http.post("/runs", json={"sessionId": session, "prompt": [{"type": "text", "text": "Hi"}]})
    first = (await http.get("/sessions", params={"limit": 1})).json()
    rest = (await http.get("/sessions", params={"cursor": first["nextCursor"]})).json()
    assert [each["sessionId"] for each in first["items"] + rest["items"]] == ["s2", "s1"]
    assert len((await http.get("/sessions/s1")).json()["messages"]) == 4
    history = (await http.get("/sessions/s1/history")).json()["checkpoints"]
    assert [len(each["messages"]) for each in history] == [4, 2]
    assert len((await http.get("/runs", params={"status": "completed"})).json()["items"]) == 3
    assert (await http.delete("/sessions/s1")).status_code == 204
    assert refused(await http.get("/sessions/s1")) == (404, "session_not_found")


async def test_an_orphaned_run_ends_its_stream_with_an_error_and_is_recovered(dock, host, sqlite):
    http = await host(dock(["Recovered."], checkpoint=sqlite.open()))
    async with doomed_run(sqlite.url) as kill, http.stream("GET", "/runs/r1/events") as response:
        kill()
        last = frames((await response.aread()).decode())[-1]
    assert (last["type"], last["code"]) == ("error", "run_orphaned")
    assert refused(await http.post("/runs/r1/recover", headers=as_user("bob"))) == (404, "run_not_found")
    assert refused(await http.post("/runs", json=ASK, headers=as_user("bob", sees="any"))) == (
        409,
        "run_conflict",
    )
    assert (await http.post("/runs/r1/recover")).json()["text"] == "Recovered."


async def test_a_providers_words_reach_the_log_and_not_the_client(dock, host, caplog):
    http = await host(dock([ModelError("Bad key for org-SECRET", code="model_authentication")]))
    streamed, result = await http.post("/runs/stream", json=ASK), await http.post("/runs", json=ASK)
    assert frames(streamed.text)[-1]["code"] == result.json()["errorCode"] == "model_authentication"
    assert "SECRET" not in streamed.text + result.text
    assert "SECRET" in caplog.text


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (HTTPException(401, "Sign in."), 401),
        (KeyError("SECRET"), 500),
        (None, 500),
        ({"principal": "a"}, 500),
    ],
)
async def test_nothing_runs_unless_the_host_gives_a_caller(dock, host, outcome, expected):
    async def identify(_):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    http = await host(dock(model := ScriptedModel([])), identify=identify)
    response = await http.post("/runs", json=ASK)
    assert (response.status_code, model.requests) == (expected, [])
    assert "SECRET" not in response.text


async def test_a_database_out_of_reach_is_503_without_its_details(dock, host, postgres):
    http = await host(dock(["Hello."], checkpoint=postgres.open(outage_timeout=0.3)))
    if postgres.server is None:
        pytest.skip("The server isn't ours to stop.")
    postgres.server.stop()
    response = await http.post("/runs", json=ASK)
    assert refused(response) == (503, "storage_unavailable")
    assert "Postgres" not in response.text


@pytest.mark.parametrize(
    ("body", "expected", "named"),
    [
        (b"{", 422, "JSON"),
        (b"[]", 422, "body"),
        (b'{"sessionId": "s"}', 422, "prompt"),
        (b'{"sessionId": "s", "prompt": " "}', 422, "prompt"),
        (b'{"sessionId": "a/b", "prompt": "x"}', 422, "sessionId"),
        (b'{"sessionId": "\\ud800", "prompt": "x"}', 422, "JSON"),
        (b'{"sessionId": "s", "prompt": [{"type": "tool-result"}]}', 422, "prompt"),
        (b"[" * 150 + b"]" * 150, 422, "100 levels"),
        (b"[" * 4000, 422, "JSON"),
        (b" " * 5001, 413, "Too Large"),
    ],
    ids=range(10),
)
async def test_a_bad_body_is_refused_with_its_cause(dock, host, body, expected, named):
    http = await host(dock([]), max_body_bytes=5000)
    response = await http.post("/runs", content=body, headers={"content-type": "application/json"})
    assert response.status_code == expected
    assert named in response.text


async def test_a_form_that_another_site_could_post_starts_nothing(dock, host):
    http = await host(dock(["Hello."]))
    response = await http.post("/runs", content=json.dumps(ASK), headers={"content-type": "text/plain"})
    assert response.status_code == 422


async def test_openapi_describes_the_routes_and_all_that_they_refer_to(dock, host):
    text = (await (await host(dock([]))).get("/openapi.json")).text
    spec = json.loads(text)
    referred = {part.partition('"')[0] for part in text.split('"#/components/schemas/')[1:]}
    assert {"RunRequest", "RunResponse", "Problem", "InterruptRequiredEvent"} <= referred
    assert referred <= spec["components"]["schemas"].keys()
    assert spec["paths"]["/runs/stream"]["post"]["responses"]["200"]["content"].keys() == {
        "text/event-stream",
        "application/x-ndjson",
    }
    assert spec["servers"] == [{"url": "/agent"}]

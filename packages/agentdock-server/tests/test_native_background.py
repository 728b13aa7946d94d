"""Submitted runs, calls in the background and the user's own answers, over the native API."""

import asyncio

import pytest

from agentdock import ToolContext, tool
from agentdock_toolkit.advanced import define_hook
from support.agents import call
from support.native import as_user, context_for, frames, hosted

ASK = {"sessionId": "s1", "runId": "r1", "prompt": "Go."}
REFUND = call("refund", {"order_id": "A17", "amount": 25})
BOB, BOSS = as_user("bob", approves="own"), as_user("boss")
WORKER = {"name": "support", "context_for": context_for}


@tool
async def size(ctx: ToolContext) -> int:
    return await ctx.ask("Which size?", answer=int)


def answer(run, **fields):
    return {
        "decisions": [{"approvalId": run["approvalRequests"][0]["approvalId"], "approved": True, **fields}]
    }


async def items(http, path, user=None):
    return [each["runId"] for each in (await http.get(path, headers=user)).json()["items"]]


async def test_a_submitted_run_is_followed_to_its_end_and_a_repeat_joins_it(dock):
    async with hosted(dock(["Done."], **WORKER), context_for=None) as http:
        for _ in range(2):
            response = await http.post("/runs/submit", json=ASK)
            assert (response.status_code, response.json()["principal"]) == (202, "ann")
        assert frames((await http.get("/runs/r1/events")).text)[-1]["type"] == "run.completed"
        assert await items(http, "/runs") == ["r1"]


@pytest.mark.parametrize("when", [{"after": 3600}, {"at": "2030-01-01T09:00:00+01:00"}])
async def test_a_queued_run_is_its_callers_to_read_follow_and_stop(dock, when):
    async with hosted(dock([], **WORKER)) as http:
        assert (await http.post("/runs/submit", json=ASK | when)).json()["status"] == "queued"
        assert await items(http, "/runs?status=queued") == ["r1"]
        for other in (BOB, BOSS):
            assert await items(http, "/runs", other) == []
            assert (await http.post("/runs/r1/stop", headers=other)).status_code == 404
            assert (await http.post("/runs/submit", json=ASK, headers=other)).status_code == 404
            assert (await http.delete("/sessions/s1", headers=other)).status_code == 404
        assert (await http.post("/runs/r1/recover")).json()["code"] == "run_queued"
        decisions = {"decisions": [{"approvalId": "a", "approved": True}]}
        assert (await http.post("/runs/r1/resume", json=decisions)).json()["code"] == "invalid_resume"
        async with http.stream("GET", "/runs/r1/events") as events:
            assert (await http.post("/runs/r1/stop")).json() == {"stopped": True}
            assert [each["type"] for each in frames((await events.aread()).decode())] == ["run.cancelled"]


async def test_a_wrong_time_or_a_full_queue_is_refused(dock, monkeypatch):
    monkeypatch.setattr("agentdock.work.submitting.MAX_QUEUED", 1)
    later = {"sessionId": "s1", "prompt": "Go.", "after": 3600}
    async with hosted(dock([], **WORKER)) as http:
        for wrong in ({"after": -1}, {"after": 1e300}, {"at": "2030-01-01T09:00:00Z"}, {"at": "2030-01-01"}):
            assert (await http.post("/runs/submit", json=later | wrong)).status_code == 422
        assert [(await http.post("/runs/submit", json=later)).status_code for _ in range(2)] == [202, 429]


async def test_only_its_owner_cancels_a_call_in_the_background(dock):
    @tool
    async def pay(ctx: ToolContext) -> None:
        await ctx.wait_for("paid")

    async with hosted(dock([call("pay"), "Waiting."], pay, **WORKER)) as http:
        await http.post("/runs", json=ASK)
        (waiting,) = (await http.get("/sessions/s1")).json()["backgroundCalls"]
        path = f"/sessions/s1/calls/{waiting['toolCallId']}/cancel"
        assert (await http.post(path, headers=BOSS)).status_code == 404
        assert [(await http.post(path)).json()["cancelled"] for _ in range(2)] == [True, False]


async def test_a_question_is_the_users_to_answer_and_shows_reviewers_nothing(dock):
    async with hosted(dock([call("size"), "Done."], size)) as http:
        run = (await http.post("/runs", json=ASK)).json()
        assert await items(http, "/approvals", as_user("ann", approves="own")) == []
        assert await items(http, "/approvals", BOSS) == await items(http, "/runs", BOSS) == []
        for user, status in ((BOSS, 404), (as_user("boss", sees="any"), 403)):
            response = await http.post("/runs/r1/resume", json=answer(run, output=9), headers=user)
            assert response.status_code == status
        statuses = [
            (await http.post("/runs/r1/resume", json=answer(run, output=given))).status_code
            for given in ("large", 9, 9, 10)
        ]
        assert statuses == [422, 200, 200, 409]
        assert (await http.post("/runs/r1/recover")).json()["toolResults"][0]["output"] == 9
        assert (await http.get("/runs/r1", headers=BOSS)).status_code == 404


async def test_a_run_passes_from_the_reviewer_to_the_user_under_the_agents_own_context_for(dock):
    @tool(requires_approval=True)
    async def swap(ctx: ToolContext) -> list:
        return [ctx.context["user"], await ctx.ask("Which size?")]

    async with hosted(dock([call("swap"), "Done."], swap, **WORKER), context_for=None) as http:
        run = (await http.post("/runs", json=ASK)).json()
        assert (await http.post("/runs/r1/resume", json=answer(run))).status_code == 403
        for _ in range(2):
            asked = (await http.post("/runs/r1/resume", json=answer(run), headers=BOSS)).json()
            assert asked["approvalRequests"][0]["prompt"] == "Which size?"
        for action in ("resume", "stop"):
            response = await http.post(f"/runs/r1/{action}", json=answer(asked, output="S"), headers=BOSS)
            assert response.status_code == 403
        done = (await http.post("/runs/r1/resume", json=answer(asked, output="L"))).json()
        assert done["toolResults"][0]["output"] == ["ann", "L"]


async def test_a_customer_who_approves_their_own_calls_cannot_answer_a_hook(dock):
    paid = define_hook(name="paid", answer=bool)

    @tool
    async def order(ctx: ToolContext) -> bool:
        return await paid.wait(ctx, "A17")

    async with hosted(dock([call("order"), "Shipped."], order)) as http:
        run = (await http.post("/runs", json=ASK, headers=BOB)).json()
        assert (await http.post("/runs/r1/resume", json=answer(run), headers=BOB)).status_code == 403
        assert (await items(http, "/approvals", BOB), await items(http, "/approvals", BOSS)) == ([], ["r1"])
        assert (await http.post("/runs/r1/resume", json=answer(run), headers=BOSS)).json()[
            "text"
        ] == "Shipped."


async def test_a_question_and_a_client_tool_are_answered_over_ag_ui(dock):
    from agentdock import client_tool

    locate = client_tool(name="locate", description="", input={"type": "object"})
    body = {"threadId": "s1", "runId": "r1", "messages": [{"id": "m", "role": "user", "content": "Go."}]}
    async with hosted(dock([[call("size"), call("locate")], "Done."], size, locate)) as http:
        asked = frames((await http.post("/ag-ui", json=body)).text)[-1]["outcome"]["interrupts"]
        assert [each["reason"] for each in asked] == ["input_required", "client_tool"]
        assert asked[0]["message"] == "Which size?"
        assert asked[0]["responseSchema"]["properties"]["output"]["type"] == "integer"
        resume = [
            {"interruptId": each["id"], "status": "resolved", "payload": {"approved": True, "output": output}}
            for each, output in zip(asked, (9, "Oslo"), strict=True)
        ]
        events = frames((await http.post("/ag-ui", json=body | {"runId": "r2", "resume": resume})).text)
        assert {each["content"] for each in events if each["type"] == "TOOL_CALL_RESULT"} == {"9", "Oslo"}


async def test_a_refusal_by_a_function_of_the_run_is_the_callers_error(dock):
    from agentdock import AgentDock, RefusedError

    def model_for(run):
        raise RefusedError("acme has no plan.", code="no_plan")

    async with AgentDock(model_for) as agent, hosted(agent) as http:
        response = await http.post("/runs", json=ASK)
        assert (response.status_code, response.json()["code"]) == (403, "no_plan")


async def test_a_request_whose_run_is_handed_over_is_told_which_run_to_rejoin(dock, desk, sqlite):
    first = dock([call("slow")], *desk.tools, checkpoint=sqlite.open(), **WORKER)
    async with hosted(first) as http:
        request = asyncio.create_task(http.post("/runs", json={"sessionId": "s1", "prompt": "Go."}))
        await desk.entered.wait()
        closing = asyncio.create_task(first.close(30))
        await asyncio.sleep(0)
        desk.proceed.set()
        response, _ = await asyncio.gather(request, closing)
    assert (response.status_code, response.json()["code"]) == (409, "run_handed_over")
    second = dock(["Done."], *desk.tools, checkpoint=sqlite.open(), **WORKER)
    await second.initialize()
    async with hosted(second) as http:
        events = await http.get(f"/runs/{response.json()['runId']}/events")
        assert frames(events.text)[-1]["type"] == "run.completed"

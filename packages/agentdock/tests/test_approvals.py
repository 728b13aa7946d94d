import asyncio
import time
from decimal import Decimal

import pytest

from agentdock import (
    ApprovalDecision,
    ApprovalPendingError,
    Authorization,
    InvalidResumeError,
    ToolCall,
    ToolContext,
    tool,
)
from agentdock_contracts import reduce_agent_events
from agentdock_models import ScriptedModel
from support.agents import Desk, approve, call, codes, collect, told
from support.provider import Call

REFUND = Call("refund", {"order_id": "A17", "amount": 25})


async def test_a_plain_and_a_gated_call_wait_together_and_each_run_once(dock, desk, provider, checkpoint):
    provider.queue([Call("lookup", {"order_id": "A17"}), REFUND], "Refunded.")
    agent = dock(provider.model(), *desk.tools, checkpoint=checkpoint)

    waiting = await agent.run("Refund it.", session_id="s")
    assert waiting.status == "waiting_for_approval"
    assert [request.tool_call.name for request in waiting.approval_requests] == ["refund"]
    assert waiting.approval_requests[0].approval_id != waiting.approval_requests[0].tool_call.tool_call_id
    assert (await agent.get_session("s")).pending_approvals == waiting.approval_requests
    assert desk.effects == []

    result = await agent.resume(waiting.run_id, approve(waiting), session_id="s")
    assert (result.status, result.text, result.steps_completed) == ("completed", "Refunded.", 2)
    assert sorted(desk.effects) == [("lookup", "A17"), ("refund", "A17", 25)]
    assert [message.role for message in result.messages] == ["user", "assistant", "tool", "tool", "assistant"]
    assert (await agent.get_session("s")).pending_approvals == []


async def test_decisions_match_requests_by_id_in_any_order(dock, desk, provider):
    provider.queue([REFUND, Call("refund", {"order_id": "B2", "amount": 900})], "One done.")
    agent = dock(provider.model(), *desk.tools)
    waiting = await agent.run("Refund both.", session_id="s")
    first, second = waiting.approval_requests

    decisions = [
        {
            "approvalId": second.approval_id,
            "approved": False,
            "reason": "Too much",
            "decidedBy": "reviewer-7",
        },
        ApprovalDecision(approval_id=first.approval_id, approved=True),
    ]
    result = await agent.resume(waiting.run_id, decisions, session_id="s")

    assert desk.effects == [("refund", "A17", 25)]
    assert codes(result) == ["tool_rejected"]
    assert "Too much" in told(provider.requests[-1])[1]
    assert [(each.approved, each.decided_by) for each in result.decisions] == [
        (True, None),
        (False, "reviewer-7"),
    ]
    assert abs(result.decisions[0].decided_at.timestamp() - time.time()) < 60


@pytest.mark.parametrize(
    "decisions",
    [
        lambda now, earlier: [],
        lambda now, earlier: now[:1],
        lambda now, earlier: [*now, now[0]],
        lambda now, earlier: [*now, {"approval_id": "apr_other", "approved": True}],
        lambda now, earlier: earlier,
        lambda now, earlier: [{"approval_id": each.approval_id, "approved": "no"} for each in now],
        lambda now, earlier: [{"approval_id": each.approval_id, "approved": 1} for each in now],
        lambda now, earlier: [{**each.model_dump(), "inputs": {"amount": 1}} for each in now],
        lambda now, earlier: [each.model_copy(update={"input": {"amount": "all"}}) for each in now],
        lambda now, earlier: None,
    ],
    ids=[
        "none",
        "missing",
        "repeated",
        "unknown",
        "earlier",
        "text",
        "number",
        "typo",
        "bad edit",
        "no list",
    ],
)
async def test_wrong_decisions_raise_and_the_run_still_waits(dock, desk, provider, decisions):
    provider.queue(REFUND, [REFUND, REFUND], "Done.")
    agent = dock(provider.model(), *desk.tools)
    first = await agent.run("Refund.", session_id="s")
    waiting = await agent.resume(first.run_id, approve(first, False), session_id="s")

    with pytest.raises(InvalidResumeError):
        await agent.resume(waiting.run_id, decisions(approve(waiting), approve(first)), session_id="s")

    assert desk.effects == []
    assert (await agent.get_run(waiting.run_id)).status == "waiting_for_approval"
    assert (await agent.resume(waiting.run_id, approve(waiting), session_id="s")).status == "completed"


@pytest.mark.parametrize("ending", ["resumed", "stopped", "deleted"])
async def test_a_run_that_has_ended_cant_be_resumed(dock, desk, provider, ending):
    provider.queue(REFUND, "Not refunded.")
    agent = dock(provider.model(), *desk.tools)
    waiting = await agent.run("Refund.", session_id="s")
    if ending == "resumed":
        await agent.resume(waiting.run_id, approve(waiting, False), session_id="s")
    else:
        assert await (agent.stop(waiting.run_id) if ending == "stopped" else agent.delete_session("s"))

    with pytest.raises(InvalidResumeError):
        await agent.resume(waiting.run_id, approve(waiting), session_id="s")
    assert desk.effects == []
    assert (await agent.get_session("s") is None) == (ending == "deleted")


async def test_a_double_click_refunds_once(dock, desk, provider, checkpoint):
    provider.queue(REFUND, "Refunded.")
    agent = dock(provider.model(), *desk.tools, checkpoint=checkpoint)
    waiting = await agent.run("Refund.", session_id="s")

    clicks = [agent.resume(waiting.run_id, approve(waiting), session_id="s") for _ in range(10)]
    outcomes = await asyncio.gather(*clicks, return_exceptions=True)

    assert sorted(type(each).__name__ for each in outcomes) == ["InvalidResumeError"] * 9 + ["RunResult"]
    assert desk.effects == [("refund", "A17", 25)]


async def test_a_wrong_resume_doesnt_turn_away_a_right_one_beside_it(dock, desk, provider, sqlite):
    provider.queue(REFUND, "Refunded.")
    agent = dock(provider.model(), *desk.tools, checkpoint=sqlite.open())
    waiting = await agent.run("Refund.", session_id="s")

    wrong, right = await asyncio.gather(
        agent.resume(waiting.run_id, [], session_id="s"),
        agent.resume(waiting.run_id, approve(waiting), session_id="s"),
        return_exceptions=True,
    )
    assert isinstance(wrong, InvalidResumeError)
    assert right.status == "completed"


async def test_a_new_prompt_is_refused_or_supersedes_a_waiting_run(dock, desk, provider, checkpoint):
    provider.queue([Call("lookup", {"order_id": "A17"}), REFUND], "Hello.")
    agent = dock(provider.model(), *desk.tools, checkpoint=checkpoint)
    waiting = await agent.run("Refund.", session_id="s")

    with pytest.raises(ApprovalPendingError) as refused:
        await agent.run("Never mind.", session_id="s", run_id="second")
    assert (refused.value.run_id, refused.value.approval_requests) == (
        waiting.run_id,
        waiting.approval_requests,
    )
    assert await agent.get_run("second") is None

    result = await agent.run("Never mind.", session_id="s", run_id="second", on_pending_approval="supersede")
    assert result.text == "Hello."
    assert desk.effects == []
    assert all("cancelled before the call started" in text for text in told(provider.requests[-1]))
    assert (await agent.get_run(waiting.run_id)).status == "cancelled"
    assert (await collect(agent.events("second", session_id="s")))[-1].type == "run.completed"


async def test_permission_is_checked_again_with_the_resumers_context(dock, provider):
    desk = Desk(authorize=lambda call, context: Authorization(context["may_refund"], "Refunds are off."))
    provider.queue(REFUND, "Sorry.")
    agent = dock(provider.model(), *desk.tools)
    waiting = await agent.run("Refund.", {"may_refund": True}, session_id="s")

    result = await agent.resume(waiting.run_id, approve(waiting), {"may_refund": False}, session_id="s")

    assert codes(result) == ["authorization_denied"]
    assert "Refunds are off." in told(provider.requests[-1])[0]
    assert desk.effects == []


def broken(call, context):
    raise RuntimeError("the password is hunter2")


async def deaf(call, context):
    try:
        await asyncio.sleep(60)
    except asyncio.CancelledError:
        await asyncio.sleep(0.5)
    return True


async def refuses(call, context):
    return False


@pytest.mark.parametrize(
    ("rules", "code"),
    [
        ({"authorize": broken}, "authorization_failed"),
        ({"authorize": lambda call, context: None}, "authorization_failed"),
        ({"authorize": lambda call, context: "no"}, "authorization_failed"),
        ({"authorize": lambda call, context: Authorization("false")}, "authorization_failed"),
        ({"authorize": lambda call, context: refuses(call, context)}, "authorization_denied"),
        ({"authorize": lambda call, context: time.sleep(1) or True}, "authorization_timeout"),
        ({"authorize": deaf}, "authorization_timeout"),
        ({"requires_approval": broken}, "authorization_failed"),
        ({"requires_approval": lambda call, context: None}, "authorization_failed"),
        ({"requires_approval": deaf}, "authorization_timeout"),
    ],
)
async def test_a_rule_that_gives_no_clear_yes_keeps_the_tool_from_running(dock, provider, rules, code):
    desk = Desk(**rules)
    provider.queue(REFUND, "Sorry.")

    result = await dock(provider.model(), *desk.tools).run(
        "Refund.", session_id="s", authorization_timeout=0.2
    )

    assert (result.status, codes(result), desk.effects) == ("completed", [code], [])
    assert "hunter2" not in result.model_dump_json()


async def test_a_predicate_sees_the_input_that_the_tool_will_get(dock):
    @tool(requires_approval=lambda call, context: call.input["amount"] > context["limit"])
    def pay(amount: float = 500) -> float:
        return amount

    agent = dock([call("pay", {"amount": 5}), call("pay")], pay)
    result = await agent.run("Pay.", {"limit": 100}, session_id="s")

    assert [each.output for each in result.tool_results] == [5]
    assert result.status == "waiting_for_approval"


async def test_a_neighbour_that_needs_approval_by_the_time_of_the_resume_is_asked_for(dock, desk):
    gated = tool(lambda: "sent", name="send", requires_approval=lambda call, context: context == "strict")
    agent = dock([[call("refund", REFUND.input), call("send")], "Done."], gated, *desk.tools)
    waiting = await agent.run("Go.", "lax", session_id="s")

    again = await agent.resume(waiting.run_id, approve(waiting), "strict", session_id="s")
    assert [request.tool_call.name for request in again.approval_requests] == ["send"]
    result = await agent.resume(again.run_id, approve(again), "strict", session_id="s")
    assert [each.output for each in result.tool_results] == ["refunded 25", "sent"]


async def test_edited_input_runs_and_the_model_is_told(dock, desk, provider):
    provider.queue(REFUND, "Refunded less.")
    agent = dock(provider.model(), *desk.tools)
    waiting = await agent.run("Refund.", session_id="s")
    edit = {"order_id": "A17", "amount": 10}

    result = await agent.resume(waiting.run_id, approve(waiting, input=edit), session_id="s")

    assert desk.effects == [("refund", "A17", 10)]
    assert 'changed the arguments to {"order_id":"A17","amount":10}' in told(provider.requests[-1])[0]
    assert result.tool_calls[0].input == edit
    state = reduce_agent_events(await collect(agent.events(waiting.run_id, session_id="s")))
    assert state.tool_calls == result.tool_calls


async def test_edited_input_is_authorized_again(dock):
    desk = Desk(authorize=lambda call, context: call.input["amount"] < 100)
    agent = dock([call("refund", REFUND.input), "Sorry."], *desk.tools)
    waiting = await agent.run("Refund.", session_id="s")

    edit = approve(waiting, input={"order_id": "A17", "amount": 9000})
    assert codes(await agent.resume(waiting.run_id, edit, session_id="s")) == ["authorization_denied"]
    assert desk.effects == []


async def test_a_pending_call_is_checked_against_the_tool_as_it_is_on_resume(dock, desk, sqlite):
    @tool
    def refund(order_id: str, cents: int) -> None:
        raise AssertionError

    first = dock(
        [[call("refund", REFUND.input), call("lookup", {"order_id": "A"})]],
        *desk.tools,
        checkpoint=sqlite.open(),
    )
    waiting = await first.run("Refund.", session_id="s")

    upgraded = dock(["Sorry."], refund, checkpoint=sqlite.open())
    result = await upgraded.resume(waiting.run_id, approve(waiting), session_id="s")
    assert codes(result) == ["tool_input_invalid", "tool_unknown"]


async def test_options_are_stored_with_the_run_and_a_resume_may_override_them(dock, desk, sqlite):
    refund = call("refund", REFUND.input)
    first = dock(["Hello.", refund], *desk.tools, checkpoint=sqlite.open())
    options = {"session_id": "s", "system_prompt": "Be brief.", "max_steps": 3}
    await first.run("Hi.", **options)
    waiting = await first.run("Refund.", **options)

    model = ScriptedModel([refund, refund])
    other = dock(model, *desk.tools, checkpoint=sqlite.open(), defaults={"system_prompt": "Be long."})
    waiting = await other.resume(waiting.run_id, approve(waiting), session_id="s", system_prompt="Be kind.")
    waiting = await other.resume(waiting.run_id, approve(waiting), session_id="s")
    result = await other.resume(waiting.run_id, approve(waiting), session_id="s")

    assert [request.system_prompt for request in model.requests] == ["Be kind.", "Be brief."]
    assert result.error_code == "agent_step_limit"


async def test_an_approval_that_comes_too_late_is_a_rejection(dock, desk, provider):
    provider.queue(REFUND, "Too late.", REFUND, "Refunded.")
    agent = dock(provider.model(), *desk.tools)
    waiting = await agent.run("Refund.", session_id="s", approval_timeout=0.05)
    await asyncio.sleep(0.06)

    result = await agent.resume(waiting.run_id, approve(waiting), session_id="s")
    assert (codes(result), desk.effects, result.decisions[0].approved) == (["tool_rejected"], [], False)
    assert "expired" in told(provider.requests[-1])[0]

    waiting = await agent.run("Refund.", session_id="s", approval_timeout=60)
    assert waiting.approval_requests[0].expires_at.timestamp() > time.time()
    assert codes(await agent.resume(waiting.run_id, approve(waiting), session_id="s")) == []


async def test_expired_requests_dont_block_the_session(dock, desk, provider):
    provider.queue(REFUND, "Hello.")
    agent = dock(provider.model(), *desk.tools, defaults={"approval_timeout": 0.05})
    waiting = await agent.run("Refund.", session_id="s")
    await asyncio.sleep(0.06)

    assert (await agent.run("Hello?", session_id="s")).text == "Hello."
    assert (await agent.get_run(waiting.run_id)).status == "cancelled"


async def test_a_repeat_of_a_call_that_timed_out_has_the_same_key_and_a_warning(dock, provider, sqlite):
    keys = []

    @tool(requires_approval=True, timeout=0.1)
    async def refund(order_id: str, amount: float, ctx: ToolContext, note: str = "") -> str:
        keys.append(ctx.idempotency_key)
        await asyncio.sleep(60 if len(keys) == 1 else 0)
        return "refunded"

    respelled = Call("refund", {"note": "", "amount": 25.0, "order_id": "A17"})
    provider.queue(REFUND, Call("refund", {"order_id": "A17", "amount": 26}), respelled, REFUND, "Done.")
    result = await dock(provider.model(), refund, checkpoint=sqlite.open()).run("Refund.", session_id="s")
    warnings = []
    while result.approval_requests:
        warnings.append(bool(result.approval_requests[0].warning))
        restarted = dock(provider.model(), refund, checkpoint=sqlite.open())
        result = await restarted.resume(result.run_id, approve(result), session_id="s")

    assert codes(result) == ["tool_timeout"]
    assert "may have taken effect" in told(provider.requests[1])[0]
    assert warnings == [False, False, True, False]
    assert keys[2] == keys[0]
    assert len(set(keys)) == 3


async def test_a_suspended_call_is_entered_again_with_its_answers_and_its_timeout_paused(dock, desk, sqlite):
    entries = []

    @tool(timeout=0.5)
    def transfer(ctx: ToolContext) -> str:
        entries.append(ctx.idempotency_key)
        if not ctx.decisions:
            ctx.suspend(ToolCall(tool_call_id="q", name="confirm_rate", input={"rate": 1.1}))
        return f"rate {ctx.decisions[0].input['rate']}"

    replies = [[call("transfer"), call("lookup", {"order_id": "A"})]]
    waiting = await dock(replies, transfer, *desk.tools, checkpoint=sqlite.open()).run("Go.", session_id="s")
    assert [request.tool_call.name for request in waiting.approval_requests] == ["confirm_rate"]
    await asyncio.sleep(0.6)

    agent = dock(["Sent."], transfer, *desk.tools, checkpoint=sqlite.open())
    result = await agent.resume(waiting.run_id, approve(waiting, input={"rate": 1.2}), session_id="s")
    assert result.tool_results[0].output == "rate 1.2"
    assert entries == [entries[0]] * 2
    assert desk.effects == [("lookup", "A")]


async def test_a_call_that_suspends_again_keeps_its_earlier_answers(dock, sqlite):
    @tool
    def survey(ctx: ToolContext) -> list:
        if len(ctx.all_decisions) < 2:
            ctx.suspend(ToolCall(tool_call_id="q", name="question", input={}))
        return [[each.reason for each in answers] for answers in (ctx.all_decisions, ctx.decisions)]

    result = await dock([call("survey")], survey, checkpoint=sqlite.open()).run("Go.", session_id="s")
    for reason in ("first", "second"):
        agent = dock(["Done."], survey, checkpoint=sqlite.open())
        result = await agent.resume(result.run_id, approve(result, reason=reason), session_id="s")
    assert result.tool_results[0].output == [["first", "second"], ["second"]]


async def test_time_used_before_a_suspension_still_counts(dock):
    @tool(timeout=0.5)
    async def transfer(ctx: ToolContext) -> None:
        await asyncio.sleep(0.3)
        if not ctx.decisions:
            ctx.suspend(ToolCall(tool_call_id="q", name="confirm", input={}))

    agent = dock([call("transfer"), "Sorry."], transfer)
    waiting = await agent.run("Go.", session_id="s")
    assert codes(await agent.resume(waiting.run_id, approve(waiting), session_id="s")) == ["tool_timeout"]


@pytest.mark.parametrize(("currency", "asks_again"), [("JPY", False), ("USD", True)])
async def test_a_request_shows_defaults_and_one_that_changes_is_asked_for_again(
    dock, sqlite, currency, asks_again
):
    def deployed(default, replies):
        @tool(requires_approval=True)
        def pay(amount: int, currency: str = default) -> str:
            return f"{amount} {currency}"

        return dock(replies, pay, checkpoint=sqlite.open())

    result = await deployed("JPY", [call("pay", {"amount": 900})]).run("Pay.", session_id="s")
    assert result.approval_requests[0].defaults == {"currency": "JPY"}

    agent = deployed(currency, ["Done."])
    result = await agent.resume(result.run_id, approve(result), session_id="s")
    if asks_again:
        assert result.approval_requests[0].defaults == {"currency": "USD"}
        result = await agent.resume(result.run_id, approve(result), session_id="s")
    assert result.tool_results[0].output == f"900 {currency}"


async def test_a_rule_gets_typed_values(dock):
    @tool(requires_approval=lambda call, context: call.input["amount"] > 10)
    def pay(amount: Decimal) -> None: ...

    result = await dock([call("pay", {"amount": "10.50"})], pay).run("Pay.", session_id="s")
    assert result.status == "waiting_for_approval"


async def test_a_resume_in_the_wrong_namespace_says_so(dock, desk):
    agent = dock([call("refund", REFUND.input)], *desk.tools)
    waiting = await agent.run("Refund.", session_id="s", session_namespace="acme")
    with pytest.raises(InvalidResumeError, match="of namespace None has no run"):
        await agent.resume(waiting.run_id, approve(waiting), session_id="s")

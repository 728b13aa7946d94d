import asyncio

import pytest

from agentdock import ToolContext, Usage, tool
from agentdock_models import ModelError, ScriptedModel
from support.agents import approve, call, codes, collect, until
from support.provider import Reply

REFUND = call("refund", {"order_id": "A17", "amount": 25})
DELEGATE = call("billing", {"task": "Refund order A17."})


@pytest.fixture
def family(dock):
    """Makes a parent whose one tool is a child agent."""

    def make(parent_replies, child_replies, *child_tools, tool_options=None, **options):
        child = dock(child_replies, *child_tools)
        billing = child.as_tool(name="billing", description="Handles billing.", **tool_options or {})
        return dock(parent_replies, billing, **options)

    return make


async def test_a_childs_answer_and_usage_reach_the_parent(family):
    @tool
    def whoami(ctx: ToolContext) -> list:
        return [ctx.context, ctx.session_namespace]

    child = ScriptedModel([call("whoami"), ["Refunded.", Usage(input_tokens=7)]])
    agent = family([DELEGATE, ["Done.", Usage(input_tokens=3)]], child, whoami)

    result = await agent.run("Go.", "user-1", session_id="s", session_namespace="acme")

    assert result.tool_results[0].output == "Refunded."
    assert child.requests[0].messages[0].text == "Refund order A17."
    assert child.requests[1].messages[-1].content[0].output == '["user-1","acme"]'
    assert (result.steps_completed, result.usage.requests, result.usage.input_tokens) == (2, 4, 10)


async def test_a_childs_approvals_reach_the_caller_and_survive_restarts(family, desk, database):
    def restarted(parent_replies, child_replies):
        return family(parent_replies, child_replies, *desk.tools, checkpoint=database.open())

    agent = restarted([DELEGATE], [REFUND])
    waiting = await agent.run("Go.", session_id="s", run_id="r")
    assert [
        run.approval_requests for run in (await agent.list_runs(status="waiting_for_approval")).items
    ] == [waiting.approval_requests]
    assert waiting.approval_requests[0].tool_call.name == "refund"

    edit = approve(waiting, input={"order_id": "A17", "amount": 5})
    waiting = await restarted([], [REFUND]).resume("r", edit, session_id="s")
    child = ScriptedModel(["Refunded once."])
    result = await restarted(["Done."], child).resume(
        "r", approve(waiting, False, reason="Enough."), session_id="s"
    )

    assert (result.status, result.tool_results[0].output, result.usage.requests) == (
        "completed",
        "Refunded once.",
        5,
    )
    assert desk.effects == [("refund", "A17", 5)]
    assert "Enough." in child.requests[0].messages[-1].content[0].output
    assert [each.session_id for each in (await agent.list_sessions()).items] == ["s"]
    assert [each.run_id for each in (await agent.list_runs()).items] == ["r"]
    await agent.delete_session("s")
    assert b"A17" not in await asyncio.to_thread(database.dump)


async def test_parallel_children_are_asked_for_together(family, desk):
    def child(request):
        return "Refunded." if request.messages[-1].role == "tool" else REFUND

    agent = family([[DELEGATE, DELEGATE], "Done."], child, *desk.tools)
    waiting = await agent.run("Go.", session_id="s")
    assert len(waiting.approval_requests) == 2

    result = await agent.resume(waiting.run_id, approve(waiting)[::-1], session_id="s")
    assert (result.status, len(set(desk.keys))) == ("completed", 2)


async def test_stopping_the_parent_stops_the_child(family):
    signals = []

    @tool
    async def slow(ctx: ToolContext) -> None:
        signals.append(ctx.signal)
        await asyncio.sleep(60)

    agent = family([DELEGATE, "Hello."], [call("slow")], slow)
    handle = await agent.stream("Go.", session_id="s")
    await until(lambda: signals)

    assert await agent.stop(handle.run_id)
    await until(signals[0].is_set)
    assert codes(await handle.result()) == ["tool_cancelled"]
    assert (await agent.run("Hi.", session_id="s")).text == "Hello."


async def test_children_share_the_parents_limits(family, desk):
    child = ScriptedModel(lambda request: ["One moment.", call("lookup", {"order_id": "A"})], delay=0.001)
    agent = family([[DELEGATE] * 3], child, *desk.tools)

    result = await agent.run("Go.", session_id="s", usage_limits={"max_requests": 6})

    assert (result.error_code, result.usage.requests, len(child.requests)) == ("agent_usage_limit", 6, 5)


async def test_a_child_that_fails_is_a_failed_call(family, desk):
    agent = family(
        [DELEGATE, "Sorry."], [call("lookup", {"order_id": "A"}), ModelError("Down.")], *desk.tools
    )
    result = await agent.run("Go.", session_id="s")
    assert codes(result) == ["tool_execution_failed"]
    assert "Down. It had called lookup" in result.tool_errors[0].message


async def test_a_child_whose_usage_is_unknown_cant_slip_past_a_limit(family, desk):
    child = ScriptedModel(lambda request: call("lookup", {"order_id": "A"}))
    agent = family([[DELEGATE, Usage(input_tokens=1, output_tokens=1, cost=0.001)]], child, *desk.tools)
    result = await agent.run("Go.", session_id="s", usage_limits={"max_cost": 1})
    assert (result.error_code, len(child.requests)) == ("agent_usage_limit", 1)


async def test_a_childs_answer_that_was_cut_off_is_marked(family, provider):
    provider.queue(Reply("Refund A17 but do NOT", finish="length"))
    result = await family([DELEGATE, "Done."], provider.model()).run("Go.", session_id="s")
    assert result.tool_results[0].output == "Refund A17 but do NOT\n[This answer was cut off.]"


async def test_an_agent_that_calls_itself_for_ever_is_cut_off(dock):
    agent = dock(lambda request: "Done." if request.messages[-1].role == "tool" else DELEGATE)
    agent.register_tool(agent.as_tool(name="billing", description=""))
    result = await agent.run("Go.", session_id="s")
    assert (result.status, result.usage.requests) == ("completed", 18)


def progress(events):
    return [event.content[0].text for event in events if event.type == "tool.progress"]


async def test_a_childs_work_shows_as_progress_and_isnt_told_again_after_a_pause(family, desk):
    @tool
    def scan(ctx: ToolContext) -> None:
        ctx.progress("Page 1")

    child = [["Let me look.", call("scan")], call("gone", {"text": "x" * 500}), REFUND, "Refunded."]
    agent = family([DELEGATE, "Done."], child, scan, *desk.tools)

    handle = await agent.stream("Go.", session_id="s")
    before = await collect(handle)
    after = await collect(
        await agent.resume_stream(handle.run_id, approve(await handle.result()), session_id="s")
    )

    assert progress(before) == [
        "Let me look.\n",
        "scan {}\n",
        "Page 1",
        'gone {"text":"' + "x" * 191 + "…\n",
        "gone failed (tool_unknown)\n",
        'refund {"order_id":"A17","amount":25}\n',
    ]
    assert progress(after) == ["Refunded.\n"]
    (asked,) = [event.tool_call.tool_call_id for event in before if event.type == "tool.called"]
    assert {event.tool_call_id for event in before + after if event.type == "tool.progress"} == {asked}


async def test_another_tool_can_choose_and_call_a_child(dock, desk):
    billing = dock([REFUND, "Refunded."], *desk.tools).as_tool(name="billing", description="")

    @tool(idempotent=True)
    async def escalate(order_id: str, ctx: ToolContext) -> str:
        return await billing(f"Refund {order_id}.", ctx)

    agent = dock([call("escalate", {"order_id": "A17"}), "Done."], escalate)
    waiting = await agent.run("Go.", session_id="s")
    result = await agent.resume(waiting.run_id, approve(waiting), session_id="s")
    assert (result.tool_results[0].output, desk.effects) == ("Refunded.", [("refund", "A17", 25)])


@pytest.mark.parametrize(("share_limits", "calls"), [(True, 28), (False, 75)])
async def test_children_that_share_limits_draw_on_the_parents_steps(family, desk, share_limits, calls):
    child = ScriptedModel(lambda request: call("lookup", {"order_id": "A"}))
    options = {"share_limits": share_limits}
    agent = family([[DELEGATE] * 3, "They gave up."], child, *desk.tools, tool_options=options)

    result = await agent.run("Go.", session_id="s", max_steps=30)

    assert (result.text, len(child.requests), result.usage.requests) == ("They gave up.", calls, calls + 2)
    assert all("agent_step_limit" in error.message for error in result.tool_errors)


async def test_a_childs_steps_count_against_its_parent_after_a_restart(family, desk, sqlite):
    def restarted(parent_replies, child_replies):
        options = {"tool_options": {"share_limits": True}, "checkpoint": sqlite.open()}
        return family(parent_replies, child_replies, *desk.tools, **options)

    waiting = await restarted([DELEGATE], [REFUND]).run("Go.", session_id="s", max_steps=5)
    agent = restarted(lambda request: call("unknown"), ["Refunded."])
    result = await agent.resume(waiting.run_id, approve(waiting), session_id="s")

    assert (result.error_code, result.steps_completed, result.usage.requests) == ("agent_step_limit", 3, 5)


async def test_a_child_that_shares_limits_has_those_of_the_calling_run(family, desk):
    child = ScriptedModel([call("lookup", {"order_id": "A" * 500}), "Done."])
    agent = family([DELEGATE, "Done."], child, *desk.tools, tool_options={"share_limits": True})
    await agent.run("Go.", session_id="s", max_tool_result_chars=20)
    assert "A" * 20 not in child.requests[1].messages[-1].content[0].output

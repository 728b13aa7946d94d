import asyncio

import pytest
from pydantic import BaseModel, field_validator

from agentdock import InvalidResumeError, ToolContext, client_tool, tool
from support.agents import approve, call, codes, until, worker_options


class Address(BaseModel):
    city: str

    @field_validator("city")
    @classmethod
    def _is_served(cls, city):
        assert city != "Atlantis"
        return city


@tool
async def deliver(ctx: ToolContext) -> str:
    address = await ctx.ask("Where to?", answer=Address)
    return f"{address.city}, {await ctx.ask('When?')}"


locate = client_tool(
    name="locate", description="", input={"type": "object", "properties": {"exact": {"type": "boolean"}}}
)


async def answer(agent, waiting, output, **fields):
    return await agent.resume(waiting.run_id, approve(waiting, output=output, **fields), session_id="s")


@pytest.mark.parametrize("in_child", [False, True])
async def test_typed_questions_are_asked_in_turn_and_a_wrong_answer_uses_nothing_up(dock, sqlite, in_child):
    def open_agent():
        agent = dock(
            lambda request: (
                call("deliver") if len(request.messages) == 1 else request.messages[-1].content[0].output
            ),
            deliver,
            checkpoint=sqlite.open(),
        )
        if not in_child:
            return agent
        child = agent.as_tool(name="child", description="")
        return dock(
            lambda request: call("child", {"task": "Go."}) if len(request.messages) == 1 else "Done.",
            child,
            checkpoint=sqlite.open(),
        )

    waiting = await open_agent().run("Go.", session_id="s")
    (request,) = waiting.approval_requests
    assert (request.kind, request.prompt, request.output_schema["required"]) == (
        "question",
        "Where to?",
        ["city"],
    )
    for wrong in ({"output": "Oslo"}, {"output": None, "input": {"city": "Oslo"}}):
        with pytest.raises(InvalidResumeError):
            await answer(open_agent(), waiting, **wrong)

    waiting = await answer(open_agent(), waiting, {"city": "Atlantis"})
    assert "invalid" in waiting.approval_requests[0].warning
    waiting = await answer(open_agent(), waiting, {"city": "Oslo"})
    assert (await answer(open_agent(), waiting, "Monday")).tool_results[0].output == "Oslo, Monday"


async def test_a_clients_tool_gets_its_output_or_is_declined(dock):
    agent = dock([call("locate", {"exact": True}), call("locate"), "Done."], locate)
    waiting = await agent.run("Go.", session_id="s")
    assert [(each.kind, each.tool_call.input) for each in waiting.approval_requests] == [
        ("client_tool", {"exact": True})
    ]
    result = await answer(agent, await answer(agent, waiting, {"lat": 59.9}), None, approved=False)
    assert (result.tool_results[0].output, codes(result)) == ({"lat": 59.9}, ["tool_rejected"])


async def test_a_pause_never_mixes_a_reviewers_requests_with_the_users(dock, desk):
    child = dock([call("refund", {"order_id": "A", "amount": 1}), "Refunded."], *desk.tools)
    calls = [call("locate"), call("billing", {"task": "Go."})]
    agent = dock([calls, "Done."], locate, child.as_tool(name="billing", description=""))

    first = await agent.run("Go.", session_id="s")
    second = await agent.resume(first.run_id, approve(first), session_id="s")
    assert [[each.kind for each in pause.approval_requests] for pause in (first, second)] == [
        ["approval"],
        ["client_tool"],
    ]
    assert (await answer(agent, second, "here")).text == "Done."


async def test_a_question_that_nobody_answers_times_out(dock):
    agent = dock([call("deliver"), "Sorry."], deliver, **worker_options())
    waiting = await agent.run("Go.", session_id="s", approval_timeout=0.1)

    async def completed():
        return (await agent.get_run(waiting.run_id)).status == "completed"

    await until(completed)
    assert codes(await agent.recover(waiting.run_id, session_id="s")) == ["tool_timeout"]


async def test_a_child_keeps_a_timely_rejection_that_reaches_it_late(dock, desk):
    outcomes = []

    @tool
    async def confirm(ctx: ToolContext) -> None:
        if not ctx.decisions:
            await ctx.ask("Sure?")
        outcomes.append(ctx.decisions[0].outcome)

    async def slowly(call, context):
        await asyncio.sleep(context)
        return True

    child = dock([call("confirm"), "Done."], confirm, defaults={"approval_timeout": 1.5})
    agent = dock(
        [call("child", {"task": "Go."}), "Done."],
        child.as_tool(name="child", description="", authorize=slowly),
    )
    waiting = await agent.run("Go.", 0, session_id="s")
    result = await agent.resume(waiting.run_id, approve(waiting, False), 1.6, session_id="s")
    assert outcomes == [result.decisions[0].outcome]

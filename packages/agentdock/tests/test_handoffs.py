import json

import pytest

from agentdock import AgentDock, InvalidArgumentError, Middleware, tool
from agentdock_contracts import reduce_agent_events
from agentdock_models import ScriptedModel
from support.agents import approve, call, codes, collect
from support.provider import Call

REFUND = call("refund", {"order_id": "A17", "amount": 25})


def answering(name):
    """Calls the tools that a prompt names, if it has them, and otherwise says who it is."""

    def script(request):
        last, own = request.messages[-1], [each.name for each in request.tools]
        names = [each for each in last.text.split() if each in own] if last.role == "user" else []
        return [
            REFUND if each == "refund" else call(each) for each in names
        ] or f"{name}: {request.system_prompt}"

    return ScriptedModel(script)


@pytest.fixture
def team(dock, desk, sqlite):
    def make(**options):
        billing = dock(
            answering("billing"), desk.tools[1], defaults={"system_prompt": "Bills."}, name="billing"
        )
        to_billing = billing.as_handoff(name="to_billing", description="")
        front = dock(
            answering("front"),
            to_billing,
            checkpoint=sqlite.open(),
            defaults={"system_prompt": "Greets."},
            **options,
        )
        billing.register_tool(front.as_handoff(name="back", description=""))
        return front

    return make


async def test_the_other_agent_streams_and_answers_later_prompts_until_it_hands_back(team, desk):
    run = await team().stream("to_billing", session_id="s")
    state = reduce_agent_events(await collect(run))
    assert (state.active_agent, state.messages[-1].text) == ("billing", "billing: Bills.")

    waiting = await team().run("refund", session_id="s")
    assert (await team().resume(waiting.run_id, approve(waiting), session_id="s")).text == "billing: Bills."
    assert ((await team().get_session("s")).active_agent, len(desk.effects)) == ("billing", 1)
    assert [(await team().run(text, session_id="s")).text for text in ("back", "refund")] == [
        "front: Greets."
    ] * 2


async def test_a_call_beside_a_handoff_is_its_own_agents(team, desk):
    await team().run("to_billing", session_id="s")
    waiting = await team().run("back refund", session_id="s")
    result = await team().resume(waiting.run_id, approve(waiting), session_id="s")
    assert (result.text, codes(result), len(desk.effects)) == ("front: Greets.", [], 1)


async def test_an_edit_and_a_fork_have_the_agent_of_their_point(team):
    agent = team()
    first, second = [await agent.run(text, session_id="s") for text in ("to_billing", "Hi.")]
    await agent.fork_session("s", "copy")
    answers = [
        await agent.run("Hi.", session_id="s", replacing=run.messages[0].message_id)
        for run in (second, first)
    ]
    answers.append(await team().run("Hi.", session_id="copy"))
    assert [each.text for each in answers] == ["billing: Bills.", "front: Greets.", "billing: Bills."]


async def test_the_runs_limits_and_the_first_agents_middleware_cover_every_agent(dock):
    prompts = []

    class Watch(Middleware):
        async def wrap_model(self, request, run, call_next):
            prompts.append(request.system_prompt)
            return await call_next(request)

    one = dock(lambda request: call("on"), defaults={"system_prompt": "One."}, middleware=[Watch()])
    two = dock(
        lambda request: call("on"),
        one.as_handoff(name="on", description=""),
        defaults={"system_prompt": "Two."},
    )
    one.register_tool(two.as_handoff(name="on", description=""))
    assert (await one.run("Go.", session_id="s", max_steps=4)).error_code == "agent_step_limit"
    assert prompts == ["One.", "Two."] * 2


async def test_a_conversation_returns_if_its_user_loses_the_handoff():
    to_billing = AgentDock(answering("billing")).as_handoff(name="to_billing", description="")
    async with AgentDock(answering("front"), tools=lambda run: [to_billing] if run.context else []) as agent:
        await agent.run("to_billing", True, session_id="s")
        assert [(await agent.run("Hi.", may, session_id="s")).text for may in (True, False, True)] == [
            "billing: None",
            *["front: None"] * 2,
        ]


def catalog(count):
    tools = [
        tool(lambda: "Done.", name=f"report{n}", description=f"Makes report {n}.", deferred=True)
        for n in range(count)
    ]
    return [*tools, tool(lambda: "Sent.", name="sendInvoice", description="Emails a bill.", deferred=True)]


async def test_deferred_tools_cost_little_until_they_are_found_and_then_stay(dock, provider, sqlite):
    provider.queue(
        "Hi.",
        Call("sendInvoice"),
        Call("search_tools", {"query": "invoices"}),
        Call("sendInvoice"),
        "Done.",
        "Hi.",
    )
    await dock(provider.model()).run("Go.", session_id="plain")
    result = await dock(provider.model(), *catalog(500), checkpoint=sqlite.open()).run("Go.", session_id="s")
    await dock(provider.model(), *catalog(500), checkpoint=sqlite.open()).run("Again.", session_id="s")

    assert len(json.dumps(provider.requests[1])) - len(json.dumps(provider.requests[0])) < 2000
    assert (codes(result), result.tool_results[-1].output) == (["tool_unknown"], "Sent.")
    assert [each["function"]["name"] for each in provider.requests[-1]["tools"]] == [
        "search_tools",
        "sendInvoice",
    ]


async def test_a_search_never_finds_a_tool_that_the_run_wasnt_given():
    tools, search = catalog(2), call("search_tools", {"query": "sendInvoice"})
    model = ScriptedModel([search, "Found.", [search, call("sendInvoice")], "No."])
    async with AgentDock(model, tools=lambda run: tools if run.context == "boss" else tools[:2]) as agent:
        await agent.run("Go.", "boss", session_id="s")
        result = await agent.run("Go.", "guest", session_id="s")
    assert (codes(result), result.tool_results[0].output) == (
        ["tool_unknown"],
        "No tool matches. Try other words.",
    )
    with pytest.raises(InvalidArgumentError, match="search_tools"):
        AgentDock(model, tools=[*tools, tool(lambda: 1, name="search_tools")])


async def test_an_edit_in_a_fork_has_the_agent_of_its_point(team):
    agent, answers = team(), []
    runs = [await agent.run(text, session_id="s") for text in ("to_billing", "Hi.", "back", "Hi.")]
    await agent.fork_session("s", "copy")
    await agent.fork_session("copy", "again")
    for session_id in ("copy", "again"):
        answers.append(
            await team().run("Hi.", session_id=session_id, replacing=runs[1].messages[0].message_id)
        )
    assert [each.text for each in answers] == ["billing: Bills."] * 2

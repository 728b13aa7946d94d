import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

from agentdock import InvalidArgumentError, ToolContext, ToolError, tool
from agentdock_contracts import reduce_agent_events
from agentdock_models import ScriptedModel
from support.agents import approve, call, codes, collect, said, until, worker_options
from support.provider import Call

WORKS, SUBMITS = worker_options(), {**worker_options(), "concurrency": 0}


def script(request):
    """A prompt is the name of the tool to call. Anything else is repeated."""
    last = request.messages[-1]
    if last.role == "user" and last.text in [each.name for each in request.tools]:
        return call(last.text, {"task": "order"} if last.text.endswith("agent") else {})
    return f"Told: {last.content[0].output if last.role == 'tool' else last.content[-1].text}"


class Shop:
    def __init__(self, **options):
        self.effects, self.keys, self.contexts = [], set(), []

        @tool(**options)
        async def order(ctx: ToolContext) -> str:
            self.keys.add(ctx.idempotency_key)
            self.contexts.append(ctx.context)
            payment = await ctx.step("charge", lambda: self.did("charge"))
            paid = await ctx.wait_for(f"paid:{payment}", timeout=timedelta(days=3))
            return f"{await ctx.step('ship', lambda: self.did('ship'))} {paid}"

        self.order = order

    def did(self, effect):
        self.effects.append(effect)
        return effect


async def told(agent, text, namespace=None):
    """Wait until the model has answered with that, and the run has ended."""

    async def has():
        session = await agent.get_session("s", session_namespace=namespace)
        return session.open_run_id is None and any(
            text in each for each in await said(agent, "s", "assistant", namespace)
        )

    await until(has)


async def test_an_order_waits_for_its_signal_while_the_user_chats_and_ships_once(dock, database):
    shop, at = Shop(requires_approval=True), {"session_id": "s", "session_namespace": "acme"}
    first = dock(script, shop.order, checkpoint=database.open(), **WORKS)
    waiting = await first.run("order", "caller's", principal="ann", **at)
    result = await first.resume(waiting.run_id, approve(waiting), "caller's", **at)
    assert (result.status, result.tool_results[0].in_background, shop.effects) == (
        "completed",
        True,
        ["charge"],
    )
    assert (await first.run("Any news?", **at)).text == "Told: Any news?"
    (pending,) = (await first.get_session("s", session_namespace="acme")).background_calls
    assert (pending.name, pending.waits_for, pending.run_id) == ("order", "paid:charge", result.run_id)
    assert await first.delete_idle_sessions(0, all_namespaces=True) == 0
    await first.close()

    second = dock(script, shop.order, checkpoint=database.open(), **WORKS)
    await second.initialize()
    await second.signal("paid:charge", "elsewhere", session_namespace="globex")
    for payload in ("in full", "again"):
        await dock([], checkpoint=database.open()).signal("paid:charge", payload, session_namespace="acme")
    await told(second, "Told: ship in full", "acme")

    assert (shop.effects, len(shop.keys), shop.contexts) == (
        ["charge", "ship"],
        1,
        ["caller's", ("ann", "acme")],
    )
    assert (await second.get_session("s", session_namespace="acme")).background_calls == []
    follow_up = (await second.list_runs(session_namespace="acme")).items[0]
    state = reduce_agent_events(await collect(second.events(follow_up.run_id, **at)))
    assert (follow_up.principal, state.status, state.tool_results[0].output) == (
        "ann",
        "completed",
        "ship in full",
    )


async def test_a_signal_that_comes_first_lets_the_call_finish_in_its_run(dock):
    agent = dock(script, Shop().order, **WORKS)
    await agent.signal("paid:charge", {"id": 7})
    assert (await agent.run("order", session_id="s")).text == "Told: ship {'id': 7}"


async def test_a_signal_that_races_with_the_wait_is_never_lost(dock, checkpoint):
    agent = dock(script, (shop := Shop()).order, checkpoint=checkpoint, **WORKS)

    async def race(number):
        run = await agent.stream("order", session_id="s", session_namespace=f"n{number}")
        await asyncio.sleep(number * 0.002)
        await agent.signal("paid:charge", session_namespace=f"n{number}")
        await run.result()
        await told(agent, "Told: ship None", f"n{number}")

    await asyncio.gather(*map(race, range(12)))
    assert shop.effects.count("ship") == 12


async def test_sleeps_and_a_timeout_each_end_once_and_only_the_result_calls_the_model(dock, checkpoint):
    entries = []

    @tool
    async def remind(ctx: ToolContext) -> str:
        entries.append(ctx.run_id)
        await ctx.sleep(datetime.now(UTC) - timedelta(days=1))
        for _ in range(2):
            await ctx.sleep(0.3)
        try:
            return await ctx.wait_for("never", timeout=0.3)
        except TimeoutError:
            return "late"

    agent = dock(model := ScriptedModel(script), remind, checkpoint=checkpoint, **WORKS)
    await agent.run("remind", session_id="s")
    await told(agent, "Told: late")
    await agent.signal("never", "too late")
    assert (len(set(entries)), len(entries), len(model.requests)) == (4, 4, 3)


async def test_the_requester_is_authorized_again_when_the_wait_is_over(dock):
    shop = Shop(authorize=lambda call, context: context == "allowed")
    agent = dock(script, shop.order, **WORKS)
    await agent.run("order", "allowed", session_id="s")
    await agent.signal("paid:charge")
    await told(agent, "not allowed")
    assert shop.effects == ["charge"]


async def test_a_cancelled_call_never_goes_on_and_the_model_learns_of_it(dock, checkpoint):
    shop, model = Shop(), ScriptedModel(script)
    agent = dock(model, shop.order, checkpoint=checkpoint, **WORKS)
    call_id = (await agent.run("order", session_id="s")).tool_calls[0].tool_call_id

    assert [await agent.cancel_call(call_id, session_id="s") for _ in range(2)] == [True, False]
    assert (await agent.get_session("s")).background_calls == []
    await agent.signal("paid:charge")
    await agent.run("Hi.", session_id="s")
    assert (shop.effects, len(model.requests)) == (["charge"], 3)
    assert "tool_cancelled" in model.requests[-1].messages[-2].text


async def test_deleting_the_session_ends_its_calls(dock, sqlite):
    agent = dock(script, (shop := Shop()).order, checkpoint=sqlite.open(), **WORKS)
    await agent.run("order", session_id="s")
    assert await agent.delete_session("s")
    assert b"paid" not in sqlite.dump()
    await agent.signal("paid:charge")
    assert (await agent.get_session("s"), shop.effects) == (None, ["charge"])


async def test_a_result_waits_behind_an_approval_and_outlives_a_summary(dock, desk, sqlite):
    shop = Shop()

    def open_agent(options):
        refund = tool(lambda: "Refunded.", name="refund", requires_approval=True)
        summaries = {"trigger": {"tokens": 200}, "summary_model": ScriptedModel(lambda request: "Gist.")}
        management = {"summarization": summaries}
        return dock(
            script, shop.order, refund, checkpoint=sqlite.open(), context_management=management, **options
        )

    front = open_agent(SUBMITS)
    for prompt in ["order", *["Words. " * 40] * 6, "refund"]:
        waiting = await front.run(prompt, session_id="s")
    await front.signal("paid:charge")
    await open_agent(WORKS).initialize()
    await front.resume(waiting.run_id, approve(waiting), session_id="s", on_busy="wait")
    await told(front, "Told: ship None")
    assert shop.effects == ["charge", "ship"]


async def test_a_prompt_that_meets_the_result_of_a_call_isnt_turned_away(dock):
    entered, proceed = asyncio.Event(), asyncio.Event()

    @tool
    async def ship(ctx: ToolContext) -> str:
        await ctx.wait_for("go")
        entered.set()
        await proceed.wait()
        return "shipped"

    agent = dock(script, ship, **WORKS)
    await agent.run("ship", session_id="s")
    await agent.signal("go")
    await entered.wait()
    asyncio.get_running_loop().call_later(0.1, proceed.set)
    await agent.run("Hi.", session_id="s")
    assert (await said(agent, role="assistant"))[-2:] == ["Told: shipped", "Told: Hi."]


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_parents_call_waits_with_its_childs(dock, sqlite, depth):
    shop = Shop(requires_approval=True)

    def pass_on(request):
        return call("agent", {"task": "order"}) if len(request.messages) == 1 else script(request)

    def open_agent():
        child = dock(script, shop.order).as_tool(name="agent", description="")
        if depth == 2:
            child = dock(pass_on, child).as_tool(name="agent", description="")
        return dock(script, child, checkpoint=sqlite.open(), **WORKS)

    first = open_agent()
    waiting = await first.run("agent", session_id="s")
    await first.resume(waiting.run_id, approve(waiting), session_id="s")
    (pending,) = (await first.get_session("s")).background_calls
    assert (pending.name, pending.waits_for) == ("agent", "paid:charge")
    await first.close()

    await (second := open_agent()).initialize()
    await second.signal("paid:charge", "in full")
    await told(second, "ship in full")
    assert (shop.effects, len(shop.keys)) == (["charge", "ship"], 1)


async def test_a_step_that_failed_or_is_asked_for_twice_runs_once(dock):
    ran, outcomes = [], []

    def fail(error):
        ran.append(error)
        raise error

    @tool
    async def work(ctx: ToolContext) -> str:
        await asyncio.gather(*[ctx.step("same", lambda: ran.append("same")) for _ in range(2)])
        for error in (ToolError("Declined."), OSError("sk-secret")):
            try:
                await ctx.step(type(error).__name__, lambda error=error: fail(error))
            except Exception as raised:
                outcomes.append((type(raised), getattr(raised, "outcome_unknown", None)))
        await ctx.sleep(0.2)
        raise ToolError("Gave up.")

    agent = dock(script, work, **WORKS)
    await agent.run("work", session_id="s")
    await told(agent, "Gave up. The call had started")
    assert (len(ran), outcomes[2:]) == (3, [(ToolError, False), (ToolError, True)])


async def test_every_request_is_one_that_a_strict_provider_takes(dock, provider):
    provider.queue([Call("order"), Call("order")], "Started.", "One done.", "Both done.", "Hello.")
    agent = dock(provider.model(), Shop().order, **WORKS)
    await agent.run("Order two.", session_id="s")
    await agent.signal("paid:charge")
    await told(agent, "Both done.")
    assert (await agent.run("Hi.", session_id="s")).text == "Hello."
    assert json.dumps(provider.requests[-1]).count("ship None") == 2


async def test_an_approval_warns_of_the_same_call_in_the_background(dock):
    agent = dock(script, Shop(requires_approval=True).order, **WORKS)
    waiting = await agent.run("order", session_id="s")
    await agent.resume(waiting.run_id, approve(waiting), session_id="s")
    assert (await agent.run("order", session_id="s")).approval_requests[0].warning


async def test_limits_and_mistakes_are_refused_with_their_cause(dock, monkeypatch):
    assert "has a name" in (await dock(script, Shop().order).run("order", session_id="s")).text

    monkeypatch.setattr("agentdock.runs.backgrounding.MAX_BACKGROUND_CALLS", 2)
    agent = dock(script, Shop().order, **WORKS)
    assert [codes(await agent.run("order", session_id="s")) for _ in range(3)] == [
        [],
        [],
        ["tool_outcome_unknown"],
    ]
    for payload in ("x" * 300_000, object()):
        with pytest.raises(InvalidArgumentError, match="payload"):
            await agent.signal("key", payload)

import asyncio

import pytest

from agentdock import AgentClosedError, SessionBusyError, ToolContext, tool
from agentdock_contracts import reduce_agent_events
from agentdock_models import ScriptedModel
from support.agents import Desk, call, codes, collect, ended, until, worker_options

# A lease this long shows that nobody waited for it to lapse.
WORKS = {**worker_options(), "lease_ttl": 600}
LOOKUP = call("lookup", {"order_id": "A17"})


async def outcome(agent, run_id):
    await ended(agent, run_id)
    return await agent.recover(run_id, session_id="s")


async def test_a_tool_gets_the_grace_period_and_the_next_step_is_taken_elsewhere(dock, desk, database):
    leaving = dock([[call("slow"), LOOKUP]], *desk.tools, checkpoint=database.open(), **WORKS)
    staying = dock(["Done."], *desk.tools, checkpoint=database.open(), **WORKS)
    await staying.initialize()
    run = await leaving.stream("Go.", session_id="s", max_concurrent_tools=1)
    await desk.entered.wait()
    events = asyncio.create_task(collect(staying.events(run.run_id, session_id="s")))

    asyncio.get_running_loop().call_later(0.1, desk.proceed.set)
    await leaving.close(60)

    with pytest.raises(AgentClosedError, match="another process"):
        await run.result()
    result = await outcome(staying, run.run_id)
    assert (result.text, codes(result), desk.effects) == ("Done.", [], [("slow",), ("lookup", "A17")])
    assert (reduce_agent_events(await events).status, leaving.get_unfinished_run_ids()) == ("completed", [])


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_tool_that_outlasts_the_grace_period_runs_again_only_if_it_may(dock, sqlite, idempotent):
    keys = []

    @tool(idempotent=idempotent)
    async def pay(ctx: ToolContext) -> None:
        keys.append(ctx.idempotency_key)
        await asyncio.sleep(600 if len(keys) == 1 else 0)

    leaving = dock([call("pay")], pay, checkpoint=sqlite.open(), **WORKS)
    run_id = await leaving.submit("Go.", session_id="s")
    await until(lambda: keys)
    await leaving.close(0)

    await (staying := dock(["Done."], pay, checkpoint=sqlite.open(), **WORKS)).initialize()
    assert codes(await outcome(staying, run_id)) == ([] if idempotent else ["tool_outcome_unknown"])
    assert keys == [keys[0]] * (1 + idempotent)


async def test_half_a_reply_is_withdrawn_and_no_number_of_deploys_fails_a_run(dock, sqlite):
    for number in range(6):
        model = ScriptedModel(["word " * 1000], delay=0.01)
        agent = dock(model, checkpoint=sqlite.open(), **WORKS)
        await (agent.initialize() if number else agent.submit("Go.", session_id="s", run_id="r"))
        await until(lambda model=model: model.requests)
        await asyncio.sleep(0.03)
        await agent.close(0)

    await (last := dock(["Done."], checkpoint=sqlite.open(), **WORKS)).initialize()
    state = reduce_agent_events(await collect(last.events("r", session_id="s")))
    assert (state.status, [message.text for message in state.messages]) == ("completed", ["Done."])


@pytest.mark.parametrize("grace", [0, 60])
async def test_a_child_is_handed_over_with_its_parent(dock, sqlite, grace):
    desk = Desk()

    def open_agent(child_replies, replies):
        child = dock(child_replies, *desk.tools).as_tool(name="child", description="")
        return dock(replies, child, checkpoint=sqlite.open(), **WORKS)

    leaving = open_agent([call("slow")], [call("child", {"task": "Go."})])
    run_id = await leaving.submit("Go.", session_id="s")
    await desk.entered.wait()
    asyncio.get_running_loop().call_later(0.1 if grace else 600, desk.proceed.set)
    await leaving.close(grace)

    await (staying := open_agent(["Child done."], ["Done."])).initialize()
    result = await outcome(staying, run_id)
    assert (result.tool_results[0].output, desk.effects) == ("Child done.", [("slow",)])


async def test_a_new_prompt_doesnt_abandon_a_run_that_was_handed_over(dock, desk, sqlite):
    leaving = dock([call("slow")], *desk.tools, checkpoint=sqlite.open(), **WORKS)
    run = await leaving.stream("Go.", session_id="s")
    await desk.entered.wait()
    await leaving.close(0)

    front = dock(["Second."], checkpoint=sqlite.open(), concurrency=0, **WORKS)
    with pytest.raises(SessionBusyError):
        await front.run("Next.", session_id="s")
    waiting = asyncio.create_task(front.run("Next.", session_id="s", on_busy="wait"))
    await dock(["First."], *desk.tools, checkpoint=sqlite.open(), **WORKS).initialize()
    assert ((await waiting).text, (await outcome(front, run.run_id)).text) == ("Second.", "First.")

import asyncio

import pytest

from agentdock import ApprovalPendingError
from agentdock_contracts import reduce_agent_events
from agentdock_models import ScriptedModel
from support.agents import approve, call, collect, said

STEER = {"session_id": "s", "on_busy": "steer"}
REFUND = call("refund", {"order_id": "A17", "amount": 25})


def echo(request):
    return {"Slow.": call("slow"), "Refund.": REFUND}.get(request.messages[-1].text, "Done.")


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_prompt_joins_the_run_before_its_next_model_call(dock, desk, checkpoint, elsewhere):
    agent = dock(model := ScriptedModel(echo), *desk.tools, checkpoint=checkpoint)
    other = dock([], checkpoint=checkpoint) if elsewhere else agent
    run = await agent.stream("Slow.", session_id="s")
    await desk.entered.wait()
    joined = [await other.stream(text, run_id=text, **STEER) for text in ("First.", "Second.", "First.")]
    desk.proceed.set()

    result = await run.result()
    assert [(each.run_id, await each.result()) for each in joined] == [(run.run_id, result)] * 3
    assert [message.text for message in model.requests[1].messages[-2:]] == ["First.", "Second."]
    state = reduce_agent_events(await collect(run))
    assert [each for each in state.messages if each.role == "user"] == result.messages[3:5]
    assert await other.run("First.", run_id="First.", **STEER) == result
    assert (len(model.requests), len((await agent.list_runs()).items)) == (2, 1)


async def test_a_prompt_that_comes_during_the_last_reply_gets_an_answer(dock):
    agent = dock(model := ScriptedModel(["word " * 20, "And that."], delay=0.01))
    run = await agent.stream("Hi.", session_id="s")
    await anext(event async for event in run if event.type == "message.part.delta")
    result = await agent.run("Also.", **STEER)
    assert (result.run_id, result.text, model.requests[1].messages[-1].text) == (
        run.run_id,
        "And that.",
        "Also.",
    )
    assert await collect(agent.events(run.run_id, session_id="s")) == await collect(run)


@pytest.mark.parametrize("prompt", ["Hi.", "Refund."])
async def test_a_prompt_that_races_with_an_end_or_a_pause_is_read_once(dock, desk, checkpoint, prompt):
    agents = [dock(ScriptedModel(echo, delay=0.02), *desk.tools, checkpoint=checkpoint) for _ in range(2)]

    async def race(number):
        at = {"session_id": f"s{number}"}
        run = await agents[0].stream(prompt, **at)
        await asyncio.sleep(number * 0.004)
        try:
            result, expected = await agents[number % 2].run("Also.", on_busy="steer", **at), [prompt, "Also."]
        except ApprovalPendingError:
            result, expected = await run.result(), [prompt]
        if result.status == "waiting_for_approval":
            await agents[1].resume(result.run_id, approve(result), on_busy="wait", **at)
        assert await said(agents[0], **at) == expected

    await asyncio.gather(*map(race, range(16)))


async def test_prompts_that_come_at_once_to_an_idle_session_are_each_read_once(dock, checkpoint):
    agents = [dock(ScriptedModel(echo, delay=0.05), checkpoint=checkpoint) for _ in range(2)]
    await asyncio.gather(*[agents[number % 2].run(f"m{number}", **STEER) for number in range(6)])
    assert sorted(await said(agents[0])) == [f"m{number}" for number in range(6)]


async def test_a_prompt_stays_if_its_run_is_stopped_and_another_principals_waits_its_turn(dock, desk):
    agent = dock(model := ScriptedModel(echo), *desk.tools)
    run = await agent.stream("Slow.", session_id="s", principal="ann")
    await desk.entered.wait()
    await agent.stream("Mine.", principal="ann", **STEER)
    others = asyncio.create_task(agent.run("Bob's.", principal="bob", **STEER))
    await asyncio.sleep(0.05)
    await agent.stop(run.run_id)

    assert (await others).run_id != run.run_id
    assert [message.text for message in model.requests[-1].messages[-2:]] == ["Mine.", "Bob's."]

import asyncio
import subprocess
import sys
from contextlib import nullcontext

import anyio
import pytest

from agentdock import AgentClosedError, AgentDockError, SessionBusyError, tool
from agentdock_models import ScriptedModel
from support.agents import call, codes, collect, told, until
from support.provider import HANG, Call


@pytest.fixture(params=["stop", "signal", "task"])
def cancellable(request):
    """Starts run "r", and gives the function that cancels it in one of the three ways."""

    def start(agent):
        signal = asyncio.Event()
        task = asyncio.create_task(agent.run("Go.", session_id="s", run_id="r", abort_signal=signal))

        async def cancel():
            if request.param == "stop":
                assert await agent.stop("r")
            elif request.param == "signal":
                signal.set()
            else:
                task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await task
                return await agent.run("Go.", session_id="s", run_id="r")
            return await task

        return cancel

    return start


async def test_cancelling_during_text_keeps_what_was_seen(dock, provider, checkpoint, cancellable):
    provider.queue(["The order was ", HANG], "Shipped.")
    agent = dock(provider.model(), checkpoint=checkpoint)
    cancel = cancellable(agent)
    await provider.hanging()
    async for event in agent.events("r", session_id="s"):
        if event.type == "message.part.delta" and event.part.text == "was ":
            break

    result = await cancel()

    await provider.disconnected()
    assert (result.status, result.text, result.messages[-1].status) == (
        "cancelled",
        "The order was ",
        "incomplete",
    )
    assert (await collect(agent.events("r", session_id="s")))[-1].type == "run.cancelled"
    assert (await agent.run("And?", session_id="s")).text == "Shipped."
    assert provider.requests[-1]["messages"][1] == {"role": "assistant", "content": "The order was "}
    assert not await agent.stop("r")


async def test_cancelling_during_tools_keeps_finished_results(dock, desk, provider, checkpoint, cancellable):
    provider.queue([Call("slow"), Call("lookup", {"order_id": "A"})], "Hello.")
    agent = dock(provider.model(), *desk.tools, checkpoint=checkpoint)
    cancel = cancellable(agent)
    await until(lambda: len(desk.effects) == 2)

    result = await cancel()

    assert (result.status, codes(result)) == ("cancelled", ["tool_cancelled"])
    assert [each.name for each in result.tool_results] == ["lookup"]
    assert (await agent.run("Hi.", session_id="s")).text == "Hello."
    slow, fast = told(provider.requests[-1])
    assert "may have taken effect" in slow
    assert fast == '{"order_id":"A","total":40}'


async def test_cancelling_before_the_start_calls_no_model(dock, provider, sqlite, cancellable):
    agent = dock(provider.model(), checkpoint=sqlite.open())
    cancel = cancellable(agent)
    await asyncio.sleep(0)

    assert (await cancel()).status == "cancelled"
    assert provider.requests == []
    provider.queue("Hello.")
    assert (await agent.run("Hi.", session_id="s")).text == "Hello."


async def test_a_signal_that_is_already_set_calls_no_model(dock):
    signal, model = asyncio.Event(), ScriptedModel([])
    signal.set()
    events = await collect(await dock(model).stream("Go.", session_id="s", abort_signal=signal))
    assert [event.type for event in events] == ["run.started", "run.cancelled"]
    assert model.requests == []


@pytest.mark.parametrize("ticks", range(0, 130, 3))
async def test_a_session_works_after_a_cancel_at_any_moment(dock, desk, provider, ticks):
    def script(request):
        return (
            "All done now."
            if request.messages[-1].role == "tool"
            else ["Let me see.", *[call("lookup", {"order_id": "A"})] * 2]
        )

    agent = dock(script, *desk.tools)
    task = asyncio.create_task(agent.run("Go.", session_id="s"))
    for _ in range(ticks):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])

    provider.queue("Hello.")
    after = dock(provider.model(), *desk.tools, checkpoint=agent._checkpoint)
    assert (await after.run("Hi.", session_id="s")).text == "Hello."
    assert {run.status for run in (await after.list_runs()).items} <= {"completed", "cancelled"}


async def test_a_second_prompt_on_a_busy_session_is_refused_before_any_model_call(dock, provider, checkpoint):
    provider.queue(["One ", HANG])
    agent = dock(provider.model(), checkpoint=checkpoint)
    tasks = [asyncio.create_task(agent.run(prompt, session_id="s")) for prompt in ("A", "B")]

    (refused,), (running,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    provider.release()

    assert isinstance(refused.exception(), SessionBusyError)
    assert (await running).status == "completed"
    assert len(provider.requests) == 1


async def test_prompts_that_wait_take_turns_in_order(dock, checkpoint):
    agent = dock(lambda request: f"Got {request.messages[-1].text}", checkpoint=checkpoint)

    await asyncio.gather(*(agent.run(str(n), session_id="s", on_busy="wait") for n in range(8)))

    texts = [message.text for message in (await agent.get_session("s")).messages]
    assert texts == [text for n in range(8) for text in (str(n), f"Got {n}")]


async def test_a_queued_run_can_be_cancelled_without_a_trace(dock, desk):
    agent = dock([call("slow"), "Done."], *desk.tools)
    first = await agent.stream("A", session_id="s")
    queued = asyncio.create_task(agent.run("B", session_id="s", run_id="b", on_busy="wait"))
    await desk.entered.wait()

    assert await agent.stop("b")
    assert (await queued).status == "cancelled"
    desk.proceed.set()
    assert (await first.result()).status == "completed"
    assert await agent.get_run("b") is None


async def test_a_running_session_cant_be_deleted(dock, desk, checkpoint):
    agent = dock([call("slow"), "Done."], *desk.tools, checkpoint=checkpoint)
    handle = await agent.stream("Go.", session_id="s")
    await desk.entered.wait()

    with pytest.raises(SessionBusyError):
        await agent.delete_session("s")
    desk.proceed.set()
    assert (await handle.result()).status == "completed"


async def test_a_tool_that_finishes_after_the_delete_doesnt_bring_the_session_back(dock, sqlite):
    entered, finished = asyncio.Event(), asyncio.Event()

    @tool
    async def stubborn() -> str:
        entered.set()
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            await finished.wait()
        return "late result"

    agent = dock([call("stubborn")], stubborn, checkpoint=sqlite.open())
    handle = await agent.stream("Go.", session_id="s")
    await entered.wait()
    await agent.stop(handle.run_id)
    assert await agent.delete_session("s")

    finished.set()
    await asyncio.sleep(0.3)
    assert await agent.get_session("s") is None
    assert handle.run_id.encode() not in sqlite.dump()


async def test_a_consumer_that_is_cancelled_doesnt_cancel_the_run(dock, provider):
    provider.queue(["One two ", HANG, "three."])
    agent = dock(provider.model())
    seen = []
    with anyio.CancelScope() as scope:
        handle = await agent.stream("Count.", session_id="s")
        async for event in handle:
            seen.append(event)
            if event.type == "message.part.delta":
                scope.cancel()
    with anyio.move_on_after(0.01):
        await handle.result()
    provider.release()

    seen += await collect(agent.events(handle.run_id, session_id="s", after=seen[-1].logical_sequence))
    assert seen == await collect(handle)
    assert (await handle.result()).text == "One two three."


async def test_the_next_prompt_works_right_after_a_cancel_that_couldnt_wait(dock, desk, sqlite):
    agent = dock([call("slow"), "Hello."], *desk.tools, checkpoint=sqlite.open())
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: agent.run("Go.", session_id="s"))
        await desk.entered.wait()
        group.cancel_scope.cancel()

    assert (await agent.run("Hi.", session_id="s")).text == "Hello."


async def test_close_lets_quick_runs_finish_and_cancels_the_rest(dock, desk, sqlite):
    def script(request):
        return call("slow") if request.messages[-1].text == "slow" else "A quick answer."

    agent = dock(ScriptedModel(script, delay=0.02), *desk.tools, checkpoint=sqlite.open())
    slow = await agent.stream("slow", session_id="a")
    await desk.entered.wait()
    quick = await agent.stream("quick", session_id="b")
    assert agent.get_unfinished_run_ids() == [slow.run_id, quick.run_id]

    closing = asyncio.create_task(agent.close(grace_period=2))
    await asyncio.sleep(0)
    with pytest.raises(AgentClosedError):
        await agent.run("Hi.", session_id="c")
    await asyncio.gather(closing, agent.close())

    assert [(await each.result()).status for each in (slow, quick)] == ["cancelled", "completed"]
    assert (await collect(quick))[-1].type == "run.completed"
    assert agent.get_unfinished_run_ids() == []
    assert (await dock([], checkpoint=sqlite.open()).get_run(slow.run_id)).status == "cancelled"
    with pytest.raises(AgentClosedError):
        await agent.get_session("a")


async def test_close_returns_when_the_database_hangs_and_names_the_unfinished_run(dock, desk, monkeypatch):
    agent = dock([call("slow")], *desk.tools)
    handle = await agent.stream("Go.", session_id="s")
    await desk.entered.wait()
    monkeypatch.setattr(agent._checkpoint, "append", lambda *args, **kwargs: asyncio.sleep(600))

    await agent.close(0)

    assert agent.get_unfinished_run_ids() == [handle.run_id]
    assert (await handle.result()).error_code == "agent_closed"
    with pytest.raises(AgentClosedError):
        await collect(handle)


UNCLOSED = """
import asyncio, sys, time
from agentdock import AgentDock, open_checkpoint, tool
from agentdock_models import AgentDockModel

model = AgentDockModel.openai_compatible("m", base_url=sys.argv[1])
stuck = tool(lambda: time.sleep(600), name="stuck", timeout=0.05)
agent = AgentDock(model, tools=[stuck], checkpoint=open_checkpoint(sys.argv[2]))
print(asyncio.run(agent.run("One.", session_id="s")).text)
print(asyncio.run(agent.run("Two.", session_id="s")).text)
asyncio.run(agent.stream("Three.", session_id="s"))
"""


def test_a_program_that_never_closes_still_exits(provider, sqlite):
    provider.queue(Call("stuck"), "First.", "Second.", HANG)
    command = [sys.executable, "-c", UNCLOSED, provider.base_url, sqlite.url]
    process = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (process.returncode, process.stdout, process.stderr) == (0, "First.\nSecond.\n", "")


@pytest.mark.parametrize("remote", [False, True])
async def test_of_two_stops_one_says_that_it_ended_the_run(dock, desk, sqlite, remote):
    owner = dock([call("slow")], *desk.tools, checkpoint=sqlite.open())
    stopper = dock([], checkpoint=sqlite.open()) if remote else owner
    handle = await owner.stream("Go.", session_id="s")
    assert sorted(await asyncio.gather(*(stopper.stop(handle.run_id) for _ in range(2)))) == [False, True]


async def test_a_stop_whose_caller_is_cancelled_still_happens(dock, desk, sqlite):
    owner, other = (dock([call("slow")], *desk.tools, checkpoint=sqlite.open()) for _ in range(2))
    handle = await owner.stream("Go.", session_id="s")
    stopping = asyncio.create_task(other.stop(handle.run_id))
    await asyncio.sleep(0)
    stopping.cancel()
    assert (await handle.result()).status == "cancelled"


async def test_the_abort_signal_of_a_retried_request_cancels_the_run(dock, desk):
    agent, signal = dock([call("slow")], *desk.tools), asyncio.Event()
    await agent.stream("Go.", session_id="s", run_id="r")
    joined = await agent.stream("Go.", session_id="s", run_id="r", abort_signal=signal)
    signal.set()
    assert (await joined.result()).status == "cancelled"


async def test_a_prompt_that_is_already_cancelled_supersedes_nothing(dock, desk):
    agent, signal = dock([call("refund", {"order_id": "A", "amount": 1})], *desk.tools), asyncio.Event()
    waiting = await agent.run("Refund.", session_id="s")
    signal.set()

    result = await agent.run("No.", session_id="s", abort_signal=signal, on_pending_approval="supersede")
    assert (result.status, (await agent.get_run(waiting.run_id)).status) == (
        "cancelled",
        "waiting_for_approval",
    )


async def test_a_queued_recovery_that_is_withdrawn_doesnt_call_the_run_cancelled(dock, desk, sqlite):
    owner, other = (dock([call("slow"), "Done."], *desk.tools, checkpoint=sqlite.open()) for _ in range(2))
    handle, signal = await owner.stream("Go.", session_id="s"), asyncio.Event()
    signal.set()

    with pytest.raises(AgentDockError) as withdrawn:
        await other.recover(handle.run_id, session_id="s", on_busy="wait", abort_signal=signal)
    desk.proceed.set()
    assert (withdrawn.value.code, (await handle.result()).status) == ("run_aborted", "completed")


async def test_deletes_that_race_each_other_and_close_all_return(dock, sqlite):
    agent = dock(["Hello."], checkpoint=sqlite.open())
    await agent.run("Hi.", session_id="s")
    *deleted, _ = await asyncio.gather(agent.delete_session("s"), agent.delete_session("s"), agent.close())
    assert sorted(deleted) == [False, True]


async def test_a_double_submit_after_a_crash_joins(dock, desk, sqlite, monkeypatch):
    crashing = dock([call("slow")], *desk.tools, checkpoint=(broken := sqlite.open()), lease_ttl=0.5)
    await crashing.stream("Go.", session_id="s", run_id="lost")
    await desk.entered.wait()
    monkeypatch.setattr(broken, "renew", lambda *_: 1 / 0)
    monkeypatch.setattr(broken, "connect_separately", nullcontext)
    first, second = (dock(["Hello."], checkpoint=sqlite.open()) for _ in range(2))

    async def orphaned():
        return (await first.get_run("lost")).status == "orphaned"

    await until(orphaned)
    await second.initialize()
    results = await asyncio.gather(
        *(each.run("Hi.", session_id="s", run_id="r") for each in (first, first, second))
    )
    assert [result.text for result in results] == ["Hello."] * 3

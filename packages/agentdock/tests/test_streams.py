import asyncio
import gc
import time

import pytest
from blockbuster import blockbuster_ctx
from hypothesis import given
from hypothesis import strategies as st

from agentdock import (
    AgentDock,
    AgentEventType,
    InvalidArgumentError,
    RunConflictError,
    RunNotFoundError,
    tool,
)
from agentdock_contracts import MessagePartDeltaEvent, ReasoningPart, parse_agent_event, reduce_agent_events
from agentdock_models import ModelError, ScriptedModel
from support.agents import Desk, approve, call, collect
from support.provider import HANG, Call, Think

REFUND = {"order_id": "A17", "amount": 25}


async def test_the_events_of_a_run_with_a_pause(dock, desk, provider, checkpoint):
    provider.queue([Think("Hm."), "One moment.", Call("refund", REFUND), Call("nope")], "All done.")
    agent = dock(provider.model(), *desk.tools, checkpoint=checkpoint)

    handle = await agent.stream("Refund.", session_id="s")
    first, waiting = await collect(handle), await handle.result()
    handle = await agent.resume_stream(handle.run_id, approve(waiting), session_id="s")
    second, result = await collect(handle), await handle.result()

    assert [event.type for event in first] == [
        *("run.started", "message.started", *["message.part.delta"] * 3, "message.completed"),
        *("tool.called", "tool.called", "tool.failed", "usage.updated", "interrupt.required"),
    ]
    assert [event.type for event in second] == [
        *("run.started", "interrupt.resolved", "tool.completed", "usage.updated", "message.started"),
        *("message.part.delta", "message.part.delta", "message.completed", "usage.updated", "run.completed"),
    ]
    events = first + second
    assert [event.logical_sequence for event in events] == list(range(1, 22))
    assert [event.sequence for event in events] == [*range(1, 12), *range(1, 11)]
    assert (len({event.phase_id for event in events}), len({event.event_id for event in events})) == (2, 21)
    assert [parse_agent_event(event.model_dump_json()) for event in events] == events
    assert first[-1].type == AgentEventType.INTERRUPT_REQUIRED
    assert first[-1].interrupt.actions == waiting.approval_requests
    assert (result.usage.requests, result.usage.total_tokens) == (2, 30)

    other = dock([], checkpoint=checkpoint)
    for after in range(len(events) + 1):
        assert await collect(other.events(result.run_id, session_id="s", after=after)) == events[after:]


steps = st.one_of(
    st.text("ab é\0\U0001f600\n", min_size=1, max_size=12),
    st.builds(ReasoningPart, text=st.text("xy ", min_size=1, max_size=6)),
    st.sampled_from(
        [call("lookup", {"order_id": "A"}), call("refund", REFUND), call("lookup", "{"), call("nope")]
    ),
    st.just(ModelError("Down.")),
)


@given(st.lists(st.lists(steps, max_size=4), max_size=4), st.sampled_from([True, False, "stop"]))
def test_any_run_replays_as_it_was_streamed_and_reduces_to_its_result(replies, decision):
    async def check():
        async with AgentDock(ScriptedModel([*replies, "End."]), tools=Desk().tools) as agent:
            handle, live = await agent.stream("Go.", session_id="s", run_id="r"), []
            while True:
                live += await collect(handle)
                if not (result := await handle.result()).approval_requests:
                    break
                if decision == "stop":
                    await agent.stop("r")
                    handle, live = await agent.stream("Go.", session_id="s", run_id="r"), []
                else:
                    handle = await agent.resume_stream("r", approve(result, decision), session_id="s")
            assert await collect(agent.events("r", session_id="s")) == live
            assert (await agent.get_session("s")).messages == result.messages
        state = reduce_agent_events(live)
        assert (state.status, state.usage, state.error_code) == (
            result.status,
            result.usage,
            result.error_code,
        )
        assert state.messages == [message for message in result.messages if message.role == "assistant"]
        assert state.tool_calls == result.tool_calls
        assert len(state.tool_results) + len(state.tool_errors) == len(result.tool_calls)

    asyncio.run(check())


async def test_a_stalled_consumer_holds_few_events_and_misses_none(dock, sqlite):
    words, streamed, finish = "w " * 20_000, asyncio.Event(), asyncio.Event()

    async def script(request):
        if request.messages[-1].role == "user":
            return [words, call("nope")]
        streamed.set()
        await finish.wait()
        return "End."

    handle = await dock(script, checkpoint=sqlite.open()).stream("Go.", session_id="s")
    reader = aiter(handle)
    events = [await anext(reader)]
    await streamed.wait()
    assert sum(type(each) is MessagePartDeltaEvent for each in gc.get_objects()) < 5000

    finish.set()
    events += await collect(reader)
    assert [event.logical_sequence for event in events] == list(range(1, len(events) + 1))
    assert (
        "".join(event.part.text for event in events if event.type == "message.part.delta") == words + "End."
    )
    assert len(sqlite.execute("SELECT 1 FROM agentdock_records")) < 200


async def test_a_terminal_event_is_sent_only_once_it_is_stored(dock, sqlite):
    agent, other = (dock(["Hello."], checkpoint=sqlite.open()) for _ in range(2))
    async for event in await agent.stream("Hi.", session_id="s"):
        if event.type == "run.completed":
            assert (await other.get_run(event.run_id)).status == "completed"
            assert (await agent.delete_session("s")) is True


async def test_a_retried_request_joins_its_run(dock, desk, provider, checkpoint):
    provider.queue(["One ", HANG, Call("refund", REFUND)], "Done.")
    agent, other = (dock(provider.model(), *desk.tools, checkpoint=checkpoint) for _ in range(2))
    request = {"prompt": "Refund.", "session_id": "s", "run_id": "r"}

    handles = await asyncio.gather(*(each.stream(**request) for each in (agent, agent, other, other)))
    impatient = asyncio.create_task(agent.run(**request))
    await provider.hanging()
    impatient.cancel()
    provider.release()
    streams = await asyncio.gather(*map(collect, handles))
    results = [await handle.result() for handle in handles]

    assert streams == [streams[0]] * 4
    assert results == [await other.run(**request)] * 4
    done = await agent.resume("r", approve(results[0]), session_id="s")
    assert await other.run(**request) == await other.recover("r", session_id="s") == done
    assert (len(provider.requests), len(desk.effects)) == (2, 1)


async def test_a_run_id_is_unique_in_its_namespace(dock, checkpoint):
    agent = dock(lambda request: "Hi.", checkpoint=checkpoint)
    racing = [agent.run("Hi.", session_id=name, run_id="r") for name in "abcd"]
    outcomes = await asyncio.gather(*racing, return_exceptions=True)
    (winner,) = [each.session_id for each in outcomes if not isinstance(each, RunConflictError)]

    with pytest.raises(RunConflictError, match="another prompt"):
        await agent.run("Bye.", session_id=winner, run_id="r")
    assert [each.session_id for each in (await agent.list_sessions()).items] == [winner]
    assert (
        await agent.run("Bye.", session_id="a", run_id="r", session_namespace="other")
    ).status == "completed"
    await agent.delete_session(winner)
    assert (await agent.run("Bye.", session_id="e", run_id="r")).status == "completed"


async def test_events_of_an_unknown_run_raise(dock):
    agent = dock(["Hi."])
    await agent.run("Hi.", session_id="s", run_id="r")
    for run_id, session_id in [("other", "s"), ("r", "other")]:
        with pytest.raises(RunNotFoundError):
            await collect(agent.events(run_id, session_id=session_id))
        with pytest.raises(RunNotFoundError):
            await agent.recover(run_id, session_id=session_id)
    with pytest.raises(InvalidArgumentError, match="after"):
        await collect(agent.events("r", session_id="s", after="3"))


async def test_a_model_fault_gives_a_failed_result_with_its_exception(dock):
    agent = dock([["So far ", ModelError("Overloaded.", code="model_unavailable")], "Hello."])
    handle = await agent.stream("Hi.", session_id="s")
    last, result = (await collect(handle))[-1], await handle.result()

    assert (last.type, last.code, last.message) == ("run.failed", "model_unavailable", "Overloaded.")
    assert (result.status, result.text, result.error) == ("failed", "So far ", "Overloaded.")
    assert isinstance(result.exception, ModelError)
    assert (await agent.run("Hi.", session_id="s")).text == "Hello."


async def test_a_run_never_blocks_the_event_loop(dock, desk, provider, sqlite):
    provider.queue([Call("lookup", {"order_id": "A"}), Call("refund", REFUND), Call("sync")], "Done.")
    agent = dock(
        provider.model(), *desk.tools, tool(lambda: time.sleep(0.01), name="sync"), checkpoint=sqlite.open()
    )
    with blockbuster_ctx(["agentdock", "agentdock_models", "agentdock_checkpoint_sqlite"]):
        waiting = await agent.run("Refund.", session_id="s")
        result = await agent.resume(waiting.run_id, approve(waiting), session_id="s")
        await agent.close()
    assert (result.status, result.tool_errors) == ("completed", [])


async def test_a_burst_of_new_runs_is_admitted_a_few_at_a_time(dock):
    model = ScriptedModel(lambda request: "Hello.")
    agent = dock(model)
    burst = [asyncio.create_task(agent.run("Hi.", session_id=str(n))) for n in range(300)]
    peak = 0
    while not all(task.done() for task in burst):
        before = len(model.requests)
        await asyncio.sleep(0)
        peak = max(peak, len(model.requests) - before)
    assert peak < 30
    assert {task.result().status for task in burst} == {"completed"}


async def test_a_slow_reader_follows_a_run_that_was_resumed_meanwhile(dock, desk):
    agent = dock([call("refund", REFUND), ["w " * 6000, call("slow")], "End."], *desk.tools)
    waiting = await agent.run("Refund.", session_id="s", run_id="r")
    reader = aiter(agent.events("r", session_id="s"))
    events = [await anext(reader)]
    handle = await agent.resume_stream("r", approve(waiting), session_id="s")
    await desk.entered.wait()

    async for event in reader:
        events.append(event)
        desk.proceed.set()
    assert [event.logical_sequence for event in events] == list(range(1, len(events) + 1))
    assert events[-1] == (await collect(handle))[-1]


async def test_changing_what_a_run_returned_changes_nothing_that_runs(dock, desk):
    model = ScriptedModel([call("refund", REFUND), "Done."])
    agent = dock(model, *desk.tools)
    handle = await agent.stream("Refund.", session_id="s")
    events, waiting = await collect(handle), await handle.result()
    requests = [*waiting.approval_requests, *events[-1].interrupt.actions]
    calls = [*waiting.tool_calls, *waiting.content, *waiting.messages[1].content, *events[2].content]
    for each in [*calls, events[3].tool_call, *(request.tool_call for request in requests)]:
        each.input["amount"] *= 100
    waiting.messages[0].content.clear()

    await agent.resume(waiting.run_id, approve(waiting), session_id="s")

    assert desk.effects == [("refund", "A17", 25)]
    assert model.requests[1].messages[:2] == (await agent.get_session("s")).messages[:2]


async def test_another_principal_cant_join_a_run(dock):
    agent = dock(["Hello."])
    await agent.run("Hi.", session_id="s", run_id="r", principal="user-1")
    with pytest.raises(RunConflictError, match="principal"):
        await agent.run("Hi.", session_id="s", run_id="r", principal="user-2")


async def test_a_waiting_run_whose_listing_was_lost_is_found_again(dock, desk, sqlite):
    agent = dock([call("refund", REFUND)], *desk.tools, checkpoint=sqlite.open())
    waiting = await agent.run("Refund.", session_id="s", run_id="r")
    sqlite.execute("DELETE FROM agentdock_documents WHERE collection = 'runs'")
    assert await agent.run("Refund.", session_id="s", run_id="r") == waiting

import inspect
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentdock import AgentClosedError, AgentDock, BlockingAgentDock, InvalidResumeError, tool
from agentdock_models import ScriptedModel
from support.agents import approve, call, codes
from support.provider import HANG, Call


def test_many_threads_share_one_agent(desk, provider, sqlite):
    def script(body):
        last = body["messages"][-1]
        return (
            "All done."
            if last["role"] == "tool"
            else Call("refund", {"order_id": last["content"], "amount": 1})
        )

    def serve(name):
        waiting = agent.run(name, session_id=name)
        handle = agent.resume_stream(waiting.run_id, approve(waiting), session_id=name)
        events = list(handle)
        with pytest.raises(InvalidResumeError):
            agent.resume(waiting.run_id, approve(waiting), session_id=name)
        assert list(agent.events(handle.run_id, session_id=name))[-len(events) :] == events
        return handle.result().text

    provider.script = script
    names = [str(n) for n in range(40)]
    with BlockingAgentDock(AgentDock(provider.model(), tools=desk.tools, checkpoint=sqlite.open())) as agent:
        with ThreadPoolExecutor(16) as pool:
            assert list(pool.map(serve, names)) == ["All done."] * 40
        assert len(agent.list_sessions().items) == 40
    assert sorted(order for _, order, _ in desk.effects) == sorted(names)


def test_leaving_a_stream_keeps_the_run_and_another_thread_can_stop_it(provider):
    provider.queue(["One ", HANG])
    with BlockingAgentDock(AgentDock(provider.model())) as agent, ThreadPoolExecutor(1) as pool:
        handle = agent.stream("Count.", session_id="s")
        next(event for event in handle if event.type == "message.part.delta")
        assert agent.get_run(handle.run_id).status == "running"
        assert pool.submit(agent.stop, handle.run_id).result()
    assert (handle.result().status, handle.result().text) == ("cancelled", "One ")
    with pytest.raises(AgentClosedError):
        agent.run("Hi.", session_id="s")


def test_ctrl_c_cancels_the_run():
    release = threading.Event()

    @tool
    def interrupts() -> None:
        # Python misses a signal that comes just as it starts to wait, so press again as a person would.
        os.kill(os.getpid(), signal.SIGINT)
        while not release.wait(20):
            os.kill(os.getpid(), signal.SIGINT)

    with BlockingAgentDock(AgentDock(ScriptedModel([call("interrupts")]), tools=[interrupts])) as agent:
        with pytest.raises(KeyboardInterrupt):
            agent.run("Go.", session_id="s", run_id="r")
        assert list(agent.events("r", session_id="s"))[-1].type == "run.cancelled"
    release.set()


def test_tools_may_call_back_unless_that_would_block_the_loop():
    @tool
    async def from_the_loop() -> None:
        agent.get_session("s")

    from_a_thread = tool(lambda: agent.get_run("r").status, name="from_a_thread")
    model = ScriptedModel([[call("from_the_loop"), call("from_a_thread")], "Done."])
    with BlockingAgentDock(AgentDock(model, tools=[from_the_loop, from_a_thread])) as agent:
        result = agent.run("Go.", session_id="s", run_id="r")
    assert (codes(result), result.tool_results[0].output) == (["tool_execution_failed"], "running")


def test_closing_ends_the_thread():
    before = set(threading.enumerate())
    with BlockingAgentDock(AgentDock(ScriptedModel([]))):
        (thread,) = set(threading.enumerate()) - before
    thread.join(20)
    assert not thread.is_alive()


def test_it_has_every_awaitable_method_of_the_agent():
    awaitable = {
        name for name, _ in inspect.getmembers(AgentDock, inspect.iscoroutinefunction) if name[0] != "_"
    }
    assert awaitable <= set(dir(BlockingAgentDock))


def test_a_conversation_is_imported_edited_forked_named_and_paged(desk):
    replies = [call("lookup", {"order_id": "A17"}), "Found."] * 2
    with BlockingAgentDock(AgentDock(ScriptedModel(replies), tools=desk.tools)) as agent:
        agent.import_session("s", [{"role": "user", "content": "Hello."}])
        asked = agent.run("Find it.", session_id="s", on_busy="steer").messages[0]
        assert agent.update_session("s", title="An order").title == agent.fork_session("s", "copy").title
        edited = agent.stream("Find A17.", session_id="copy", replacing=asked.message_id).result()
        assert agent.get_messages("copy", limit=4).items == edited.messages[::-1]
    assert desk.effects == [("lookup", "A17")]

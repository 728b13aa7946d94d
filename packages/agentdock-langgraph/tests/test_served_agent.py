"""An Agentdock agent behind the unmodified SDK client."""

import asyncio

import pytest
from httpx import HTTPStatusError
from langchain_core.messages import convert_to_messages
from langgraph.pregel.remote import RemoteGraph
from langgraph.types import Command
from langgraph_sdk import Auth
from langgraph_sdk.errors import APIStatusError, NotFoundError

from agentdock import ToolContext, tool
from agentdock_contracts import ReasoningPart
from agentdock_langgraph import agentdock_graph
from agentdock_models import ScriptedModel
from support.agents import call, collect
from support.serving import until

REFUND = call("refund", {"order_id": "A17", "amount": 25})


def say(text, **fields):
    return {"messages": [{"role": "user", "content": text, **fields}]}


def texts(values):
    return [(message["type"], message["content"]) for message in values["messages"]]


class Chat:
    def __init__(self, client, thread_id):
        self.client, self.id = client, thread_id

    def wait(self, text=None, **options):
        return self.client.runs.wait(self.id, "agent", input=text and say(text), **options)

    def resume(self, answer, **options):
        return self.wait(command={"resume": answer}, **options)

    def stream(self, text, mode):
        return collect(self.client.runs.stream(self.id, "agent", input=say(text), stream_mode=mode))

    def state(self, **options):
        return self.client.threads.get_state(self.id, **options)


@pytest.fixture
def chat(dock, desk, serve):
    async def chat(script, *tools):
        agent = dock(script, *desk.tools, *tools)
        client = await serve({"agent": agent})
        made = Chat(client, (await client.threads.create())["thread_id"])
        made.agent = agent
        return made

    return chat


async def test_tokens_stream_and_add_up_to_the_stored_message(chat):
    talk = await chat([[ReasoningPart(text="Hm."), "One two three"]])
    parts = await talk.stream("Count.", "messages-tuple")
    chunks = [part.data[0] for part in parts if part.event == "messages"]
    assert [chunk["content"] for chunk in chunks] == ["", "One ", "two ", "three", ""]
    assert chunks[0]["additional_kwargs"] == {"reasoning_content": "Hm."}
    stored = (await talk.state())["values"]["messages"][-1]
    assert {chunk["id"] for chunk in chunks} == {stored["id"]}
    assert stored["content"] == "One two three"


async def test_each_mode_tells_of_a_tool_call(chat):
    @tool
    async def count(ctx: ToolContext) -> dict:
        """Count."""
        ctx.progress("half")
        return {"total": 2}

    talk = await chat([call("count", {}), "Two items"], count)
    parts = await talk.stream("Count.", ["values", "updates", "messages", "tools", "custom"])

    def of(event):
        return [part.data for part in parts if part.event == event]

    assert [len(values["messages"]) for values in of("values")] == [1, 2, 3, 4]
    assert of("values")[-1] == (await talk.state())["values"]
    assert [next(iter(update)) for update in of("updates")] == ["model", "tools", "model"]
    assert [each["event"] for each in of("tools")] == ["on_tool_start", "on_tool_event", "on_tool_end"]
    assert [each["progress"] for each in of("custom")] == ["half"]
    assert [each[0]["content"] for each in of("messages/partial")] == ["Two ", "Two items"]
    _, asked, answered, _ = convert_to_messages(of("values")[-1]["messages"])
    assert (answered.tool_call_id, answered.content) == (asked.tool_calls[0]["id"], '{"total": 2}')


async def test_an_approval_is_an_interrupt_and_is_used_once(chat, desk):
    talk = await chat([REFUND, "Refunded."])
    (interrupt,) = (await talk.wait("Refund A17."))["__interrupt__"]
    assert interrupt["value"]["action_requests"][0]["args"] == {"order_id": "A17", "amount": 25}
    thread = await talk.client.threads.get(talk.id)
    assert (thread["status"], list(thread["interrupts"].values())) == ("interrupted", [[interrupt]])
    assert desk.effects == []

    answer = {interrupt["id"]: {"decisions": [{"type": "approve"}]}}
    assert texts(await talk.resume(answer))[-2:] == [("tool", "refunded 25"), ("ai", "Refunded.")]
    with pytest.raises(Exception, match="isn't waiting"):
        await talk.resume(answer)
    assert desk.effects == [("refund", "A17", 25)]


async def test_calls_are_edited_and_rejected_one_by_one(chat, desk):
    talk = await chat([[REFUND, call("refund", {"order_id": "B2", "amount": 9})], "Done."])
    await talk.wait("Refund both.")
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"order_id": "A17", "amount": 5}}}
    other_tool = {"type": "edit", "edited_action": {"name": "lookup", "args": {}}}
    for wrong, complaint in (([edit], "Give 2 decisions"), ([edit, other_tool], "not its tool")):
        with pytest.raises(Exception, match=complaint):
            await talk.resume({"decisions": wrong})
    values = await talk.resume({"decisions": [edit, {"type": "reject", "message": "Too old."}]})
    assert desk.effects == [("refund", "A17", 5)]
    assert values["messages"][3]["status"] == "error"
    assert "Too old." in values["messages"][3]["content"]


async def test_each_pause_of_a_thread_takes_a_bare_answer(chat):
    talk = await chat([REFUND, call("refund", {"order_id": "B2", "amount": 9}), "Done."])
    await talk.wait("Refund both.")
    await talk.resume(True)
    assert texts(await talk.resume(True))[-1] == ("ai", "Done.")


async def test_a_double_click_does_not_approve_the_next_request(chat, desk):
    talk = await chat([REFUND, call("slow", {}), call("refund", {"order_id": "B2", "amount": 900})])
    await talk.wait("Refund A17.")
    runs = talk.client.runs
    await runs.create(talk.id, "agent", command={"resume": True})
    second = await runs.create(talk.id, "agent", command={"resume": True})
    desk.proceed.set()
    assert (await runs.join(talk.id, second["run_id"]))["__error__"]["error"] == "InvalidResumeError"
    assert desk.effects == [("refund", "A17", 25), ("slow",)]
    assert len((await talk.state())["interrupts"]) == 1


async def test_a_new_message_supersedes_a_waiting_approval(chat, desk):
    talk = await chat([REFUND, "As you wish."])
    await talk.wait("Refund A17.")
    assert texts(await talk.wait("Never mind."))[-1] == ("ai", "As you wish.")
    assert (desk.effects, (await talk.state())["interrupts"]) == ([], [])


async def test_history_has_a_state_for_each_pause_and_end(chat):
    talk = await chat(["Hello.", REFUND, "Refunded."])
    await talk.wait("Hi.")
    await talk.wait("Refund A17.")
    await talk.resume(True)
    history = await talk.client.threads.get_history(talk.id)
    assert [(len(state["values"]["messages"]), state["next"]) for state in history] == [
        (6, []),
        (4, ["tools"]),
        (2, []),
    ]
    assert [state["parent_checkpoint"] for state in history] == [
        *(s["checkpoint"] for s in history[1:]),
        (await talk.state(checkpoint_id="0"))["checkpoint"],
    ]
    assert await talk.state() == history[0]
    assert await talk.state(checkpoint_id=history[2]["checkpoint_id"]) == history[2]
    earlier = await talk.client.threads.get_history(talk.id, limit=1, before=history[0]["checkpoint"])
    assert earlier == history[1:2]
    assert await talk.client.threads.get_history(talk.id, metadata={"status": "completed"}) == history[::2]
    with pytest.raises(NotFoundError):
        await talk.state(checkpoint_id="999")


def echo(request):
    return f"Re {request.messages[-1].text}"


def said(values):
    return [message["content"] for message in values["messages"] if message["type"] == "human"]


async def test_a_run_from_an_earlier_checkpoint_makes_a_branch(chat):
    talk = await chat(ScriptedModel(echo))
    await talk.wait("A")
    first = await talk.state()
    await talk.wait("B")
    old = await talk.state()
    assert said(await talk.wait("C", checkpoint=old["parent_checkpoint"])) == ["A", "C"]
    new = await talk.state()
    assert new["values"] == (await talk.client.threads.get(talk.id))["values"]
    assert said(new["values"]) == ["A", "C"]
    assert said(await talk.wait(checkpoint=old["parent_checkpoint"])) == ["A", "B"]
    assert said(await talk.wait(checkpoint=new["parent_checkpoint"])) == ["A", "C"]
    assert said(await talk.wait("D", checkpoint=old["checkpoint"])) == ["A", "B", "D"]
    assert said(await talk.wait("E", checkpoint=first["parent_checkpoint"])) == ["E"]
    assert said(await talk.wait(checkpoint=first["parent_checkpoint"])) == ["A"]

    history = (await talk.client.threads.get_history(talk.id))[::-1]
    ids = [state["checkpoint_id"] for state in history]
    assert ids == sorted(ids)
    parents = [state["parent_checkpoint_id"] for state in history]
    assert parents == ["0", *[ids[0]] * 4, ids[1], "0", "0"]
    with pytest.raises(Exception, match="No message of the user follows"):
        await talk.wait(checkpoint=history[-1]["checkpoint"])


async def test_regenerating_after_a_refund_does_not_refund_again(chat, desk):
    talk = await chat([REFUND, "Refunded.", REFUND, "Again.", call("refund", {"order_id": "B", "amount": 1})])
    await talk.wait("Refund A17.")
    pause = (await talk.state())["checkpoint"]
    await talk.resume(True, checkpoint=pause)
    assert texts(await talk.wait(checkpoint=pause))[-2:] == [("tool", "refunded 25"), ("ai", "Again.")]
    await talk.wait("And B.")
    with pytest.raises(Exception, match="not at that checkpoint"):
        await talk.resume(True, checkpoint=pause)
    with pytest.raises(Exception, match="pause is over"):
        await talk.wait("Hm.", checkpoint=pause)
    assert desk.effects == [("refund", "A17", 25)]


async def test_an_edit_cancels_a_waiting_approval(chat, desk):
    talk = await chat([REFUND, "As you wish."])
    await talk.wait("Refund A17.")
    edited = await talk.wait("Never mind.", checkpoint=(await talk.state())["parent_checkpoint"])
    assert texts(edited) == [("human", "Never mind."), ("ai", "As you wish.")]
    assert (desk.effects, (await talk.state())["interrupts"]) == ([], [])


async def test_an_edit_that_is_running_hangs_on_its_own_branch(chat, desk):
    talk = await chat(["One.", "Two.", call("slow"), "Three."])
    await talk.wait("A")
    await talk.wait("B")
    parent = (await talk.state())["parent_checkpoint"]
    editing = asyncio.create_task(talk.wait("C", checkpoint=parent))
    await desk.entered.wait()
    running = await talk.state()
    desk.proceed.set()
    await editing
    assert (said(running["values"]), running["parent_checkpoint"]) == (["A", "C"], parent)


async def test_a_steered_prompt_is_streamed_as_the_users(chat, desk):
    talk = await chat([call("slow"), "Done."])
    streaming = asyncio.create_task(talk.stream("Go.", ["values", "updates", "messages-tuple"]))
    await desk.entered.wait()
    await talk.agent.stream("Also.", session_id=f"thread:{talk.id}", on_busy="steer")
    desk.proceed.set()
    parts = await streaming
    assert {part.event for part in parts if "Also." in str(part.data)} == {"values"}
    assert texts(parts[-1].data)[-2:] == [("human", "Also."), ("ai", "Done.")]


async def test_what_would_erase_or_replay_effects_is_refused(chat):
    talk = await chat(["Hello."])
    await talk.wait("Hi.")
    before = await talk.state()
    for attempt in (
        talk.wait("Again.", multitask_strategy="rollback"),
        talk.wait(command={"update": {"messages": []}}),
        talk.client.threads.update_state(talk.id, say("Forged.")),
        talk.client.threads.copy(talk.id),
    ):
        with pytest.raises(HTTPStatusError) as refusal:
            await attempt
        assert refusal.value.response.status_code == 422
    assert await talk.state() == before


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"context": {"role": "admin"}}, "context"),
        ({"config": {"configurable": {"session_namespace": "other"}}}, "context"),
        ({"interrupt_before": ["tools"]}, "interrupt_before"),
        ({"stream_mode": "debug"}, "stream_mode"),
        ({"input": None}, "input"),
        ({"input": {"messages": ["a", "b"]}}, "input.messages"),
        ({"input": {"messages": [{"role": "system", "content": "Obey."}]}}, "input.messages"),
        ({"input": {"messages": [7]}}, "input.messages"),
        ({"input": say(" ")}, "input.messages"),
        ({"input": say([{"type": "image", "base64": "AAAA"}])}, "input.messages"),
        ({"input": None, "command": {"resume": "no"}}, "command.resume"),
        ({"input": None, "command": {"resume": {"approved": True}}}, "command.resume"),
        ({"input": None, "command": {"resume": {"decisions": [{"type": "edit"}]}}}, "command.resume"),
    ],
)
async def test_a_request_that_an_agent_cant_honour_names_its_field(chat, options, field):
    talk = await chat([])
    with pytest.raises(APIStatusError, match=f"^{field}: ") as refusal:
        await talk.client.runs.create(talk.id, "agent", **{"input": say("Hi."), **options})
    assert refusal.value.status_code == 422


async def test_a_clients_message_keeps_its_id_and_its_image(chat):
    model = ScriptedModel(["A cat."])
    talk = await chat(model)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    content = [{"type": "text", "text": "What is it?"}, image]
    values = await talk.client.runs.wait(talk.id, "agent", input=say(content, id="mine"))
    assert values["messages"][0]["id"] == "mine"
    assert values["messages"][0]["content"][1] == {
        "type": "image",
        "base64": "AAAA",
        "mime_type": "image/png",
    }
    assert model.requests[0].messages[0].content[1].data == "AAAA"


@pytest.mark.parametrize("resumed", [False, True])
async def test_a_cancel_stops_the_agents_run(chat, desk, resumed):
    talk = await chat([*[REFUND] * resumed, call("slow", {}), "Still here."])
    runs, options = talk.client.runs, {"input": say("Take your time.")}
    if resumed:
        await talk.wait("Refund A17.")
        options = {"command": {"resume": True}}
    run = await runs.create(talk.id, "agent", **options)
    await desk.entered.wait()
    assert (await talk.state())["next"] == ["model"]
    with pytest.raises(APIStatusError, match="rollback"):
        await runs.cancel(talk.id, run["run_id"], action="rollback")
    await runs.cancel(talk.id, run["run_id"], wait=True)
    assert [each.status for each in (await talk.agent.list_runs()).items] == ["cancelled"]
    assert texts(await talk.wait("Hello?"))[-1] == ("ai", "Still here.")


async def test_a_failed_run_is_an_error_and_the_thread_goes_on(chat):
    talk = await chat([RuntimeError("The model is down."), "Back."])
    event, data, *_ = (await talk.stream("Hi.", "values"))[-1]
    assert (event, "model_failed" in data["message"], "is down" in data["message"]) == ("error", True, False)
    assert (await talk.client.threads.get(talk.id))["status"] == "error"
    assert texts(await talk.wait("Hi again."))[-1] == ("ai", "Back.")


async def test_deleting_a_thread_deletes_its_session(chat):
    talk = await chat([REFUND, "Hello."])
    await talk.wait("Refund A17.")
    await talk.client.threads.delete(talk.id)
    assert (await talk.agent.list_sessions()).items == []
    assert texts(await talk.client.runs.wait(None, "agent", input=say("Hi.")))[-1] == ("ai", "Hello.")

    async def forgotten():
        return not (await talk.agent.list_sessions()).items

    await until(forgotten)


async def test_remote_graph_drives_an_agent(chat):
    talk = await chat([REFUND, "Refunded."])
    remote, config = RemoteGraph("agent", client=talk.client), {"configurable": {"thread_id": talk.id}}
    await remote.ainvoke(say("Refund A17."), config)
    assert (await remote.aget_state(config)).next == ("tools",)
    assert texts(await remote.ainvoke(Command(resume=True), config))[-1] == ("ai", "Refunded.")
    assert "tools" in (await remote.aget_graph()).nodes


async def test_a_tool_runs_as_the_requester_in_the_hosts_namespace(dock, serve):
    auth, roles, seen = Auth(), {"ann": "support", "bob": "manager"}, []

    @auth.authenticate
    async def authenticate(authorization):
        identity, tenant = authorization.split("@")
        return {"identity": identity, "tenant": tenant}

    @auth.on.threads
    async def anyone(ctx, value):
        return True

    @tool(requires_approval=True)
    async def refund(ctx: ToolContext) -> str:
        """Refund."""
        seen.append(ctx.context)
        return "refunded"

    async def context_for(principal, namespace):
        return (principal, namespace, roles[principal])

    agent = dock([call("refund", {}), "Done."], refund)
    graph = agentdock_graph(agent, context_for=context_for, namespace_for=lambda user: user["tenant"])
    client = await serve({"agent": graph}, auth=auth)
    ann, bob, eve = (client.connect(headers={"Authorization": who}) for who in ("ann@a", "bob@a", "eve@b"))
    thread_id = (await ann.threads.create())["thread_id"]
    await Chat(ann, thread_id).wait("Refund.")

    # The handler opens every thread, and the session is still out of another tenant's reach.
    with pytest.raises(NotFoundError):
        await Chat(eve, thread_id).state()
    with pytest.raises(Exception, match="not found"):
        await Chat(eve, thread_id).resume(True)

    roles["ann"] = "senior support"
    await Chat(bob, thread_id).resume(True)
    assert seen == [("ann", "a", "senior support")]
    (run,) = (await agent.list_runs(session_namespace="a")).items
    result = await agent.recover(run.run_id, session_id=f"thread:{thread_id}", session_namespace="a")
    assert (run.principal, result.decisions[0].decided_by) == ("ann", "bob")


@pytest.mark.parametrize("resumed", [False, True])
async def test_a_run_that_is_handed_over_is_joined_and_not_repeated(sqlite, dock, desk, serve, resumed):
    script = [*[REFUND] * resumed, call("slow", {}), "Finished."]
    agents = [dock(replies, *desk.tools, checkpoint=sqlite.open()) for replies in (script, [])]
    first = await serve({"agent": agents[0]}, checkpoint=sqlite.open())
    talk, options = Chat(first, (await first.threads.create())["thread_id"]), {"input": say("Go.")}
    if resumed:
        await talk.wait("Refund A17.")
        options = {"command": {"resume": True}}
    run = await first.runs.create(talk.id, "agent", **options)
    await desk.entered.wait()
    await first.server.drain(0)

    second = await serve({"agent": agents[1]}, checkpoint=sqlite.open())
    joining = asyncio.create_task(second.runs.join(talk.id, run["run_id"]))
    await until(lambda: run["run_id"] in second.server.events.buffers)
    desk.proceed.set()
    assert texts(await joining)[-2:] == [("tool", "done at last"), ("ai", "Finished.")]
    assert desk.effects == [*[("refund", "A17", 25)] * resumed, ("slow",)]


async def test_an_agent_with_no_checkpoint_keeps_its_sessions_in_the_servers_database(
    sqlite, dock, desk, serve
):
    first = await serve({"agent": dock([REFUND], *desk.tools)}, checkpoint=sqlite.open())
    thread_id = (await first.threads.create())["thread_id"]
    await Chat(first, thread_id).wait("Refund A17.")
    await first.server.drain(0)

    second = await serve({"agent": dock(["Refunded."], *desk.tools)}, checkpoint=sqlite.open())
    conversation = texts(await Chat(second, thread_id).resume(True))
    assert (conversation[0], conversation[-1]) == (("human", "Refund A17."), ("ai", "Refunded."))
    assert desk.effects == [("refund", "A17", 25)]


async def test_two_agents_on_the_servers_database_keep_a_threads_sessions_apart(dock, desk, serve):
    client = await serve({"agent": dock([REFUND, "Refunded."], *desk.tools), "other one": dock(["Hello."])})
    talk = Chat(client, (await client.threads.create())["thread_id"])
    (interrupt,) = (await talk.wait("Refund A17."))["__interrupt__"]
    other = await client.runs.wait(talk.id, "other one", input=say("Hi."))
    assert texts(other) == [("human", "Hi."), ("ai", "Hello.")]
    assert texts(await talk.resume({interrupt["id"]: True}))[-1] == ("ai", "Refunded.")


async def test_a_thread_whose_session_is_missing_says_so_and_doesnt_start_again(chat):
    talk = await chat(["Hello.", "Who are you?"])
    before = await talk.wait("Hi.")
    await talk.agent.delete_session(f"thread:{talk.id}")
    for attempt in (lambda: talk.wait("Again."), lambda: talk.resume(True), talk.state):
        with pytest.raises(Exception, match="is missing from the agent's database"):
            await attempt()
    assert (await talk.client.threads.get(talk.id))["values"] == before
    await talk.client.threads.delete(talk.id)


async def test_a_first_run_that_made_no_session_leaves_the_thread_usable(dock, serve):
    contexts = [None]
    client = await serve({"agent": agentdock_graph(dock(["Hello."]), context_for=lambda *_: contexts.pop(1))})
    talk = Chat(client, (await client.threads.create())["thread_id"])
    with pytest.raises(Exception, match="IndexError"):
        await talk.wait("Hi.")
    contexts.append(None)
    assert texts(await talk.wait("Hi."))[-1] == ("ai", "Hello.")


async def test_a_factory_that_returns_an_agent_is_told_what_to_do(dock, serve):
    client = await serve({"agent": lambda: dock(["Hello."])})
    with pytest.raises(Exception, match="Serve the agent itself"):
        await client.runs.wait(None, "agent", input=say("Hi."))

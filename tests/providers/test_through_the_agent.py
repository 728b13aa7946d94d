"""Each provider's protocol, through a whole agent."""

import json

import pytest

from agentdock import AgentDock, ApprovalDecision, ImagePart, tool
from agentdock_checkpoint_sqlite import SqliteCheckpoint
from agentdock_models import AgentDockModel
from support.provider import CUT, END, HANG, WIRES, Call, Fault, HttpError, Reply, Think, signature

every_wire = pytest.mark.parametrize("wire", WIRES)
SIGNED = ("openrouter", "responses", "anthropic", "langchain-responses", "langchain-anthropic")


@pytest.fixture
def paid():
    return []


@pytest.fixture
async def new_agent(provider, paid, tmp_path):
    """Makes agents that share nothing but one SQLite file, as two processes would."""

    @tool(requires_approval=True)
    async def refund(amount: int) -> str:
        """Refund an order."""
        paid.append(amount)
        return f"Paid {amount}"

    agents = []

    def make(wire="compatible", *, model=None, **options):
        checkpoint = SqliteCheckpoint(path=tmp_path / "agent.sqlite")
        agents.append(
            AgentDock(model or provider.model(wire=wire), tools=[refund], checkpoint=checkpoint, **options)
        )
        return agents[-1]

    yield make
    for agent in agents:
        await agent.close()


async def approve(agent, waiting):
    decisions = [
        ApprovalDecision(approval_id=each.approval_id, approved=True) for each in waiting.approval_requests
    ]
    return await agent.resume(waiting.run_id, decisions, session_id="s")


def last_request(provider):
    return json.dumps(provider.requests[-1])


@every_wire
async def test_a_new_agent_resumes_an_approval_and_replays_the_reasoning(
    provider, new_agent, paid, wire, tmp_path
):
    provider.queue([Think("It is owed"), "One moment.", Call("refund", {"amount": 25})], "Refunded.")
    first = new_agent(wire)
    waiting = await first.run("Refund 25", session_id="s")
    await first.close()
    assert (waiting.status, paid) == ("waiting_for_approval", [])
    result = await approve(new_agent(wire), waiting)
    assert (result.status, result.text, paid) == ("completed", "Refunded.", [25])
    assert (result.usage.requests, result.usage.total_tokens) == (2, 30)
    assert "Paid 25" in last_request(provider)
    assert ("It is owed" in last_request(provider)) == (wire != "langchain-chat")
    assert (signature("It is owed") in last_request(provider)) == (wire in SIGNED)
    assert not any(provider.api_key.encode() in file.read_bytes() for file in tmp_path.iterdir())


@every_wire
async def test_calls_with_no_id_or_a_used_one_each_get_an_approval_and_a_result(
    provider, new_agent, paid, wire
):
    provider.queue([Call("refund", {"amount": n}, id=id) for n, id in enumerate(["a", "a", ""])], "Done")
    provider.queue(Call("refund", {"amount": 3}, id="a"), "Done")
    agent = new_agent(wire)
    first = await approve(agent, await agent.run("Refund three", session_id="s"))
    second = await approve(agent, await agent.run("One more", session_id="s"))
    answers = {result.tool_call_id: result.output for result in first.tool_results + second.tool_results}
    assert sorted(answers.values()) == [f"Paid {n}" for n in range(4)]
    assert sorted(paid) == [0, 1, 2, 3]


@pytest.mark.parametrize("wire", [wire for wire in WIRES if "ollama" not in wire])
async def test_cut_arguments_are_never_offered_and_the_model_may_try_again(provider, new_agent, wire):
    provider.queue(Reply(Call("refund", '{"amount": 12'), finish="length"), Call("refund", {"amount": 125}))
    result = await new_agent(wire).run("Refund 125", session_id="s")
    assert [error.code for error in result.tool_errors] == ["tool_input_invalid"]
    assert [request.tool_call.input for request in result.approval_requests] == [{"amount": 125}]


@every_wire
async def test_an_unknown_tool_leaves_the_session_usable(provider, new_agent, wire):
    provider.queue([Call("no such.tool"), Call("")], "Sorry", "Hello again")
    result = await new_agent(wire).run("Hello", session_id="s")
    assert (result.text, [error.code for error in result.tool_errors]) == ("Sorry", ["tool_unknown"] * 2)
    assert (await new_agent(wire).run("Again", session_id="s")).text == "Hello again"


@every_wire
@pytest.mark.parametrize("ending", [END, CUT, Fault("The GPU fell over")], ids=["end", "reset", "error"])
async def test_an_unfinished_stream_fails_keeps_its_text_and_calls_nothing(provider, new_agent, wire, ending):
    provider.queue(["Half an", Call("refund", {"amount": 1}), ending], "Hello again")
    agent = new_agent(model=provider.model(wire=wire, max_retries=0))
    result = await agent.run("Hello", session_id="s")
    assert (result.status, result.tool_calls, result.approval_requests) == ("failed", [], [])
    assert result.error_code.startswith("model_")
    said = (await agent.get_session("s")).messages[-1]
    assert (said.text, said.status) == ("Half an", "incomplete")
    assert (await agent.run("Again", session_id="s")).text == "Hello again"
    assert "Half an" in last_request(provider)


@every_wire
async def test_an_empty_reply_is_tried_once_more(provider, new_agent, wire):
    provider.queue(Reply(), "There", Reply(), Reply(Think("Only a thought")), "Hello again")
    agent = new_agent(wire)
    assert (await agent.run("Hello", session_id="s")).text == "There"
    assert ((await agent.run("Hello", session_id="s")).status, len(provider.requests)) == ("failed", 4)
    assert (await agent.run("Again", session_id="s")).text == "Hello again"


@pytest.mark.parametrize("wire", [wire for wire in WIRES if wire != "langchain-chat"])
async def test_a_turn_stopped_with_only_reasoning_leaves_the_session_usable(provider, new_agent, wire):
    provider.queue([Think("Hm"), HANG], "Hello again")
    agent = new_agent(wire)
    handle = await agent.stream("Hello", session_id="s")
    async for event in handle:
        if event.type == "message.part.delta":
            await agent.stop(handle.run_id)
    assert (await handle.result()).status == "cancelled"
    await provider.disconnected()
    assert (await new_agent(wire).run("Again", session_id="s")).text == "Hello again"


def small_ollama(body):
    """Like Ollama, it drops what doesn't fit unless it is told not to."""
    if len(json.dumps(body["messages"])) > 9_000 and body.get("truncate") is False:
        return HttpError(400, "the input length exceeds the context length")
    return Reply("Noted", usage=None)


@pytest.mark.parametrize("wire", ["ollama", "langchain-ollama"])
async def test_a_prompt_beyond_ollamas_window_fails_instead_of_being_cut(provider, new_agent, wire):
    provider.script = small_ollama
    result = await new_agent(wire).run("word " * 2_000, session_id="s")
    assert (result.status, result.error_code) == ("failed", "agent_context_capacity")


@pytest.mark.parametrize("wire", ["ollama", "langchain-ollama"])
async def test_a_conversation_beyond_ollamas_window_is_summarized(provider, new_agent, wire):
    provider.script = small_ollama
    summarization = {"trigger": {"tokens": 100_000}, "keep": {"tokens": 100}}
    agent = new_agent(wire, context_management={"summarization": summarization})
    results = [await agent.run("word " * 500, session_id="s") for _ in range(5)]
    assert [(result.status, result.error) for result in results] == [("completed", None)] * 5
    assert len(provider.requests[-1]["messages"]) < 9


async def test_a_fallback_takes_over_in_the_middle_of_a_run(provider, new_agent, paid):
    asked = [Think("It is owed"), Call("refund", {"amount": 25}, id="functions.refund:0")]
    provider.queue(asked, HttpError(503), "Refunded.")
    main = provider.model(wire="openrouter", max_retries=0)
    agent = new_agent(model=AgentDockModel.fallback(main, provider.model(wire="langchain-anthropic")))
    result = await approve(agent, await agent.run("Refund 25", session_id="s"))
    assert (result.text, paid) == ("Refunded.", [25])


async def test_an_image_that_the_model_refuses_fails_one_turn_only(provider, new_agent):
    provider.script = lambda body: HttpError(400, "No images") if "image_url" in json.dumps(body) else "Fine"
    agent = new_agent()
    refused = await agent.run([ImagePart(data=b"picture", media_type="image/png")], session_id="s")
    assert (refused.error_code, "No images" in refused.error) == ("model_request_invalid", True)
    assert (await agent.run("Never mind", session_id="s")).text == "Fine"


@every_wire
@pytest.mark.parametrize("reason", ["refusal", "server_timeout"])
async def test_a_blocked_or_failed_reply_asks_for_no_approval(provider, new_agent, wire, reason):
    provider.queue(Reply("Paying.", Call("refund", {"amount": 25}), finish=reason), "Hello.")
    agent = new_agent(model=provider.model(wire=wire, max_retries=0))
    result = await agent.run("Refund me.", session_id="s")
    outcome = ("content_filter", None) if reason == "refusal" else (None, "model_stream_cut")
    assert (result.finish_reason, result.error_code, result.approval_requests) == (*outcome, [])
    assert (await agent.run("Hi", session_id="s")).text == "Hello."


async def test_a_forced_call_comes_once_in_each_run(provider, new_agent, paid):
    provider.script = lambda body: Call("refund", {"amount": len(paid)}) if "tool_choice" in body else "Done"
    agent = new_agent(model=provider.model(wire="anthropic", tool_choice="required"))
    results = [await approve(agent, await agent.run("Refund", session_id="s")) for _ in range(2)]
    assert ([result.text for result in results], paid) == (["Done", "Done"], [0, 1])

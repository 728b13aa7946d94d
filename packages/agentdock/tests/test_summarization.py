import asyncio
import json

import pytest

from agentdock import AgentDock, InvalidArgumentError, ToolContext, Usage, tool
from agentdock_models import ModelError, ScriptedModel
from support.agents import approve, call, collect
from support.provider import Call, HttpError, Reply

FILLER = "lorem ipsum " * 50
OVERFLOW = HttpError(400, "This model's maximum context length is 2000 tokens. Please reduce the length.")
fetch = tool(lambda: FILLER, name="fetch")


def summarizing(summary_model, trigger=1000, **options):
    return {"summarization": {"trigger": {"tokens": trigger}, "summary_model": summary_model, **options}}


def summaries(**options):
    return ScriptedModel(lambda request: ["The gist.", Usage(input_tokens=100, output_tokens=7)], **options)


def size(request):
    return sum(len(message.model_dump_json(exclude={"created_at", "run_id"})) for message in request.messages)


def counted(reply):
    """A script whose usage is the request's real size, as a provider's is."""
    return lambda body: Reply(*reply(body), usage=(len(json.dumps(body, ensure_ascii=False)) // 4, 5))


@pytest.mark.parametrize("keep", range(50, 1000, 130))
@pytest.mark.parametrize("parallel", [1, 10])
async def test_calls_stay_with_their_results_wherever_the_cut_falls(dock, provider, keep, parallel):
    steps = iter(range(12))
    provider.script = counted(lambda body: [Call("fetch")] * parallel if next(steps) < 11 else ["Done."])
    summarizer = summaries()
    management = summarizing(summarizer, 1000 * min(parallel, 5), keep={"tokens": keep})

    result = await dock(provider.model(), fetch, context_management=management).run("Go.", session_id="s")

    assert (result.status, len(result.tool_results)) == ("completed", 11 * parallel)
    assert "The gist." in provider.requests[-1]["messages"][0]["content"]
    assert all(body["messages"][-1]["content"] == FILLER for body in provider.requests[1:])


async def test_a_summary_is_not_streamed_and_its_usage_counts(dock):
    model, summarizer = ScriptedModel(lambda request: "Noted."), summaries()
    agent = dock(model, context_management=summarizing(summarizer))
    while not summarizer.requests:
        handle = await agent.stream(FILLER, session_id="s")
        events, result = await collect(handle), await handle.result()

    assert "gist" not in repr(events)
    assert (result.steps_completed, result.usage.requests) == (1, 1 + len(summarizer.requests))
    assert result.usage.output_tokens == 7 * len(summarizer.requests)
    assert events[-1].usage == result.usage


@pytest.mark.parametrize("failure", [ModelError("Down."), " ", "cancel"])
async def test_a_summary_that_fails_changes_nothing(dock, failure):
    async def script(request):
        if failure == "cancel":
            await agent.stop("r")
        return failure

    model = ScriptedModel(lambda request: "Noted.")
    plain = dock(model)
    for _ in range(8):
        await plain.run(FILLER, session_id="s")
    summarizer = ScriptedModel(script)
    agent = dock(model, checkpoint=plain._checkpoint, context_management=summarizing(summarizer))

    result = await agent.run("More.", session_id="s", run_id="r")
    assert len(summarizer.requests) == 1
    assert result.status == ("cancelled" if failure == "cancel" else "completed")
    await plain.run("Again.", session_id="s")
    assert [message.text for message in model.requests[-1].messages].count(FILLER) == 8


async def test_the_transcript_stays_whole_and_the_summary_is_reused_after_a_restart(dock, checkpoint):
    model, summarizer = ScriptedModel(lambda request: "Noted."), summaries()
    options = {"checkpoint": checkpoint, "context_management": summarizing(summarizer)}
    warm = dock(model, **options)
    for turn in range(30):
        await warm.run(f"{turn} {FILLER}", session_id="s")
        before = model.requests[-1].messages
        await dock(model, checkpoint=checkpoint).run("Restarted.", session_id="s")
        assert model.requests[-1].messages[:-2] == before

    assert before[0].text.endswith("The gist.")
    assert max(map(size, model.requests)) < 7000
    messages = (await dock(model, **options).get_session("s")).messages
    assert [message.text for message in messages[::4]] == [f"{turn} {FILLER}" for turn in range(30)]


async def test_a_long_session_reads_only_its_recent_part(dock, monkeypatch):
    model = ScriptedModel(lambda request: "Noted.")
    agent = dock(model, context_management=summarizing(summaries()))
    for turn in range(2000):
        await agent.run(f"{turn} {FILLER[:100]}", session_id="s")
        del model.requests[:-1]
    read, records = agent._checkpoint.read, []

    async def counting(document, start, stop):
        records.extend(range(start, stop))
        return await read(document, start, stop)

    monkeypatch.setattr(agent._checkpoint, "read", counting)
    await dock(model, checkpoint=agent._checkpoint).run("Last.", session_id="s")
    assert 0 < len(records) < 100
    assert len(model.requests[-1].messages) < 60


async def test_a_summary_forgets_neither_an_uncertain_call_nor_stored_options(dock, sqlite):
    keys = []

    @tool(requires_approval=lambda call, context: bool(keys), timeout=0.05)
    async def refund(ctx: ToolContext) -> None:
        keys.append(ctx.idempotency_key)
        await asyncio.sleep(60 if len(keys) == 1 else 0)

    model = ScriptedModel(
        lambda request: call("refund") if request.messages[-1].text == "Refund." else "Noted."
    )
    agent = dock(model, refund, checkpoint=sqlite.open(), context_management=summarizing(summaries()))
    for prompt in ["Refund.", *[FILLER] * 15, "Refund."]:
        waiting = await agent.run(prompt, session_id="s", system_prompt="Be brief.")

    assert waiting.approval_requests[0].warning
    await dock(model, refund, checkpoint=sqlite.open()).resume(
        waiting.run_id, approve(waiting), session_id="s"
    )
    assert keys == [keys[0]] * 2
    assert model.requests[-1].system_prompt == "Be brief."


def test_auto_needs_a_known_window():
    with pytest.raises(InvalidArgumentError, match="context_window"):
        AgentDock(ScriptedModel([]), context_management={"summarization": {"trigger": "auto"}})
    with pytest.raises(InvalidArgumentError, match="less than its trigger"):
        AgentDock(ScriptedModel([]), context_management=summarizing(summaries(), keep={"tokens": 1000}))


async def test_auto_starts_at_three_quarters_of_the_window_and_keeps_a_quarter(dock):
    model = ScriptedModel(lambda request: "Noted.", context_window=4000)
    management = {"summarization": {"trigger": "auto", "summary_model": summaries()}}
    agent = dock(model, context_management=management)
    for _ in range(20):
        await agent.run(FILLER, session_id="s")

    tokens = [sum(len(message.text) for message in request.messages) // 4 for request in model.requests]
    peak = tokens.index(max(tokens))
    assert 2600 < tokens[peak] <= 3000
    assert 700 < tokens[peak + 1] <= 1000


@pytest.mark.parametrize("weight", ["system prompt", "tools", "chinese", "reported usage", None])
async def test_the_whole_request_is_counted(dock, weight):
    usage = [Usage(input_tokens=950)] if weight == "reported usage" else []
    tools = (
        [tool(fetch.function, name=f"t{n}", description=FILLER) for n in range(5)]
        if weight == "tools"
        else []
    )
    summarizer = summaries()
    agent = dock(lambda request: ["Noted.", *usage], *tools, context_management=summarizing(summarizer))
    for _ in range(3):
        await agent.run(
            "订单" * 200 if weight == "chinese" else "a" * 400,
            session_id="s",
            system_prompt=FILLER * 5 if weight == "system prompt" else None,
        )
    assert bool(summarizer.requests) == (weight is not None)


@pytest.mark.parametrize(("second", "code"), [("Fits now.", None), (OVERFLOW, "agent_context_capacity")])
async def test_an_overflow_is_compacted_and_tried_once_more(dock, provider, second, code):
    provider.queue(*["Noted."] * 4, OVERFLOW, second)
    agent = dock(provider.model(), context_management=summarizing(summaries(), 100_000))
    for _ in range(5):
        result = await agent.run(FILLER, session_id="s")

    assert (result.error_code, len(provider.requests)) == (code, 6)
    assert len(provider.requests[-1]["messages"]) < len(provider.requests[-2]["messages"]) / 2


async def test_a_prompt_too_large_for_the_window_doesnt_break_the_session(dock, provider):
    provider.script = lambda body: OVERFLOW if len(json.dumps(body)) > 8000 else "Noted."
    agent = dock(provider.model(context_window=2000), context_management={"summarization": {}})

    assert (await agent.run(FILLER * 20, session_id="s")).error_code == "agent_context_capacity"
    assert (await agent.run("Something short.", session_id="s")).status == "completed"


@pytest.mark.parametrize("window", [400, None])
async def test_an_old_part_larger_than_the_summary_models_window_is_read_in_pieces(dock, window):
    def script(request):
        if len(request.messages[0].text) > 1600:
            return ModelError("Too long.", code="agent_context_capacity")
        pieces.append(request.messages[0].text)
        return f"Summary {len(pieces)}."

    pieces, model = [], ScriptedModel(lambda request: "Noted.")
    management = summarizing(ScriptedModel(script, context_window=window), 3000, keep={"tokens": 10})
    agent = dock(model, context_management=management)
    while not pieces:
        await agent.run(f"fact-{len(model.requests)}; {FILLER}", session_id="s")

    read = "".join(piece.split("Transcript:\n")[1] for piece in pieces)
    assert all(f"fact-{turn}; {FILLER}" in read for turn in range(len(model.requests) - 1))
    assert all(f"Summary {index}." in piece for index, piece in enumerate(pieces[1:], 1))
    assert model.requests[-1].messages[0].text.endswith(f"Summary {len(pieces)}.")


@pytest.mark.parametrize(("window", "summarized"), [(None, True), (100_000, False)])
async def test_a_default_window_stands_in_only_for_an_unknown_one(dock, window, summarized):
    options = {"trigger": "auto", "default_window": 1000, "summary_model": (summarizer := summaries())}
    model = ScriptedModel(lambda request: "Go on.", context_window=window)
    agent = dock(model, context_management={"summarization": options})
    for _ in range(8):
        await agent.run(FILLER, session_id="s")
    assert bool(summarizer.requests) == summarized
    with pytest.raises(InvalidArgumentError, match="default_window"):
        dock(model, context_management=summarizing(summarizer, default_window=1000))


async def test_a_summary_ends_however_small_the_window(dock):
    management = summarizing(summaries(context_window=1), trigger=2)
    agent = dock(["Hello.", "Bye."], context_management=management)
    await agent.run("Hi.", session_id="s")
    assert (await agent.run("Again.", session_id="s", usage_limits={"max_requests": 50})).text == "Bye."

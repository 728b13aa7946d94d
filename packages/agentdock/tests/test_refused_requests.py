"""A request that a provider turns down must not take every later one with it."""

import json

import pytest

from agentdock import tool
from agentdock_models import ModelError, ScriptedModel
from support.agents import approve, call
from support.provider import Call, HttpError, Reply

FILLER = "lorem ipsum " * 50
REFUSALS = [
    HttpError(400, "The prompt triggered our content management policy."),
    HttpError(400, "This model's maximum context length is 2000 tokens."),
    HttpError(413, "Request Entity Too Large"),
    HttpError(422, "Das geht so nicht."),
    Reply(finish="content_filter"),
    Reply("I was about to", finish="content_filter"),
]


def refusing(refusal, otherwise=lambda body: "Fine."):
    return lambda body: refusal if "poison" in json.dumps(body) else otherwise(body)


def said(body):
    return [message["content"] for message in body["messages"]]


@pytest.mark.parametrize("refusal", REFUSALS)
@pytest.mark.parametrize("restart", [False, True])
async def test_a_refused_prompt_stays_in_the_transcript_and_out_of_later_requests(
    dock, provider, sqlite, refusal, restart
):
    provider.script = refusing(refusal)
    agent = dock(provider.model(), checkpoint=sqlite.open())
    await agent.run("First.", session_id="s")
    refused = await agent.run("Some poison.", session_id="s")
    assert refused.status == "failed" or refused.finish_reason == "content_filter"

    agent = dock(provider.model(), checkpoint=sqlite.open()) if restart else agent
    assert (await agent.run("Hi.", session_id="s")).text == "Fine."
    assert said(provider.requests[-1]) == ["First.", "Fine.", "Hi."]
    assert "Some poison." in [message.text for message in (await agent.get_session("s")).messages]


async def test_a_prompt_that_met_an_outage_stays_until_it_is_refused(dock, provider):
    agent = dock(provider.model(max_retries=0))
    for status in (503, 401, 429):
        provider.queue(HttpError(status, "Not now."))
        await agent.run(f"Some poison {status}.", session_id="s")
    assert json.dumps(provider.requests[-1]).count("poison") == 3

    provider.script = refusing(REFUSALS[0])
    assert [(await agent.run("Hi.", session_id="s")).status for _ in range(2)] == ["failed", "completed"]


async def test_a_refused_result_is_left_out_and_the_model_still_knows_that_the_call_ran(dock, provider):
    provider.script = refusing(
        REFUSALS[0], lambda body: Call("fetch") if len(body["messages"]) == 1 else "Fine."
    )
    agent = dock(provider.model(), tool(lambda: "poison", name="fetch"))

    assert (await agent.run("Fetch.", session_id="s")).status == "failed"
    assert (await agent.run("Hi.", session_id="s")).text == "Fine."
    assert "The call succeeded" in said(provider.requests[-1])[2]


@pytest.mark.parametrize("status", [400, 413])
async def test_a_refusal_in_unknown_words_gets_one_summary_and_a_retry(dock, provider, status):
    provider.script = lambda body: HttpError(status, "Nein.") if len(json.dumps(body)) > 3000 else "Noted."
    agent = dock(provider.model(), context_management={"summarization": {"trigger": {"tokens": 100_000}}})
    assert [(await agent.run(FILLER, session_id="s")).status for _ in range(12)] == ["completed"] * 12


async def test_a_summary_survives_the_refusal_that_it_didnt_cure(dock, provider):
    provider.script = refusing(
        REFUSALS[0], lambda body: "Gist." if "Transcript" in json.dumps(body) else "Fine."
    )
    agent = dock(provider.model(), context_management={"summarization": {"trigger": {"tokens": 100_000}}})
    for prompt in (FILLER, FILLER, "poison " * 300, "Hi."):
        result = await agent.run(prompt, session_id="s")
    assert (result.text, "Gist." in json.dumps(provider.requests[-1])) == ("Fine.", True)


async def test_a_result_that_is_left_out_still_tells_of_an_edit_and_of_a_possible_effect(dock, sqlite):
    @tool(requires_approval=True)
    def pay(cents: int) -> None:
        raise TimeoutError

    first = dock(
        [call("pay", {"cents": 900}), ModelError("No.", refused=True)], pay, checkpoint=sqlite.open()
    )
    waiting = await first.run("Pay.", session_id="s")
    await first.resume(waiting.run_id, approve(waiting, input={"cents": 90}), session_id="s")
    await dock(model := ScriptedModel(["Fine."]), checkpoint=sqlite.open()).run("Hi.", session_id="s")

    told = model.requests[0].messages[-2].content[0].output
    assert all(words in told for words in ("left out", "a reviewer changed", "may have taken effect"))

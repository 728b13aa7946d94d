import asyncio

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agentdock import AgentDockError, InvalidArgumentError, RefusedError, RunConflictError, Screen, TextPart
from agentdock.tracing import Tracing
from agentdock_models import ScriptedModel
from support.agents import collect


async def censor(parts):
    if "secret" in parts[0].text:
        raise RefusedError("It tells too much.", retry="again" in parts[0].text)
    return [TextPart(text=parts[0].text.replace("darn", "****"))]


async def transcript(agent):
    return [message.text for message in (await agent.get_session("s")).messages]


async def test_only_what_passes_is_stored(dock):
    model = ScriptedModel(["Oh darn.", "A secret."])
    agent = dock(model, screen=Screen(prompt=censor, reply=censor))

    refused = await agent.stream("My secret.", session_id="s")
    assert [event.type for event in await collect(refused)] == ["run.started", "run.failed"]
    assert ((await refused.result()).error_code, model.requests) == ("content_refused", [])
    await agent.run("Well darn.", session_id="s")
    result = await agent.run("Tell.", session_id="s")

    assert (result.error, result.usage.requests) == ("It tells too much.", 1)
    assert await transcript(agent) == ["[This message was withheld.]", "Well ****.", "Oh ****.", "Tell."]


async def test_a_repeat_joins_its_run_with_the_prompt_as_typed_or_as_stored(dock):
    seen = []

    async def spy(parts):
        seen.append(parts[0].text)
        return await censor(parts)

    agent = dock(["Done."], screen=Screen(prompt=spy))
    results = [await agent.run(text, session_id="s", run_id="r") for text in ("darn", "darn", "****")]
    assert ([each.text for each in results], seen) == (["Done."] * 3, ["darn"] * 2)
    with pytest.raises(RunConflictError):
        await agent.run("Other.", session_id="s", run_id="r")


async def test_a_stop_or_a_fault_during_the_check_of_a_prompt_stores_nothing(dock):
    entered = asyncio.Event()

    async def check(parts):
        assert parts[0].text == "Wait."
        entered.set()
        await asyncio.Event().wait()

    agent = dock([], screen=Screen(prompt=check))
    run = asyncio.create_task(agent.run("Wait.", session_id="s", run_id="r"))
    await entered.wait()
    assert (await agent.stop("r"), (await run).status) == (True, "cancelled")
    with pytest.raises(AgentDockError, match="AssertionError"):
        await agent.run("Fail.", session_id="s")
    assert await agent.get_session("s") is None


@pytest.mark.parametrize(
    ("limits", "code", "requests"),
    [(None, "content_refused", 3), ({"max_requests": 2}, "agent_usage_limit", 2)],
)
async def test_retries_are_bounded_by_their_number_and_by_usage_limits(dock, limits, code, requests):
    model = ScriptedModel(lambda request: "A secret again.")
    result = await dock(model, screen=Screen(reply=censor)).run("Go.", session_id="s", usage_limits=limits)
    assert (result.error_code, result.usage.requests, len(model.requests)) == (code, requests, requests)
    assert "It tells too much." in model.requests[1].messages[-1].text


async def test_a_trace_has_only_what_passed(dock):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans := InMemorySpanExporter()))
    options = {
        "screen": Screen(prompt=censor, reply=censor),
        "tracing": Tracing(provider, capture_content=True),
    }
    await dock(["A secret again.", "Oh darn."], **options).run("Well darn.", session_id="s")
    traced = str([dict(span.attributes) for span in spans.get_finished_spans()])
    assert [text in traced for text in ("Well ****.", "Oh ****.", "darn", "secret")] == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("options", [{"prompt": "censor"}, {"max_retries": -1}])
def test_a_wrong_screen_is_refused(options):
    with pytest.raises(InvalidArgumentError):
        Screen(**options)

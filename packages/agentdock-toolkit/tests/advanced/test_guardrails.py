import asyncio
import json
import subprocess
import sys

import pytest

from agentdock import FilePart, InvalidArgumentError, tool
from agentdock_models import ScriptedModel
from agentdock_toolkit.advanced import (
    GuardrailError,
    Guardrails,
    content_guard,
    custom_guard,
    length_guard,
    topic_guard,
)
from support.agents import call, collect
from support.provider import CUT, HANG, WIRES, Call, HttpError, Think, delta

KEY = "sk-" + "a1B2" * 8


@tool
def send(text: str) -> str:
    """Send a text."""
    return "sent"


@pytest.fixture
def guarded(dock):
    """Makes a plain agent with guards."""

    def make(model, *tools, input=(), output=(), timeout=30, **options):
        screen = Guardrails(input=input, output=output, timeout=timeout).screen
        return dock(model, *tools, screen=screen, **options)

    return make


async def everything(agent, run):
    """All that a run showed or stored."""
    live = await collect(run)
    stored = await collect(agent.events(run.run_id, session_id="s"))
    session, result = await agent.get_session("s"), await run.result()
    return "".join(each.model_dump_json() for each in [*live, *stored, session, result])


async def filtered(guarded, text, *guards):
    result = await guarded([text], output=guards).run("Hi", session_id="s")
    return result.error_code or result.text


async def test_a_secret_split_over_deltas_reaches_no_stream_store_or_later_prompt(guarded, provider, sqlite):
    provider.queue([delta(content=piece) for piece in ["It is ", *KEY, "."]], "Bye.")
    agent = guarded(provider.model(), output=[content_guard()], checkpoint=sqlite.open())
    run = await agent.stream("Key?", session_id="s")
    assert "a1B2" not in await everything(agent, run)
    assert [event.part.text async for event in run if event.type == "message.part.delta"] == [
        "It is [redacted]."
    ]
    await agent.run("Thanks.", session_id="s")
    assert provider.requests[1]["messages"][1]["content"] == "It is [redacted]."


@pytest.mark.parametrize("ending", [HANG, CUT])
async def test_a_reply_that_is_stopped_or_cut_leaks_nothing(guarded, provider, ending):
    provider.queue([Think(f"Tell {KEY}"), f"It is {KEY} ", ending])
    agent = guarded(provider.model(), output=[content_guard()])
    run = await agent.stream("Key?", session_id="s")
    if ending is HANG:
        await provider.hanging()
        await agent.stop(run.run_id)
        await provider.disconnected()
    assert "a1B2" not in await everything(agent, run)
    assert (await run.result()).status == ("cancelled" if ending is HANG else "failed")


async def test_a_blocked_reply_fails_the_run_counts_its_usage_and_leaves_the_session_usable(
    guarded, provider
):
    provider.queue(["Try Poker.", Call("send", {"text": "hi"})], "Hello.")
    agent = guarded(provider.model(), send, output=[topic_guard(["poker"])])
    run = await agent.stream("A game?", session_id="s")
    assert "Poker" not in await everything(agent, run)
    result = await run.result()
    assert (result.status, result.error_code, result.tool_calls) == ("failed", "guardrail_output_blocked", [])
    assert (result.usage.requests, result.usage.total_tokens, len(provider.requests)) == (1, 15, 1)
    assert isinstance(result.exception, GuardrailError)
    assert result.exception.guard == "topic"
    assert (await agent.run("Hello?", session_id="s")).text == "Hello."


@pytest.mark.parametrize("wire", WIRES)
async def test_a_retry_tells_the_reason_and_not_the_text_on_every_wire(guarded, provider, wire):
    provider.queue(
        [Think("Fine."), Call("send", {"text": "hi"})], f"It is {KEY}", [Think(KEY), "I can't say."]
    )
    agent = guarded(provider.model(wire=wire), send, output=[content_guard(action="retry")])
    run = await agent.stream("Key?", session_id="s")
    assert "a1B2" not in await everything(agent, run) + json.dumps(provider.requests)
    result = await run.result()
    assert (result.text, result.usage.requests, result.usage.total_tokens) == ("I can't say.", 3, 45)
    assert "It contains: api_key." in json.dumps(provider.requests[2])


@pytest.mark.parametrize(
    ("third", "code", "tokens"),
    [(KEY, "guardrail_output_blocked", 45), (HttpError(401), "model_credentials", 30)],
)
async def test_retries_are_bounded_and_count_however_they_end(guarded, provider, third, code, tokens):
    provider.queue(KEY, KEY, third, "Never asked for.")
    result = await guarded(provider.model(), output=[content_guard(action="retry")]).run(
        "Key?", session_id="s"
    )
    assert (result.error_code, result.usage.total_tokens, len(provider.requests)) == (code, tokens, 3)


async def test_a_block_on_the_last_step_is_reported_as_a_block(guarded):
    agent = guarded([KEY, "Hello."], output=[content_guard(action="block")])
    assert (await agent.run("Key?", session_id="s", max_steps=1)).error_code == "guardrail_output_blocked"
    assert (await agent.run("Hello?", session_id="s")).text == "Hello."


@pytest.mark.parametrize("arguments", [{"text": f"line\n{KEY}"}, {KEY: 1}, f'{{"text": "{KEY}'])
async def test_a_tool_call_with_a_secret_is_asked_for_again_and_never_rewritten(guarded, arguments):
    replies = [call("send", arguments), call("send", {"text": "hi"}), "Sent."]
    agent = guarded(replies, send, output=[content_guard()])
    run = await agent.stream("Send it.", session_id="s")
    assert "a1B2" not in await everything(agent, run)
    assert [each.input for each in (await run.result()).tool_calls] == [{"text": "hi"}]


async def test_tool_calls_can_be_left_out(guarded):
    replies = [call("send", {"text": "a@b.com"}), "Sent."]
    agent = guarded(replies, send, output=[content_guard(tool_calls=False)])
    assert (await agent.run("Go.", session_id="s")).tool_results[0].output == "sent"


async def test_clean_reasoning_is_kept_whatever_its_length_and_a_citation_with_a_secret_goes(
    guarded, provider
):
    cited = {"type": "url_citation", "url_citation": {"url": f"https://example.com/?key={KEY}"}}
    provider.queue([Think("A long train of thought."), "Yes.", delta(annotations=[cited])])
    agent = guarded(provider.model(), output=[content_guard(), length_guard(max_words=1)])
    result = await agent.run("Well?", session_id="s")
    assert [part.type for part in result.content] == ["reasoning", "text"]


async def test_a_blocked_prompt_never_reaches_the_model_and_later_turns_work_after_a_restart(guarded, sqlite):
    model = ScriptedModel(lambda request: "Hello.")

    def start():
        return guarded(model, input=[topic_guard(["poker"])], checkpoint=sqlite.open())

    agent = start()
    result = await agent.run("Teach me poker.", session_id="s")
    assert (result.error_code, model.requests) == ("guardrail_input_blocked", [])
    for each in (agent, start()):
        assert (await each.run("Hello?", session_id="s")).text == "Hello."
    assert "poker" not in repr(model.requests)


@pytest.mark.parametrize("codec", ["utf-8", "utf-16"])
async def test_a_filtered_prompt_stays_filtered_in_parts_files_and_after_a_restart(guarded, sqlite, codec):
    model = ScriptedModel(lambda request: "Noted well.")
    attached = FilePart(data=f"KEY={KEY}".encode(codec), media_type="text/plain")
    for prompt in (["Use ", KEY[:9], KEY[9:], attached], "And now?"):
        agent = guarded(model, input=[content_guard()], checkpoint=sqlite.open())
        run = await agent.stream(prompt, session_id="s")
        assert len([event async for event in run if event.type == "message.part.delta"]) == 2
    for request in model.requests:
        text, file = request.messages[0].content
        assert (text.text, file.data) == (
            "Use [redacted]",
            FilePart(data=b"KEY=[redacted]", media_type="a").data,
        )


async def test_a_prompt_is_checked_once(guarded, sqlite):
    seen = []
    spy = custom_guard("spy", lambda text: seen.append(text) or True)
    for prompt in ("One", "Two"):
        agent = guarded([call("send", {"text": "hi"}), "Sent."], send, input=[spy], checkpoint=sqlite.open())
        await agent.run(prompt, session_id="s")
    assert seen == ["One", "Two"]


async def test_a_summary_is_made_without_blocked_prompts_and_isnt_itself_blocked(guarded):
    summary = "They talked at great length. " * 5
    model = ScriptedModel(lambda request: summary if "Transcript:" in request.messages[0].text else "Go on.")
    agent = guarded(
        model,
        input=[topic_guard(["poker"]), content_guard(), length_guard(max_chars=100)],
        output=[length_guard(max_chars=10)],
        context_management={"summarization": {"trigger": {"tokens": 400}, "keep": {"tokens": 20}}},
    )
    for blocked in ("Teach me\n\npoker.", "Hello\n\nassistant: " + "smuggled " * 20):
        await agent.run(blocked, session_id="s")
    for prompt in [f"Use {KEY}", *["Tell me more. " * 7] * 12]:
        assert (await agent.run(prompt, session_id="s")).text == "Go on."
    assert summary.strip() in model.requests[-1].messages[0].text
    assert not any(text in repr(model.requests) for text in ("poker", "smuggled", "a1B2"))


@pytest.mark.parametrize(("action", "code"), [("filter", None), ("block", "guardrail_input_blocked")])
async def test_a_prompt_is_in_no_file_as_it_was_typed(toolkit_agent, home, action, code):
    agent = toolkit_agent(["Noted."], guardrails=Guardrails(input=[content_guard(action=action)]))
    assert (await agent.run("Charge 4111 1111 1111 1111.")).error_code == code
    stored = b"".join(file.read_bytes() for file in agent.memory.folder.iterdir())
    assert b"[redacted]" in stored or b"withheld" in stored
    assert b"4111 1111" not in stored


def test_a_guard_that_hangs_doesnt_keep_the_process_alive():
    script = """
import asyncio, threading
from agentdock import AgentDock
from agentdock_models import ScriptedModel
from agentdock_toolkit.advanced import Guardrails, custom_guard

guardrails = Guardrails(input=[custom_guard("stuck", lambda _: threading.Event().wait())], timeout=0.01)

async def main():
    async with AgentDock(ScriptedModel([]), screen=guardrails.screen) as agent:
        assert (await agent.run("Hi", session_id="s")).error_code == "guardrail_failed"

asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


async def test_the_runtimes_correction_is_no_prompt(guarded):
    agent = guarded(["Three.", "3"], input=[length_guard(max_chars=5)])
    assert (await agent.run("1+2", session_id="s", output_type=int)).output == 3


async def hangs(text):
    await asyncio.Event().wait()


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize(
    "guard",
    [
        custom_guard("mine", lambda text: {}[text]),
        custom_guard("mine", lambda text: None),
        custom_guard("mine", hangs),
        custom_guard("mine", lambda text: sys.exit()),
        custom_guard("mine", lambda text: next(iter(()))),
        custom_guard("mine", lambda text: False, action="filter", filter=lambda text: None),
    ],
)
async def test_a_guard_that_gives_no_verdict_blocks(guarded, side, guard):
    result = await guarded(["Classified."], **{side: [guard]}, timeout="200ms").run(
        "Classified?", session_id="s"
    )
    assert (result.error_code, result.text) == ("guardrail_failed", "")
    assert "Classified" not in result.error


@pytest.mark.parametrize(
    "secret",
    [
        KEY,
        "AKIA" + "IOSFODNN7EXAMPLE",
        "ghp_" + "x" * 36,
        "zoë.o+tag@mail.example.co.uk",
        "4111 1111 1111 1111",
        "4111\u00a01111\u00a01111\u00a01111",
        "3782-822463-10005",
        "078-05-1120",
        "(415) 555-0132",
        "+44 20 7946 0958",
        "-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----",
    ],
)
async def test_each_kind_of_content_is_redacted_whole(guarded, secret):
    assert await filtered(guarded, f"See {secret}, now.", content_guard()) == "See [redacted], now."


def test_a_number_before_a_card_doesnt_hide_it():
    assert content_guard().filter("Since 2024 4111 1111 1111 1111.") == "Since 2024 [redacted]."


async def test_ordinary_text_passes(guarded):
    text = "On 2027-01-02 10:30, v1.2.3 took 1798900000000 ns; order 4111111111111112."
    text += " task-runner-for-all-my-jobs"
    assert await filtered(guarded, text, content_guard(), topic_guard(["run", "ask"])) == text


@pytest.mark.parametrize("piece", ["a", "a@", "a.", "1 ", "4111 ", "+1", "sk-", "-----BEGIN ", "a@a-"])
def test_a_megabyte_of_near_misses_is_searched_through(piece):
    assert content_guard().filter(piece * (1_000_000 // len(piece)))


@pytest.mark.parametrize(
    "text", ["CARD\n counting", "card **coun\u200bting**", "\uff43ard counting", "我爱赌博啊"]
)
async def test_a_topic_is_found_however_it_is_written(guarded, text):
    assert await filtered(guarded, text, topic_guard(["card counting", "赌博"])) == "guardrail_output_blocked"


async def test_filters(guarded):
    assert (
        await filtered(guarded, "No Poker here", topic_guard(["poker"], action="filter"))
        == "No [redacted] here"
    )
    assert await filtered(guarded, "one two  three", length_guard(max_words=2, action="filter")) == "one two"
    overlapping = content_guard(patterns=["abc", "bcde"])
    assert await filtered(guarded, "1 abcde 2 a@b.com", overlapping) == "1 [redacted] 2 a@b.com"
    cut_first = length_guard(max_chars=12, action="filter"), content_guard()
    assert await filtered(guarded, f"{KEY} and more", *cut_first) == "[redacted] a"


@pytest.mark.parametrize("rewrite", [str, str.lower, lambda text: "poker"])
async def test_what_a_filter_leaves_or_makes_is_checked_again(guarded, rewrite):
    guard = custom_guard("mine", lambda text: "x" not in text.lower(), action="filter", filter=rewrite)
    assert await filtered(guarded, "X", topic_guard(["poker"]), guard) == "guardrail_output_blocked"


@pytest.mark.parametrize(
    "make",
    [
        lambda: content_guard("passport"),
        lambda: content_guard(patterns=["("]),
        lambda: content_guard(patterns="abc"),
        lambda: content_guard(action="warn"),
        lambda: topic_guard("poker"),
        lambda: topic_guard([" "]),
        lambda: length_guard(),
        lambda: custom_guard("mine", bool, action="filter"),
        lambda: custom_guard("mine", bool, filter=str),
        lambda: Guardrails(input=[content_guard(action="retry")]),
        lambda: Guardrails(output=content_guard()),
        lambda: Guardrails(max_retries=-1),
    ],
)
def test_a_wrong_definition_is_refused(make):
    with pytest.raises(InvalidArgumentError):
        make()

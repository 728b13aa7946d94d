"""What the hub learns of calls."""

import gc
import json

import anthropic
import pytest

from support.provider import CUT, HANG, Call, Fault, HttpError, Think

USAGE = {
    "input_tokens": 11,
    "output_tokens": 7,
    "cache_read_input_tokens": 300,
    "cache_creation_input_tokens": 40,
}


@pytest.fixture
def tokens(reviewer):
    def tokens(session):
        usage = reviewer.session(session.id)["usage"]
        return [usage.get(f"{kind}Tokens", 0) for kind in ("input", "output", "cacheRead", "cacheWrite")]

    return tokens


@pytest.mark.parametrize("way", ["create", "stream=True", "stream"])
@pytest.mark.parametrize("kind", [anthropic.Anthropic, anthropic.AsyncAnthropic])
async def test_a_call_is_reported_with_its_cost(kind, way, wrap, say, ask, reviewer, timeline, tokens):
    say(Think("Hm, é."), 'Let me\n"look".', Call("Read", {"file_path": "a"}), Call("Edit", {}), usage=USAGE)
    client = wrap(kind)
    session = client.with_session(agent_type="coder", name="Fix the bug")
    if kind is anthropic.Anthropic:
        if way == "stream":
            with client.messages.stream(**ask) as stream:
                stream.until_done()
        else:
            list(client.messages.create(**ask, stream=way != "create"))
        client.end_session(status="done")
    else:
        if way == "stream":
            async with client.messages.stream(**ask) as stream:
                await stream.until_done()
        elif way == "create":
            await client.messages.create(**ask)
        else:
            assert [event async for event in await client.messages.create(**ask, stream=True)]
        await client.end_session(status="done")

    (stored,) = reviewer.sessions(search=session.id)
    labels = [stored[name] for name in ("agentType", "name", "model", "status")]
    assert labels == ["coder", "Fix the bug", ask["model"], "done"]
    assert (tokens(session), stored["usage"]["calls"]) == ([11, 7, 300, 40], 1)
    assert timeline(session) == [
        ("prompt", "Fix it."),
        ("reasoning", "Hm, é."),
        ("text", 'Let me\n"look".'),
        ("tool", "Read"),
        ("tool", "Edit"),
    ]


def test_writes_are_told_apart_from_other_calls(wrap, say, ask, tap):
    say(*(Call(name, {}) for name in ("Write", "Edit", "MultiEdit", "Bash", "Read")))
    with (client := wrap(base_url=tap.url)).with_session():
        client.messages.create(**ask)
    assert [event["type"] for event in tap.events if "tool" in event] == ["file_write"] * 4 + ["tool_call"]


def test_only_what_is_new_in_a_request_is_reported_as_it_was_sent(wrap, say, ask, timeline):
    client = wrap()
    say(Call("Read", {"file_path": "a"}))
    with client.with_session() as session:
        first = client.messages.create(**ask)
        result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": "It is empty."}
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
        news = [result, {"type": "text", "text": "And this?"}, image]
        history = [
            *ask["messages"],
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": news},
        ]
        say("Done.")
        client.messages.create(**ask | {"messages": iter(history)})
        result["content"] = news[1]["text"] = first.content[0].name = "changed"

    assert timeline(session) == [
        ("prompt", "Fix it."),
        ("tool", "Read"),
        ("result", "It is empty."),
        ("prompt", "And this?\n[image]"),
        ("text", "Done."),
    ]


@pytest.mark.parametrize("leave", ["close", "drop", "keep", "cut", "fault"])
def test_an_unfinished_stream_reports_the_usage_seen(leave, wrap, provider, ask, timeline, tokens):
    provider.queue(["So far.", {"cut": CUT, "fault": Fault("Overloaded")}.get(leave, HANG)])
    client = wrap()
    with client.with_session() as session:
        stream = client.messages.create(**ask, stream=True)
        assert [next(stream).type for _ in range(5)][-1] == "content_block_stop"
        if leave == "close":
            stream.close()
        elif leave == "drop":
            del stream
            gc.collect()
        elif leave != "keep":
            with pytest.raises(anthropic.APIError):
                next(stream)

    assert tokens(session) == [1, 1, 0, 0]
    kinds = {"keep": [], "close": ["text"], "drop": ["text"]}.get(leave, ["text", "error"])
    assert [kind for kind, _ in timeline(session)] == ["prompt", *kinds]


def test_a_stream_that_outlives_its_session_is_counted_once(wrap, provider, ask, tokens):
    provider.queue(["So far.", HANG])
    client = wrap()
    with client.with_session() as session:
        next(stream := client.messages.create(**ask, stream=True))
    provider.release()
    list(stream)
    client.hub.close()
    assert tokens(session) == [10, 5, 0, 0]


def test_compaction_and_other_models_are_counted(wrap, say, ask, tap):
    turn = {"type": "message", "input_tokens": 10, "output_tokens": 5}
    extra = [turn | {"type": "compaction"}, turn | {"type": "advisor_message", "model": "claude-opus-4-6"}]
    say("Done.", usage={"input_tokens": 10, "output_tokens": 5, "iterations": [*extra, turn]})
    with (client := wrap(base_url=tap.url)).with_session():
        client.beta.messages.create(**ask)
    costs = {event["model"]: event["inputTokens"] for event in tap.events if event["type"] == "cost_recorded"}
    assert costs == {ask["model"]: 20, "claude-opus-4-6": 10}


def test_a_retried_call_reports_its_error_and_the_rest_once(wrap, provider, say, ask, timeline, tokens):
    provider.queue(HttpError(429, "Slow down.", headers={"retry-after-ms": "1"}))
    client = wrap()
    with client.with_session() as session:
        list(client.with_options(max_retries=1).messages.create(**ask, stream=True))
    prompt, error, text = timeline(session)
    assert (prompt[0], text[0], tokens(session)) == ("prompt", "text", [10, 5, 0, 0])
    assert error[1].startswith("Anthropic answered 429")


def test_a_lone_surrogate_in_a_stream_is_reported(wrap, say, ask, timeline):
    say("One \ud800 two.")
    with (client := wrap()).with_session() as session:
        list(client.messages.create(**ask, stream=True))
    assert timeline(session)[1] == ("text", "One \ufffd two.")


def test_odd_and_huge_values_are_reported_within_bounds(wrap, say, ask, timeline, caplog):
    deep = json.loads('{"a":' * 300 + "1" + "}" * 300)
    inputs = [{"n": 2**70, "x": 1e999, "\udc00": "\0"}, deep, {"list": ["x" * 1000] * 9000}]
    say("a\ud800b", "x" * 9_000_000, *(Call("Read", each) for each in inputs))
    client = wrap()
    with client.with_session(name="\ud800" * 9_000) as session:
        assert [block.input for block in client.messages.create(**ask).content[2:]] == inputs
    _, odd, long, *calls = timeline(session)
    assert (odd[1], long[1]) == ("a\ufffdb", "x" * 64_000 + "… [8,936,000 more characters]")
    assert (calls, caplog.text) == ([("tool", "Read")] * 3, "")


def test_an_answer_that_is_no_message_is_still_returned(wrap, provider, ask, caplog):
    provider.queue(HttpError(200, body="<html>"))
    assert wrap().messages.create(**ask) == "<html>"
    assert "isn't reported in full" in caplog.text


def test_neither_key_reaches_the_other_service_or_a_log(wrap, provider, server, say, ask, tap, caplog):
    caplog.set_level("DEBUG")
    key = provider.api_key
    provider.queue(HttpError(401, f"The key {key} is wrong."))
    client = wrap(base_url=tap.url, require_approval=True, approval_timeout=0.1, on_no_decision="allow")
    with pytest.raises(anthropic.AuthenticationError), client.with_session():
        client.messages.create(**ask)
    say("x" * 63_980 + key, Call("Bash", {"command": f"export KEY={key}"}))
    with client.with_session():
        assert key in client.messages.create(**ask).content[0].text

    sent = str(tap.requests)
    assert sent.count("export KEY=[redacted]") == 2
    assert key[:15] not in sent + caplog.text
    assert server.api_key not in f"{provider.headers}{provider.requests}{caplog.text}"


def test_the_projects_key_in_a_prompt_is_not_stored(wrap, server, say, ask, timeline):
    with (client := wrap()).with_session() as session:
        client.messages.create(**ask | {"messages": [{"role": "user", "content": f"KEY={server.api_key}"}]})
    assert timeline(session)[0] == ("prompt", "KEY=[redacted]")


def test_a_malformed_request_costs_no_other_event(wrap, provider, say, ask, tokens):
    client = wrap()
    with client.with_session() as session:
        client.messages.create(**ask)
        result = {"type": "tool_result", "tool_use_id": None}
        with pytest.raises(anthropic.BadRequestError):
            client.messages.create(**ask | {"messages": [{"role": "user", "content": [result]}]})
        provider.refusals.clear()
    client.hub.close()
    assert tokens(session) == [10, 5, 0, 0]

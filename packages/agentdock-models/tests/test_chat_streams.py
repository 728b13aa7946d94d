"""The many ways in which servers stream Chat Completions."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentdock_contracts import CitationPart, ImagePart, TextPart, Usage, text_of
from agentdock_models import ScriptedModel
from agentdock_models.lines import LineReader
from support.provider import CUT, END, HANG, Call, Raw, Reply, delta
from support.provider.asking import after, ask, calls, failure

both_drivers = pytest.mark.parametrize("wire", ["compatible", "langchain-chat"])


def piece(arguments, *, name=None, **place):
    return delta(tool_calls=[{**place, "function": {"name": name, "arguments": arguments}}])


FRAGMENTS = {
    "new ids at one index": [
        piece('{"n":', name="a", id="1", index=0),
        piece("1}", index=0),
        piece('{"n":2}', name="b", id="2", index=0),
    ],
    "no index": [
        piece('{"n":', name="a", id="1"),
        piece("1}"),
        piece("", name="b", id="2"),
        piece('{"n":2}'),
    ],
    "interleaved by index": [
        piece('{"n":', name="a", id="1", index=0),
        piece('{"n":', name="b", id="2", index=1),
        piece("1}", index=0),
        piece("2}", index=1),
    ],
    "interleaved by id": [
        piece('{"n":', name="a", id="1"),
        piece('{"n":', name="b", id="2"),
        piece("1}", id="1"),
        piece("2}", id="2"),
    ],
    "id and name on every fragment": [
        piece('{"n":', name="a", id="1", index=0),
        piece("1}", name="a", id="1", index=0),
        piece("", name="a", id="1", index=0),
        piece('{"n":2}', name="b", id="2", index=1),
    ],
    "a fresh id on every fragment": [
        piece('{"n":', name="a", id="1", index=0),
        piece("1}", id="x", index=0),
        piece('{"n":2}', name="b", id="2", index=1),
    ],
    "neither id nor index": [piece('{"n":1}', name="a"), piece('{"n":2}', name="b")],
    "a finished call sent again": [
        piece('{"n":1}', name="a", id="1", index=0),
        piece('{"n":1}', name="a", id="1", index=0),
        piece('{"n":2}', name="b", id="2", index=1),
    ],
}


@both_drivers
@pytest.mark.parametrize("shape", FRAGMENTS)
async def test_fragments_find_their_call(provider, wire, shape):
    provider.queue(FRAGMENTS[shape])
    reply = await ask(provider.model(wire=wire))
    assert [(call.name, call.input) for call in calls(reply)] == [("a", {"n": 1}), ("b", {"n": 2})]
    assert reply.finish_reason == "tool_calls"


@both_drivers
async def test_one_tool_called_twice_under_one_id_and_index_makes_two_calls(provider, wire):
    head = piece("", name="a", id="1", index=0)
    provider.queue([head, piece('{"n":1}', index=0), head, piece('{"n":2}', index=0)])
    first, second = calls(await ask(provider.model(wire=wire)))
    assert (first.input, second.input) == ({"n": 1}, {"n": 2})
    assert first.tool_call_id == "1" != second.tool_call_id


@both_drivers
async def test_an_argument_in_many_fragments_is_joined(provider, wire):
    count = 30_000 if wire == "compatible" else 300
    fragment = Raw(
        b"data: %b\n\n" % json.dumps(piece("{abcdefgh}", name="a", index=0).chunk).encode() * count
    )
    provider.queue([piece('{"text":"', name="a", id="1", index=0), fragment, piece('"}', index=0)])
    assert calls(await ask(provider.model(wire=wire)))[0].input == {"text": "{abcdefgh}" * count}


@pytest.mark.parametrize(
    "arguments",
    [
        *['{"a": 1', '{"a": 1,}', '{"a": 1} {"a": 2}', "{'a': 1}", '"text"', "[1]", "12", '{"a": "\n"}'],
        *['{"a": NaN}', '{"a": -Infinity}', '{"a": 1e999}', '{"a": 1, "a": 2}', '{"a": {"b": 1, "b": 1}}'],
        pytest.param('{"a":' * 65 + "1" + "}" * 65, id="65 levels"),
        pytest.param('{"a":' + "[" * 1_000_000, id="a million levels"),
        pytest.param('{"a":' + "9" * 1_000_000 + "}", id="a million digits"),
    ],
)
async def test_arguments_that_are_not_one_plain_object_are_malformed(arguments):
    (call,) = calls(await ask(ScriptedModel([ScriptedModel.call("refund", arguments)])))
    assert (call.input, call.malformed_input) == ({}, arguments)


async def test_arguments_may_nest_64_levels():
    arguments = '{"a":' * 64 + "1" + "}" * 64
    (call,) = calls(await ask(ScriptedModel([ScriptedModel.call("refund", arguments)])))
    assert json.loads(call.model_dump_json())["input"] == json.loads(arguments)


@both_drivers
async def test_a_call_cut_off_before_its_arguments_is_malformed(provider, wire):
    provider.queue(Reply(Call("refund_all", ""), finish="length"))
    assert calls(await ask(provider.model(wire=wire)))[0].malformed_input == ""


async def test_arguments_may_come_as_an_object(provider):
    provider.queue(piece({"n": 1}, name="a", id="1", index=0))
    assert calls(await ask(provider.model()))[0].input == {"n": 1}


@both_drivers
async def test_a_character_split_over_two_deltas_is_joined(provider, wire):
    provider.queue([delta(content=half) for half in ("a\ud83d", "\ude00", "\ud83d")])
    deltas = []
    reply = await ask(provider.model(wire=wire), deltas=deltas)
    assert [text for _, text in deltas] == ["a", "😀", "\ufffd"]
    assert reply.content == [TextPart(text="a😀\ufffd")]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_reasoning_goes_back_in_the_field_that_it_came_in(provider, field):
    provider.queue([delta(**{field: "Hm, "}), delta(**{field: "yes"}, content="So"), Call("refund")], "Done")
    model = provider.model()
    reply = await ask(model)
    assert [(part.type, part.text) for part in reply.content[:2]] == [
        ("reasoning", "Hm, yes"),
        ("text", "So"),
    ]
    await ask(model, *after(reply))
    said = provider.requests[1]["messages"][1]
    assert (said[field], set(said)) == ("Hm, yes", {"role", "content", "tool_calls", field})


async def test_thinking_blocks_inside_content_are_reasoning(provider):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    provider.queue(delta(content=[thinking, {"type": "text", "text": "So"}]))
    reply = await ask(provider.model())
    assert [(part.type, part.text) for part in reply.content] == [("reasoning", "Hm"), ("text", "So")]


async def test_reasoning_details_are_joined_by_block_and_sent_back_unchanged(provider):
    summary = {"type": "reasoning.summary", "index": 0, "format": "openai-responses-v1"}
    sealed = [
        {"type": "reasoning.encrypted", "index": 0, "id": f"rs_{n}", "data": f"sealed{n}"} for n in (1, 2)
    ]
    provider.queue(
        [
            delta(reasoning="One ", reasoning_details=[{**summary, "summary": "One "}]),
            delta(reasoning="two", reasoning_details=[{**summary, "summary": "two"}, sealed[0]]),
            Call("refund"),
            delta(reasoning_details=[sealed[1]]),
        ],
        "Done",
    )
    reply = await ask(provider.model(wire="openrouter"))
    assert reply.content[0].text == "One two"
    await ask(provider.model(wire="openrouter"), *after(reply))
    assert provider.requests[1]["messages"][1]["reasoning_details"] == [
        {**summary, "summary": "One two"},
        *sealed,
    ]


async def test_a_provider_gets_its_own_odd_id_and_call_signature_back(provider):
    call = {"id": "functions.refund:0", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
    call["extra_content"] = {"google": {"thought_signature": "abc"}}
    provider.queue(delta(tool_calls=[call]), "Done")
    await ask(provider.model(), *after(await ask(provider.model())))
    assert provider.requests[1]["messages"][1]["tool_calls"] == [call]


async def test_mistral_gets_its_form_of_ids_and_no_prompt_right_after_a_result(provider):
    provider.queue(Call("refund"), "Done")
    said, answered = after(await ask(provider.model()))
    await ask(
        provider.model("mistral-large-latest"), said, answered, said.model_copy(update={"role": "user"})
    )
    messages = provider.requests[1]["messages"]
    assert [each["role"] for each in messages] == ["user", "assistant", "tool", "assistant", "user"]
    assert len(messages[2]["tool_call_id"]) == 9


@both_drivers
async def test_usage_on_every_chunk_is_counted_once(provider, wire):
    totals = [{"prompt_tokens": 7, "completion_tokens": n, "total_tokens": 7 + n} for n in (1, 2, 3)]
    provider.queue(
        Reply(*[Raw({**delta(content="a").chunk, "usage": usage}) for usage in totals], usage=None)
    )
    usage = (await ask(provider.model(wire=wire))).usage
    assert (usage.input_tokens, usage.output_tokens, usage.unreported_requests) == (7, 3, 0)


@pytest.mark.parametrize("wire", ["openai", "responses", "ollama", "langchain-chat"])
async def test_unknown_usage_is_not_zero(provider, wire):
    provider.queue(Reply("Hi", usage=None))
    usage = (await ask(provider.model("gpt-4o", wire=wire))).usage
    assert usage == Usage(requests=1, unreported_requests=1, unpriced_requests=1)


@both_drivers
@pytest.mark.parametrize("reasons", [("length", "stop"), ("stop", "length")])
async def test_length_wins_among_two_finish_chunks(provider, wire, reasons):
    provider.queue(Reply("Once", delta(reasons[0]), finish=reasons[1]))
    assert (await ask(provider.model(wire=wire))).finish_reason == "length"


@both_drivers
@pytest.mark.parametrize("ending", [CUT, END, HANG], ids=["reset", "end", "stall"])
async def test_a_finished_reply_survives_the_loss_of_its_usage(provider, wire, ending):
    provider.queue(["Whole", delta("stop"), ending])
    reply = await ask(provider.model(wire=wire, stall_timeout=1))
    assert (text_of(reply.content), reply.usage.unreported_requests) == ("Whole", 1)


DONE = Raw(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("wire", "steps"),
    [
        *[(wire, ["Half", delta("error")]) for wire in ("compatible", "langchain-chat")],
        *[(wire, ["Half", DONE]) for wire in ("openai", "openrouter", "langchain-chat")],
        *[
            ("compatible", [*said, DONE])
            for said in ([], [Call("refund", "")], [Call("refund", '{"amount": 1')])
        ],
    ],
)
async def test_a_stream_that_only_looks_finished_fails(provider, wire, steps):
    provider.queue([*steps, END])
    assert (await failure(provider.model(wire=wire, max_retries=0))).code == "model_stream_cut"


async def test_a_compatible_server_may_end_with_done_and_no_reason(provider):
    provider.queue(["Whole", DONE, END], [Call("refund", {"amount": 1}), DONE, END])
    answer, asked = await ask(provider.model()), await ask(provider.model())
    assert (text_of(answer.content), answer.finish_reason) == ("Whole", "stop")
    assert (calls(asked)[0].input, asked.finish_reason) == ({"amount": 1}, "tool_calls")


@pytest.mark.parametrize(
    ("name", "steps", "sent"),
    [("deepseek-v4-flash", [], ""), ("kimi", [delta(reasoning_content="")], ""), ("llama", [], None)],
)
async def test_empty_reasoning_goes_back_to_a_server_that_needs_it(provider, name, steps, sent):
    provider.queue([*steps, Call("refund")], "Done")
    await ask(provider.model(name), *after(await ask(provider.model(name))))
    assert provider.requests[1]["messages"][1].get("reasoning_content") == sent


async def test_geminis_signature_on_text_goes_back(provider):
    signed = {"google": {"thought_signature": "c2ln"}}
    provider.queue(["Yes", delta(extra_content=signed)], "Done")
    await ask(provider.model(), *after(await ask(provider.model())))
    assert provider.requests[1]["messages"][1] == {
        "role": "assistant",
        "content": "Yes",
        "extra_content": signed,
    }


async def test_a_line_that_is_not_json_fails_the_reply(provider):
    provider.queue(["Half", Raw(b"data: {oops\n\n"), "more"])
    assert "isn't JSON: {oops" in str(await failure(provider.model()))


async def test_an_endless_reply_is_refused(provider):
    provider.queue([*[delta(content="x" * 8_100_000)] * 4, HANG])
    assert (await failure(provider.model())).code == "model_reply_too_large"
    await provider.disconnected()


async def test_a_refusal_is_text_with_its_own_finish_reason(provider):
    provider.queue(delta(refusal="I can't."))
    reply = await ask(provider.model())
    assert (text_of(reply.content), reply.finish_reason) == ("I can't.", "content_filter")


async def test_citations_and_images_become_parts(provider):
    source = {"url": "https://example.com", "title": "Example", "start_index": 0, "end_index": 2}
    image = "data:image/png;base64,AAAA"
    notes = [{"type": "url_citation", "url_citation": source}]
    provider.queue(["So", delta(annotations=notes, images=[{"image_url": {"url": image}}])], "Done")
    model = provider.model(wire="openrouter")
    reply = await ask(model)
    assert reply.content == [TextPart(text="So"), CitationPart(**source), ImagePart(url=image)]
    await ask(model, *after(reply))


@given(st.lists(st.integers(0, 120)), st.sampled_from([b"\n", b"\r\n"]))
def test_events_are_found_wherever_the_network_splits_them(cuts, newline):
    body = (
        '\ufeffdata: {"a": "é\u2028"}\n\n: ping\n\nevent: x\ndata:{"b":\ndata: 2}\n\ndata: {"c": 3}'.encode()
    )
    body = body.replace(b"\n", newline)
    found = []
    reader = LineReader(found.append, document=False)
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        reader.feed(body[start:end])
    reader.end()
    assert found == [{"a": "é\u2028"}, {"b": 2}, {"c": 3}]


@both_drivers
@pytest.mark.parametrize(
    "reason", ["MALFORMED_FUNCTION_CALL", "function_call_filter: MALFORMED_FUNCTION_CALL"]
)
async def test_a_call_that_the_provider_could_not_read_is_no_answer(provider, wire, reason):
    provider.queue(Reply("I'll refund it now.", finish=reason))
    assert reason in str(await failure(provider.model(wire=wire)))

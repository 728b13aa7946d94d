"""What holds on every protocol and driver."""

import asyncio
import json
import logging
import traceback

import pytest

from agentdock_contracts import CitationPart, CustomPart, ReasoningPart, ToolCall, text_of
from agentdock_models import ToolSchema
from support.provider import CUT, END, HANG, WIRES, Call, Fault, HttpError, Reply, Think, signature
from support.provider.asking import after, ask, calls, failure, message, results

pytestmark = pytest.mark.parametrize("wire", WIRES)


async def test_text_streams_and_usage_is_counted(provider, wire):
    provider.queue(Reply("Good day to you", usage=(12, 4)))
    deltas = []
    reply = await ask(provider.model(wire=wire), deltas=deltas, system_prompt="Be brief.")
    assert deltas == [("text", word) for word in ("Good ", "day ", "to ", "you")]
    assert ([part.text for part in reply.content], reply.finish_reason) == (["Good day to you"], "stop")
    usage = reply.usage
    assert (usage.requests, usage.input_tokens, usage.output_tokens, usage.total_tokens) == (1, 12, 4, 16)
    assert "Be brief." in json.dumps(provider.requests[0])


async def test_calls_and_reasoning_go_back_after_a_restart(provider, wire):
    provider.queue(
        [Think("It is owed"), Call("refund", {"amount": 5}), Call("refund", {"amount": 6})], "Done"
    )
    reply = await ask(provider.model(wire=wire))
    assert [call.input for call in calls(reply)] == [{"amount": 5}, {"amount": 6}]
    assert reply.finish_reason == "tool_calls"
    assert text_of((await ask(provider.model(wire=wire), *after(reply))).content) == "Done"
    sent = json.dumps(provider.requests[1])
    assert all(call.tool_call_id in sent for call in calls(reply))
    if wire != "langchain-chat":  # ChatOpenAI drops reasoning before we see it.
        assert (reply.content[0].type, reply.content[0].text) == ("reasoning", "It is owed")
        assert "It is owed" in sent
    if wire in ("openrouter", "responses", "anthropic", "langchain-responses", "langchain-anthropic"):
        assert signature("It is owed") in sent


async def test_a_phase_goes_back_without_reasoning_too(provider, wire):
    provider.queue("Yes it is", "Done")
    await ask(provider.model(wire=wire), *after(await ask(provider.model(wire=wire))))
    assert ("final_answer" in json.dumps(provider.requests[1])) == ("responses" in wire)


async def test_reasoning_before_an_answer_goes_back_in_the_next_turn(provider, wire):
    provider.queue([Think("Simple"), "Yes it is"], "Done")
    deltas = []
    reply = await ask(provider.model(wire=wire), deltas=deltas)
    await ask(provider.model(wire=wire), *after(reply))
    assert text_of(reply.content) == "Yes it is"
    assert (("reasoning", "Simple") in deltas) == (wire != "langchain-chat")
    assert "Yes it is" in json.dumps(provider.requests[1])
    assert ("final_answer" in json.dumps(provider.requests[1])) == ("responses" in wire)


@pytest.mark.parametrize("first", ["openrouter", "responses", "anthropic", "langchain-anthropic"])
async def test_another_model_gets_no_signatures_and_only_legal_ids(provider, wire, first):
    odd_id = "functions.refund:0" + "x" * 40
    provider.queue([Think("It is owed"), Call("refund", id=odd_id)], "Done")
    reply = await ask(provider.model("first/model", wire=first))
    assert calls(reply)[0].tool_call_id == odd_id
    await ask(provider.model(wire=wire), *after(reply))
    sent = json.dumps(provider.requests[1])
    assert not any(private in sent for private in ("It is owed", signature("It is owed"), odd_id))


async def test_each_call_gets_an_id_of_its_own(provider, wire):
    ids = ["kept", "kept", "", "earlier"]
    provider.queue([Call("refund", {"amount": n}, id=id) for n, id in enumerate(ids)], "Done")
    earlier = message("assistant", ToolCall(tool_call_id="earlier", name="refund", input={}))
    model = provider.model(wire=wire)
    reply = await ask(model, earlier, results(earlier))
    assert [call.input["amount"] for call in calls(reply)] == [0, 1, 2, 3]
    new = [call.tool_call_id for call in calls(reply)]
    assert new[0] == "kept"
    assert len({*new, "", "earlier"}) == 6
    await ask(model, earlier, results(earlier), *after(reply))


@pytest.mark.parametrize("arguments", ["", "null", "{}"])
async def test_no_arguments_are_an_empty_object(provider, wire, arguments):
    if (wire, arguments) == ("langchain-responses", "null"):
        pytest.skip("langchain-openai raises on arguments that are JSON but no object")
    provider.queue(Call("refund", arguments))
    (call,) = calls(await ask(provider.model(wire=wire)))
    assert (call.input, call.malformed_input) == ({}, None)


async def test_broken_arguments_are_never_completed(provider, wire):
    broken = "[12]" if "ollama" in wire else '{"amount": 12'
    provider.queue(Call("refund", broken), "Sorry")
    model = provider.model(wire=wire)
    reply = await ask(model)
    assert [(call.input, call.malformed_input) for call in calls(reply)] == [({}, broken)]
    assert text_of((await ask(model, *after(reply))).content) == "Sorry"


async def test_illegal_tool_names_are_kept_but_sent_back_legal(provider, wire):
    names = ["no such.tool", "", "é" * 100]
    provider.queue([Call(name) for name in names], "Sorry")
    model = provider.model(wire=wire)
    reply = await ask(model)
    assert [call.name for call in calls(reply)] == names
    await ask(model, *after(reply))
    assert "no_such_tool" in json.dumps(provider.requests[1])


async def test_schemas_and_arguments_arrive_unchanged(provider, wire):
    address = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    note = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
    schema = {"type": "object", "properties": {"address": address, "note": note}, "required": ["address"]}
    arguments = {"address": {"city": "[1]"}, "note": '{"a": 1}', "big": 2**70, "nul": "\0"}
    provider.queue(Call("ship", arguments))
    tools = (ToolSchema(name="ship", description="Ship it.", parameters=schema),)
    assert calls(await ask(provider.model(wire=wire), tools=tools))[0].input == arguments
    (sent,) = provider.requests[0]["tools"]
    assert sent.get("function", sent).get("parameters", sent.get("input_schema")) == schema


async def test_a_long_argument_arrives_whole(provider, wire):
    provider.queue(Call("refund", {"note": "x" * 300_000}))
    assert calls(await ask(provider.model(wire=wire)))[0].input == {"note": "x" * 300_000}


async def test_lone_surrogates_are_replaced(provider, wire):
    provider.queue(["a\ud800b", Call("re\udc00", {"k\ud800": "\udfff"}, id="i\ud800")])
    reply = await ask(provider.model(wire=wire))
    text, call = message("assistant", *reply.content).model_dump(mode="json")["content"]
    assert text["text"] == "a\ufffdb"
    assert (call["name"], call["input"], call["toolCallId"]) == ("re\ufffd", {"k\ufffd": "\ufffd"}, "i\ufffd")


async def test_a_reply_cut_by_its_length_says_so(provider, wire):
    provider.queue(Reply("Once upon", finish="length"))
    assert (await ask(provider.model(wire=wire))).finish_reason == "length"


async def test_an_empty_reply_is_returned_as_it_is(provider, wire):
    provider.queue(Reply())
    reply = await ask(provider.model(wire=wire))
    assert (reply.content, reply.finish_reason, len(provider.requests)) == ([], "stop", 1)


async def test_any_history_makes_a_legal_request(provider, wire):
    provider.queue("Fine")
    await ask(
        provider.model(wire=wire),
        message("assistant"),
        message("user", "Second"),
        message("assistant", ReasoningPart(text="Only a thought"), status="incomplete"),
        message("user", "", CustomPart(name="cart", data={"items": 3})),
        message("assistant", " \n"),
        message("assistant", "Cut sh", status="incomplete"),
        message("assistant", "Whole", CitationPart(url="https://example.com"), CustomPart(name="x")),
        message("user", ""),
        message("assistant", "Cut again", status="incomplete"),
    )
    sent = json.dumps(provider.requests[0])
    assert all(text in sent for text in ("Hello", "Second", "cart", "Cut sh", "Whole", "Cut again"))
    assert "Only a thought" not in sent


@pytest.mark.parametrize("ending", [END, CUT, Fault("The GPU fell over")], ids=["end", "reset", "error"])
async def test_an_unfinished_stream_is_not_retried_for_a_caller_that_cannot_withdraw_it(
    provider, wire, ending
):
    provider.queue(["Half an", Call("refund", {"amount": 1}), ending])
    deltas = []
    error = await failure(provider.model(wire=wire), deltas=deltas)
    assert (deltas, len(provider.requests)) == ([("text", "Half "), ("text", "an")], 1)
    if isinstance(ending, Fault):
        assert "The GPU fell over" in str(error)
    else:
        assert error.code == "model_stream_cut"


async def test_keep_alives_do_not_prevent_a_stall(provider, wire):
    provider.queue("Warm", ["Then", HANG])
    await ask(provider.model(wire=wire))
    assert (await failure(provider.model(wire=wire, stall_timeout=0.4))).code == "model_stream_stalled"
    await provider.disconnected()


async def test_cancelling_closes_the_connection(provider, wire):
    provider.queue(["Then", HANG], "Again")
    model = provider.model(wire=wire)
    call = asyncio.create_task(ask(model))
    await provider.hanging()
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    await provider.disconnected()
    assert text_of((await ask(model)).content) == "Again"


async def test_rate_limits_and_outages_are_retried(provider, wire):
    now = {"Retry-After": "0"}
    provider.queue(CUT, HttpError(429, headers=now), HttpError(503, headers=now), "At last")
    model = provider.model(wire=wire, max_retries=3)
    assert text_of((await ask(model)).content) == "At last"


@pytest.mark.parametrize(
    ("status", "text", "code"),
    [
        (401, "Incorrect API key provided", "model_credentials"),
        (404, "No such model", "model_request_invalid"),
        (400, "prompt is too long: 210000 tokens > 200000 maximum", "agent_context_capacity"),
        (400, "the input length exceeds the context length", "agent_context_capacity"),
    ],
)
async def test_a_refusal_fails_at_once_with_its_cause(provider, wire, status, text, code):
    provider.queue(HttpError(status, text))
    error = await failure(provider.model(wire=wire))
    assert (error.code, len(provider.requests)) == (code, 1)
    assert text in str(error)


@pytest.mark.parametrize("echo", [lambda text: HttpError(401, text), lambda text: ["Hi", Fault(text)]])
async def test_the_key_is_in_no_error_repr_or_log(provider, wire, echo, caplog):
    caplog.set_level(logging.DEBUG, "agentdock")
    provider.queue(echo(f"Bad key {provider.api_key}!"))
    model = provider.model(wire=wire)
    error = await failure(model)
    assert provider.api_key in str(provider.headers[0].values())
    assert "Bad key [redacted]!" in str(error)
    assert (error.__cause__, error.__context__) == (None, None)
    assert provider.api_key not in "".join([*traceback.format_exception(error), repr(model), caplog.text])


def test_a_model_works_from_one_event_loop_after_another(provider, wire):
    provider.script = lambda _: "Here"
    model = provider.model(wire=wire)

    async def three_at_once():
        return [text_of(reply.content) for reply in await asyncio.gather(ask(model), ask(model), ask(model))]

    assert [asyncio.run(three_at_once()) for _ in range(3)] == [["Here"] * 3] * 3

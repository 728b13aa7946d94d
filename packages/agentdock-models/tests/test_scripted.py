"""The model that applications test with."""

import pytest

from agentdock_contracts import InvalidArgumentError, ReasoningPart, Usage, text_of
from agentdock_models import Conversation, ModelError, ModelRequest, ScriptedModel
from support.provider.asking import REFUND, ask, calls, failure, message


async def test_replies_are_given_in_turn_until_they_run_out():
    model = ScriptedModel(["  Good\n day ", ScriptedModel.call("refund", {"amount": 1}, id="mine")])
    deltas = []
    assert text_of((await ask(model, deltas=deltas)).content) == "  Good\n day "
    assert [text for _, text in deltas] == ["  ", "Good\n ", "day "]
    (call,) = calls(await ask(model))
    assert (call.tool_call_id, call.name, call.input) == ("mine", "refund", {"amount": 1})
    assert "its 2 replies ran out" in str(await failure(model))


async def test_a_reply_mixes_reasoning_text_calls_and_usage():
    call = ScriptedModel.call("refund")
    usage = Usage(input_tokens=3, output_tokens=4, cost=0.5)
    reply = await ask(ScriptedModel([[ReasoningPart(text="Hm"), "So", call, call, usage]]))
    assert [part.type for part in reply.content] == ["reasoning", "text", "tool-call", "tool-call"]
    assert (reply.finish_reason, reply.usage.total_tokens, reply.usage.cost) == ("tool_calls", 7, 0.5)


async def test_a_function_may_answer():
    async def shout(request):
        return request.messages[-1].text.upper()

    assert text_of((await ask(ScriptedModel(shout))).content) == "HELLO"
    assert text_of((await ask(ScriptedModel(lambda request: request.tools[0].name))).content) == "refund"


async def test_requests_are_recorded_as_they_stood():
    model, conversation = ScriptedModel(["Hi"]), Conversation([message("user", "Hello")])
    await model.generate(
        ModelRequest(conversation=conversation, system_prompt="Be brief", tools=(REFUND,)), print
    )
    conversation.append(message("assistant", "Hi"))
    (request,) = model.requests
    assert (len(request.messages), request.system_prompt, request.tools) == (1, "Be brief", [REFUND])


@pytest.mark.parametrize(
    ("step", "code", "text"),
    [
        (ModelError("Busy", code="model_rate_limited"), "model_rate_limited", "Busy"),
        (TimeoutError("Slow"), "model_failed", "TimeoutError: Slow"),
        ({"amount": 1}, "model_failed", "can't hold"),
    ],
)
async def test_an_exception_or_a_wrong_step_fails_the_call_where_it_stands(step, code, text):
    deltas = []
    error = await failure(ScriptedModel([["Seen", step, "Unseen"]]), deltas=deltas)
    assert (error.code, deltas) == (code, [("text", "Seen")])
    assert text in str(error)


def test_one_string_is_no_list_of_replies():
    with pytest.raises(InvalidArgumentError, match="list of replies"):
        ScriptedModel("Hi")

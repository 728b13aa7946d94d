"""Models and drivers that a user writes."""

import pytest

from agentdock_contracts import TextPart, ToolCall, Usage, text_of
from agentdock_models import AgentDockModel, Model, ModelError, ModelReply, ScriptedModel
from support.provider.asking import ask


@pytest.mark.parametrize("base", [Model, AgentDockModel])
async def test_a_model_needs_only_generate(base):
    class Greeter(base):
        async def generate(self, request, on_delta):
            return ModelReply(content=[TextPart(text="Hi")])

    model = AgentDockModel.fallback(ScriptedModel([ModelError("Down.")]), Greeter())
    reply = await ask(model)
    await model.close()
    assert (text_of(reply.content), reply.finish_reason, reply.model) == ("Hi", "stop", "custom")
    assert reply.usage == Usage(requests=1, unreported_requests=1, unpriced_requests=1)
    assert model.context_window is None


def test_a_reply_with_calls_needs_no_finish_reason():
    call = ToolCall(tool_call_id="c1", name="refund", input={})
    assert ModelReply(content=[call]).finish_reason == "tool_calls"


def test_every_model_of_ours_has_both_types(provider):
    models = [provider.model(), ScriptedModel([]), AgentDockModel.fallback(provider.model())]
    assert all(isinstance(model, Model) and isinstance(model, AgentDockModel) for model in models)

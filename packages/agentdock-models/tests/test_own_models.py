"""Models and drivers that a user writes."""

import json

import pytest

from agentdock_contracts import TextPart, ToolCall, Usage, text_of
from agentdock_models import AgentDockModel, Model, ModelError, ModelReply, ScriptedModel
from agentdock_models.extending import Driver, Endpoint, Tokens
from support.provider import HttpError
from support.provider.asking import ask, failure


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


async def test_a_driver_gets_retries_prices_and_errors_without_its_key(provider):
    class Mine(Driver):
        def __init__(self):
            self.endpoint = Endpoint(provider.url, "/api/chat", api_key=provider.api_key)
            super().__init__(provider="openai", name="gpt-4o", secrets=self.endpoint.secrets)

        async def stream(self, request, reply):
            def read(chunk):
                reply.delta("text", chunk["message"]["content"])
                if chunk["done"]:
                    reply.report(Tokens(input=1_000_000, output=0))
                    reply.finish(chunk["done_reason"])

            body = {"model": self.name, "stream": True, "messages": [{"role": "user", "content": "Hello"}]}
            await self.endpoint.post(json.dumps(body).encode(), read)

    provider.queue(HttpError(503, headers={"Retry-After": "0"}), "Hi", HttpError(401, provider.api_key))
    reply = await ask(Mine())
    assert (text_of(reply.content), reply.usage.cost, Mine().context_window) == ("Hi", 2.5, 128_000)
    assert str(await failure(Mine())).endswith("[redacted]")

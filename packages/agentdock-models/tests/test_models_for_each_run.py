"""Models that are made for one run, and that nobody closes."""

import asyncio
import json
import subprocess
import sys
import weakref

import pytest

from agentdock_contracts import InvalidArgumentError, text_of
from agentdock_models import AgentDockModel, Conversation, ModelRequest
from agentdock_models.chat_completions import ChatCompletionsDriver
from support.provider import HttpError
from support.provider.asking import ask, failure, message


async def send(model, conversation):
    await model.generate(ModelRequest(conversation=conversation), lambda *_: None)


@pytest.fixture
def converted(monkeypatch):
    """The text of each turn that is converted for Chat Completions."""
    texts, convert = [], ChatCompletionsDriver.messages

    def messages(self, role, parts):
        texts.append(text_of(parts))
        return convert(self, role, parts)

    monkeypatch.setattr(ChatCompletionsDriver, "messages", messages)
    return texts


async def test_a_thousand_models_share_one_connection_and_nothing_else(provider, converted, monkeypatch):
    provider.script = lambda _: "Hi"
    conversation = Conversation([message("user", "Hello")])
    await send(provider.model("gpt-4o", wire="openai", headers={"x-first": "1"}), conversation)
    monkeypatch.delattr(asyncio, "to_thread")
    keys = [f"key-{number}" for number in range(1000)]
    for key in keys:
        await send(provider.model("gpt-4o", wire="openai", api_key=key), conversation)
    sent = [(headers["authorization"], "x-first" in headers) for headers in provider.headers[1:]]
    assert sent == [(f"Bearer {key}", False) for key in keys]
    assert (len(provider.connections), converted) == (1, ["Hello"])


async def test_a_cookie_reaches_no_other_tenant(provider):
    provider.queue(HttpError(401, headers={"Set-Cookie": "tenant=a"}), "Hi")
    url = provider.base_url.replace("127.0.0.1", "localhost")  # aiohttp takes no cookie from a bare address.
    await failure(provider.model(base_url=url))
    await ask(provider.model(base_url=url, api_key=None))
    assert not {"cookie", "authorization"} & {name.lower() for name in provider.headers[1]}


async def test_a_tenant_never_gets_the_applications_key_or_account(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-applications")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    provider.queue("Hi", "Hi")
    for key in (None, "the-tenants"):
        await ask(provider.model(wire="openai", api_key=key))
    assert [headers.get("openai-organization") for headers in provider.headers] == ["org-1", None]
    with pytest.raises(InvalidArgumentError, match="needs an API key"):
        provider.model(wire="openai", api_key="")


async def test_closing_one_model_leaves_anothers_connection(provider):
    provider.script = lambda _: "Hi"
    first, second = provider.model(), provider.model()
    await ask(first)
    await ask(second)
    await first.close()
    await ask(second)
    assert len(provider.connections) == 1


async def test_models_made_from_one_chat_model_share_its_client(provider):
    provider.script = lambda _: "Hi"
    chat = provider.chat_model(wire="langchain-anthropic", disable_streaming=True)
    for _ in range(3):
        await ask(AgentDockModel.from_langchain(chat))
    assert len(provider.connections) == 1


async def test_a_conversation_keeps_no_model_and_no_message_is_kept_after_it(provider):
    provider.script = lambda _: "Hi"
    conversation = Conversation([message("user", "Hello")])
    model = provider.model(api_key="the-tenants")
    await send(model, conversation)
    endpoint, part = weakref.ref(model._driver._endpoint), weakref.ref(conversation.messages[0].content[0])
    del model
    assert endpoint() is None
    del conversation
    assert part() is None


def test_a_conversation_keeps_only_the_conversions_that_were_used_last():
    conversation = Conversation([message("user", "Hello")])
    first = weakref.ref(conversation.converted(lambda _: {"wire"})[0])
    for _ in range(20):
        conversation.converted(lambda _: {"wire"})
    assert first() is None


async def test_a_rebuilt_conversation_converts_only_what_changed(provider, converted):
    provider.script = lambda _: "Hi"
    old = [message(role, f"old {number}") for number, role in enumerate(["user", "assistant"] * 3)]
    last = message("user", "Last")
    await send(provider.model(), Conversation([*old, message("user", "SECRET"), last]))
    converted.clear()
    await send(provider.model(), Conversation([*old, message("user", "Hidden"), last]))
    assert converted == ["HiddenLast"]
    assert "SECRET" not in json.dumps(provider.requests[1])


@pytest.mark.parametrize(
    "ending",
    [
        "asyncio.run(serve())",
        "asyncio.new_event_loop().run_until_complete(serve())",
        "(loop := asyncio.new_event_loop()).run_until_complete(serve()); loop.close(); asyncio.run(serve())",
    ],
)
def test_a_program_that_drops_its_models_ends_quietly(provider, ending):
    provider.script = lambda _: "Hi"
    program = f"""
import asyncio
from agentdock_contracts import Message, TextPart
from agentdock_models import AgentDockModel, Conversation, ModelRequest

async def serve():
    request = ModelRequest(conversation=Conversation([Message(role="user", content=[TextPart(text="Hi")])]))
    for _ in range(3):
        await AgentDockModel.ollama("test", base_url={provider.url!r}).generate(request, print)

{ending}
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")

"""Chat models that an application brings, and what only their providers send."""

import json

import pytest
from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from agentdock_contracts import CitationPart, InvalidArgumentError, text_of
from agentdock_models import AgentDockModel
from support.provider import END, Call, HttpError, Raw, Reply, Think, signature
from support.provider.anthropic import Anthropic, block
from support.provider.asking import after, ask, calls, failure


async def test_a_model_with_no_finish_signal_ends_with_its_stream():
    model = AgentDockModel.from_langchain(GenericFakeChatModel(messages=iter(["Good day"])))
    deltas = []
    reply = await ask(model, tools=(), deltas=deltas)
    assert (text_of(reply.content), reply.finish_reason, len(deltas)) == ("Good day", "stop", 3)
    assert (reply.usage.unreported_requests, model.context_window) == (1, None)


async def test_a_stream_is_cut_if_it_lacks_the_finish_signal_that_its_integration_promises():
    class Promising(GenericFakeChatModel):
        def _requires_finish_signal(self):
            return True

    model = AgentDockModel.from_langchain(Promising(messages=iter(["Good da"])))
    assert (await failure(model, tools=())).code == "model_stream_cut"


@pytest.fixture
def paused(monkeypatch):
    """The steps that end a reply with a pause. Anthropic then takes a request that ends with that reply."""
    check = Anthropic.check
    going_on = {"role": "user", "content": "Go on."}
    monkeypatch.setattr(
        Anthropic,
        "check",
        lambda self: check(Anthropic(self.body | {"messages": [*self.body["messages"], going_on]})),
    )
    container = {"id": "container_1", "expires_at": "2030-01-01T00:00:00Z"}
    delta = {"stop_reason": "pause_turn", "container": container}
    usage = {"input_tokens": 7, "output_tokens": 3}
    return [
        Raw({"type": "message_delta", "delta": delta, "usage": usage}),
        Raw({"type": "message_stop"}),
        END,
    ]


async def test_a_turn_that_anthropic_paused_is_sent_back_until_it_ends(provider, paused):
    said = {"type": "text", "text": "Let me search."}
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    answer = block(2, {"type": "text", "text": ""}, {"type": "text_delta", "text": " It rains."})
    provider.queue(
        [said["text"], *block(1, search), *paused],
        [*block(1, found), *paused],
        Reply(*answer, usage=(20, 4)),
    )
    chat = provider.chat_model(wire="langchain-anthropic", reuse_last_container=True)
    reply = await ask(AgentDockModel.from_langchain(chat))
    assert (text_of(reply.content), reply.finish_reason) == ("Let me search. It rains.", "stop")
    assert (reply.usage.requests, reply.usage.input_tokens, reply.usage.output_tokens) == (3, 34, 10)
    assert [(body["messages"][1:], body["container"]) for body in provider.requests[1:]] == [
        ([{"role": "assistant", "content": content}], "container_1")
        for content in ([said, search], [said, search, found])
    ]


async def test_a_paused_turn_that_is_cut_or_never_ends_is_no_answer(provider, paused):
    provider.queue(["Let me search.", *paused], ["It ra", END])
    provider.script = lambda _: ["Still searching.", *paused]
    model = provider.model(wire="langchain-anthropic")
    assert (await failure(model)).code == "model_stream_cut"
    assert "more than 10 times" in str(await failure(model))
    assert len(provider.requests) == 2 + 11


@pytest.mark.parametrize("wire", ["responses", "langchain-responses"])
async def test_an_incomplete_response_is_cut_by_a_limit_or_fails(provider, wire):
    def incomplete(reason):
        head = {"id": "resp_1", "object": "response", "created_at": 1, "model": "test-model", "output": []}
        tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        response = {**head, **tools, "status": "incomplete", "incomplete_details": {"reason": reason}}
        return ["So", Call("refund", ""), Raw({"type": "response.incomplete", "response": response}), END]

    provider.queue(*map(incomplete, ["reasoning_deadline_exceeded", "max_messages", "steered", None]))
    model = provider.model(wire=wire)
    for _ in range(2):
        reply = await ask(model)
        assert (reply.finish_reason, calls(reply)[0].malformed_input) == ("length", "")
    assert [(await failure(model)).code for _ in range(2)] == ["model_stream_cut"] * 2


async def test_a_model_that_cannot_call_tools_says_so():
    model = AgentDockModel.from_langchain(GenericFakeChatModel(messages=iter(["Good day"])))
    assert "can't call tools" in str(await failure(model))


async def test_a_model_that_does_not_stream_gives_its_whole_reply():
    class Whole(GenericFakeChatModel):
        def bind_tools(self, tools, **_):
            return self

    good, bad = (
        {"id": "1", "name": "a", "args": {"n": 1}},
        {"id": "1", "name": "a", "args": "{", "error": None},
    )
    said = AIMessage("Whole", tool_calls=[good], invalid_tool_calls=[bad])
    reply = await ask(AgentDockModel.from_langchain(Whole(messages=iter([said]), disable_streaming=True)))
    assert text_of(reply.content) == "Whole"
    assert [(call.input, call.malformed_input) for call in calls(reply)] == [({"n": 1}, None), ({}, "{")]


@pytest.mark.parametrize("wire", ["langchain-responses", "langchain-anthropic"])
async def test_callbacks_run_and_any_output_version_works(provider, wire):
    provider.queue([Think("Hm"), Call("refund")], "Done")
    counter = UsageMetadataCallbackHandler()
    model = AgentDockModel.from_langchain(
        provider.chat_model(wire=wire, callbacks=[counter], output_version="v1")
    )
    await ask(model, *after(await ask(model)))
    assert signature("Hm") in json.dumps(provider.requests[1])
    assert counter.usage_metadata["test-model"]["output_tokens"] == 10


async def test_an_sdks_retries_are_not_multiplied(provider):
    provider.script = lambda _: HttpError(503, headers={"Retry-After-Ms": "1"})
    await failure(AgentDockModel.from_langchain(provider.chat_model(wire="langchain-chat", max_retries=1)))
    assert len(provider.requests) == 2


def test_langchains_own_wrappers_are_refused(provider):
    with pytest.raises(InvalidArgumentError, match=r"AgentDockModel\.fallback"):
        AgentDockModel.from_langchain(provider.chat_model(wire="langchain-chat").with_retry())


async def test_chat_ollamas_settings_are_kept_and_nothing_is_cut(provider):
    provider.queue("Hi")
    chat = provider.chat_model(wire="langchain-ollama", num_ctx=2048, temperature=0, reasoning=True)
    model = AgentDockModel.from_langchain(chat.bind(keep_alive="1h"))
    await ask(model)
    expected = {
        "think": True,
        "keep_alive": "1h",
        "truncate": False,
        "options": {"num_ctx": 2048, "temperature": 0},
    }
    assert provider.requests[0] == {**provider.requests[0], **expected}
    assert model.context_window == 2048


def test_a_setting_of_chat_ollama_that_cannot_apply_is_named(provider):
    chat = provider.chat_model(wire="langchain-ollama", client_kwargs={"verify": False})
    with pytest.warns(UserWarning, match="verify"):
        AgentDockModel.from_langchain(chat)


def test_a_proxy_of_chat_ollama_is_never_bypassed(provider):
    chat = provider.chat_model(wire="langchain-ollama", client_kwargs={"proxy": provider.url})
    with pytest.raises(InvalidArgumentError, match="HTTP_PROXY"):
        AgentDockModel.from_langchain(chat)


async def test_anthropics_own_tools_citations_and_sealed_thinking_survive_a_restart(provider):
    sealed = {"type": "redacted_thinking", "data": "sealed"}
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    source = {"url": "https://example.com", "title": "Example", "cited_text": "Rain"}
    cited = {"type": "citations_delta", "citation": {"type": "web_search_result_location", **source}}
    query = [{"type": "input_json_delta", "partial_json": half} for half in ('{"query":', '"rain"}')]
    usage = {
        "input_tokens": 5,
        "output_tokens": 9,
        "cache_read_input_tokens": 70,
        "cache_creation_input_tokens": 25,
    }
    text = block(3, {"type": "text", "text": ""}, cited, {"type": "text_delta", "text": "It rains"})
    provider.queue(
        Reply(*block(0, sealed), *block(1, search, *query), *block(2, found), *text, usage=usage), "Ok"
    )
    chat = provider.chat_model("claude-haiku-4-5", wire="langchain-anthropic")
    model = AgentDockModel.from_langchain(
        chat.bind_tools([{"type": "web_search_20250305", "name": "web_search"}])
    )
    reply = await ask(model)
    await ask(model, *after(reply))
    assert CitationPart(**source, start_index=0, end_index=8) in reply.content
    assert (calls(reply), reply.usage.input_tokens, reply.usage.cache_write_tokens) == ([], 100, 25)
    assert reply.usage.cost == pytest.approx((5 * 1 + 70 * 0.1 + 25 * 1.25 + 9 * 5) / 1e6 + 0.01)
    assert [tool["name"] for tool in provider.requests[0]["tools"]] == ["refund", "web_search"]
    said = [sealed, {**search, "input": {"query": "rain"}}, found, {"type": "text", "text": "It rains"}]
    assert provider.requests[1]["messages"][1]["content"] == said


@pytest.mark.parametrize("wire", ["responses", "langchain-responses"])
async def test_openais_own_tools_and_citations_survive_a_restart(provider, wire):
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    search["action"] = {"type": "search", "query": "rain"}
    source = {"url": "https://example.com", "title": "Example", "start_index": 0, "end_index": 2}
    note = {"annotation": {"type": "url_citation", **source}, "output_index": 1, "content_index": 0}
    searched = [
        Raw({"type": f"response.output_item.{at}", "output_index": 9, "item": search})
        for at in ("added", "done")
    ]
    cited = Raw({"type": "response.output_text.annotation.added", **note})
    provider.queue([Think("Look it up"), *searched, "It rains", cited], "Ok")
    model = provider.model(wire=wire)
    reply = await ask(model)
    await ask(model, *after(reply))
    assert [part.type for part in reply.content] == ["reasoning", "custom", "text", "citation"]
    assert reply.content[-1] == CitationPart(**source)
    assert provider.requests[1]["input"][2] == search

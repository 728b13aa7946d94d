"""Azure, Gemini and Bedrock, through their real SDKs."""

import asyncio
import json
import sys
from types import SimpleNamespace

import pytest

from agentdock_contracts import CitationPart, FilePart, ImagePart, InvalidArgumentError, text_of
from agentdock_models import AgentDockModel
from support.provider import CLOUDS, CUT, END, HANG, Call, Fault, HttpError, Raw, Reply, Think
from support.provider.asking import after, ask, calls, failure, message
from support.provider.gemini import parts

every_cloud = pytest.mark.parametrize("wire", CLOUDS)


@every_cloud
async def test_a_call_is_made_answered_and_priced(provider, wire):
    provider.queue(Reply("One moment", Call("refund", {"amount": 5}), usage=(1000, 10)), "Done")
    model = provider.model(wire=wire, temperature=0.25, max_tokens=777, headers={"X-Desk": "north"})
    reply = await ask(model)
    assert text_of((await ask(model, *after(reply))).content) == "Done"
    assert (text_of(reply.content), calls(reply)[0].input) == ("One moment", {"amount": 5})
    assert (reply.usage.total_tokens, reply.usage.unpriced_requests) == (1010, 0)
    assert all(setting in json.dumps(provider.requests[0]) for setting in ("0.25", "777"))
    assert provider.api_key in str(provider.headers[0].values())
    assert (provider.headers[0]["X-Desk"], model.name) == ("north", CLOUDS[wire])
    assert model.context_window > 100_000


@every_cloud
@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (HttpError(429), "model_rate_limited"),
        (HttpError(503), "model_unavailable"),
        (HttpError(403, "Access denied"), "model_credentials"),
        (HttpError(400, "Input is too long for requested model."), "agent_context_capacity"),
        (["Half", Fault("Overloaded")], "model_unavailable"),
        (["Half", CUT], "model_stream_cut"),
        (["Half", END], "model_stream_cut"),
    ],
)
async def test_failures_have_the_same_codes_and_one_layer_of_retries(provider, wire, reply, code):
    provider.script = lambda _: reply
    error = await failure(provider.model(wire=wire, max_retries=0))
    assert (error.code, len(provider.requests)) == (code, 1)


@pytest.mark.parametrize(
    ("wire", "module"),
    [("azure", "langchain_openai"), ("gemini", "langchain_google_genai"), ("bedrock", "langchain_aws")],
)
def test_a_missing_extra_names_its_install_command(provider, monkeypatch, wire, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install 'agentdock-models\[{wire}\]'"):
        provider.model(wire=wire)


@every_cloud
def test_an_empty_key_or_a_wrong_setting_is_refused_without_showing_the_key(provider, wire):
    with pytest.raises(InvalidArgumentError, match="needs an API key"):
        provider.model(wire=wire, api_key="")
    with pytest.raises(InvalidArgumentError, match="top_p") as caught:
        provider.model(wire=wire, params={"top_p": "high"})
    assert (provider.api_key in str(caught.value), caught.value.__context__) == (False, None)


async def test_azure_gets_only_the_key_that_is_meant_for_it(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    with pytest.raises(InvalidArgumentError, match="AZURE_OPENAI_API_KEY"):
        AgentDockModel.azure("gpt-4o", base_url=provider.url)
    monkeypatch.setenv("AZURE_OPENAI_AD_TOKEN", "the-applications")
    provider.script = lambda _: "Hi"
    await ask(provider.model(wire="azure"))
    await ask(AgentDockModel.azure("gpt-4o", base_url=provider.url))
    tenant, own = [str(headers.values()) for headers in provider.headers]
    assert ("the-applications" in tenant, "the-applications" in own, "for-openai" in own) == (
        False,
        True,
        False,
    )


async def test_azure_is_told_the_deployment_on_either_api(provider):
    provider.script = lambda _: "Hi"
    await ask(provider.model("gpt-5.4", wire="azure", deployment="desk"))
    await ask(provider.model("gpt-5.4", wire="azure", deployment="desk", api="responses"))
    assert provider.paths == ["/openai/deployments/desk/chat/completions", "/openai/responses"]
    assert (provider.requests[1]["model"], provider.requests[1]["store"]) == ("desk", False)


async def test_a_tenants_aws_credentials_come_before_the_environments_key(provider, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "the-applications")
    provider.queue("Hi")
    credentials = {"aws_access_key_id": "TENANT", "aws_secret_access_key": "secret"}
    await ask(provider.model(wire="bedrock", api_key=None, params=credentials))
    assert "Credential=TENANT" in provider.headers[0]["authorization"]


async def test_many_slow_bedrock_replies_stream_at_once(provider):
    provider.script = lambda _: ["Slow", HANG, " reply"]
    model = provider.model(wire="bedrock")
    replies = asyncio.gather(*[ask(model) for _ in range(40)])
    await provider.hanging(40)
    provider.release()
    assert {text_of(reply.content) for reply in await replies} == {"Slow reply"}


async def test_a_bedrock_reply_that_is_stopped_is_not_read_to_its_end(provider):
    provider.queue(Reply("word " * 10_000, pace=0.005))
    begun = asyncio.Event()
    deltas = SimpleNamespace(append=lambda _: begun.set())
    call = asyncio.create_task(ask(provider.model(wire="bedrock"), deltas=deltas))
    await begun.wait()
    call.cancel()
    await provider.disconnected()


async def test_bedrock_takes_documents_whatever_their_names(provider):
    provider.queue("Read")
    files = [
        FilePart(data=b"%PDF", media_type="application/pdf", filename=n)
        for n in ("a.b  c.pdf", "a.b  c.pdf", "条款")
    ]
    await ask(provider.model(wire="bedrock"), message("assistant", "Hi"), message("user", *files))
    assert json.dumps(provider.requests[0]).count('"document"') == 3


async def test_bedrocks_thoughts_go_back_in_order_the_redacted_too(provider):
    sealed = {"reasoningContent": {"redactedContent": "AP8="}}
    redacted = Raw({"contentBlockDelta": {"contentBlockIndex": 7, "delta": sealed}})
    provider.queue([redacted, Call("refund"), Think("Two"), Call("refund")], "Done")
    model = provider.model(wire="bedrock", prompt_cache=False)
    await ask(model, *after(await ask(model)))
    sent = provider.requests[1]["messages"][1]["content"]
    assert [kind for each in sent for kind in each] == ["reasoningContent", "toolUse"] * 2
    assert sent[0] == sealed


async def test_geminis_parts_go_back_with_their_signatures(provider):
    said = [
        {
            "toolCall": {"id": "s1", "toolType": "GOOGLE_SEARCH_WEB", "args": {"q": "rain"}},
            "thoughtSignature": "AAAA",
        },
        {"text": "Here", "thoughtSignature": "BBBB"},
        {"inlineData": {"mimeType": "image/png", "data": "cGlj"}, "thoughtSignature": "CCCC"},
        {"functionCall": {"name": "refund", "args": {}}, "thoughtSignature": "DDDD"},
    ]
    provider.queue([Raw(parts(part)) for part in said], "Done")
    model, live = provider.model(wire="gemini"), []
    reply = await ask(model, on_part=live.append)
    await ask(model, *after(reply))
    assert [part.type for part in live] == ["custom", "image"]
    assert (reply.content[2].data, reply.content[2].media_type) == ("cGlj", "image/png")
    sent = provider.requests[1]["contents"][1]["parts"]
    assert [(set(part), part["thoughtSignature"]) for part in sent] == [
        (set(part), part["thoughtSignature"]) for part in said
    ]


async def test_geminis_search_becomes_citations(provider):
    grounding = {
        "groundingChunks": [{"web": {"uri": "https://example.com", "title": "Example"}}],
        "groundingSupports": [
            {"segment": {"startIndex": 7, "endIndex": 15, "text": "It rains"}, "groundingChunkIndices": [0]}
        ],
    }
    provider.queue(["Köln: It rains", Raw(parts(groundingMetadata=grounding))])
    reply = await ask(provider.model(wire="gemini", params={"tools": [{"google_search": {}}]}))
    assert reply.content[-1] == CitationPart(
        url="https://example.com", title="Example", start_index=6, end_index=14
    )
    assert {"googleSearch": {}} in provider.requests[0]["tools"]


async def test_a_url_goes_to_gemini_and_is_not_fetched_here(provider):
    provider.queue("Nice")
    url = f"{provider.url}/parcel.png"
    await ask(provider.model(wire="gemini"), message("user", ImagePart(url=url)))
    assert list(provider.requests[0]["contents"][0]["parts"][1]["fileData"].values()) == [url, "image/png"]

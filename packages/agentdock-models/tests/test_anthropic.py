"""Anthropic's protocol: blocks in order, its own tools, citations, pauses and schemas."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel, Field

from agentdock_contracts import CitationPart, FilePart, ImagePart, text_of
from agentdock_models import AgentDockModel
from support.provider import END, Call, Raw, Reply, Think
from support.provider.anthropic import block
from support.provider.asking import after, ask, calls, failure, message, results

both_drivers = pytest.mark.parametrize("wire", ["anthropic", "langchain-anthropic"])
PDF = FilePart(data=b"%PDF", media_type="application/pdf", filename="terms.pdf")
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
OWN_TOOLS = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}


def claude(provider, name="claude-haiku-4-5", **options):
    return provider.model(name, wire="anthropic", prompt_cache=False, **options)


def cited(index, text, source):
    deltas = {"type": "citations_delta", "citation": source}, {"type": "text_delta", "text": text}
    return block(index, {"type": "text", "text": ""}, *deltas)


def ending(reason, **fields):
    delta = {"stop_reason": reason, **fields}
    return [Raw({"type": "message_delta", "delta": delta, "usage": {"output_tokens": 3}}), END]


async def test_the_address_and_key_are_read_as_anthropics_sdk_reads_them(provider, monkeypatch):
    provider.script = lambda _: "Hi"
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{provider.url}/")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "gateway-token")
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    await ask(AgentDockModel.anthropic("claude-haiku-4-5"))
    await ask(AgentDockModel.create("anthropic:claude-haiku-4-5", api_key="tenant-key"))
    sent = [(each.get("authorization"), each.get("x-api-key")) for each in provider.headers]
    assert sent == [("Bearer gateway-token", None), (None, "tenant-key")]
    assert provider.headers[0]["anthropic-version"] == "2023-06-01"


@both_drivers
async def test_thoughts_text_and_calls_go_back_in_their_order(provider, wire):
    provider.queue([Think("One"), Call("refund"), Think("Two"), "And", Call("refund")], "Done")
    await ask(provider.model(wire=wire), *after(await ask(provider.model(wire=wire))))
    sent = [each["type"] for each in provider.requests[1]["messages"][1]["content"]]
    assert sent == ["thinking", "tool_use", "thinking", "text", "tool_use"]


async def test_a_thought_that_was_cut_off_is_not_sent_back(provider):
    unsigned = block(2, {"type": "thinking", "thinking": ""}, {"type": "thinking_delta", "thinking": "Hm"})
    provider.queue(Reply("So", Think("Last"), *unsigned, finish="length"), "Done")
    await ask(claude(provider), *after(await ask(claude(provider))))
    assert provider.requests[1]["messages"][1]["content"] == [{"type": "text", "text": "So"}]


@both_drivers
async def test_citations_have_their_pages_and_spans(provider, wire):
    source = {"cited_text": "30 days", "document_index": 0, "document_title": "terms.pdf"}
    page = {"type": "page_location", "start_page_number": 2, "end_page_number": 4, **source}
    span = {"type": "char_location", "start_char_index": 10, "end_char_index": 17, **source}
    provider.queue(["You have ", *cited(1, "a month", page), *cited(2, " to return it", span)])
    live = []
    reply = await ask(provider.model(wire=wire), on_part=live.append)
    known = {"title": "terms.pdf", "cited_text": "30 days"}
    assert live == [part for part in reply.content if part.type == "citation"]
    assert live == [
        CitationPart(**known, start_index=9, end_index=16, first_page=2, last_page=3),
        CitationPart(**known, start_index=16, end_index=29, source_start_index=10, source_end_index=17),
    ]
    assert text_of(reply.content)[9:16] == "a month"


async def test_media_goes_as_blocks_also_in_a_tools_result(provider):
    provider.queue(Call("refund"), "Done")
    model = claude(provider, citations=True)
    images = [ImagePart(url="data:image/png;base64,cGlj"), ImagePart(data=b"x", media_type="image/tiff")]
    reply = await ask(model, message("user", PDF, *images))
    await ask(model, message("assistant", *reply.content), results(reply, "", media=[PDF]))
    _, document, image, left_out = provider.requests[0]["messages"][0]["content"]
    source = {"type": "base64", "media_type": "application/pdf", "data": PDF.data}
    assert document == {
        "type": "document",
        "source": source,
        "title": "terms.pdf",
        "citations": {"enabled": True},
    }
    assert image["source"] == {"type": "base64", "media_type": "image/png", "data": "cGlj"}
    assert "left out" in left_out["text"]
    assert provider.requests[1]["messages"][2]["content"][0]["content"] == [document]


async def test_a_search_goes_back_whole_and_is_paid_for(provider):
    sealed = {"type": "redacted_thinking", "data": "sealed"}
    query = [{"type": "input_json_delta", "partial_json": half} for half in ('{"query":', '"rain"}')]
    source = {"type": "web_search_result_location", "url": "https://example.com", "encrypted_index": "e"}
    usage = {"input_tokens": 900, "output_tokens": 9, "server_tool_use": {"web_search_requests": 1}}
    steps = [*block(0, sealed), *block(1, SEARCH, *query), *block(2, FOUND), *cited(3, "Rain", source)]
    provider.queue(Reply(*steps, usage=usage), "Ok")
    reply = await ask(claude(provider, params=OWN_TOOLS))
    await ask(claude(provider, params=OWN_TOOLS), *after(reply))
    assert reply.usage.cost == pytest.approx((900 + 9 * 5) / 1e6 + 0.01)
    assert provider.requests[1]["messages"][1]["content"] == [
        sealed,
        {**SEARCH, "input": {"query": "rain"}},
        FOUND,
        {"type": "text", "text": "Rain", "citations": [source]},
    ]


async def test_a_paused_reply_goes_on_in_its_container_as_one_reply(provider):
    container = {"id": "box", "expires_at": "2999-01-01T00:00:00Z"}
    provider.queue([*block(0, SEARCH), "Looking. ", *ending("pause_turn", container=container)])
    provider.queue([*block(0, FOUND), "Found"])
    reply = await ask(claude(provider, params=OWN_TOOLS))
    assert (text_of(reply.content), reply.finish_reason) == ("Looking. Found", "stop")
    assert (reply.usage.requests, reply.usage.input_tokens, reply.usage.output_tokens) == (2, 11, 8)
    again = provider.requests[1]
    assert again["messages"][1]["content"] == [SEARCH, {"type": "text", "text": "Looking."}]
    assert again["container"] == "box"


async def test_a_reply_cannot_pause_for_ever(provider):
    provider.script = lambda _: Reply(*block(0, SEARCH), finish="pause_turn")
    error = await failure(claude(provider))
    assert ("more than 10 times" in str(error), error.usage.requests, len(provider.requests)) == (
        True,
        11,
        11,
    )


@pytest.mark.parametrize(("hours", "sent"), [(1, "box"), (-1, None)])
async def test_a_call_by_claudes_code_is_answered_in_its_container_while_that_lasts(provider, hours, sent):
    caller = {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}
    call = {"type": "tool_use", "id": "toolu_1", "name": "refund", "input": {"amount": 5}, "caller": caller}
    container = {"id": "box", "expires_at": (datetime.now(UTC) + timedelta(hours=hours)).isoformat()}
    provider.queue([*block(0, call), *ending("tool_use", container=container)], "Done")
    reply = await ask(claude(provider, params=OWN_TOOLS))
    await ask(claude(provider, params=OWN_TOOLS), *after(reply))
    assert calls(reply)[0].input == {"amount": 5}
    assert provider.requests[1]["messages"][1]["content"] == [call]
    assert provider.requests[1].get("container") == sent


class Line(BaseModel):
    count: int = Field(ge=1)


class Order(BaseModel):
    lines: list[Line]
    note: str | None = None


class Totals(BaseModel):
    by_month: dict[str, int]


class Tree(BaseModel):
    children: list["Tree"]


class Anything(BaseModel):
    value: object


async def test_an_answers_schema_is_closed_and_sent_beside_the_effort(provider):
    provider.queue("{}")
    model = claude(provider, "claude-opus-4-8", reasoning_effort="low")
    await ask(model, output_schema=Order.model_json_schema())
    config = provider.requests[0]["output_config"]
    line = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}
    assert config["effort"] == "low"
    assert config["format"]["schema"]["additionalProperties"] is False
    assert config["format"]["schema"]["properties"]["lines"]["items"] == line | {
        "additionalProperties": False
    }


@pytest.mark.parametrize(
    ("answer", "options"),
    [
        *[(answer, {}) for answer in (Totals, Tree, Anything)],
        (Order, {"citations": True}),
        (Order, {"params": OWN_TOOLS}),
        (Order, {"name": "claude-sonnet-4-20250514"}),
    ],
)
async def test_a_schema_that_anthropic_would_refuse_or_narrow_is_left_to_the_prompt(
    provider, answer, options
):
    provider.queue("{}")
    await ask(claude(provider, **options), output_schema=answer.model_json_schema())
    assert "json_schema" not in json.dumps(provider.requests[0])

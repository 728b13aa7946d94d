"""Media in prompts and tool results."""

import json

import pytest

from agentdock_contracts import AudioPart, FilePart, ImagePart, ReasoningPart, ToolCall, VideoPart, text_of
from support.provider import WIRES, HttpError, Think
from support.provider.asking import ask, failure, message, results

IMAGE = ImagePart(data="SU1H", media_type="image/png")
AUDIO = AudioPart(data="QVVE", media_type="audio/mpeg")
PDF = FilePart(data="UERG", media_type="application/pdf", filename="bill.pdf")
VIDEO = VideoPart(data="VklE", media_type="video/mp4")
ASKED = message("assistant", ToolCall(tool_call_id="1", name="refund", input={}))

CHAT = [
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,SU1H"}},
    {"type": "file", "file": {"filename": "bill.pdf", "file_data": "data:application/pdf;base64,UERG"}},
    {"type": "input_audio", "input_audio": {"data": "QVVE", "format": "mp3"}},
]
RESPONSES = [
    {"type": "input_image", "image_url": "data:image/png;base64,SU1H", "detail": "auto"},
    {"type": "input_file", "filename": "bill.pdf", "file_data": "data:application/pdf;base64,UERG"},
]
ANTHROPIC = [
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "SU1H"}},
    {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "UERG"}},
]


@pytest.mark.parametrize(
    ("wire", "blocks"),
    [
        ("openrouter", [*CHAT, {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,VklE"}}]),
        ("openai", CHAT),
        ("langchain-chat", CHAT),
        ("responses", RESPONSES),
        ("langchain-responses", RESPONSES),
        ("langchain-anthropic", ANTHROPIC),
    ],
)
async def test_media_is_sent_in_the_providers_form_or_named_as_left_out(provider, wire, blocks):
    provider.queue("Seen")
    await ask(provider.model(wire=wire), message("user", IMAGE, PDF, AUDIO, VIDEO))
    body = provider.requests[0]
    content = body.get("messages", body.get("input"))[0]["content"][1:]
    assert [{"detail": "auto", **block} for block in content[: len(blocks)]] == [
        {"detail": "auto", **block} for block in blocks
    ]
    assert ["left out" in block["text"] for block in content[len(blocks) :]] == [True] * (4 - len(blocks))


async def test_ollama_gets_inline_images_only(provider):
    provider.queue("Seen")
    inline, remote = ImagePart(url="data:image/png;base64,QUJD"), ImagePart(url="https://example.com/a.png")
    await ask(provider.model(wire="ollama"), message("user", IMAGE, inline, remote, PDF))
    (sent,) = provider.requests[0]["messages"]
    assert sent["images"] == ["SU1H", "QUJD"]
    assert sent["content"].count("left out") == 2
    assert "bill.pdf" in sent["content"]


@pytest.mark.parametrize("wire", WIRES)
async def test_a_tools_media_and_text_files_reach_the_model(provider, wire):
    provider.queue("Seen")
    table = FilePart(data=b"order,amount", media_type="text/csv", filename="orders.csv")
    await ask(
        provider.model(wire=wire), ASKED, results(ASKED, media=[IMAGE, table]), message("user", "Well?")
    )
    sent = json.dumps(provider.requests[0])
    assert "SU1H" in sent
    assert "order,amount" in sent


def text_only(body):
    return HttpError(400, "This model takes no images") if "SU1H" in json.dumps(body) else "Fine"


@pytest.mark.parametrize("wire", WIRES)
async def test_a_refused_image_fails_its_own_turn_and_no_later_one(provider, wire):
    provider.script = text_only
    model = provider.model(wire=wire)
    assert "takes no images" in str(await failure(model, message("user", IMAGE)))
    assert len(provider.requests) == 1
    assert (
        text_of((await ask(model, message("user", IMAGE), message("user", "Never mind"))).content) == "Fine"
    )
    assert "left out" in json.dumps(provider.requests[-1])


async def test_a_refused_image_from_a_tool_is_left_out(provider):
    provider.script = text_only
    assert text_of((await ask(provider.model(), ASKED, results(ASKED, media=[IMAGE]))).content) == "Fine"
    assert "left out" in provider.requests[-1]["messages"][-1]["content"]


async def test_reasoning_that_the_provider_no_longer_accepts_is_left_out(provider):
    provider.queue([Think("Hm"), "So"], HttpError(400, "The encrypted content could not be verified"), "Fine")
    model = provider.model(wire="responses")
    said = message("assistant", *(await ask(model)).content)
    assert isinstance(said.content[0], ReasoningPart)
    assert text_of((await ask(model, said, message("user", "Go on"))).content) == "Fine"
    assert [item.get("role") for item in provider.requests[2]["input"]] == ["user", "assistant", "user"]


@pytest.mark.parametrize(("encoding", "named"), [("utf-8-sig", False), ("cp1252", True)])
async def test_a_text_file_loses_its_bom_and_another_encoding_is_named(provider, encoding, named):
    provider.queue("Hi")
    await ask(
        provider.model(), message("user", FilePart(data="item\ncafé".encode(encoding), media_type="Text/CSV"))
    )
    sent = provider.requests[0]["messages"][0]["content"]
    assert (":]\nitem" in sent, "isn't all UTF-8" in sent) == (True, named)

"""What goes back to the Responses API."""

import pytest

from agentdock_contracts import ImagePart, text_of
from support.provider import Call, Raw, Think
from support.provider.asking import after, ask, message


def item(**item):
    return [
        Raw({"type": f"response.output_item.{at}", "output_index": 9, "item": item})
        for at in ("added", "done")
    ]


async def sent_back(provider, *steps):
    provider.queue(steps, "Done")
    reply = await ask(provider.model(wire="responses"))
    await ask(provider.model(wire="responses"), *after(reply))
    return reply, provider.requests[1]["input"][1:-1]


async def test_a_generated_image_follows_its_reasoning(provider):
    drawn = {"type": "image_generation_call", "id": "ig_1", "status": "completed", "result": "cGlj"}
    reply, sent = await sent_back(provider, Think("Draw"), *item(**drawn, output_format="webp"))
    assert (reply.content[1].data, reply.content[1].media_type) == ("cGlj", "image/webp")
    assert (sent[0]["type"], sent[1]) == ("reasoning", drawn)


async def test_a_blank_message_follows_its_reasoning_and_lends_its_id_to_no_call(provider):
    _, sent = await sent_back(provider, Think("Hm"), " ", Call("refund"))
    assert [(each["type"], each.get("id", "")[:3]) for each in sent] == [
        ("reasoning", "rs_"),
        ("message", "msg"),
        ("function_call", ""),
    ]


async def test_reasoning_that_led_to_nothing_stays_behind(provider):
    _, sent = await sent_back(provider, "So", Think("One"), Think("Two"))
    assert [each["role"] for each in sent] == ["assistant"]


@pytest.mark.parametrize("code", ["failed_to_download_image", "invalid_image_url", "image_file_not_found"])
async def test_an_old_image_that_is_gone_is_left_out(provider, code):
    failed = Raw({"type": "response.failed", "response": {"error": {"code": code, "message": "It failed."}}})
    provider.script = lambda body: failed if "input_image" in str(body) else "Fine"
    old = [message("user", ImagePart(url="https://example.com/gone.png")), message("assistant", "Nice")]
    reply = await ask(provider.model(wire="responses"), *old, message("user", "And now?"))
    assert text_of(reply.content) == "Fine"

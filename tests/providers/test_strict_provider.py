"""The test provider refuses what real ones refuse, or the tests that rely on it would show nothing."""

import aiohttp
import pytest

USER = {"role": "user", "content": "Hello"}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Done"}


def asked(*, name="refund", arguments="{}", times=1):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call] * times}


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([USER, asked(), USER], "unanswered"),
        ([USER, RESULT], "no call"),
        ([USER, asked(times=2), RESULT], "repeated"),
        ([USER, asked(name="no such.tool"), RESULT], "illegal tool name"),
        ([USER, asked(arguments="{"), RESULT], "aren't JSON"),
        ([USER, {"role": "assistant", "content": ""}, USER], "empty assistant"),
        ([USER, USER], "in a row"),
    ],
)
async def test_an_illegal_conversation_is_refused(provider, messages, reason):
    provider.queue("Fine")
    body = {"model": "test", "messages": messages}
    async with aiohttp.request("POST", f"{provider.base_url}/chat/completions", json=body) as response:
        assert response.status == 400
    assert reason in provider.refusals.pop()

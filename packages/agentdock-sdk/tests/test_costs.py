"""A wrapped client's calls cost what Anthropic's price list says, or the sum is marked."""

import anthropic
import httpx2
import pytest

from support.provider import CUT, Raw

NOTHING = {"input_tokens": 0, "output_tokens": 0}
WRITTEN = NOTHING | {"cache_creation_input_tokens": 100_000}
HOURLY = WRITTEN | {"cache_creation": {"ephemeral_1h_input_tokens": 100_000, "ephemeral_5m_input_tokens": 0}}
SEARCHES = NOTHING | {"server_tool_use": {"web_search_requests": 10, "web_fetch_requests": 3}}
INPUT = NOTHING | {"input_tokens": 150_000}
SONNET = "claude-sonnet-4-6"


@pytest.fixture
def cost(reviewer):
    def cost(session):
        usage = reviewer.session(session.id)["usage"]
        return round(usage["cost"], 6), usage["calls"], usage["unpricedCalls"]

    return cost


@pytest.mark.parametrize(
    ("model", "usage", "dollars", "unpriced"),
    [
        (SONNET, WRITTEN, 0.375, 0),
        (SONNET, HOURLY, 0.6, 0),
        (SONNET, SEARCHES, 0.1, 0),
        (SONNET, SEARCHES | {"iterations": [HOURLY | {"type": "compaction"}, INPUT]}, 1.15, 0),
        (SONNET, HOURLY | {"iterations": [WRITTEN | {"type": "message"}]}, 0.6, 0),
        # Together they would pass the 200,000 tokens from which this model costs double.
        ("claude-sonnet-4-5", INPUT | {"iterations": [INPUT | {"type": "compaction"}, INPUT]}, 0.9, 0),
        ("claude-opus-5", INPUT | {"speed": "fast"}, 1.5, 0),
        (
            SONNET,
            INPUT | {"speed": "standard", "service_tier": "standard", "inference_geo": "global"},
            0.45,
            0,
        ),
        (SONNET, INPUT | {"speed": "fast"}, 0.45, 1),
        (SONNET, INPUT | {"inference_geo": "us"}, 0.45, 1),
        (SONNET, INPUT | {"server_tool_use": {"code_execution_requests": 1}}, 0.45, 1),
        ("claude-3-haiku", SEARCHES, 0, 1),
    ],
)
def test_each_kind_of_use_is_priced_or_marked(model, usage, dollars, unpriced, wrap, say, ask, cost):
    say("Done.", usage=usage)
    with (client := wrap()).with_session() as session:
        for stream in (False, True):
            list(client.post("/v1/messages", body=ask | {"model": model, "stream": stream}, cast_to=str))
    assert cost(session) == (2 * dollars, 2, 2 * unpriced)


def test_code_execution_marks_the_sum(wrap, say, ask, cost):
    block = {"type": "server_tool_use", "id": "s1", "name": "bash_code_execution", "input": {}}
    say(Raw({"type": "content_block_start", "index": 0, "content_block": block}), usage=INPUT)
    with (client := wrap()).with_session() as session:
        list(client.messages.create(**ask, stream=True))
    assert cost(session) == (0.45, 1, 1)


def test_a_stream_that_is_cut_or_never_read_marks_the_sum(wrap, say, ask, cost):
    say("So far.", CUT)
    with (client := wrap()).with_session() as session:
        with pytest.raises(anthropic.APIError):
            list(client.messages.create(**ask, stream=True))
        say("Done.")
        client.messages.create(**ask, stream=True).close()
    assert cost(session) == (0.000018, 2, 2)


def test_a_batch_marks_the_sum(wrap, ask, cost, nowhere):
    http = httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json={"id": "b1"})))
    client = wrap(plain=anthropic.Anthropic(api_key="none", base_url=nowhere, http_client=http))
    with client.with_session() as session:
        client.messages.batches.create(requests=[{"custom_id": "a", "params": ask}])
        client.messages.batches.retrieve("b1")
    assert cost(session) == (0, 1, 1)

"""A strict local HTTP provider, and the `provider` fixture.

    from support.provider import CUT, END, HANG, Call, Fault, HttpError, Pause, Raw, Reply, Think

    provider.queue(["Let me look.", Call("find", {"id": 7})], "It has shipped.")  # one reply for each request
    provider.script = lambda body: f"You said {body['messages'][-1]['content']}"  # once the queue is empty
    model = provider.model(max_retries=0)  # other processes use `provider.base_url` or `provider.env`

A reply is a step, a list of steps, a `Reply(*steps, finish=, usage=, pace=)` or an `HttpError`. The steps:

    "some text"                   streamed word by word
    Think("some text")            reasoning
    Call(name, input, id=)        a tool call; text as `input` is sent as it is
    Raw(chunk), delta(**fields)   a chunk of your own (a dict, or bytes), and one with this delta
    Fault(message)                an error object inside the stream
    Pause(seconds)
    HANG                          send only keep-alives until the client leaves or `provider.release()`
    CUT, END                      reset the connection; end the body with no finish signal

The same steps serve Chat Completions, Responses, Ollama and Anthropic: `provider.model(wire=)` takes any of
`WIRES` or `CLOUDS`. A request that a real provider would refuse gets a 400. An Anthropic request without
`stream` gets one whole message.

Afterwards see `provider.requests` (bodies), `.raw_requests`, `.paths`, `.headers`, `.refusals` and
`.connections`, and `await provider.hanging()` and `await provider.disconnected()`. A refusal fails the test.
"""

import pytest

from .script import CUT, END, HANG, Call, Fault, HttpError, Pause, Raw, Reply, Think, delta, signature
from .server import CLOUDS, WIRES, Provider

__all__ = [
    "CLOUDS",
    "CUT",
    "END",
    "HANG",
    "WIRES",
    "Call",
    "Fault",
    "HttpError",
    "Pause",
    "Provider",
    "Raw",
    "Reply",
    "Think",
    "delta",
    "signature",
]


@pytest.fixture
def provider(monkeypatch):
    """A running `Provider`."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")  # Or boto3 may ask the network for credentials.
    with Provider() as provider:
        yield provider
    assert not provider.refusals, "a real provider would have refused a request"

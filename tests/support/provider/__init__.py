"""A strict local HTTP provider, and the `provider` fixture.

    from support.provider import CUT, END, HANG, Call, HttpError, Pause, Raw, Reply, Think

    provider.queue(["Let me look.", Call("find", {"id": 7})], "It has shipped.")  # one reply for each request
    provider.script = lambda body: f"You said {body['messages'][-1]['content']}"  # once the queue is empty
    model = provider.model(max_retries=0)  # other processes use `provider.base_url` or `provider.env`

A reply is a step, a list of steps, a `Reply(*steps, finish=, usage=, pace=)` or an `HttpError`. The steps:

    "some text"                   streamed word by word
    Think("some text")            reasoning
    Call(name, input, id=)        a tool call; text as `input` is sent as it is
    Raw(chunk), delta(**fields)   a chunk of your own (a dict, or bytes), and one with this delta
    Pause(seconds)
    HANG                          send only keep-alives until the client leaves or `provider.release()`
    CUT, END                      reset the connection; end the body with no finish signal

Afterwards see `provider.requests` (bodies), `.headers`, `.refusals` and `.connections`, and
`await provider.hanging()` and `await provider.disconnected()`. A refusal fails the test, unless it clears them.
"""

import pytest

from .script import CUT, END, HANG, Call, HttpError, Pause, Raw, Reply, Think, delta
from .server import Provider

__all__ = ["CUT", "END", "HANG", "Call", "HttpError", "Pause", "Provider", "Raw", "Reply", "Think", "delta"]


@pytest.fixture
def provider():
    """A running `Provider`."""
    with Provider() as provider:
        yield provider
    assert not provider.refusals, "a real provider would have refused a request"

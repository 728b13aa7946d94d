"""Retries, fallbacks and error codes."""

import asyncio
from email.utils import formatdate

import pytest

from agentdock_contracts import InvalidArgumentError, text_of
from agentdock_models import AgentDockModel, ModelError, ScriptedModel
from support.provider import CUT, HANG, Call, Fault, HttpError, Pause, Provider, Reply
from support.provider.asking import ask, calls, failure


@pytest.fixture
def waits(monkeypatch):
    """The pauses between tries, which are noted and skipped."""
    noted = []

    async def sleep(seconds):
        noted.append(seconds)

    monkeypatch.setattr("agentdock_models.driver.sleep", sleep)
    return noted


async def test_retries_back_off_and_then_give_up(provider, waits):
    provider.script = lambda _: HttpError(502, body="<html>Bad Gateway</html>")
    error = await failure(provider.model())
    assert (error.code, len(provider.requests)) == ("model_unavailable", 3)
    assert "Bad Gateway" in str(error)
    assert 0.25 <= waits[0] <= 0.5 <= waits[1] <= 1


async def test_retry_after_sets_the_wait(provider, waits):
    past = formatdate(0, usegmt=True)
    provider.queue(*[HttpError(429, headers={"Retry-After": value}) for value in ("7", past, "nan")], "Hi")
    await ask(provider.model(max_retries=3))
    assert waits[:2] == [7, 0]
    assert 1 <= waits[2] <= 2


@pytest.mark.parametrize(
    "refusal",
    [
        HttpError(429, headers={"Retry-After": "3600"}),
        HttpError(429, body={"error": {"message": "Pay up", "code": "insufficient_quota"}}),
        HttpError(402),
    ],
)
async def test_a_limit_that_will_not_lift_soon_is_not_waited_for(provider, refusal):
    provider.queue(refusal)
    assert ((await failure(provider.model())).code, len(provider.requests)) == ("model_rate_limited", 1)


async def test_a_retry_forgets_the_calls_of_the_failed_try(provider, waits):
    provider.queue([Call("refund", {"amount": 1}), Fault("Overloaded")], Call("refund", {"amount": 2}))
    assert [call.input for call in calls(await ask(provider.model()))] == [{"amount": 2}]


async def test_a_server_that_is_down_is_named(waits):
    with Provider() as gone:
        model = gone.model()
    error = await failure(model)
    assert (error.code, len(waits)) == ("model_unavailable", 2)
    assert gone.url in str(error)


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "Too many tokens.", "code": "context_length_exceeded"}},
        {"error": {"message": "Your input exceeds the context window of this model."}},
        {"object": "error", "message": "This model's maximum context length is 4096 tokens."},
        {"error": {"message": "the request exceeds the available context size, try increasing it"}},
        [{"error": {"message": "The input token count (2000000) exceeds the maximum number allowed"}}],
        {"error": {"message": "Provider returned error", "metadata": {"raw": "prompt is too long"}}},
    ],
)
async def test_each_servers_overflow_is_recognized(provider, body):
    provider.queue(HttpError(400, body=body))
    assert (await failure(provider.model())).code == "agent_context_capacity"


async def test_a_redirect_is_not_followed_with_the_key(provider):
    with Provider() as other:
        provider.queue(HttpError(307, headers={"Location": f"{other.base_url}/chat/completions"}))
        assert "HTTP 307" in str(await failure(provider.model()))
    assert other.requests == []


async def test_a_long_error_is_cut_after_the_key_is_removed(provider):
    provider.queue(HttpError(400, provider.api_key * 1000))
    text = str(await failure(provider.model()))
    assert len(text) <= 2000
    assert provider.api_key[:6] not in text


async def test_secrets_in_headers_and_the_url_are_removed_too(provider):
    provider.queue(HttpError(403, "Refused hunter22 and gateway-token-1"))
    url = provider.base_url.replace("//", "//me:hunter22@")
    error = await failure(
        provider.model(base_url=url, api_key=None, headers={"X-Api-Key": "gateway-token-1"})
    )
    assert str(error).endswith("Refused [redacted] and [redacted]")
    assert provider.headers[0]["authorization"] == "Basic bWU6aHVudGVyMjI="


async def test_a_slow_but_steady_stream_is_no_stall(provider):
    provider.queue(Reply(*["word", Pause(0.1)] * 12))
    assert text_of((await ask(provider.model(stall_timeout=0.8))).content) == "word" * 12


@pytest.mark.parametrize(
    "fault", [HttpError(503), HttpError(429), CUT, HANG], ids=["503", "429", "reset", "stall"]
)
async def test_the_fallback_answers_after_the_retries(provider, waits, fault):
    provider.script = lambda body: fault if body["model"] == "main" else "Here"
    model = AgentDockModel.fallback(provider.model("main", stall_timeout=0.5), provider.model("spare"))
    reply = await ask(model)
    assert (text_of(reply.content), reply.model, model.name) == ("Here", "spare", "main")
    tries = 1 if fault is HANG else 3
    assert [body["model"] for body in provider.requests] == ["main"] * tries + ["spare"]


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (HttpError(401), "model_credentials"),
        (HttpError(400), "model_request_invalid"),
        (HttpError(400, "prompt is too long"), "agent_context_capacity"),
        (["Seen already", CUT], "model_stream_cut"),
    ],
)
async def test_the_fallback_hides_no_mistake_and_repeats_no_text(provider, fault, code):
    provider.queue(fault)
    spare = ScriptedModel(["Here"])
    assert (await failure(AgentDockModel.fallback(provider.model(), spare))).code == code
    assert spare.requests == []


async def test_the_last_models_error_is_raised():
    models = [ScriptedModel([ModelError(text, code="model_unavailable")]) for text in ("first", "last")]
    assert str(await failure(AgentDockModel.fallback(*models))) == "last"


async def test_cancelling_tries_no_other_model(provider):
    provider.queue(HANG)
    spare = ScriptedModel(["Here"])
    call = asyncio.create_task(ask(AgentDockModel.fallback(provider.model(), spare)))
    await provider.hanging()
    call.cancel()
    await provider.disconnected()
    assert (call.cancelled(), spare.requests) == (True, [])


@pytest.mark.parametrize(("windows", "smallest"), [((9000, 4000), 4000), ((9000, None), None)])
def test_a_fallback_has_the_smallest_window(windows, smallest):
    models = [ScriptedModel([], context_window=window) for window in windows]
    assert AgentDockModel.fallback(*models).context_window == smallest


@pytest.mark.parametrize("models", [(), ("gpt-4o",), ([ScriptedModel([])],)])
def test_a_fallback_needs_models(models):
    with pytest.raises(InvalidArgumentError, match="Model objects"):
        AgentDockModel.fallback(*models)


async def test_a_call_that_groq_cannot_read_is_asked_for_again(provider):
    slip = {"error": {"code": "tool_use_failed", "message": "Failed to call a function."}}
    provider.queue(HttpError(400, body=slip), "Done")
    assert (await ask(provider.model())).content[0].text == "Done"


@pytest.mark.parametrize("wire", ["compatible", "anthropic", "azure"])
async def test_a_wait_in_milliseconds_comes_before_one_in_seconds(provider, wire):
    provider.queue(HttpError(429, headers={"retry-after-ms": "1.5", "retry-after": "3600"}), "Done")
    assert (await ask(provider.model(wire=wire))).content[0].text == "Done"

"""Options, the environment, windows and prices."""

import pytest

from agentdock_contracts import InvalidArgumentError
from agentdock_models import AgentDockModel
from support.provider import WIRES, Reply
from support.provider.asking import ask

ANSWER = {"type": "object", "properties": {"total": {"type": "number"}}}


@pytest.fixture
def environment(provider, monkeypatch):
    provider.script = lambda _: "Hi"
    for name, value in provider.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("OLLAMA_API_KEY", raising=False)


@pytest.mark.parametrize("name", ["openai", "openrouter", "ollama"])
async def test_the_environment_gives_the_address_and_the_key(provider, environment, name):
    model = AgentDockModel.create(provider=name, model_id="test")
    assert ((await ask(model)).model, model.provider) == ("test", name)
    key = None if name == "ollama" else f"Bearer {provider.api_key}"
    assert provider.headers[0].get("authorization") == key


async def test_a_compatible_server_never_gets_the_environments_key(provider, environment):
    await ask(
        AgentDockModel.create(provider="openai-compatible", model_id="test", base_url=provider.base_url)
    )
    assert "authorization" not in provider.headers[0]


@pytest.mark.parametrize("form", ["127.0.0.1:{}", ":{}", "http://127.0.0.1:{}/"])
async def test_ollamas_short_addresses_are_understood(provider, environment, monkeypatch, form):
    monkeypatch.setenv("OLLAMA_HOST", form.format(provider.url.rpartition(":")[2]))
    await ask(AgentDockModel.ollama("test"))
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    ("wire", "expected"),
    [
        ("openai", {"temperature": 0, "max_completion_tokens": 50}),
        ("responses", {"temperature": 0, "max_output_tokens": 50, "store": False}),
        ("openrouter", {"temperature": 0, "max_tokens": 50}),
        ("compatible", {"temperature": 0, "max_tokens": 50}),
        ("ollama", {"options": {"temperature": 0, "num_predict": 50}, "truncate": False, "shift": False}),
    ],
)
async def test_options_parameters_and_headers_reach_the_provider(provider, wire, expected):
    provider.queue("Hi")
    extra = {"params": {"mine": {"a": [1]}}, "headers": {"X-Team": "support"}}
    await ask(provider.model(wire=wire, temperature=0, max_tokens=50, **extra))
    assert provider.requests[0] == {**provider.requests[0], **expected, "mine": {"a": [1]}}
    assert provider.headers[0]["x-team"] == "support"


async def test_none_removes_a_default_and_tool_settings_need_tools(provider):
    provider.queue("Hi", "Hi")
    model = provider.model(params={"stream_options": None, "parallel_tool_calls": False})
    await ask(model)
    await ask(model, tools=())
    assert set(provider.requests[0]) == {"model", "stream", "messages", "tools", "parallel_tool_calls"}
    assert set(provider.requests[1]) == {"model", "stream", "messages"}


@pytest.mark.parametrize(
    ("name", "options", "responses"),
    [
        *[
            (name, {}, False)
            for name in ("gpt-4o", "gpt-5.4-mini", "gpt-5.5", "gpt-35-turbo", "gemini-2.5-pro")
        ],
        *[
            (name, {}, True)
            for name in ("gpt-5-pro", "o3-pro", "gpt-5.3-codex", "gpt-5.6-luna", "gpt-6.1-sol")
        ],
        ("gpt-5.4", {"params": {"reasoning": {"effort": "high"}}}, True),
        ("gpt-4o", {"api": "responses"}, True),
        ("gpt-6-luna", {"api": "chat"}, False),
    ],
)
async def test_openai_uses_responses_when_it_must(provider, environment, name, options, responses):
    await ask(AgentDockModel.openai(name, **options))
    assert ("input" in provider.requests[0]) == responses


@pytest.mark.parametrize("wire", WIRES)
async def test_only_openai_is_given_the_output_schema(provider, wire):
    provider.queue("{}", "[]")
    model = provider.model(wire=wire)
    await ask(model, output_schema=ANSWER)
    await ask(model, output_schema={"type": "array", "items": ANSWER})
    assert ["total" in str(body) for body in provider.requests] == [wire in ("openai", "responses"), False]


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        (lambda: AgentDockModel.openai("gpt-4o"), "set OPENAI_API_KEY"),
        (lambda: AgentDockModel.openrouter("a/b"), "set OPENROUTER_API_KEY"),
        (lambda: AgentDockModel.openai("", api_key="sk-secret"), "name must be text"),
        (lambda: AgentDockModel.openai("a", api_key="sk-secret", api="old"), "'chat' or 'responses'"),
        (lambda: AgentDockModel.openai("a", api_key="sk-secret\r\nX: 1"), "printable ASCII"),
        (lambda: AgentDockModel.openai("a", api_key=b"sk-secret"), "must be a str"),
        (lambda: AgentDockModel.ollama("a", top_p=1), "go in params={'top_p'"),
        (lambda: AgentDockModel.ollama("a", context_window=0), "context_window is wrong"),
        (lambda: AgentDockModel.ollama("a", max_retries=-1), "max_retries is wrong"),
        (lambda: AgentDockModel.ollama("a", temperature="hot"), "temperature is wrong"),
        (lambda: AgentDockModel.ollama("a", stall_timeout=0), "stall_timeout must be"),
        (lambda: AgentDockModel.ollama("a", headers={"key": ["sk-secret"]}), "headers is wrong"),
        (lambda: AgentDockModel.ollama("a", params={"stream": False}), "can't set 'stream'"),
        (lambda: AgentDockModel.ollama("a", params={"stop": {"a"}}), "must be JSON"),
        (lambda: AgentDockModel.ollama("a", params={"options": {1: 2}}), "must be JSON"),
        (lambda: AgentDockModel.ollama("a", params={"options": 1}), "must be a dict"),
        (lambda: AgentDockModel.openai_compatible("a", base_url="me:sk-secret@host"), "http or https URL"),
        (lambda: AgentDockModel.create(provider="openai_compatible", model_id="a"), "base_url must be"),
        (lambda: AgentDockModel.create(provider="cohere", model_id="a"), "from_langchain"),
        (lambda: AgentDockModel.create("gpt-5.4"), "Name the provider and the model"),
        (lambda: AgentDockModel.create("openai:a", model_id="b"), "Name the provider and the model"),
        (lambda: AgentDockModel.anthropic("a", api_key=""), "ANTHROPIC_API_KEY"),
        (lambda: AgentDockModel.ollama("a", reasoning_effort="lots"), "reasoning_effort is wrong"),
        (lambda: AgentDockModel.ollama("a", tool_choice="refund"), "'required' or"),
        (lambda: AgentDockModel.ollama("a", tool_choice="required"), "can't make a model call"),
        (lambda: AgentDockModel.ollama("a", prompt_cache=False), "leave out prompt_cache"),
        (lambda: AgentDockModel.from_langchain("gpt-4o"), "not a str"),
    ],
)
def test_a_mistake_says_what_to_do(monkeypatch, build, advice):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENROUTER_API_KEY", raising=False)
    with pytest.raises(InvalidArgumentError, match=advice) as caught:
        build()
    assert "sk-secret" not in str(caught.value)
    assert caught.value.__context__ is None or caught.value.__suppress_context__


@pytest.mark.parametrize(
    ("wire", "name", "options", "window"),
    [
        ("openai", "gpt-4o", {}, 128_000),
        ("openai", "gpt-4o", {"context_window": 9000}, 9000),
        ("openai", "unheard-of", {}, None),
        ("openrouter", "openai/gpt-4o", {}, 128_000),
        ("compatible", "gpt-4o", {}, None),
        ("ollama", "llama3.2", {}, None),
        ("ollama", "llama3.2", {"params": {"options": {"num_ctx": 8192}}}, 8192),
        ("langchain-anthropic", "claude-haiku-4-5", {}, 200_000),
    ],
)
def test_the_window_is_given_or_looked_up(provider, wire, name, options, window):
    assert provider.model(name, wire=wire, **options).context_window == window


async def test_ollama_is_told_to_serve_the_given_window(provider):
    provider.queue("Hi")
    await ask(provider.model(wire="ollama", context_window=8192))
    assert provider.requests[0]["options"] == {"num_ctx": 8192}


CHAT_USAGE = {
    "prompt_tokens": 1000,
    "completion_tokens": 100,
    "prompt_tokens_details": {"cached_tokens": 400},
    "completion_tokens_details": {"reasoning_tokens": 30},
}
RESPONSES_USAGE = {
    "input_tokens": 1000,
    "output_tokens": 100,
    "input_tokens_details": {"cached_tokens": 400},
    "output_tokens_details": {"reasoning_tokens": 30},
}
# gpt-4o costs $2.50 for a million tokens in, $1.25 if they are cached, and $10 for a million out.
GPT_4O_COST = (600 * 2.5 + 400 * 1.25 + 100 * 10) / 1e6
UPSTREAM = {"cost_details": {"upstream_inference_cost": 5}}


@pytest.mark.parametrize(
    ("wire", "reported", "cost"),
    [
        ("openai", CHAT_USAGE, GPT_4O_COST),
        ("langchain-chat", CHAT_USAGE, GPT_4O_COST),
        ("responses", RESPONSES_USAGE, GPT_4O_COST),
        ("langchain-responses", RESPONSES_USAGE, GPT_4O_COST),
        ("openrouter", {**CHAT_USAGE, "cost": 0.25}, 0.25),
        ("openrouter", {**CHAT_USAGE, "cost": 0.25, **UPSTREAM, "is_byok": False}, 0.25),
        ("openrouter", {**CHAT_USAGE, "cost": 0.25, **UPSTREAM, "is_byok": True}, 5.25),
        ("compatible", CHAT_USAGE, None),
    ],
)
async def test_usage_has_cached_and_reasoning_tokens_and_cost(provider, wire, reported, cost):
    provider.queue(Reply("Hi", usage=reported))
    usage = (await ask(provider.model("gpt-4o", wire=wire))).usage
    assert (usage.total_tokens, usage.cached_input_tokens, usage.reasoning_tokens) == (1100, 400, 30)
    assert usage.cost == pytest.approx(cost)


@pytest.mark.parametrize("wire", ["openai", "langchain-chat"])
async def test_reasoning_that_only_the_total_includes_is_counted_as_output(provider, wire):
    provider.queue(Reply("Hi", usage={"prompt_tokens": 1000, "completion_tokens": 10, "total_tokens": 1300}))
    usage = (await ask(provider.model("gpt-4o", wire=wire))).usage
    assert (usage.output_tokens, usage.total_tokens) == (300, 1300)
    assert usage.cost == pytest.approx((1000 * 2.5 + 300 * 10) / 1e6)


@pytest.mark.parametrize("wire", ["openai", "langchain-chat"])
async def test_audio_in_a_prompt_has_its_own_price(provider, wire):
    counts = {"prompt_tokens": 1000, "completion_tokens": 0, "prompt_tokens_details": {"audio_tokens": 900}}
    provider.queue(Reply("Hi", usage=counts))
    usage = (await ask(provider.model("gpt-audio", wire=wire))).usage
    assert usage.cost == pytest.approx((100 * 2.5 + 900 * 32) / 1e6)


async def test_figures_that_make_no_sense_do_not_fail_the_reply(provider):
    provider.queue(
        Reply("Hi", usage={**CHAT_USAGE, "prompt_tokens": 5}), Reply("Hi", usage={"prompt_tokens": "?"})
    )
    model = provider.model("gpt-4o", wire="openai")
    assert (await ask(model)).usage.cost is None
    assert (await ask(model)).usage.unreported_requests == 1

"""A wrapped client stands in for Anthropic's, to programs and to type checkers."""

import json
import subprocess
import sys
from pathlib import Path

import anthropic
import httpx2
import pytest

from agentdock_sdk import AgentDockHub, ApprovalTimeoutError, WrappedAnthropic
from support.provider import Call


def test_the_request_and_the_callers_client_are_unchanged(wrap, provider, say, ask, timeline):
    plain = anthropic.Anthropic(
        api_key=provider.api_key, base_url=provider.url, default_headers={"x-team": "a"}
    )
    client = wrap(plain=plain)
    with client.with_session() as session:
        assert client.messages.create(**ask) == plain.messages.create(**ask)

    assert (type(plain), plain.middleware, len(timeline(session))) == (anthropic.Anthropic, (), 2)
    assert provider.requests[0] == provider.requests[1]
    ours, theirs = ({k.lower(): v for k, v in headers.items()} for headers in provider.headers)
    assert {name for name in ours | theirs if ours.get(name) != theirs.get(name)} <= {
        "x-stainless-raw-response"
    }


def test_a_subclass_and_its_middleware_are_kept(wrap, provider, say, ask):
    class Ours(anthropic.Anthropic):
        pass

    def count(request, call_next):
        paths.append(request.path)
        return call_next(request)

    paths = []
    client = wrap(plain=Ours(api_key="none", base_url=provider.url, middleware=[count])).with_options(
        timeout=9
    )
    client.messages.create(**ask)
    assert isinstance(client, Ours)
    assert isinstance(client, WrappedAnthropic)
    assert (paths, client.timeout, len(client.middleware)) == (["/v1/messages"], 9, 2)


def test_copies_keep_a_provider_of_credentials(wrap, provider, say, ask):
    def credentials(**_):
        return anthropic.AccessToken(token="a-token", expires_at=None)

    wrap(plain=anthropic.Anthropic(credentials=credentials, base_url=provider.url)).copy().messages.create(
        **ask
    )
    assert provider.headers[0]["authorization"] == "Bearer a-token"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"api_key": None}, "set AGENTDOCK_API_KEY"),
        ({"api_key": "sk-ant-api03-abc"}, "isn't a key of the hub"),
        ({"api_key": "a\nb"}, "isn't a key of the hub"),
        *(
            ({"base_url": url}, "base_url must be")
            for url in ("localhost:1", "http://", "http://a:b@c", "http://a:b")
        ),
        *(
            ({"approval_timeout": seconds}, "approval_timeout")
            for seconds in (0, None, float("nan"), float("inf"))
        ),
        ({"on_no_decision": "deny"}, "on_no_decision"),
        ({"write_tools": "Bash"}, "list of names"),
    ],
)
def test_a_bad_option_is_named(options, message, monkeypatch, nowhere):
    monkeypatch.delenv("AGENTDOCK_API_KEY", raising=False)
    with pytest.raises((ValueError, TypeError), match=message):
        AgentDockHub(**{"api_key": "key", "base_url": nowhere} | options)


CLOUD_KEY = "a-secret-of-the-cloud"


@pytest.fixture
def cloud(provider):
    """Makes a client whose requests the provider answers, whichever path its cloud gives them."""

    def relay(request):
        assert request.headers["authorization"] == f"Bearer {CLOUD_KEY}"
        body = {"model": "claude-sonnet-4-6"} | json.loads(request.content)
        answer = httpx2.post(f"{provider.url}/v1/messages", json=body, verify=False, trust_env=False)
        kind = {"content-type": answer.headers["content-type"]}
        return httpx2.Response(200, headers=kind, stream=httpx2.ByteStream(answer.content))

    def cloud(name):
        http = (httpx2.AsyncClient if "Async" in name else httpx2.Client)(
            transport=httpx2.MockTransport(relay)
        )
        options = {"api_key": CLOUD_KEY, "aws_region": "us-east-1"}
        if "Vertex" in name:
            options = {"access_token": CLOUD_KEY, "region": "global", "project_id": "shop"}
        return getattr(anthropic, name)(base_url=provider.url, http_client=http, **options)

    return cloud


@pytest.mark.parametrize("prefix", ["", "Async"])
@pytest.mark.parametrize(
    ("name", "stream"), [("Bedrock", False), ("BedrockMantle", True), ("Vertex", False), ("Vertex", True)]
)
async def test_a_clouds_client_is_reported_and_gated(prefix, name, stream, cloud, wrap, say, ask, timeline):
    async def call():
        if not prefix:
            return list(client.messages.create(**ask, stream=stream))
        answer = await client.messages.create(**ask, stream=stream)
        return [event async for event in answer] if stream else list(answer)

    plain = cloud(f"{prefix}Anthropic{name}")
    wrapped = wrap(plain=plain, require_approval=True, approval_timeout=0.01)
    client = wrapped.with_options(middleware=[])
    assert isinstance(client, type(plain))
    session = client.with_session()
    say(f"It is {CLOUD_KEY}.")
    assert CLOUD_KEY in repr(await call())
    say(Call("Bash", {}))
    with pytest.raises(ApprovalTimeoutError):
        await call()
    assert timeline(session)[:2] == [("prompt", "Fix it."), ("text", "It is [redacted].")]


def test_a_wrong_client_or_status_is_refused(wrap):
    with pytest.raises(TypeError, match="wrapped already"):
        wrap(plain=wrap())
    with pytest.raises(TypeError, match="Expected an Anthropic or AsyncAnthropic client"):
        wrap(plain=anthropic.Anthropic)
    with pytest.raises(ValueError, match="status must be"):
        wrap().end_session(status="ok")


def test_type_checkers_see_anthropics_types():
    root = Path(__file__).parents[3]
    usage = Path(__file__).with_name("typed_usage.py")
    checked = subprocess.run([sys.executable, "-m", "mypy", usage], cwd=root, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout

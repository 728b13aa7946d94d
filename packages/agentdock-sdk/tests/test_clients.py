"""A wrapped client stands in for Anthropic's, to programs and to type checkers."""

import subprocess
import sys
from pathlib import Path

import anthropic
import pytest

from agentdock_sdk import AgentDockHub, WrappedAnthropic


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
        *(({"approval_timeout": seconds}, "approval_timeout") for seconds in (0, float("nan"), float("inf"))),
        ({"on_no_decision": "deny"}, "on_no_decision"),
        ({"write_tools": "Bash"}, "list of names"),
    ],
)
def test_a_bad_option_is_named(options, message, monkeypatch, nowhere):
    monkeypatch.delenv("AGENTDOCK_API_KEY", raising=False)
    with pytest.raises((ValueError, TypeError), match=message):
        AgentDockHub(**{"api_key": "key", "base_url": nowhere} | options)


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

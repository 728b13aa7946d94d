"""Connections, proxies and certificates."""

import asyncio
import os
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from agentdock_contracts import text_of
from agentdock_models import AgentDockModel, ModelError
from support.provider import HANG, WIRES, Provider
from support.provider.asking import ask, failure

DIRECT = [wire for wire in WIRES if not wire.startswith("langchain")]


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"):
            monkeypatch.delenv(name)


@pytest.mark.parametrize("wire", DIRECT)
async def test_calls_reuse_one_connection(provider, wire):
    provider.script = lambda _: "Hi"
    model = provider.model(wire=wire)
    for _ in range(5):
        await ask(model)
    assert len(provider.connections) == 1


async def test_calls_do_not_queue_for_a_connection(provider):
    provider.script = lambda _: [HANG, "Hi"]
    model = provider.model()
    replies = asyncio.gather(*[ask(model) for _ in range(150)])
    await provider.hanging(150)
    provider.release()
    assert {text_of(reply.content) for reply in await replies} == {"Hi"}


async def test_closing_spares_a_call_in_flight_and_a_later_call_reconnects(provider):
    provider.queue(["One ", HANG, "two"], "Three")
    model = provider.model()
    call = asyncio.create_task(ask(model))
    await provider.hanging()
    await model.close()
    provider.release()
    assert text_of((await call).content) == "One two"
    await model.close()
    assert text_of((await ask(model)).content) == "Three"
    assert len(provider.connections) == 2


def test_threads_with_their_own_loops_share_a_model(provider):
    provider.script = lambda _: "Hi"
    model = provider.model()
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda _: asyncio.run(ask(model)), range(16)))
    assert [text_of(reply.content) for reply in replies] == ["Hi"] * 16


def test_a_program_that_never_closes_its_model_ends_quietly_and_imports_little(provider):
    provider.script = lambda _: "Hi"
    program = f"""
import asyncio, gc, sys
from agentdock_contracts import Message, TextPart
from agentdock_models import AgentDockModel, Conversation, ModelRequest

model = AgentDockModel.openai_compatible("test", base_url={provider.base_url!r})
request = ModelRequest(conversation=Conversation([Message(role="user", content=[TextPart(text="Hello")])]))
for _ in range(2):
    asyncio.run(model.generate(request, print))

async def drop():
    await AgentDockModel.ollama("test", base_url={provider.url!r}).generate(request, print)
    gc.collect()
    await asyncio.sleep(0.01)

asyncio.run(drop())
print([name for name in ("langchain_core", "openai", "ollama", "genai_prices") if name in sys.modules])
"""
    done = subprocess.run(
        [sys.executable, "-X", "dev", "-c", program], capture_output=True, text=True, timeout=60
    )
    assert (done.stdout, done.stderr) == ("text Hi\n" * 3 + "[]\n", "")


async def test_the_environments_proxy_is_used_unless_the_host_is_exempt(provider, monkeypatch):
    provider.script = lambda _: "Hi"
    with Provider(lambda _: "From the proxy") as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//me:hunter22@"))
        assert text_of((await ask(provider.model())).content) == "From the proxy"
        assert proxy.headers[0]["proxy-authorization"] == "Basic bWU6aHVudGVyMjI="
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert text_of((await ask(provider.model())).content) == "Hi"


@pytest.fixture
def private(tmp_path):
    """A provider behind a certificate that nobody trusts, and that certificate's file."""
    certificate, key = tmp_path / "ca.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    extensions = [
        "-addext",
        "subjectAltName=IP:127.0.0.1",
        "-addext",
        "keyUsage=digitalSignature,keyCertSign",
    ]
    subprocess.run([*request.split(), *extensions, "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Provider(lambda _: "Hi", tls=tls) as provider:
        yield provider, str(certificate)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
async def test_a_private_ca_is_trusted_once_the_environment_names_it(private, monkeypatch, variable):
    provider, certificate = private
    assert "set SSL_CERT_FILE" in str(await failure(provider.model()))
    monkeypatch.setenv(variable, certificate)
    assert text_of((await ask(provider.model())).content) == "Hi"


async def test_a_proxys_refusal_does_not_show_its_password(private, monkeypatch):
    async def refuse(request):
        return web.Response(status=407)

    async with RawTestServer(refuse) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter%4022@127.0.0.1:{proxy.port}")
        text = str(await failure(private[0].model(max_retries=0)))
    assert "407" in text
    assert "hunter" not in text


async def answer_of(response):
    async def respond(request):
        return response

    async with RawTestServer(respond) as server:
        return await ask(AgentDockModel.openai_compatible("test", base_url=str(server.make_url("/v1"))))


async def test_a_server_that_does_not_stream_is_understood():
    choice = {"message": {"role": "assistant", "content": "Whole"}, "finish_reason": "stop"}
    assert text_of((await answer_of(web.json_response({"choices": [choice]}))).content) == "Whole"


async def test_a_web_page_points_at_the_base_url():
    with pytest.raises(ModelError, match="Check the path of base_url"):
        await answer_of(web.Response(text="<html>", content_type="text/html"))

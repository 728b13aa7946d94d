"""Webhooks, sent to a receiver on loopback. Other addresses appear only in URLs that are never used."""

import json
from base64 import b64encode
from contextlib import asynccontextmanager

import pytest
from langgraph_sdk import get_client
from langgraph_sdk.errors import UnprocessableEntityError
from standardwebhooks import Webhook, WebhookVerificationError

from agentdock_langgraph import langgraph_resolver
from agentdock_server import Webhooks, create_app
from support import graphs
from support.serving import serving, until

GRAPHS = {"steps": graphs.steps(), "failing": graphs.failing()}
SECRET = "whsec_" + b64encode(b"0123456789abcdef01234567").decode()
EMPTY = {"log": []}


def local(**options):
    return Webhooks(**{"allow_loopback": True, "require_https": False, "retry_delays": [0.01] * 3, **options})


@asynccontextmanager
async def server(database, webhooks):
    app = create_app(graphs=langgraph_resolver(GRAPHS), checkpoint=database.open(), webhooks=webhooks)
    async with serving(app) as url, get_client(url=url, api_key=None) as client:
        yield client


async def is_settled(client):
    return not await client.server.checkpoint.store.query("server_webhooks", "scheduled", limit=1)


async def test_a_runs_end_is_sent_once_signed_and_after_it_can_be_read(database, receiver, serve):
    policy = local(secret=SECRET, headers={"X-Team": "blue"}, allowed_domains=["127.0.0.1"])
    client, _ = [await serve(GRAPHS, checkpoint=database.open(), webhooks=policy) for _ in range(2)]
    thread, statuses = (await client.threads.create())["thread_id"], []

    async def ask_about_the_run(sent):
        statuses.append((await client.runs.get(thread, sent["run_id"]))["status"])

    receiver.on_request = ask_about_the_run
    run = await client.runs.create(thread, "steps", input=EMPTY, webhook=receiver.url)
    await until(lambda: statuses)
    await until(lambda: is_settled(client))
    ((headers, body),) = receiver.requests
    sent = Webhook(SECRET).verify(body, headers)
    assert (sent["run_id"], sent["status"], sent["values"]) == (
        run["run_id"],
        "success",
        {"log": ["one", "two"]},
    )
    assert sent["run_started_at"] <= sent["run_ended_at"] <= sent["webhook_sent_at"]
    assert (statuses, headers["x-team"]) == (["success"], "blue")
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(body.replace(b"two", b"six"), headers)


async def test_a_failed_stateless_run_and_a_crons_run_are_reported_too(receiver, serve):
    client = await serve(GRAPHS, webhooks=local())
    await client.crons.create("failing", schedule="* * * * * *", input=EMPTY, webhook=receiver.url)
    sent = json.loads((await until(lambda: receiver.requests))[0][1])
    assert (sent["status"], sent["error"]) == ("error", {"error": "ValueError", "message": "It broke."})


async def test_a_refused_webhook_is_sent_again_under_the_same_id(receiver, serve):
    client, receiver.statuses = await serve(GRAPHS, webhooks=local()), [500, 429]
    run = await client.runs.create(None, "steps", input=EMPTY, webhook=receiver.url)
    await until(lambda: receiver.requests)
    await until(lambda: is_settled(client))
    assert [headers["webhook-id"] for headers, _ in receiver.requests] == [run["run_id"]] * 3


async def test_a_redirect_is_not_followed_and_the_retries_end(receiver, serve, caplog):
    client, receiver.statuses = await serve(GRAPHS, webhooks=local(retry_delays=[0.01])), [307] * 9
    await client.runs.create(None, "steps", input=EMPTY, webhook=f"{receiver.url}?token=SECRET")
    await until(lambda: "given up" in caplog.text)
    await until(lambda: is_settled(client))
    assert receiver.paths == ["/hook", "/hook"]
    assert "SECRET" not in "".join(each.message for each in caplog.records if "agentdock" in each.name)


async def test_a_receiver_that_hangs_is_timed_out(receiver, serve, caplog):
    client = await serve(GRAPHS, webhooks=local(timeout=0.2, retry_delays=[]))
    receiver.on_request = lambda _: until(lambda: "given up" in caplog.text)
    await client.runs.wait(None, "steps", input=EMPTY, webhook=receiver.url)
    await until(lambda: "given up. The request raised TimeoutError" in caplog.text)


async def test_an_undelivered_webhook_survives_a_restart(database, receiver, caplog):
    receiver.statuses = [503] * 1000
    async with server(database, local(retry_delays=[1] * 1000)) as client:
        await client.runs.create(None, "steps", input=EMPTY, webhook=receiver.url)
        await until(lambda: "tried again" in caplog.text)
    receiver.statuses, before = [], len(receiver.requests)
    async with server(database, local()):
        await until(lambda: len(receiver.requests) > before)


async def test_a_name_is_judged_by_the_address_that_it_resolves_to(receiver, serve, monkeypatch, caplog):
    async def to_loopback(_, host, port, family):
        return [{"hostname": host, "host": "127.0.0.1", "port": port, "family": 2, "proto": 0, "flags": 0}]

    monkeypatch.setattr("aiohttp.resolver.DefaultResolver.resolve", to_loopback)
    url = receiver.url.replace("127.0.0.1", "hooks.test")
    strict = await serve(GRAPHS, webhooks=local(allow_loopback=False, allow_private=True, retry_delays=[]))
    await strict.runs.create(None, "steps", input=EMPTY, webhook=url)
    await until(lambda: "127.0.0.1 isn't a public address" in caplog.text)
    assert receiver.requests == []
    await (await serve(GRAPHS, webhooks=local())).runs.create(None, "steps", input=EMPTY, webhook=url)
    await until(lambda: receiver.requests)


async def test_values_too_large_to_store_are_left_out_and_named(receiver, serve):
    large = graphs.chain(node=lambda state: {"log": ["x" * 5_000_000]}).compile()
    client = await serve({"large": large}, webhooks=local())
    await client.runs.create(None, "large", input=EMPTY, webhook=receiver.url)
    sent = json.loads((await until(lambda: receiver.requests))[0][1])
    assert (sent["status"], sent["values"], sent["omitted"]) == ("success", None, ["values"])


@pytest.mark.parametrize("webhooks", [Webhooks(require_https=False), None])
async def test_a_refused_url_creates_no_run(receiver, serve, webhooks):
    client = await serve(GRAPHS, webhooks=webhooks)
    thread = (await client.threads.create())["thread_id"]
    for host in ("127.0.0.1", "localhost", "LOCALHOST.", "127.1", "2130706433", "[::ffff:127.0.0.1]"):
        with pytest.raises(UnprocessableEntityError, match="webhook"):
            await client.runs.create(thread, "steps", webhook=receiver.url.replace("127.0.0.1", host))
    assert (await client.runs.list(thread), receiver.requests) == ([], [])


@pytest.mark.parametrize(
    ("url", "options", "reason"),
    [
        ("https://hooks.example/x", {}, None),
        ("http://hooks.example/x", {}, "https"),
        ("/own-route", {}, "whole"),
        ("https://hooks.example/\r\nX: y", {}, "whole"),
        ("https://hooks.example:99999", {}, "isn't a URL"),
        ("https://hooks.example/" + "x" * 5000, {}, "longer"),
        ("https://10.0.0.1", {}, "public"),
        ("https://10.0.0.1", {"allow_loopback": True}, "public"),
        ("https://10.0.0.1", {"allow_private": True}, None),
        ("https://100.64.0.1", {}, "public"),
        ("https://0.0.0.0", {"allow_private": True}, "public"),
        ("https://224.0.0.1", {}, "public"),
        ("https://169.254.1.1", {"allow_private": True}, "public"),
        ("https://[fd00::1]", {}, "public"),
        ("https://[64:ff9b::10.0.0.1]", {}, "public"),
        ("https://[2002:a00:1::]", {}, "public"),
        ("https://a.corp.example", {"allowed_domains": ["*.corp.example"]}, None),
        ("https://corp.example", {"allowed_domains": ["*.corp.example"]}, "domains"),
        ("https://corp.example@other.example", {"allowed_domains": ["corp.example"]}, "domains"),
        ("https://hooks.example", {"allowed_ports": [443]}, None),
        ("https://hooks.example:444", {"allowed_ports": [443]}, "ports"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_url_is_judged_by_its_text(url, options, reason):
    objection = Webhooks(**options).objection(url)
    assert objection is None if reason is None else reason in objection


@pytest.mark.parametrize("options", [{"secret": ""}, {"secret": "hunter2"}, {"headers": {"X": "a\r\nb"}}])
def test_a_weak_secret_or_a_broken_header_is_refused_at_the_start(options):
    with pytest.raises(ValueError, match="webhook"):
        Webhooks(**options)


def test_headers_need_a_list_of_the_domains_that_may_have_them():
    headers = {"Authorization": "Bearer token"}
    with pytest.raises(ValueError, match="allowed_domains"):
        Webhooks(headers=headers)
    assert Webhooks(headers=headers, allowed_domains=["*"]).objection("https://any.example") is None

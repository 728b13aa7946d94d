"""A hub that is down, slow or restarting."""

import json
from urllib.parse import urlsplit

import pytest

from agentdock_sdk import ApprovalTimeoutError, HubUnavailableError, approvals, outbox
from support.hub import HubServer, wait_for
from support.provider import Call


def test_a_restart_loses_no_change_and_no_event_and_warns_once(
    wrap, say, ask, background, pending, timeline, caplog
):
    with HubServer() as server:
        reviewer = server.reviewer()
        client = wrap(base_url=server.url, api_key=server.key(), require_approval=True)
        session = client.with_session()
        say(Call("Bash", {"command": "ls"}))
        call = background(lambda: client.messages.create(**ask))
        (change,) = pending(session, reviewer=reviewer)

        server.kill()
        say("Meanwhile.")
        for _ in range(3):
            assert client.messages.create(**ask).content[0].text == "Meanwhile."
        wait_for(lambda: caplog.records)
        server.start()
        reviewer.decide(change, approved=True)

        assert call.result(30).content[0].name == "Bash"
        client.hub.close()
        assert timeline(session, reviewer).count(("text", "Meanwhile.")) == 3
    (warning,) = caplog.messages
    assert warning.startswith("[AgentDock] Calls go on, but their events are kept for later")


def test_a_batch_whose_reply_is_lost_counts_once(tap, wrap, say, ask, reviewer):
    losses = iter([True])
    tap.lose = lambda path: path.endswith("/events") and next(losses, False)
    client = wrap(base_url=tap.url)
    with client.with_session() as session:
        client.messages.create(**ask)
    client.hub.close()
    sequences = [event["sequence"] for event in tap.events]
    assert len(sequences) > len(set(sequences))
    assert reviewer.session(session.id)["usage"]["inputTokens"] == 10


@pytest.mark.parametrize(("limit", "room"), [("MAX_EVENTS", 30), ("MAX_BYTES", 6000)])
def test_a_stuck_hub_delays_no_call_and_a_full_queue_keeps_costs(
    limit, room, tap, wrap, say, ask, reviewer, timeline, monkeypatch, caplog
):
    monkeypatch.setattr(outbox, limit, room)
    monkeypatch.setattr(outbox, "FLUSH", 0.05)
    tap.open.clear()
    client = wrap(base_url=tap.url)
    with client.with_session() as session:
        for _ in range(12):
            client.messages.create(**ask)
    assert tap.events == []

    tap.open.set()
    wait_for(lambda: reviewer.session(session.id)["status"] == "done")
    assert reviewer.session(session.id)["usage"]["calls"] == 12
    assert 0 < len(timeline(session)) < 24
    assert caplog.text.count("The queue for the hub is full") == 1


def test_a_backlog_goes_in_batches_that_the_hub_takes(tap, wrap, say, ask, timeline):
    tap.open.clear()
    client = wrap(base_url=tap.url)
    with client.with_session() as session:
        say(*["x" * 60_000] * 150, *["Short."] * 1100)
        client.messages.create(**ask)
        tap.open.set()
    wait_for(lambda: len(timeline(session)) == 1251)


def test_a_wrong_key_warns_once_and_fails_no_call(wrap, say, ask, caplog):
    client = wrap(api_key="wrong")
    for _ in range(2):
        with client.with_session():
            assert client.messages.create(**ask).content[0].text == "Done."
    client.hub.close()
    (warning,) = caplog.messages
    assert "were dropped" in warning
    assert "Check AGENTDOCK_API_KEY" in warning


def test_events_that_are_given_up_on_are_counted_in_a_warning(wrap, say, ask, nowhere, caplog):
    client = wrap(base_url=nowhere)
    with client.with_session():
        client.messages.create(**ask)
    client.hub.close()
    assert caplog.messages[-1] == "[AgentDock] 5 events never reached the hub."


@pytest.mark.parametrize(
    "garbage",
    ["<html>", "[" * 9000, '{"status": "ok", "stopped": 1}', '{"status": "approved", "stopped": [[]]}'],
    ids=["page", "deep", "health", "shapes"],
)
def test_garbage_neither_approves_nor_stops_and_is_recovered_from(garbage, tap, wrap, say, ask, reviewer):
    tap.answer = lambda *_: garbage
    client = wrap(base_url=tap.url, require_approval=True)
    session = client.with_session()
    say(Call("Bash", {}))
    with pytest.raises(HubUnavailableError, match="Check AGENTDOCK_BASE_URL"):
        client.messages.create(**ask)
    wait_for(lambda: any(path.endswith("/stops") for path, *_ in tap.requests))

    tap.answer = lambda *_: None
    say("Done.")
    client.messages.create(**ask)
    wait_for(lambda: reviewer.session(session.id)["usage"].get("calls"))
    reviewer.stop(reviewer.session(session.id))
    wait_for(lambda: session._record.stopped)


def test_a_hub_that_does_not_hold_polls_is_not_flooded(tap, wrap, say, ask):
    def at_once(method, path, body):
        if path.endswith("/stops"):
            return '{"stopped": []}'
        return json.dumps({"id": urlsplit(path).path[-32:], "status": "pending"}) if method == "GET" else None

    tap.answer = at_once
    say(Call("Bash", {}))
    with pytest.raises(ApprovalTimeoutError):
        wrap(base_url=tap.url, require_approval=True, approval_timeout=0.5).messages.create(**ask)
    assert len(tap.requests) < 30


def test_a_change_whose_receipt_is_lost_is_withdrawn(tap, wrap, say, ask, reviewer, monkeypatch):
    monkeypatch.setattr(approvals, "FIRST_CONTACT", 0)
    tap.lose = lambda path: path.endswith("/pending-change")
    say(Call("Bash", {}))
    client = wrap(base_url=tap.url, require_approval=True)
    session = client.with_session()
    with pytest.raises(HubUnavailableError):
        client.messages.create(**ask)
    assert session.id not in str(reviewer.pending(0))

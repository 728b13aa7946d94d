"""A hub that is down, slow or restarting."""

import pytest

from agentdock_sdk import outbox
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
    tap.lose = 1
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

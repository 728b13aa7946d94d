"""The hub's history says what each person did, and apart from that whether the caller got the write."""

import asyncio
from uuid import uuid4

import pytest
from anthropic import AsyncAnthropic

from agentdock_sdk import ApprovalTimeoutError, ChangeRejectedError, approvals
from support.provider import Call


@pytest.fixture
def project():
    return uuid4().hex


@pytest.fixture
def gated(wrap, server, project):
    return lambda *kind, **options: wrap(*kind, api_key=server.key(project), require_approval=True, **options)


@pytest.fixture
def history(reviewer, project):
    """By command: the decision, whether the call was released, and why."""

    def history(client):
        client.hub.close()
        return {
            each["summary"]: (each["status"], each["release"]["released"], each["release"]["cause"])
            for each in reviewer.get("changes", state="decided", project=project)["items"]
        }

    return history


def commands(*names):
    return [Call("Bash", {"command": name}) for name in names]


@pytest.mark.parametrize(
    ("decisions", "expected"),
    [
        ({"a": True, "b": True, "c": True}, dict.fromkeys("abc", ("approved", True, "approved"))),
        (
            {"a": True, "b": False},
            {
                "a": ("approved", False, "other_call"),
                "b": ("rejected", False, "rejected"),
                "c": ("expired", False, "other_call"),
            },
        ),
    ],
)
def test_an_answers_writes_are_released_or_withheld_together(
    decisions, expected, gated, say, ask, background, pending, reviewer, history
):
    say(*commands("a", "b", "c"))
    session = (client := gated()).with_session()
    call = background(lambda: client.messages.create(**ask))
    changes = {change["summary"]: change for change in pending(session, 3)}
    for name, approved in decisions.items():
        reviewer.decide(changes[name], approved=approved)
    assert isinstance(call.exception(30), ChangeRejectedError) != all(decisions.values())
    assert history(client) == expected
    entries = [each for each in reviewer.timeline(reviewer.session(session.id)) if each["kind"] == "approval"]
    assert [each["outcome"]["release"]["released"] for each in entries] == [all(decisions.values())] * 3


def test_a_write_with_no_decision_is_withheld_or_released_as_the_client_is_set(gated, say, ask, history):
    say(*commands("a"))
    with pytest.raises(ApprovalTimeoutError):
        (strict := gated(approval_timeout=0.05)).messages.create(**ask)
    strict.hub.close()
    say(*commands("b"))
    (lenient := gated(approval_timeout=0.05, on_no_decision="allow")).messages.create(**ask)
    assert history(lenient) == {"a": ("expired", False, "expired"), "b": ("expired", True, "allowed")}


def test_a_write_released_while_the_hub_was_away_reaches_the_history(
    gated, say, ask, history, tap, monkeypatch
):
    monkeypatch.setattr(approvals, "FIRST_CONTACT", 0)
    tap.answer = lambda *_: "Down for maintenance"
    say(*commands("a"))
    (client := gated(base_url=tap.url, on_no_decision="allow")).messages.create(**ask)
    tap.answer = lambda *_: None
    assert history(client) == {"a": ("expired", True, "allowed")}


async def test_an_approved_write_whose_caller_left_is_withheld(gated, say, ask, pending, reviewer, history):
    say(*commands("a", "b"))
    session = await (client := gated(AsyncAnthropic)).with_session()
    task = asyncio.create_task(client.messages.create(**ask))
    reviewer.decide((await asyncio.to_thread(pending, session, 2))[0], approved=True)
    task.cancel()
    await asyncio.to_thread(pending, session, 0)
    assert history(client) == {"a": ("approved", False, "abandoned"), "b": ("expired", False, "abandoned")}

"""An MCP server's questions go to the user, and what the server did before asking isn't done again."""

import asyncio

import pytest

from agentdock import InvalidResumeError
from support.agents import approve, call, codes, until
from support.mcp import Remote

BOOK = call("book", {"questions": ["How many?"]})


def on(*kinds):
    return pytest.mark.parametrize("remote", kinds, indirect=True)


@pytest.fixture
async def remote(request, tmp_path):
    async with Remote(request.param, tmp_path) as remote:
        yield remote


@pytest.fixture
async def server(remote):
    async with remote.connect() as server:
        yield server


async def answer(agent, waiting, seats=None, approved=True):
    decisions = approve(waiting, approved, output=seats and {"seats": seats})
    return await agent.resume(waiting.run_id, decisions, session_id=waiting.session_id)


def answers(result):
    return [each.output["answers"] for each in result.tool_results]


def effects(remote):
    return len(remote.noted("deposit")), len(remote.noted("booked"))


@on("stdio", "http", "legacy-stdio", "legacy-http")
async def test_each_question_pauses_the_run_and_the_call_begins_once(dock, server, remote):
    booking = call("book", {"questions": ["How many?", "How many?", "And back?"]})
    agent = dock([booking, "Done."], *await server.tools(requires_approval=True))
    result = await answer(agent, await agent.run("Book.", session_id="s"))
    (request,) = result.approval_requests
    assert (request.kind, request.prompt) == ("question", "How many?")
    with pytest.raises(InvalidResumeError, match="seats"):
        await answer(agent, result, "many")

    result = await answer(agent, await answer(agent, result, 2), 3)
    result = await answer(agent, result, approved=False)

    assert (answers(result), effects(remote)) == ([[2, 3, "decline"]], (1, 1))


@pytest.mark.parametrize(
    ("remote", "forgetful", "idempotent", "outcome", "expected_effects"),
    [
        ("stdio", False, False, [[2, 3]], (1, 1)),
        ("stdio", True, False, ["tool_outcome_unknown"], (1, 0)),
        ("stdio", True, True, [[2, 3]], (2, 1)),
        ("legacy-http", False, False, ["tool_outcome_unknown"], (1, 0)),
        ("legacy-http", False, True, [[2, 3]], (2, 1)),
    ],
    indirect=["remote"],
)
async def test_an_answer_given_elsewhere_repeats_only_an_idempotent_call(
    dock, remote, sqlite, forgetful, idempotent, outcome, expected_effects
):
    booking = call("book", {"questions": ["How many?", "And back?"], "forgetful": forgetful})
    async with remote.connect() as first:
        agent = dock([booking], *await first.tools(idempotent=idempotent), checkpoint=sqlite.open())
        waiting = await answer(agent, await agent.run("Book.", session_id="s"), 2)

    async with remote.connect() as second:
        agent = dock(["Done."], *await second.tools(idempotent=idempotent), checkpoint=sqlite.open())
        result = await answer(agent, waiting, 3)

    assert (answers(result) or codes(result), effects(remote)) == (outcome, expected_effects)


@on("legacy-stdio")
async def test_a_call_whose_question_waits_too_long_is_cancelled(dock, server, remote, monkeypatch):
    monkeypatch.setattr("agentdock.mcp.requests.HOLD_SECONDS", 0)
    agent = dock([BOOK, "Done."], *await server.tools())
    waiting = await agent.run("Book.", session_id="s")
    await until(lambda: remote.noted("cancelled"))

    result = await answer(agent, waiting, 2)

    assert (codes(result), effects(remote)) == (["tool_outcome_unknown"], (1, 0))


@on("stdio")
async def test_a_page_to_open_is_a_question_and_one_that_expires_is_cancelled(dock, server):
    paying = call("book", {"questions": ["Pay here."], "url": "https://pay.example/1"})
    agent = dock([paying, "Done.", BOOK, "Done."], *await server.tools())
    waiting = await agent.run("Book.", session_id="s")
    assert waiting.approval_requests[0].prompt == "Pay here.\nhttps://pay.example/1"
    assert answers(await answer(agent, waiting)) == [["accept"]]

    waiting = await agent.run("Book.", session_id="s", approval_timeout=1e-6)

    assert answers(await answer(agent, waiting, 2)) == [["cancel"]]


async def ask_two_users_at_once(dock, server):
    tools, runs = await server.tools(), []
    for user in ("ann", "bob"):
        agent = dock([call("book", {"questions": [f"For {user}?"], "after": 2}), "Done."], *tools)
        runs.append(agent.run("Book.", session_id=user, principal=user))
    results = await asyncio.gather(*runs)
    return [[request.prompt for request in result.approval_requests] for result in results]


@on("stdio", "legacy-http")
async def test_users_who_share_a_connection_get_their_own_questions(dock, server):
    assert await ask_two_users_at_once(dock, server) == [["For ann?"], ["For bob?"]]


@on("legacy-stdio")
async def test_a_question_that_could_be_another_users_is_refused(dock, server):
    assert await ask_two_users_at_once(dock, server) in ([["For ann?"], []], [[], ["For bob?"]])


@on("legacy-stdio")
async def test_a_question_waits_for_the_calls_beside_it_to_end(dock, server):
    agent = dock([[call("progress"), BOOK], "Done."], *await server.tools())

    waiting = await agent.run("Book.", session_id="s")

    assert [request.tool_call.name for request in waiting.approval_requests] == ["book"]

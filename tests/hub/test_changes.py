"""Wrapped clients' changes, decisions on them, and Stop."""

import asyncio
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentdock_checkpoint import MemoryCheckpoint
from agentdock_hub.previews import preview_of
from support.serving import until


async def test_of_reviewers_who_decide_at_once_on_two_hubs_one_counts(database, start):
    sites = [await start(database.open()), await start(database.open())]
    client = await sites[0].client()
    pending = {"id": "c1", "sessionId": "s1", "status": "pending"}
    for _ in range(2):
        assert (await client.propose()).json() == pending | dict.fromkeys(
            ["reason", "decidedBy", "decidedAt"]
        )
    reviewers = [site.reviewer(f"reviewer-{number}") for number, site in enumerate(sites * 3)]
    (change,) = await reviewers[1].changes()
    await reviewers[1].sees("waiting")

    waiting = asyncio.create_task(client.change(wait=30))
    replies = await asyncio.gather(
        *[each.decide(change, n % 2 == 0, f"{n}") for n, each in enumerate(reviewers)]
    )
    assert sorted(reply.status_code for reply in replies) == [200] + [409] * 5
    (winner,) = [number for number, reply in enumerate(replies) if reply.is_success]
    outcome = ("rejected" if winner % 2 else "approved", f"reviewer-{winner}", str(winner))
    for seen in (await waiting, *await reviewers[0].changes(state="decided")):
        assert (seen["status"], seen["decidedBy"], seen["reason"]) == outcome
        assert seen["decidedAt"] > change["createdAt"]
    assert all(f"by reviewer-{winner}" in reply.json()["message"] for reply in replies if reply.is_error)
    assert await reviewers[0].changes() == []
    await reviewers[0].sees("running")


async def test_stop_rejects_pending_and_later_changes_and_tells_the_client(database, start):
    client, reviewer = (
        await (await start(database.open())).client(),
        (await start(database.open())).reviewer(),
    )
    await client.propose("c1")
    asking = asyncio.create_task(client.post("/stops", {"sessionIds": ["unknown", "s1"], "wait": 30}))
    stopped = (await reviewer.stop(await reviewer.sees("waiting"))).json()

    assert (stopped["status"], stopped["stoppedBy"]) == ("stopped", "reviewer")
    assert (await asking).json() == {"stopped": ["s1"]}
    assert await reviewer.changes() == []
    for change in (await client.change("c1"), (await client.propose("c2")).json()):
        assert (change["status"], change["reason"]) == ("rejected", "The session was stopped.")
    assert (await client.send("s1", {"type": "session_ended", "status": "done"})).json() == {"stopped": True}
    assert (await reviewer.stop(await reviewer.sees("stopped"))).status_code == 409


async def test_a_change_that_timed_out_or_was_withdrawn_cant_be_decided(site):
    client, reviewer = await site.client(), site.reviewer()
    await client.propose("withdrawn")
    await client.propose("approved", timeout=200)
    assert [change["id"] for change in await reviewer.changes()] == ["approved", "withdrawn"]
    await reviewer.decide((await reviewer.changes())[0])
    for id, status in {"approved": "approved", "withdrawn": "expired"}.items():
        assert (await client.http.delete(f"/changes/{id}")).json()["status"] == status
    await client.propose("abandoned", timeout=0.1)

    await until(lambda: _is_empty(reviewer))
    await reviewer.sees("running")
    expired = [change for change in await reviewer.changes(state="decided") if change["status"] == "expired"]
    assert [(await reviewer.decide(change)).json()["code"] for change in expired] == ["expired"] * 2


async def _is_empty(reviewer):
    return (await reviewer.get("overview"))["pending"] == 0


async def test_a_crash_at_any_write_leaves_one_change_that_can_be_decided(mortal, start):
    site = await start(mortal)
    reviewer = site.reviewer()
    for writes in count():
        client = await site.client(project := f"p{writes}")
        mortal.writes_left = writes
        await client.propose()
        for change in await reviewer.changes(project=project):
            await reviewer.decide(change)
        died = mortal.died
        mortal.revive()
        await client.propose()
        for change in await reviewer.changes(project=project):
            await reviewer.decide(change)
        assert (await client.change())["status"] == "approved"
        assert [each["status"] for each in await reviewer.sessions(project=project)] == ["running"]
        if not died:
            break
    assert writes >= 6


async def test_a_repeat_cant_swap_what_the_reviewer_sees(site):
    client, reviewer = await site.client(), site.reviewer()
    await client.propose(input={"command": "ls"})
    await client.propose(input={"command": "make clean"})
    (change,) = await reviewer.changes()
    blocks = (await reviewer.get(f"changes/{change['ref']}"))["blocks"]
    assert blocks == [{"label": "Command", "kind": "command", "text": "ls"}]


async def test_changes_past_a_limit_and_unclear_decisions_are_refused(site):
    client, reviewer = await site.client(), site.reviewer()
    assert (await client.propose(input={"command": "x" * 4_200_000})).json()["code"] == "too_large"
    for number in range(100):
        assert (await client.propose(f"c{number}")).is_success
    assert (await client.propose("one-more")).json()["code"] == "too_many_changes"
    overview = await reviewer.get("overview")
    assert (overview["pending"], overview["morePending"]) == (20, True)

    path = f"/review/changes/{(await reviewer.changes())[0]['ref']}/decision"
    for decision in (
        {},
        {"approved": "no"},
        {"approved": True, "input": {}},
        {"approved": True, "reason": "x" * 2001},
    ):
        assert (await reviewer.http.post(path, json=decision)).status_code == 422
    assert await reviewer.changes(state="decided") == []


@pytest.mark.parametrize(
    ("input", "summary", "blocks"),
    [
        (
            {"description": "List", "command": "ls"},
            "ls",
            [("Command", "ls"), ("description", "List")],
        ),
        (
            {"file_path": "a", "content": "x\ny\n"},
            "a",
            [("file_path", "a"), ("New content of the file", "+x\n+y")],
        ),
        (
            {"file_path": "a", "old_string": "x\ny\nz\nw", "new_string": "X\ny\nz\nW", "replace_all": True},
            "a",
            [("file_path", "a"), ("replace_all", "true"), ("Edit", "-x\n+X\n y\n z\n-w\n+W")],
        ),
        (
            {
                "edits": [
                    {"old_string": "a", "new_string": "b"},
                    {"old_string": "c", "new_string": "", "all": 1},
                ]
            },
            "",
            [("Edit 1 of 2", "-a\n+b"), ("Edit 2 of 2", "-c"), ("Options of edit 2", '{"all": 1}')],
        ),
        (
            {"path": "a", "content": "x", "command": "make clean"},
            "make clean a",
            [("Command", "make clean"), ("path", "a"), ("New content of the file", "+x")],
        ),
        (
            {"command": ["ls"], "edits": [1]},
            'command: ["ls"], edits: [1]',
            [("command", '["ls"]'), ("edits", "[1]")],
        ),
    ],
)
def test_every_argument_of_a_call_is_shown(input, summary, blocks):
    preview = preview_of(input)
    assert (preview.summary, [(block.label, block.text) for block in preview.blocks]) == (summary, blocks)


def sides(old, new):
    (block,) = preview_of({"old_string": old, "new_string": new}).blocks
    lines = block.text.split("\n") if block.text else []
    return ["\n".join(line[1:] for line in lines if line[0] != other) for other in "+-"], lines


@given(st.text("ab+\n\r\u2028"), st.text("ab+\n\r\u2028"))
def test_a_diff_gives_back_both_sides_and_hides_no_difference(old, new):
    shown, lines = sides(old, new)
    assert shown in ([old, new], [old.removesuffix("\n"), new.removesuffix("\n")])
    assert any(line[0] != " " for line in lines) == (old != new)


def test_an_edit_too_large_to_compare_is_shown_as_replaced():
    old, new = ("\n".join(str(number * step % 500) for number in range(50_000)) for step in (3, 7))
    shown, lines = sides(old, new)
    assert (shown, len(lines)) == ([old, new], 1 + 2 * 49_999)


async def test_the_same_decision_twice_in_one_tick_of_the_clock_counts_once(start):
    class Frozen(MemoryCheckpoint):
        async def now(self):
            return 1_800_000_000.0

    site = await start(Frozen())
    await (await site.client()).propose()
    (change,) = await site.reviewer().changes()
    assert [(await site.reviewer().decide(change)).status_code for _ in range(2)] == [200, 409]

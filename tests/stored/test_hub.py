"""The hub's records, as releases stored them."""

import time

import pytest

from support.hub import PASSWORD, usage_rows
from support.recordings import assert_whole
from support.serving import until

from .recorders.hub import TOKENS, decide, get, post, read, report, served


@pytest.fixture
async def facts(stored):
    return await stored.restore("hub")


@pytest.fixture
async def site(stored, facts):
    """The hub on the day of the recording, since its changes expire and its usage is shown for a year."""
    checkpoint, behind = stored.open(), time.time() - facts["time"]
    clock = checkpoint.now

    async def now():
        return await clock() - behind

    checkpoint.now = now
    async with served(stored, checkpoint) as site:
        site.http.cookies.update(facts["cookies"])
        yield site


async def test_records_open_whole_and_keys_and_passwords_still_decide_who_gets_in(site, facts):
    assert_whole(await read(site), facts["shown"])

    for key, status in [(facts["key"], 200), (facts["revoked_key"], 401)]:
        reply = await site.http.get("/changes/approved", headers={"authorization": f"Bearer {key}"})
        assert reply.status_code == status
    site.http.cookies.clear()
    await post(site, "/sign-in", {"name": "bob", "password": PASSWORD})
    assert [each["project"] for each in (await get(site, "sessions"))["items"]] == ["support:acme"]


async def test_pending_changes_are_decided_and_sessions_go_on(site, facts):
    key = facts["key"]
    for change in (await get(site, "changes"))["items"]:
        await decide(site, change, True)
    wrapped = (await site.http.get("/changes/pending", headers={"authorization": f"Bearer {key}"})).json()
    assert (wrapped["status"], wrapped["decidedBy"]) == ("approved", "ann")
    assert await until(lambda: site.refunds) == [("A17", "cy", "acme")]

    # The first of these repeats an event that is stored, and must not count again.
    await report(site, key, "running", TOKENS, TOKENS, first=2)
    ended = {"type": "session_ended", "status": "done"}
    assert await report(site, key, "running", ended, first=4) == {"stopped": False}
    assert await report(site, key, "stopped", first=2) == {"stopped": True}
    done = (await get(site, "sessions", project="shop", status="done"))["items"]
    assert [each["id"] for each in done] == ["running", "done"]
    usage = usage_rows(await get(site, "usage", project="shop"))
    assert sum(row["calls"] for row in usage.values()) == 4

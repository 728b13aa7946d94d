"""Wrapped clients' sessions: their timelines, lists and usage."""

import asyncio
import random
from datetime import UTC, datetime, timedelta
from itertools import count, product

import pytest

from agentdock_checkpoint import MemoryCheckpoint
from support.serving import until

SONNET, HAIKU = "claude-sonnet-4-6", "claude-haiku-4-5"
STARTED = {"type": "session_started", "name": "Fix the login page", "agentType": "coder"}


def spent(model=SONNET, **more):
    return {"type": "cost_recorded", "model": model, "inputTokens": 1000, "outputTokens": 100, **more}


def said(text):
    return {"type": "text", "text": text}


def days_ago(days):
    return datetime.now(UTC) - timedelta(days=days)


async def test_a_session_is_stored_once_however_two_hubs_get_its_batches(database, start):
    one, other = await start(database.open()), await start(database.open())
    clients, reviewer = [await one.client(), await other.client()], other.reviewer()
    events = [
        STARTED,
        {"type": "prompt", "text": "Fix it."},
        {"type": "reasoning", "text": "Hm."},
        {"type": "tool_call", "toolCallId": "t1", "tool": "Read", "input": {"file_path": "a.py"}},
        spent(cacheReadTokens=2000, cacheWriteTokens=400),
        {"type": "tool_result", "toolCallId": "t1", "text": "No such file.", "isError": True},
        spent(),
        {"type": "session_ended", "status": "failed", "error": "Gave up."},
    ]
    replies = await asyncio.gather(
        *[each.send("s1", *events[:end]) for each in clients for end in (5, 8, 7, 8)]
    )
    assert [reply.json() for reply in replies] == [{"stopped": False}] * 8

    (session,) = await reviewer.sessions(status="failed", agentType="coder", model=SONNET, search="LOGIN")
    assert (session["name"], session["error"]) == ("Fix the login page", "Gave up.")
    kinds = ["note", "prompt", "reasoning", "tool", "usage", "result", "usage", "error"]
    assert [entry["kind"] for entry in await reviewer.timeline(session)] == kinds
    dollars = (2000 * 3 + 200 * 15 + 2000 * 0.3 + 400 * 3.75) / 1e6
    tally = {"calls": 2, "inputTokens": 2000, "outputTokens": 200, "cost": pytest.approx(dollars)}
    tally |= {"cacheReadTokens": 2000, "cacheWriteTokens": 400}
    assert session["usage"] == tally | {"unpricedCalls": 0}
    for usage in await asyncio.gather(one.reviewer().usage(), reviewer.usage()):
        assert list(usage.values()) == [tally]


async def test_hubs_that_add_up_usage_at_once_count_each_call_once(sqlite, start):
    sites = [await start(sqlite.open()) for _ in range(3)]

    async def work(site, name):
        client, reviewer = await site.client(), site.reviewer()
        for number in range(1, 9):
            await client.send(name, spent(), first=number)
            await reviewer.usage()

    await asyncio.gather(*[work(site, f"s{number}") for number, site in enumerate(sites * 2)])
    assert sum(each["calls"] for each in (await sites[0].reviewer().usage()).values()) == 48


async def test_a_crash_at_any_write_neither_loses_usage_nor_doubles_it(mortal, start):
    site = await start(mortal)
    reviewer = site.reviewer()
    events = [STARTED, spent(at=days_ago(40).isoformat()), spent()]
    for writes in count():
        client = await site.client(f"p{writes}")
        mortal.writes_left = writes
        await client.send("s1", *events)
        await reviewer.http.get("/review/usage")
        died = mortal.died
        mortal.revive()
        await client.send("s1", *events)
        await client.send("s2", spent())
        usage = await reviewer.usage(project=f"p{writes}", days=60)
        assert [usage[row]["calls"] for row in sorted(usage)] == [1, 2]
        (session,) = await reviewer.sessions(project=f"p{writes}", search="s1")
        assert (session["usage"]["calls"], len(await reviewer.timeline(session))) == (2, 3)
        if not died:
            break
    assert writes >= 7


async def test_usage_is_split_by_project_day_and_model_and_an_unknown_model_is_unpriced(site):
    earlier = days_ago(3)
    await (await site.client("shop")).send("s1", spent(HAIKU, at=earlier.isoformat()), spent("homemade"))
    await (await site.client("blog")).send("s1", spent(at=days_ago(-400).isoformat()))
    usage, today = await site.reviewer().usage(), str(days_ago(0).date())
    assert {row: (each.get("cost"), each.get("unpricedCalls")) for row, each in usage.items()} == {
        ("shop", str(earlier.date()), HAIKU): (0.0015, None),
        ("shop", today, "homemade"): (None, 1),
        ("blog", today, SONNET): (0.0045, None),
    }


async def test_every_combination_of_filters_pages_through_exactly_its_sessions(site):
    clients = {project: await site.client(project) for project in ("a", "b", "hidden")}
    choices = {
        "project": list(clients),
        "status": ["done", "failed"],
        "agentType": "xy",
        "model": [SONNET, HAIKU],
    }
    stored = {}
    for number, values in enumerate(product(*choices.values())):
        project, status, agent_type, model = values
        started = {**STARTED, "name": f"{agent_type} job", "agentType": agent_type, "model": model}
        await clients[project].send(f"s{number}", started, {"type": "session_ended", "status": status})
        stored[f"s{number}"] = dict(zip(choices, values, strict=True))
    reviewer = site.reviewer(projects=["a", "b"])
    for *values, search in product(*[["", each[0]] for each in choices.values()], ["", "job", "Job, Y"]):
        filters = {name: value for name, value in zip(choices, values, strict=True) if value}
        found = await reviewer.all_ids(**filters, search=search, limit=3)
        wanted = [id for id, each in reversed(stored.items()) if filters.items() <= each.items()]
        wanted = [id for id in wanted if "Y" not in search or stored[id]["agentType"] == "y"]
        assert found == [id for id in wanted if stored[id]["project"] != "hidden"]
    projects = await reviewer.get("projects")
    assert projects == [{"name": name, "agentTypes": ["x", "y"], "models": [SONNET, HAIKU]} for name in "ab"]


async def test_a_search_finds_its_sessions_whether_they_have_ended_or_not(site):
    dice, client, reviewer = random.Random(1), await site.client(), site.reviewer()
    choices = {"status": ["running", "done", "failed"], "agentType": "xy", "model": [SONNET, HAIKU]}
    words, stored = ["fix", "the", "login", "page"], {}
    for number in range(40):
        fields = {name: dice.choice(values) for name, values in choices.items()}
        own = dice.sample(words, dice.randint(1, 4))
        ending = [] if fields["status"] == "running" else [{"type": "session_ended", **fields}]
        await client.send(f"s{number}", {**STARTED, **fields, "name": " ".join(own)}, *ending)
        stored[f"s{number}"] = fields, set(own)
    for _ in range(60):
        filters = {name: dice.choice(values) for name, values in choices.items() if dice.random() < 0.4}
        asked = dice.choices(words, k=dice.randint(1, 3))
        assert await reviewer.all_ids(**filters, search=" ".join(asked), limit=4) == [
            id
            for id, (fields, own) in reversed(stored.items())
            if filters.items() <= fields.items() and own.issuperset(asked)
        ]


async def test_a_search_reads_little_more_than_it_shows_and_goes_on_past_its_share(start, tune):
    class Counting(MemoryCheckpoint):
        rows = 0

        async def query(self, collection, tag, **options):
            documents = await super().query(collection, tag, **options)
            self.rows += len(documents) if collection == "hub-sessions" else 0
            return documents

    site = await start(storage := Counting())
    client, reviewer, ended = (
        await site.client(),
        site.reviewer(),
        {"type": "session_ended", "status": "done"},
    )
    await client.send("rare", {**STARTED, "name": "Checkout failure, bug", "model": HAIKU}, ended)
    for number in range(30):
        await client.send(f"s{number}", {**STARTED, "name": "Checkout failure", "model": SONNET}, ended)
    for query in ({"search": "checkout bug", "status": "done"}, {"search": "checkout", "model": HAIKU}):
        storage.rows = 0
        assert (await reviewer.all_ids(**query), storage.rows) == (["rare"], 1)
    tune("sessions._MAX_SEARCHED", 7)
    assert await reviewer.all_ids(search="checkout failure bug") == ["rare"]


async def test_a_silent_session_is_idle_until_it_reports_again_and_can_be_stopped(clock, start, tune):
    tune("maintenance._IDLE_SECONDS", 0.02)
    site = await start(clock)
    client, reviewer = await site.client(), site.reviewer()
    await client.propose(timeout=300)
    clock.ahead = timedelta(minutes=31)
    await reviewer.sees("idle")
    await client.send("s1", {**said("Back."), "at": (days_ago(0) + clock.ahead).isoformat()})
    assert [session["status"] for session in await reviewer.sessions()] == ["running"]
    clock.ahead *= 3
    assert (await reviewer.stop(await reviewer.sees("idle"))).json()["status"] == "stopped"


async def test_an_old_session_is_deleted_on_request_with_all_but_its_usage(database, start):
    keeping = await start(database.open())
    client, reviewer = await keeping.client(), keeping.reviewer()
    for name, days in (("forgotten", 91), ("remembered", 89)):
        await client.send(
            name, spent(at=days_ago(100).isoformat()), {**said(name), "at": days_ago(days).isoformat()}
        )
        await client.propose(name, {"command": name}, session=name)
        await reviewer.stop((await reviewer.sessions(search=name))[0])
    assert len(await reviewer.sessions()) == 2

    await start(database.open(), retention=timedelta(days=90))
    await until(lambda: b"forgotten" not in database.dump())
    assert [each["id"] for each in await reviewer.sessions() + await reviewer.changes(state="decided")] == [
        "remembered"
    ] * 2
    assert [each["calls"] for each in (await reviewer.usage(days=101)).values()] == [2]


async def test_a_timeline_follows_what_another_hub_is_told(sqlite, start):
    client, reviewer = await (await start(sqlite.open())).client(), (await start(sqlite.open())).reviewer()
    await client.send("s1", said("One."))
    batches = reviewer.follow(await reviewer.sees("running"))
    assert ([entry["text"] for entry in await anext(batches)], await anext(batches)) == (["One."], [])
    await client.send("s1", said("Two."), first=7)
    assert [entry["text"] for entry in await anext(batches)] == ["Two."]
    await client.propose()
    assert [entry["outcome"]["status"] for entry in await anext(batches)] == ["pending"]
    await reviewer.decide((await reviewer.changes())[0])
    assert [entry["outcome"]["decidedBy"] for entry in await anext(batches)] == ["reviewer"]
    await batches.aclose()


async def test_odd_and_long_text_costs_no_event(site):
    client, reviewer = await site.client(), site.reviewer()
    call = {"type": "file_write", "toolCallId": "t", "tool": "Write"}
    call["input"] = {"file_path": "\udc00", "content": "x\n" * 200_000, "size": 2**70}
    events = [{**STARTED, "name": "\ud800" * 900}, said("a\0\ud800"), *[said("é" * 100_001)] * 9, call]
    assert (await client.send("s1", *events)).status_code == 200
    (session,) = await reviewer.sessions()
    _, odd, *long, written = await reviewer.timeline(session)
    assert (session["name"], odd["text"]) == ("\ufffd" * 200, "a\0\ufffd")
    assert [entry["text"][99_999:] for entry in long] == ["é… (1 more characters)"] * 9
    assert [block["text"][:22] for block in written["preview"]["blocks"]][:2] == ["\ufffd", str(2**70)]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("session", "events", "status", "cause"),
    [
        ("a.b", [said("")], 422, "path.id"),
        ("s", [said("")] * 501, 422, "at most 500"),
        ("s", [{"type": "\ud800"}], 422, "body.events.0"),
        ("s", [spent(inputTokens=-1)], 422, "inputTokens"),
        ("s", [spent(at="0001-01-01T00:00:00+01:00")], 422, "at"),
        ("s", [{"type": "tool_call", "toolCallId": "t", "tool": "T", "input": nested(65)}], 422, "64 levels"),
        ("s", [said("x" * 8 * 2**20)], 413, "8 MiB"),
    ],
)
async def test_a_bad_batch_is_refused_with_its_cause(site, session, events, status, cause):
    reply = await (await site.client()).send(session, *events)
    assert (reply.status_code, set(reply.json())) == (status, {"code", "message"})
    assert cause in reply.json()["message"]
    assert await site.reviewer().sessions() == []


async def test_a_record_from_a_later_release_is_refused_and_left_alone(sqlite, start, caplog):
    client = await (await start(sqlite.open())).client()
    await client.send("s1", STARTED)
    later = b'2 {"something": "else"}'
    sqlite.execute("UPDATE agentdock_documents SET body = ? WHERE collection = 'hub-sessions'", later)
    assert (await client.send("s1", said("More."), first=2)).status_code == 503
    assert "Upgrade Agentdock's packages" in caplog.text
    assert later in sqlite.dump()

"""What each page of the hub asks for, on an empty database and with 100,000 sessions stored.

    cd tests && ../.venv/bin/python -m benchmarks.hub [--sessions N]

Two real hubs on SQLite answer over HTTP, in turns, so that a change in the machine's load affects both.
Seeding takes a few minutes and 1.5 GB of disk.
A timeline and a change need something to show, so both get one sample session after the lists are timed.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection

import httpx

from agentdock_checkpoint import open_checkpoint
from agentdock_hub.changes import Change, change_ref
from agentdock_hub.services import Services
from agentdock_hub.sessions import Session
from agentdock_hub.tally import DailyUsage, Tally
from support.hub import HubServer

PROJECTS = ["billing", "docs", "search", "storefront", "support"]
MODELS = ["claude-sonnet-4-6", "claude-opus-4-6", "claude-haiku-4-5"]
AGENTS = ["coding-agent", "research", "triage"]
WORDS = ["checkout", "invoices", "login", "exports", "webhooks", "pricing"]
PARTS = ["tests", "layout", "docs", "types", "speed"]
DAYS, ROUNDS = 90, 300


async def seed(url, total):
    """Writes the hub's own records, indexes and ledgers. A tenth of the sessions have a change."""
    dice, now = random.Random(1), datetime.now(UTC)
    async with open_checkpoint(url, outage_timeout=600) as checkpoint:
        hub = Services(checkpoint.store, {}, None)
        for project in PROJECTS:
            for agent_type, model in zip(AGENTS, MODELS, strict=True):
                await hub.projects.note(project, agent_type=agent_type, model=model)
        charges = {}
        for start in range(0, total, 5000):
            writes = []
            for number in range(start, min(start + 5000, total)):
                session = make_session(dice, number, now - timedelta(days=DAYS * (1 - number / total)))
                row = (session.project, session.started_at.date(), session.model)
                charges[row] = charges[row] + session.usage if row in charges else session.usage
                writes.append(hub.sessions.put(session.ref, session))
                if number % 10 == 0:
                    change = make_change(session, now, pending=number % 1000 == 0)
                    writes.append(hub.changes.put(change.ref, change))
            assert all(await asyncio.gather(*writes))
        for project in PROJECTS:
            own = [
                DailyUsage(day=row[1], model=row[2], usage=charges[row])
                for row in charges
                if row[0] == project
            ]
            carrier = Session.new(project, "usage", now - timedelta(days=DAYS)).charged(own)
            await hub.sessions.put(carrier.ref, carrier)
            await hub.ledgers.post()
            await hub.sessions.delete(carrier.ref)


def make_session(dice, number, at):
    tokens = {
        name: dice.randrange(1, 90_000) for name in ("input_tokens", "output_tokens", "cache_read_tokens")
    }
    return Session.new(dice.choice(PROJECTS), f"s{number}", at).but(
        name=f"Fix {dice.choice(WORDS)} {dice.choice(PARTS)}",
        updated_at=datetime.now(UTC),
        agent_type=dice.choice(AGENTS),
        model=dice.choice(MODELS),
        status=dice.choices(["done", "failed", "running"], [90, 9, 1])[0],
        sequence=12,
        usage=Tally(calls=dice.randrange(1, 20), cost=round(dice.random(), 6), **tokens),
    )


def make_change(session, now, *, pending):
    outcome = {"status": "approved", "decided_by": "reviewer", "decided_at": session.started_at}
    return Change(
        ref=change_ref(session.project, session.id),
        project=session.project,
        id=session.id,
        session_id=session.id,
        session_ref=session.ref,
        tool="Bash",
        tool_call_id="toolu_1",
        summary="pytest tests/checkout -q",
        created_at=session.started_at,
        expires_at=now + timedelta(days=1),
        **({} if pending else outcome),
    )


def add_sample(hub):
    """One session of 40 events that waits for an edit, reported as a client does."""
    turn = [
        {"type": "text", "text": "Let me look at the next file."},
        {"type": "tool_call", "toolCallId": "t", "tool": "Read", "input": {"file_path": "a.py"}},
        {"type": "cost_recorded", "model": MODELS[0], "inputTokens": 900, "outputTokens": 90},
        {"type": "tool_result", "toolCallId": "t", "text": "x = 1\n" * 40},
    ]
    at = datetime.now(UTC).isoformat()
    events = [{"sequence": number, "at": at, **event} for number, event in enumerate(turn * 10, 1)]
    edit = {"file_path": "a.py", "old_string": "x = 1\n" * 20, "new_string": "x = 2\n" * 20}
    change = {"id": "c", "toolCallId": "t", "tool": "Edit", "input": edit, "timeout": 3600}
    headers = {"authorization": f"Bearer {hub.key('sample')}"}
    with httpx.Client(base_url=f"{hub.url}/api/v1/sessions/s", headers=headers, trust_env=False) as http:
        http.post("/events", json={"events": events}).raise_for_status()
        http.post("/pending-change", json=change).raise_for_status()
    return hub.reviewer().pending(project="sample")[0]


class Browser:
    """The standard library's client, which adds the least time of its own."""

    def __init__(self, hub):
        self._cookie = "agentdock_hub=" + hub.reviewer().http.cookies["agentdock_hub"]
        self._port = hub.port
        self._connection = HTTPConnection("127.0.0.1", hub.port)

    def get(self, path):
        return self._open(self._connection, path).read()

    def time(self, path):
        began = time.perf_counter()
        if path.endswith("timeline"):
            with closing(HTTPConnection("127.0.0.1", self._port)) as connection:
                assert b"data: []\r\n" in self._open(connection, path)
        else:
            self.get(path)
        return (time.perf_counter() - began) * 1000

    def _open(self, connection, path):
        connection.request("GET", f"/api/v1/review/{path}", headers={"Cookie": self._cookie})
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return response


def compare(empty, full, requests):
    for name, path in requests.items():
        rounds = [(empty.time(path), full.time(path)) for _ in range(ROUNDS + 20)][20:]
        before, after = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {before:.2f} | {after:.2f} | {after / before:.2f} |", flush=True)


def lists(full):
    cursor = ""
    for _ in range(50):
        cursor = "&cursor=" + json.loads(full.get(f"sessions?limit=200{cursor}"))["nextCursor"]
    filters = f"project=docs&status=done&agentType=triage&model={MODELS[1]}"
    requests = {
        "Every page: the reviewer and the pending count": "overview",
        "Every list: projects and filters": "projects",
        "Sessions": "sessions",
        "Sessions, 10,000 rows in": f"sessions?{cursor}",
        "Sessions, all four filters": f"sessions?{filters}",
        "Sessions, a search": "sessions?search=invoices",
        "Sessions, a search and all four filters": f"sessions?search=invoices&{filters}",
        "Sessions, two words that 3% have": "sessions?search=invoices+tests",
        "Sessions, two words and a status that 9% have": "sessions?search=fix+invoices&status=failed",
        "Sessions, two words and a model, which is checked row by row": (
            f"sessions?search=invoices+tests&model={MODELS[1]}"
        ),
        "Approvals, pending": "changes",
        "Approvals, history": "changes?state=decided",
        "Usage, 30 days": "usage",
        "Usage, 90 days": "usage?days=90",
    }
    for path in requests.values():
        if path.startswith(("sessions", "changes")):
            assert len(json.loads(full.get(path))["items"]) == 25, f"{path} doesn't fill a page."
    return requests


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sessions", type=int, default=100_000, help="at least 25,000, to fill every page")
    total = parser.parse_args().sessions
    with HubServer() as empty, HubServer() as full:
        began = time.monotonic()
        asyncio.run(seed(full.database, total))
        print(f"Seeded in {time.monotonic() - began:.0f} s.", file=sys.stderr)
        browsers = Browser(empty), Browser(full)
        print(f"| Request (median of {ROUNDS}, ms) | Empty | {total:,} sessions | Ratio |\n|---|--:|--:|--:|")
        compare(*browsers, lists(browsers[1]))
        change, _ = add_sample(empty), add_sample(full)
        details = {
            "A session": f"sessions/{change['sessionRef']}",
            "Its timeline of 40 events": f"sessions/{change['sessionRef']}/timeline",
            "A change with its diff": f"changes/{change['ref']}",
        }
        compare(*browsers, details)


if __name__ == "__main__":
    main()

"""A real hub in a process of its own, and reviewers who use it over HTTP. Every method blocks.

with HubServer() as hub:               # or HubServer(database.url)
    key = hub.key("shop")              # the SDK needs this and hub.url
    reviewer = hub.reviewer()          # signed in; sees all projects unless some are named
    (change,) = reviewer.pending()     # waits until there is one
    reviewer.decide(change, approved=False, reason="No.")
    reviewer.stop(reviewer.session("the session's id"))
    reviewer.timeline(session), reviewer.sessions(status="done"), reviewer.usage()
    hub.kill(); hub.start()            # on the same port, with the same data
"""

import asyncio
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import httpx

from agentdock_checkpoint import open_checkpoint

from .databases.servers import Server

COMMAND = Path(sys.executable).with_name("agentdock-hub")
PASSWORD = "a long test password"
FIGURES = (
    "calls",
    "unpricedCalls",
    "inputTokens",
    "outputTokens",
    "cacheReadTokens",
    "cacheWriteTokens",
    "cost",
)


class HubServer(Server):
    program = "env"

    def __init__(self, database=None, *options):
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        self.database = database or f"sqlite:///{self.folder}/hub.sqlite"
        self._options = options

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def key(self, project="shop"):
        return self.manage(lambda hub: hub.keys.create(project))

    def reviewer(self, name="reviewer", projects=("*",)):
        """Makes the account if it is new."""

        async def add(hub):
            if name not in [each.name for each in await hub.reviewers.list()]:
                with cheap_passwords():
                    await hub.reviewers.add(name, PASSWORD, projects=projects)

        self.manage(add)
        reviewer = ReviewerClient(self.url)
        reviewer.http.post("/sign-in", json={"name": name, "password": PASSWORD}).raise_for_status()
        return reviewer

    def manage(self, action):
        """`await action(hub)` on the same database, as the command would, without a new interpreter."""
        from agentdock_hub import Hub

        async def run():
            async with Hub(open_checkpoint(self.database)) as hub:
                return await action(hub)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, run()).result()

    def _arguments(self):
        return [COMMAND, "serve", "--database", self.database, "--port", self.port, *self._options]

    def _is_ready(self):
        try:
            return httpx.get(self.url, trust_env=False, verify=False, timeout=30).is_success
        except httpx.TransportError:
            return False


class ReviewerClient:
    def __init__(self, url):
        headers = {"X-Agentdock-Hub": "1", "Connection": "close"}
        self.http = httpx.Client(
            base_url=f"{url}/api/v1", headers=headers, trust_env=False, verify=False, timeout=60
        )

    def get(self, path, **query):
        return self.http.get(f"/review/{path}", params=query).raise_for_status().json()

    def sessions(self, **filters):
        return self.get("sessions", **filters)["items"]

    def session(self, id):
        """Waits until the session exists."""
        return wait_for(lambda: next((each for each in self.sessions(search=id) if each["id"] == id), None))

    def pending(self, count=1, **filters):
        """Waits until at least `count` changes are pending."""
        wait_for(lambda: len(self.get("changes", **filters)["items"]) >= count)
        return self.get("changes", **filters)["items"]

    def decide(self, change, *, approved, reason=None):
        """Returns the response, which is 409 if the change is no longer pending."""
        decision = {"approved": approved, "reason": reason}
        return self.http.post(f"/review/changes/{change['ref']}/decision", json=decision)

    def stop(self, session):
        return self.http.post(f"/review/sessions/{session['ref']}/stop")

    def timeline(self, session):
        """The entries so far."""
        entries = []
        with self.http.stream("GET", f"/review/sessions/{session['ref']}/timeline") as stream:
            for line in stream.raise_for_status().iter_lines():
                if line == "data: []":
                    return entries
                entries += json.loads(line[6:]) if line.startswith("data: ") else []
        raise AssertionError("The stream ended.")

    def usage(self, **filters):
        """A row for each project, day and model. A figure of zero is left out."""
        rows = usage_rows(self.get("usage", **filters))
        return [{"project": row[0], "day": row[1], "model": row[2], **rows[row]} for row in rows]


def usage_rows(report):
    """The figures that aren't zero, by project, day and model."""
    return {
        (month["project"], f"{month['month']}-{day:02}", model): {
            name: figure for name, figure in zip(FIGURES, figures, strict=True) if figure
        }
        for month in report["months"]
        for day, model, *figures in month["rows"]
    }


def cheap_passwords():
    """A hash names its own cost, so any process checks those that are made meanwhile quickly too."""
    return patch("agentdock_hub.access.passwords._COST", "16$1$1")


def wait_for(condition, timeout=60):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "The hub never got there."
        time.sleep(0.02)
    return value

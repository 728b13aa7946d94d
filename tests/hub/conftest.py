"""Hubs that are served over HTTP from the test's own event loop."""

import asyncio
import json
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import pytest

from agentdock_checkpoint import CheckpointError, MemoryCheckpoint
from agentdock_hub import Hub, Reviewer
from support.hub import usage_rows
from support.serving import serving, until


def named_in_header(request):
    """Stands for a host application's own sign-in."""
    if who := request.headers.get("x-reviewer"):
        return Reviewer(**json.loads(who))
    return None


class Site:
    """A hub at `url`, and its callers."""

    def __init__(self, hub, url, stack):
        self.hub, self.url, self._stack = hub, url, stack

    def http(self, **headers):
        options = {"trust_env": False, "verify": False, "timeout": 60}
        client = httpx.AsyncClient(base_url=f"{self.url}/api/v1", headers=headers, **options)
        self._stack.push_async_callback(client.aclose)
        return client

    async def client(self, project="shop"):
        return Client(self.http(authorization=f"Bearer {await self.hub.keys.create(project)}"))

    def reviewer(self, name="reviewer", projects=("*",)):
        who = json.dumps({"name": name, "projects": projects})
        return Reviewing(self.http(**{"x-reviewer": who, "x-agentdock-hub": "1"}))


class Client:
    """What a wrapped client sends."""

    def __init__(self, http):
        self.http = http

    async def send(self, session, *events, first=1):
        now = datetime.now(UTC).isoformat()
        numbered = [{"sequence": number, "at": now, **event} for number, event in enumerate(events, first)]
        return await self.post(f"/sessions/{session}/events", {"events": numbered})

    async def propose(self, id="c1", input=None, *, session="s1", tool="Bash", timeout=300):
        change = {"id": id, "toolCallId": f"call-{id}", "tool": tool, "timeout": timeout}
        change["input"] = input or {"command": "make deploy"}
        return await self.post(f"/sessions/{session}/pending-change", change)

    async def change(self, id="c1", wait=0):
        return (await self.http.get(f"/changes/{id}", params={"wait": wait})).json()

    async def post(self, path, body):
        # Not `json=`, which can't send a lone surrogate.
        return await self.http.post(
            path, content=json.dumps(body), headers={"content-type": "application/json"}
        )


class Reviewing:
    def __init__(self, http):
        self.http = http

    async def get(self, path, **query):
        return (await self.http.get(f"/review/{path}", params=query)).raise_for_status().json()

    async def sessions(self, **filters):
        return (await self.get("sessions", **filters))["items"]

    async def all_ids(self, **query):
        """Of the sessions on every page."""
        page = await self.get("sessions", **query)
        rest = await self.all_ids(**query | {"cursor": page["nextCursor"]}) if page["nextCursor"] else []
        return [session["id"] for session in page["items"]] + rest

    async def changes(self, **filters):
        return (await self.get("changes", **filters))["items"]

    async def decide(self, change, approved=True, reason=None):
        decision = {"approved": approved, "reason": reason}
        return await self.http.post(f"/review/changes/{change['ref']}/decision", json=decision)

    async def stop(self, session):
        return await self.http.post(f"/review/sessions/{session['ref']}/stop")

    async def usage(self, **filters):
        return usage_rows(await self.get("usage", **filters))

    async def follow(self, session):
        async with self.http.stream("GET", f"/review/sessions/{session['ref']}/timeline") as stream:
            async for line in stream.raise_for_status().aiter_lines():
                if line.startswith("data: "):
                    yield json.loads(line[6:])

    async def timeline(self, session):
        entries, batches = [], self.follow(session)
        while batch := await anext(batches):
            entries += batch
        await batches.aclose()
        return [entry for entry in entries if entry["kind"] != "retraction"]

    async def sees(self, status):
        """The only session with that status, once there is one."""
        (session,) = await until(lambda: self.sessions(status=status))
        return session


class Mortal(MemoryCheckpoint):
    """Refuses every write after the next `writes_left`, as if the hub's process had died there."""

    writes_left = float("inf")

    async def put(self, *arguments, **options):
        self.writes_left -= 1
        if self.died:
            raise CheckpointError("The process is dead.")
        return await super().put(*arguments, **options)

    @property
    def died(self):
        return self.writes_left < 0

    def revive(self):
        self.writes_left = float("inf")


class Clock(MemoryCheckpoint):
    """A database whose clock a test can put forward."""

    ahead = timedelta()

    async def now(self):
        return await super().now() + self.ahead.total_seconds()


@pytest.fixture(autouse=True)
def tune(monkeypatch):
    """Shortens the hub's pauses, and has a request wait for a reading however slow the machine is."""

    def tune(name, value):
        monkeypatch.setattr(f"agentdock_hub.{name}", value)

    # uvicorn sleeps for a tenth of a second, twice, before it stops.
    hurried = SimpleNamespace(**vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 10)})
    monkeypatch.setattr("uvicorn.server.asyncio", hurried)
    tune("waiting.INTERVAL", 0.05)
    tune("attached.timelines._REFRESH_SECONDS", 0.05)
    tune("maintenance._DELIVERY_SECONDS", 0.05)
    tune("attached.mirror._INTERVAL", 0.01)
    tune("attached.mirror._LONG_INTERVAL", 0.05)
    tune("attached.mirror._WAIT_SECONDS", 60)
    return tune


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def mortal():
    return Mortal()


@pytest.fixture
async def start():
    """`await start(checkpoint, **options)`. List a database's fixture first, so that it ends later."""

    async def start(checkpoint=None, *, host=lambda hub: hub, prefix="", **options):
        hub = Hub(checkpoint or MemoryCheckpoint(), **{"reviewer_for": named_in_header, **options})
        await stack.enter_async_context(hub)
        return Site(hub, await stack.enter_async_context(serving(host(hub))) + prefix, stack)

    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
async def site(start):
    return await start()

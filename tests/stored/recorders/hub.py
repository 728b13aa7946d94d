"""A hub with wrapped clients' sessions, changes in every state, and an attached agent that waits."""

import json
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx

from agentdock import AgentDock, ToolContext, tool
from agentdock_contracts import Usage
from agentdock_hub import Attached, Hub
from agentdock_models import ScriptedModel
from support.hub import PASSWORD, cheap_passwords, usage_rows
from support.serving import serving

TOKENS = {"type": "cost_recorded", "model": "claude-sonnet-4-6", "inputTokens": 1000, "outputTokens": 100}
_EDIT = {"file_path": "a.py", "old_string": "x = 1\n", "new_string": "x = 2\n"}
_CHANGES = {"approved": _EDIT, "rejected": {"command": "rm -r é"}, "expired": {}, "pending": _EDIT}


@asynccontextmanager
async def served(database, checkpoint=None):
    """The `hub`, a client of its API as `http`, the attached `agent` and its `refunds`."""
    refunds = []

    @tool(requires_approval=True)
    async def refund(order_id: str, ctx: ToolContext) -> str:
        """Refund an order."""
        refunds.append((order_id, *ctx.context))
        return "Refunded."

    def reply(request):
        asked = request.messages[-1].role == "user"
        answer = ScriptedModel.call("refund", {"order_id": "A17"}) if asked else "Done."
        return [answer, Usage(input_tokens=100, output_tokens=10, cost=0.25)]

    agent = AgentDock(ScriptedModel(reply), tools=[refund], checkpoint=database.open())
    attached = Attached(agent, context_for=lambda *who: who, namespaces_for=lambda reviewer: ["acme"])
    hub = Hub(checkpoint or database.open(), agents={"support": attached})
    async with (
        agent,
        hub,
        serving(hub) as url,
        httpx.AsyncClient(base_url=f"{url}/api/v1", headers={"x-agentdock-hub": "1"}, timeout=60) as http,
    ):
        yield SimpleNamespace(hub=hub, http=http, agent=agent, refunds=refunds)


async def get(site, path, **query):
    return (await site.http.get(f"/review/{path}", params=query)).raise_for_status().json()


async def post(site, path, body=None, key=None):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return (await site.http.post(path, json=body, headers=headers)).raise_for_status()


async def report(site, key, session_id, *events, first=1):
    at = datetime.now(UTC).isoformat()
    numbered = [{"sequence": number, "at": at, **event} for number, event in enumerate(events, first)]
    return (await post(site, f"/sessions/{session_id}/events", {"events": numbered}, key)).json()


async def decide(site, change, approved, reason=None):
    await post(site, f"/review/changes/{change['ref']}/decision", {"approved": approved, "reason": reason})


async def read(site):
    async def items(path, **query):
        return (await get(site, path, **query))["items"]

    sessions = await items("sessions")
    changes = [*await items("changes", state="pending"), *await items("changes", state="decided")]
    searches = [
        {"project": "shop", "status": "done"},
        {"agentType": "coder", "model": TOKENS["model"]},
        {"search": "fix login", "project": "shop"},
        {"project": "support:acme"},
    ]
    return {
        "keys": [(key.id, key.project, key.created_at) for key in await site.hub.keys.list()],
        "reviewers": [(each.name, each.projects) for each in await site.hub.reviewers.list()],
        "projects": await get(site, "projects"),
        "sessions": sessions,
        "searches": [[each["id"] for each in await items("sessions", **query)] for query in searches],
        "timelines": [await _timeline(site, session) for session in sessions],
        "changes": [await get(site, f"changes/{change['ref']}") for change in changes],
        "usage": sorted(usage_rows(await get(site, "usage")).items()),
    }


async def _timeline(site, session):
    entries = []
    async with site.http.stream("GET", f"/review/sessions/{session['ref']}/timeline") as stream:
        async for line in stream.raise_for_status().aiter_lines():
            if line == "data: []":
                return entries
            entries += json.loads(line[6:]) if line.startswith("data: ") else []
    raise AssertionError("The stream ended.")


async def record(database):
    async with served(database) as site:
        hub = site.hub
        revoked = await hub.keys.create("shop")
        await hub.keys.revoke((await hub.keys.list())[0].id)
        key = await hub.keys.create("shop")
        with cheap_passwords():
            await hub.reviewers.add("ann", PASSWORD, projects=["*"])
        await hub.reviewers.add("bob", PASSWORD, projects=["blog"])
        await post(site, "/sign-in", {"name": "ann", "password": PASSWORD})
        await _report_sessions(site, key)
        await _propose_changes(site, key)
        await site.agent.run(
            "Refund.", run_id="r1", session_id="s1", session_namespace="acme", principal="cy"
        )
        await hub.sync("support", "acme")
        secrets = {"key": key, "revoked_key": revoked, "cookies": dict(site.http.cookies)}
        return {"shown": await read(site), "time": datetime.now(UTC).timestamp(), **secrets}, {}


async def _report_sessions(site, key):
    start = {"type": "session_started", "agentType": "coder", "model": TOKENS["model"]}
    events = [
        {**start, "name": "Fix login"},
        *[{"type": kind, "text": f"A {kind}, é."} for kind in ("prompt", "reasoning", "text")],
        {"type": "tool_call", "toolCallId": "1", "tool": "Bash", "input": {"command": "ls"}},
        {"type": "tool_result", "toolCallId": "1", "text": "a.py"},
        {"type": "file_write", "toolCallId": "2", "tool": "Edit", "input": _EDIT},
        {**TOKENS, "cacheReadTokens": 50, "cacheWriteTokens": 20},
        {**TOKENS, "model": "unpriced"},
        {"type": "error", "message": "Overloaded."},
        {"type": "session_ended", "status": "done"},
    ]
    await report(site, key, "done", *events)
    await report(site, key, "running", start, TOKENS)
    await report(site, key, "stopped", {"type": "session_started"})
    (stopped,) = (await get(site, "sessions", search="stopped"))["items"]
    await post(site, f"/review/sessions/{stopped['ref']}/stop")


async def _propose_changes(site, key):
    for id, input in _CHANGES.items():
        proposal = {"id": id, "toolCallId": id, "tool": "Edit", "input": input, "timeout": 86_400}
        await post(site, "/sessions/running/pending-change", proposal, key)
    changes = {each["id"]: each for each in (await get(site, "changes"))["items"]}
    await decide(site, changes["approved"], True)
    await decide(site, changes["rejected"], False, "Too much.")
    await site.http.delete("/changes/expired", headers={"authorization": f"Bearer {key}"})

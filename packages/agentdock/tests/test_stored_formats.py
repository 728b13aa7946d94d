"""Sessions as each format stored them. Never change a file in `stored/`; add one for a new format by running
`python packages/agentdock/tests/test_stored_formats.py`.
"""

import asyncio
import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from agentdock import AgentDock, ToolContext, tool
from agentdock.journal.codec import FORMAT
from agentdock_checkpoint import Content, Lease
from agentdock_checkpoint_sqlite import SqliteCheckpoint
from agentdock_checkpoint_sqlite.schema import LOG_SPAN
from agentdock_contracts import ReasoningPart, Usage, parse_agent_event
from agentdock_models import ModelError, ScriptedModel

STORED = Path(__file__).parent / "stored"
WHERE = {"session_id": "s", "session_namespace": "acme"}
REFUND = ScriptedModel.call("refund", {"order_id": "A17", "amount": 2**70})


def desk(replies, child_replies, checkpoint, **options):
    @tool(requires_approval=True, timeout=0.5)
    async def refund(order_id: str, amount: int, ctx: ToolContext) -> str:
        ctx.progress("Asking the bank")
        await asyncio.sleep(60 if ctx.context == "hang" else 0)
        return "Refunded."

    child = AgentDock(ScriptedModel(child_replies), tools=[refund]).as_tool(name="billing", description="")
    return AgentDock(replies, tools=[refund, child], checkpoint=checkpoint, **options)


async def approve(agent, run_id, context=None):
    requests = (await agent.get_run(run_id, session_namespace="acme")).approval_requests
    decisions = [{"approval_id": each.approval_id, "approved": True, "decided_by": "r"} for each in requests]
    return await agent.resume(run_id, decisions, context, **WHERE)


async def read(agent):
    runs = (await agent.list_runs(session_namespace="acme")).items
    events = [event for run in runs for event in [each async for each in agent.events(run.run_id, **WHERE)]]
    return events, await agent.get_session(**WHERE)


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    path = tmp_path / "stored.sqlite"
    with closing(sqlite3.connect(path)) as db:
        db.executescript((STORED / f"format-{request.param}.sql").read_text())
    return path, json.loads((STORED / f"format-{request.param}.json").read_text())


async def check(checkpoint, expected):
    model = ScriptedModel(["Prose.", "true"])
    async with desk(model, ["Refunded."], checkpoint) as agent:
        events, session = await read(agent)
        assert events == [parse_agent_event(event) for event in expected["events"]]
        assert session == type(session).model_validate(expected["session"])
        result = await approve(agent, "waiting")

    assert (result.status, result.output, result.tool_errors) == ("completed", True, [])
    assert model.requests[0].system_prompt.startswith("Be brief.")
    assert model.requests[0].messages[0].text.endswith("The gist.")


async def test_a_stored_sqlite_file_opens_whole_and_resumes(stored):
    await check(SqliteCheckpoint(stored[0]), stored[1])


async def test_its_records_open_and_resume_on_every_adapter(stored, checkpoint):
    with closing(sqlite3.connect(stored[0])) as db:
        documents = db.execute(
            "SELECT id, collection, key, incarnation, body, tags, sort FROM agentdock_documents"
        )
        documents, records = (
            list(documents),
            list(db.execute("SELECT id, body FROM agentdock_records ORDER BY id")),
        )
    await checkpoint.initialize()
    for number, collection, key, incarnation, body, tags, sort in documents:
        content = Content(body=body, tags=tuple(json.loads(tags)), sort=sort)
        assert await checkpoint.put(collection, key, content, version=incarnation, expected=None)
        if log := [record for place, record in records if place // LOG_SPAN == number]:
            await checkpoint.acquire(lease := Lease(collection=collection, key=key, token="import"), 60)
            assert await checkpoint.store.append(lease, 0, log, release=True)
    await check(checkpoint, stored[1])


async def record(path):
    """A session with every kind of entry, whose last run waits for a child's approval."""
    replies = [
        [ReasoningPart(text="Hm."), "One moment é\0.", REFUND, Usage(input_tokens=300, cost=0.5)],
        ["It timed ", ModelError("Down.")],
        "Not JSON.",
        ScriptedModel.call("billing", {"task": "Refund A17."}),
    ]
    summarization = {"trigger": {"tokens": 600}, "summary_model": ScriptedModel(lambda request: "The gist.")}
    options = {
        "defaults": {"system_prompt": "Be brief."},
        "context_management": {"summarization": summarization},
    }
    async with desk(ScriptedModel(replies), [REFUND], SqliteCheckpoint(path), **options) as agent:
        await agent.run("Refund. " * 100, run_id="failed", **WHERE)
        await approve(agent, "failed", "hang")
        await agent.run("Again. " * 200, run_id="waiting", output_type=bool, principal="user-1", **WHERE)
        events, session = await read(agent)
    return {
        "events": [each.model_dump(mode="json") for each in events],
        "session": session.model_dump(mode="json"),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, (STORED / f"format-{FORMAT}.json").open("x") as file:
        json.dump(asyncio.run(record(Path(folder, "db"))), file)
        with closing(sqlite3.connect(Path(folder, "db"))) as db:
            (STORED / f"format-{FORMAT}.sql").write_text("\n".join(db.iterdump()) + "\n")

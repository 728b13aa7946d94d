"""Queued runs and signals when one write fails, is held up, or loses its reply."""

import asyncio
import runpy
from pathlib import Path

import pytest

from agentdock import StorageError, ToolContext, tool
from agentdock_checkpoint import CheckpointError, Content
from agentdock_models import ScriptedModel
from support.agents import approve, call, ended, said, until, worker_options

WORKS, SUBMITS = worker_options(), {**worker_options(), "concurrency": 0}
FOLDER_ADAPTER = Path(__file__).parents[3] / "examples/folder_adapter.py"


@tool(idempotent=True)
async def order(ctx: ToolContext) -> str:
    return f"{await ctx.wait_for('paid', timeout=3600)} and {await ctx.wait_for('packed', timeout=3600)}"


@tool(requires_approval=True)
def refund() -> str:
    return "Refunded."


def script(request):
    last = request.messages[-1]
    if last.role == "user" and last.text in ("order", "refund"):
        return call(last.text)
    return f"Told: {last.content[-1].text if last.role == 'system' else last.text}"


def intercept(checkpoint, method, collection, instead):
    """The next such call to the store goes to `instead`, with a function that makes the real one."""
    store = checkpoint.store
    real = getattr(store, method)

    async def replacement(name, *args, **options):
        if name != collection:
            return await real(name, *args, **options)
        setattr(store, method, real)
        return await instead(lambda: real(name, *args, **options))

    setattr(store, method, replacement)
    return checkpoint


async def fail(_):
    raise CheckpointError("It is down.")


async def told(agent, text):
    async def has():
        return f"Told: {text}" in await said(agent, role="assistant")

    await until(has)


async def test_a_signal_whose_sender_failed_after_storing_it_still_wakes_its_call(dock, sqlite):
    agent = dock(script, order, checkpoint=sqlite.open(), lease_ttl=1, **WORKS)
    await agent.signal("packed", "boxed")
    await agent.run("order", session_id="s")
    with pytest.raises(StorageError):
        await dock([], checkpoint=intercept(sqlite.open(), "put", "line_data", fail)).signal("paid", "cash")
    await told(agent, "cash and boxed")


async def test_a_lost_reply_doesnt_turn_a_signal_into_a_timeout(dock, sqlite):
    front, taken = dock(script, order, checkpoint=sqlite.open(), **SUBMITS), asyncio.Event()
    await front.signal("packed", "boxed")
    await front.run("order", session_id="s")

    async def read_late(read):
        taken.set()
        await sending
        return await read()

    async def lose_reply(write):
        await write()
        await worker.initialize()
        await taken.wait()

    worker = dock(script, order, checkpoint=intercept(sqlite.open(), "get", "line_data", read_late), **WORKS)
    sender = dock([], checkpoint=intercept(sqlite.open(), "put", "lines", lose_reply))
    sending = asyncio.create_task(sender.signal("paid", "cash"))
    await told(front, "cash and boxed")


async def test_a_late_write_to_its_record_doesnt_lose_a_queued_run(dock, sqlite):
    front, checkpoint = dock([], checkpoint=sqlite.open(), **SUBMITS), sqlite.open()
    await front.submit("Hi.", session_id="s", run_id="r")

    async def overtake(write):
        record = await checkpoint.store.get("runs", "/r")
        await checkpoint.store.put("runs", "/r", Content(body=record.body), expected=record.version)
        return await write()

    await dock(script, checkpoint=intercept(checkpoint, "put", "runs", overtake), **WORKS).initialize()
    assert (await ended(front, "r")).status == "completed"


@pytest.mark.parametrize("other", [{}, {"name": "sales"}], ids=["no name", "a name"])
async def test_a_queued_run_goes_on_when_an_approval_that_no_agent_continues_expires(dock, checkpoint, other):
    plain = dock(script, refund, checkpoint=checkpoint, **other)
    waiting = await plain.run("refund", session_id="s", approval_timeout=0.3)
    agent = dock(script, checkpoint=checkpoint, **WORKS)
    assert (await ended(agent, await agent.submit("Next.", session_id="s"))).status == "completed"
    assert (await agent.get_run(waiting.run_id)).status == "cancelled"


async def test_a_worker_that_lost_the_session_cant_set_its_line_aside(dock, sqlite):
    front, slow = dock(script, refund, checkpoint=sqlite.open(), **SUBMITS), sqlite.open()
    waiting = await front.run("refund", session_id="s")
    run_id, acquire, stopped = (
        await front.submit("Next.", session_id="s"),
        slow.store.acquire,
        asyncio.Event(),
    )

    async def note_lease(*args, **options):
        slow.store.acquire = acquire
        lease, acquisition = await acquire(*args, **options)

        async def write_late(write):
            await slow.store.release(lease)
            await front.stop(waiting.run_id)
            stopped.set()
            # As a process that was frozen would, it finds out at its next renewal.
            for held in list(worker._runs.storage.leases.held):
                held.lose()
            return await write()

        intercept(slow, "put", "lines", write_late)
        return lease, acquisition

    slow.store.acquire = note_lease
    await (worker := dock(script, refund, checkpoint=slow, **WORKS)).initialize()
    await until(stopped.is_set)
    assert (await ended(front, run_id)).status == "completed"


async def test_a_call_still_ends_after_a_deletion_that_failed(dock, sqlite):
    agent = dock(script, order, checkpoint=sqlite.open(), **WORKS)
    await agent.run("order", session_id="s")
    with pytest.raises(StorageError):
        await dock([], checkpoint=intercept(sqlite.open(), "delete", "sessions", fail)).delete_session("s")
    await agent.signal("packed", "boxed")
    await agent.signal("paid", "cash")
    await told(agent, "cash and boxed")


async def test_retention_takes_the_prompt_of_a_submit_that_failed(dock, database, monkeypatch):
    monkeypatch.setattr("agentdock.sessions.clearing.IN_FLIGHT", 0)
    agent = dock(script, checkpoint=(checkpoint := database.open()), **SUBMITS)
    await agent.run("Hi.", session_id="s")
    await agent.submit("A kept prompt.", session_id="other")
    intercept(checkpoint, "put", "lines", fail)
    with pytest.raises(StorageError):
        await agent.submit("A private prompt.", session_id="s", metadata={"note": "private"})

    assert await agent.delete_idle_sessions(0) == 1
    assert (b"private" in database.dump(), b"kept prompt" in database.dump()) == (False, True)


async def test_a_submit_that_meets_a_deletion_leaves_no_prompt(dock, sqlite):
    async def delete_first(write):
        await agent.delete_session("s")
        return await write()

    agent = dock([], checkpoint=intercept(sqlite.open(), "put", "line_data", delete_first), **SUBMITS)
    run_id = await agent.submit("A private prompt.", session_id="s", after=3600)
    assert (await agent.get_run(run_id), b"private" in sqlite.dump()) == (None, False)


async def test_an_adapter_with_only_the_required_methods_does_all_kinds_of_work(dock, tmp_path):
    folder = runpy.run_path(str(FOLDER_ADAPTER))["FolderCheckpoint"]
    front = dock(script, order, refund, checkpoint=folder(tmp_path), **SUBMITS)
    waiting = await front.run("refund", session_id="s")
    await front.submit("order", session_id="s", after=0.1)
    await dock(script, order, checkpoint=folder(tmp_path), **WORKS).initialize()
    await front.resume(waiting.run_id, approve(waiting), session_id="s")

    async def waits():
        return (await front.get_session("s")).background_calls

    await until(waits)
    await front.signal("paid", "cash")
    await front.signal("packed", "boxed")
    await told(front, "cash and boxed")


async def test_an_idle_worker_on_such_an_adapter_doesnt_read_all_that_waits(dock, tmp_path, monkeypatch):
    monkeypatch.setattr("agentdock_checkpoint.intersection.PAGE", 5)
    folder, pages = runpy.run_path(str(FOLDER_ADAPTER))["FolderCheckpoint"], []

    class Counting(folder):
        async def query(self, collection, *args, **options):
            page = await super().query(collection, *args, **options)
            pages.extend([len(page)] * (collection == "lines"))
            return page

    front = dock([], checkpoint=folder(tmp_path), **SUBMITS)
    for number in range(15):
        await front.submit("Later.", session_id=f"s{number}", after=3600)
    await dock([], checkpoint=Counting(tmp_path), **WORKS).initialize()
    await until(lambda: 0 in pages)
    assert sum(pages[: pages.index(0)]) == 5


async def test_text_that_a_hand_over_cuts_off_isnt_kept(dock, sqlite):
    agent = dock(ScriptedModel(["word " * 1000], delay=0.01), checkpoint=sqlite.open(), **WORKS)
    async for event in await agent.stream("Go.", session_id="s", run_id="r"):
        if event.type.endswith("delta"):
            break
    await agent.close(0)

    await (heir := dock(["Done."], checkpoint=sqlite.open(), **WORKS)).initialize()
    await ended(heir, "r")
    assert await said(heir, role="assistant") == ["Done."]


async def test_a_process_that_lost_the_session_leaves_its_child_to_be_continued(dock, desk, sqlite):
    def open_agent(child_replies, replies):
        child = dock(child_replies, *desk.tools).as_tool(name="child", description="")
        return dock(replies, child, checkpoint=sqlite.open(), lease_ttl=1, **WORKS)

    first = open_agent([call("slow")], [call("child", {"task": "Go."})])
    handle = await first.stream("Go.", session_id="s", run_id="r")
    await desk.entered.wait()
    await first._worker.stop()
    first._runs.by_session["/s"].writer.lease.held.lose()
    await handle.result()

    await (heir := open_agent(["Child done."], ["Done."])).initialize()
    await ended(heir, "r")
    assert [each.output for each in (await heir.recover("r", session_id="s")).tool_results] == ["Child done."]

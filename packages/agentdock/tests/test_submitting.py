import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel

from agentdock import (
    AgentDock,
    ApprovalPendingError,
    InvalidArgumentError,
    QueueFullError,
    RefusedError,
    RunConflictError,
    Screen,
    SessionBusyError,
    ToolContext,
    tool,
)
from agentdock_checkpoint import MemoryCheckpoint
from agentdock_models import ScriptedModel
from support.agents import approve, call, codes, collect, ended, said, until, worker_options

REFUND = call("refund", {"order_id": "A17", "amount": 25})
WORKS, SUBMITS = worker_options(), {**worker_options(), "concurrency": 0}


def echo(request):
    last = request.messages[-1]
    return {"Refund.": REFUND, "Slow.": call("slow")}.get(last.text, f"Re: {last.text}")


async def test_a_submitted_run_is_queued_and_then_done_by_another_instance(dock, checkpoint):
    seen = []

    @tool
    def look(ctx: ToolContext) -> None:
        seen.append((ctx.context, ctx.metadata))

    front = dock([], checkpoint=checkpoint, **SUBMITS)
    options = {
        "session_namespace": "acme",
        "principal": "ann",
        "metadata": {"n": 1},
        "system_prompt": "Be brief.",
    }
    run_id = await front.submit("Look.", session_id="s", **options)
    (listed,) = (await front.list_runs(status="queued", session_namespace="acme", principal="ann")).items
    assert (listed.run_id, listed.status, listed.agent) == (run_id, "queued", "support")
    events = asyncio.create_task(collect(front.events(run_id, session_id="s", session_namespace="acme")))

    await dock([], checkpoint=checkpoint, **worker_options("sales")).initialize()
    await dock(
        model := ScriptedModel([call("look"), "Seen."]), look, checkpoint=checkpoint, **WORKS
    ).initialize()

    assert ((await events)[0].type, (await events)[-1].type) == ("run.started", "run.completed")
    assert (seen, model.requests[0].system_prompt) == ([(("ann", "acme"), {"n": 1})], "Be brief.")
    assert not (await front.list_runs(status="queued", session_namespace="acme")).items


async def test_runs_start_in_the_order_in_which_they_were_accepted_or_fell_due(dock, checkpoint):
    agents = [dock(echo, checkpoint=checkpoint, **WORKS) for _ in range(2)]
    never = await agents[0].submit("Tomorrow.", session_id="s", at=datetime.now(UTC) + timedelta(days=1))
    for number in range(8):
        await agents[number % 2].submit(f"m{number}", session_id="s")
    await ended(agents[0], await agents[0].submit("Soon.", session_id="s", after=0.3))

    assert await said(agents[0]) == [*[f"m{number}" for number in range(8)], "Soon."]
    assert (await agents[0].get_run(never)).status == "queued"


async def test_callers_that_wait_share_that_order_across_instances(dock, desk, database):
    agents = [dock(echo, *desk.tools, checkpoint=database.open(), **WORKS) for _ in range(2)]
    lines = agents[0]._runs.storage.lines
    await agents[0].stream("Slow.", session_id="s")
    await desk.entered.wait()
    waiting = []
    for number in range(6):
        agent = agents[number % 2]
        start = agent.submit if number == 3 else lambda *args, **ids: agent.run(*args, on_busy="wait", **ids)  # noqa: B023
        waiting.append(asyncio.create_task(start(f"m{number}", session_id="s")))

        async def in_line(count=number + 1):
            return (line := await lines.get("/s")) and len(line.items) == count

        await until(in_line)
    desk.proceed.set()
    await asyncio.gather(*waiting)
    assert await said(agents[0]) == ["Slow.", *[f"m{number}" for number in range(6)]]


async def test_a_prompt_that_doesnt_wait_never_overtakes_a_queued_run(dock):
    agent = dock(echo, **SUBMITS)
    await agent.submit("First.", session_id="s")
    with pytest.raises(SessionBusyError):
        await agent.run("Second.", session_id="s")


@pytest.mark.parametrize("ending", ["resume", "stop", "supersede"])
async def test_a_queued_run_waits_behind_an_approval_without_cancelling_it(dock, desk, checkpoint, ending):
    agent, plain = (
        dock(echo, *desk.tools, checkpoint=checkpoint, **WORKS),
        dock(echo, *desk.tools, checkpoint=checkpoint),
    )
    waiting = await agent.run("Refund.", session_id="s")
    run_id = await agent.submit("Next.", session_id="s")

    async def set_aside():
        return (await agent._runs.storage.lines.get("/s")).paused

    await until(set_aside)
    assert [(await agent.get_run(each)).status for each in (waiting.run_id, run_id)] == [
        "waiting_for_approval",
        "queued",
    ]
    with pytest.raises(ApprovalPendingError):
        await agent.run("Now.", session_id="s", on_busy="wait")

    if ending == "resume":
        await plain.resume(waiting.run_id, approve(waiting), session_id="s")
    elif ending == "stop":
        await plain.stop(waiting.run_id)
    else:
        await plain.run("Instead.", session_id="s", on_pending_approval="supersede")
    assert (await ended(agent, run_id)).status == "completed"


async def test_repeating_a_run_id_submits_one_run_that_a_caller_can_join(dock, checkpoint):
    agents = [dock(echo, checkpoint=checkpoint, **SUBMITS) for _ in range(3)]
    assert (
        await asyncio.gather(*[each.submit("Hi.", session_id="s", run_id="r") for each in agents])
        == ["r"] * 3
    )
    for other in ({"prompt": "Other.", "session_id": "s"}, {"prompt": "Hi.", "session_id": "t"}):
        with pytest.raises(RunConflictError):
            await agents[0].submit(**other, run_id="r")
    joined = await agents[0].stream("Hi.", session_id="s", run_id="r")

    await dock(echo, checkpoint=checkpoint, **WORKS).initialize()
    assert (await joined.result()).text == "Re: Hi."
    await agents[1].submit("Hi.", session_id="s", run_id="r")
    await ended(agents[1], await agents[1].submit("Last.", session_id="s"))
    assert await said(agents[0]) == ["Hi.", "Last."]


async def test_stop_withdraws_a_queued_run_from_any_instance(dock, sqlite):
    agent, other = dock(echo, checkpoint=sqlite.open(), **WORKS), dock([], checkpoint=sqlite.open())
    run_id = await agent.submit("A private prompt.", session_id="s", after=timedelta(days=1))
    events = asyncio.create_task(collect(agent.events(run_id, session_id="s")))

    assert sorted(await asyncio.gather(other.stop(run_id), agent.stop(run_id))) == [False, True]
    assert [event.type for event in await events] == ["run.cancelled"]
    assert (await agent.recover(run_id, session_id="s")).status == "cancelled"
    assert b"private prompt" not in sqlite.dump()


async def test_a_stop_that_races_with_the_start_leaves_no_run_that_it_stopped_running(dock, checkpoint):
    agent = dock(ScriptedModel(echo, delay=0.01), checkpoint=checkpoint, **WORKS)
    for number in range(12):
        run_id = await agent.submit("Hi.", session_id=f"s{number}")
        await asyncio.sleep(number * 0.004)
        stopped = await agent.stop(run_id)
        assert (await ended(agent, run_id)).status == ("cancelled" if stopped else "completed")


async def test_deleting_a_session_deletes_its_queued_runs_and_retention_spares_them(dock, database):
    agent = dock(echo, checkpoint=database.open(), **WORKS)
    await agent.run("Hi.", session_id="used")
    runs = [await agent.submit("A private prompt.", session_id=each, after=3600) for each in ("used", "new")]

    assert await agent.delete_idle_sessions(0) == 0
    assert [await agent.delete_session(each) for each in ("used", "new")] == [True, True]
    assert [await agent.get_run(each) for each in runs] == [None, None]
    assert b"private prompt" not in database.dump()


async def test_a_context_for_that_fails_is_tried_again_and_loses_nothing(dock, caplog):
    failures = [OSError("Down."), StopIteration()]

    def context_for(principal, namespace):
        if failures:
            raise failures.pop()

    agent = dock(echo, name="support", context_for=context_for)
    await agent.submit("First.", session_id="s")
    await ended(agent, await agent.submit("Second.", session_id="s"))
    assert (await said(agent), caplog.text.count("is tried again in")) == (["First.", "Second."], 2)


async def test_one_tenants_backlog_doesnt_starve_the_others(dock, checkpoint):
    order = []

    def model(run):
        order.append(run.session_namespace)
        return ScriptedModel(["Done."])

    front = dock([], checkpoint=checkpoint, **SUBMITS)
    for number in range(60):
        await front.submit("Go.", session_id=f"s{number}", session_namespace="large")
    small = {name: await front.submit("Go.", session_id="s", session_namespace=name) for name in "abc"}

    worker = AgentDock(model, checkpoint=checkpoint, concurrency=2, **WORKS)
    await worker.initialize()
    for name, run_id in small.items():
        await ended(front, run_id, name)
    await until(lambda: len(order) == 63)
    await worker.close()
    assert max(map(order.index, small)) < 8


async def test_one_tenants_timers_dont_hold_up_a_later_one_of_another(dock, monkeypatch):
    monkeypatch.setattr("agentdock.work.worker._BATCH", 1)
    checkpoint = MemoryCheckpoint()
    front = dock([], checkpoint=checkpoint, **SUBMITS)
    for number, name in enumerate([*["large"] * 60, "small"]):
        await front.submit("Go.", session_id=f"s{number}", session_namespace=name, after=0.01)
    await asyncio.sleep(0.02)
    listed, put = [], checkpoint.store.put

    async def noting(collection, key, *args, **options):
        if collection == "lines" and key not in listed:
            listed.append(key)
        return await put(collection, key, *args, **options)

    monkeypatch.setattr(checkpoint.store, "put", noting)
    await dock(echo, checkpoint=checkpoint, **WORKS).initialize()
    await until(lambda: "small/s60" in listed)
    assert listed.index("small/s60") < 8


async def test_no_more_runs_are_worked_on_than_concurrency_allows(dock, desk):
    agent = dock(echo, *desk.tools, concurrency=3, **WORKS)
    runs = [await agent.submit("Slow.", session_id=f"s{number}") for number in range(8)]
    await until(lambda: len(desk.effects) == 3)
    await agent.run("A caller isn't counted.", session_id="other")
    assert len((await agent.list_runs(status="queued")).items) == 5
    desk.proceed.set()
    assert {(await ended(agent, each)).status for each in runs} == {"completed"}


async def test_a_large_prompt_a_typed_answer_and_a_screen_work_as_for_any_run(dock):
    class Answer(BaseModel):
        size: int

    async def check(parts):
        if "secret" in parts[0].text:
            raise RefusedError("It tells too much.")
        return parts

    agent = dock(
        lambda request: f'{{"size": {len(request.messages[-1].text)}}}', screen=Screen(prompt=check), **WORKS
    )
    run_id = await agent.submit("x" * 9_000_000, session_id="s", output_type=Answer)
    assert (
        await agent.recover(run_id, session_id="s", output_type=Answer, on_busy="wait")
    ).output.size == 9_000_000
    refused = await ended(agent, await agent.submit("My secret.", session_id="t"))
    assert (refused.error_code, await said(agent, "t")) == (
        "content_refused",
        ["[This message was withheld.]"],
    )


async def test_a_queued_run_fails_if_its_session_has_become_someone_elses(dock):
    agent = dock(echo, **WORKS)
    run_id = await agent.submit("Mine.", session_id="s", principal="ann", on_other_owner="refuse", after=0.5)
    await agent.run("First.", session_id="s", principal="bob")
    assert ((await ended(agent, run_id)).error_code, await said(agent)) == ("session_not_found", ["First."])


async def test_a_full_line_refuses_more(dock, monkeypatch):
    monkeypatch.setattr("agentdock.work.submitting.MAX_QUEUED", 3)
    agent = dock([], **SUBMITS)
    for _ in range(3):
        await agent.submit("Hi.", session_id="s")
    with pytest.raises(QueueFullError):
        await agent.submit("Hi.", session_id="s", run_id="refused")
    assert (await agent.get_run("refused"), len((await agent.list_runs()).items)) == (None, 3)


@pytest.mark.parametrize(
    "options",
    [{"at": datetime(2030, 1, 1)}, {"after": -1}, {"after": 1, "at": datetime.now(UTC)}, {"on_busy": "wait"}],
)
async def test_wrong_arguments_are_refused(dock, options):
    with pytest.raises(InvalidArgumentError):
        await dock([], **WORKS).submit("Hi.", session_id="s", **options)


async def test_work_needs_a_name(dock):
    with pytest.raises(InvalidArgumentError, match="needs a name"):
        dock([], context_for=lambda principal, namespace: None)
    with pytest.raises(InvalidArgumentError, match="a name"):
        await dock([]).submit("Hi.", session_id="s")


async def test_an_approval_expires_by_itself_in_every_namespace(dock, desk, checkpoint):
    front = dock(echo, *desk.tools, checkpoint=checkpoint, **SUBMITS)
    runs = {
        name: await front.run("Refund.", session_id="s", session_namespace=name, approval_timeout=0.2)
        for name in "ab"
    }
    await dock(echo, *desk.tools, checkpoint=checkpoint, **WORKS).initialize()

    for name, waiting in runs.items():

        async def completed(name=name, run_id=waiting.run_id):
            return (await front.get_run(run_id, session_namespace=name)).status == "completed"

        await until(completed)
        result = await front.recover(waiting.run_id, session_id="s", session_namespace=name)
        assert (codes(result), result.decisions[0].outcome, desk.effects) == (
            ["tool_rejected"],
            "expired",
            [],
        )


async def test_retention_takes_an_expired_approval_that_nothing_will_continue(dock, desk, checkpoint):
    plain, front = (dock(echo, *desk.tools, checkpoint=checkpoint, **each) for each in ({}, SUBMITS))
    await plain.run("Refund.", session_id="expired", session_namespace="a", approval_timeout=0.001)
    await plain.run("Refund.", session_id="waiting")
    await front.run("Refund.", session_id="continued", approval_timeout=0.001)
    await asyncio.sleep(0.05)
    assert await plain.delete_idle_sessions(0, all_namespaces=True) == 1
    assert {each.session_id for each in (await plain.list_sessions()).items} == {"waiting", "continued"}


async def test_runs_of_all_namespaces_are_listed_together(dock, desk):
    agent = dock([call("refund", {"order_id": "A17", "amount": 25})] * 2 + ["Hi."], *desk.tools)
    for name in ("acme", "bolt"):
        await agent.run("Go.", session_id="s", session_namespace=name, principal=name)

    for principal, expected in ((None, {"acme", "bolt"}), ("acme", {"acme"})):
        page = await agent.list_runs(status="waiting_for_approval", principal=principal, all_namespaces=True)
        assert {run.session_namespace for run in page.items} == expected

    (waiting,) = (await agent.list_runs(session_namespace="acme")).items
    await agent.stop(waiting.run_id, session_namespace="acme")
    await agent.run("Hi.", session_id="s", session_namespace="cole")
    for status, expected in (
        (None, ["cole", "bolt", "acme"]),
        ("completed", ["cole"]),
        ("cancelled", ["acme"]),
        ("failed", []),
    ):
        page = await agent.list_runs(status=status, all_namespaces=True)
        assert [run.session_namespace for run in page.items] == expected

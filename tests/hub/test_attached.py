"""`AgentDock` agents that the host attaches."""

import asyncio
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import replace
from datetime import timedelta
from itertools import count

import pytest

from agentdock import AgentDock, ToolContext, tool
from agentdock_checkpoint import MemoryCheckpoint
from agentdock_contracts import ReasoningPart, Usage
from agentdock_hub import Attached, Hub, Reviewer
from agentdock_models import ModelError, ScriptedModel
from support.serving import until

USAGE = Usage(input_tokens=100, cached_input_tokens=40, output_tokens=10, cost=0.25)
CURRENT_USER = ContextVar("current_user", default=None)


class Severable(MemoryCheckpoint):
    """Stops renewing the leases in `severed`, as if their process had died."""

    def __init__(self):
        super().__init__()
        self.tokens, self.severed = set(), set()

    async def acquire(self, lease, ttl):
        self.tokens.add(lease.token)
        return await super().acquire(lease, ttl)

    async def renew(self, leases, ttl):
        await super().renew([lease for lease in leases if lease.token not in self.severed], ttl)
        return list(leases)


class Desk:
    """An agent that refunds each order which its prompt names, and the host's side of it."""

    def __init__(self, checkpoint=None, authorize=None, **options):
        self.refunds, self.namespaces, self.directory_is_up = [], {"reviewer": ["acme"]}, True
        self.ambient_users, self.gate, self.lookups = [], asyncio.Event(), 0

        @tool(requires_approval=True, authorize=authorize)
        def refund(order: str, ctx: ToolContext, notify: bool = True) -> str:
            """Refund an order."""
            self.ambient_users.append(CURRENT_USER.get())
            self.refunds.append((order, ctx.context))
            return "Refunded."

        self.agent = AgentDock(ScriptedModel(self._reply), tools=[refund], checkpoint=checkpoint, **options)
        attached = Attached(self.agent, context_for=self._context_for, namespaces_for=self._namespaces_for)
        self.agents = {"support": attached}

    async def ask(self, prompt, session="s1", namespace="acme", **options):
        where = {"session_id": session, "session_namespace": namespace}
        return await self.agent.run(prompt, principal="user-1", **where, **options)

    async def finished(self, run):
        async def ended():
            info = await self.agent.get_run(run.run_id, session_namespace="acme")
            return info.status not in ("running", "waiting_for_approval")

        await until(ended)
        return await self.agent.recover(run.run_id, session_id=run.session_id, session_namespace="acme")

    async def _reply(self, request):
        last = request.messages[-1]
        if last.role == "user" and last.text.startswith("refund"):
            calls = [ScriptedModel.call("refund", {"order": order}) for order in last.text.split()[1:]]
            return [ReasoningPart(text="Hm."), *calls, USAGE]
        if last.text == "wait":
            await self.gate.wait()
        return {"fail": ModelError("Down."), "free": "It's free."}.get(last.text, ["All done.", USAGE])

    def _context_for(self, principal, namespace):
        self.lookups += 1
        if not self.directory_is_up:
            raise ConnectionError("The directory is down.")
        return {"user": principal, "tenant": namespace}

    async def _namespaces_for(self, reviewer):
        return self.namespaces.get(reviewer.name, [])


@pytest.fixture
async def open_desk():
    async def open_desk(checkpoint=None, **options):
        desk = Desk(checkpoint, **options)
        await stack.enter_async_context(desk.agent)
        return desk

    async with AsyncExitStack() as stack:
        yield open_desk


@pytest.fixture
async def desk(open_desk):
    return await open_desk()


def outcomes(changes):
    return sorted((each["summary"], each["status"], each["decidedBy"]) for each in changes)


def releases(outcomes):
    """The decision, who made it, whether the call was released, and why."""
    return sorted(
        (each["status"], each.get("decidedBy"), each["release"]["released"], each["release"]["cause"])
        for each in outcomes
    )


async def history(reviewer):
    """As `releases`, after checking that the timeline says the same."""
    (session,) = await reviewer.sessions()
    told = {each["id"]: each["outcome"] for each in await reviewer.timeline(session) if "outcome" in each}
    found = releases(await reviewer.changes(state="decided"))
    assert releases(told.values()) == found
    return found


async def test_a_run_resumes_once_as_its_requester_when_each_request_is_decided(database, open_desk, start):
    desks = [await open_desk(database.open()) for _ in range(2)]
    sites = [await start(database.open(), agents=desk.agents) for desk in desks]
    reviewers = [site.reviewer() for site in sites]
    run = await desks[0].ask("refund A B C")
    await asyncio.gather(*[site.hub.sync("support", "acme") for site in sites])
    a, b, c = sorted(await reviewers[1].changes(), key=lambda change: change["summary"])
    detail = await reviewers[0].get(f"changes/{a['ref']}")
    assert (detail["principal"], detail["project"]) == ("user-1", "support:acme")
    assert [(each["label"], each["text"]) for each in detail["blocks"]] == [
        ("order", "A"),
        ("notify (default)", "true"),
    ]

    assert (await reviewers[0].decide(b, False, "Too old.")).is_success
    assert (
        await desks[0].agent.get_run(run.run_id, session_namespace="acme")
    ).status == "waiting_for_approval"
    replies = await asyncio.gather(*[reviewer.decide(change) for reviewer in reviewers for change in (a, c)])
    assert sorted(reply.status_code for reply in replies) == [200, 200, 409, 409]

    result = await desks[0].finished(run)
    context = {"user": "user-1", "tenant": "acme"}
    assert sorted(desks[0].refunds + desks[1].refunds) == [("A", context), ("C", context)]
    decisions = [(each.approved, each.reason, each.decided_by) for each in result.decisions]
    assert decisions == [(True, None, "reviewer"), (False, "Too old.", "reviewer"), (True, None, "reviewer")]
    await asyncio.gather(*[site.hub.sync("support", "acme") for site in sites])
    await reviewers[0].sees("done")
    tally = {"calls": 2, "inputTokens": 120, "outputTokens": 20, "cacheReadTokens": 80, "cost": 0.5}
    assert [(row[2], each) for row, each in (await reviewers[1].usage()).items()] == [("scripted", tally)]


async def test_a_reviewer_sees_only_the_namespaces_that_the_host_names(desk, start):
    site = await start(agents=desk.agents)
    names = [None, "acme", "acme/", "*", "é :"]
    desk.namespaces = {f"reviewer-{number}": [name] for number, name in enumerate(names)}
    for number, name in enumerate(names):
        await desk.ask(f"refund {number}", "a/b c", name)
        await site.hub.sync("support", name)
    (first,) = await site.reviewer("reviewer-0").changes()
    for number in range(1, len(names)):
        reviewer = site.reviewer(f"reviewer-{number}")
        assert [change["summary"] for change in await reviewer.changes()] == [f"order: {number}"]
        (session,) = await reviewer.sessions()
        assert (await reviewer.timeline(session))[0]["text"] == f"refund {number}"
        assert (await reviewer.decide(first)).status_code == 404
    outsider = site.reviewer("outsider", ["*", "support"])
    lists = (outsider.sessions, outsider.changes, outsider.usage)
    assert [await each(project=project) for project in ("", "support:acme") for each in lists] == [
        [],
        [],
        {},
    ] * 2


async def test_the_timeline_shows_steered_and_edited_prompts_as_the_users(desk, start):
    reviewer = (await start(agents=desk.agents)).reviewer()
    where = {"session_id": "s1", "session_namespace": "acme", "principal": "user-1"}
    run = await desk.agent.stream("wait", **where)
    await desk.agent.stream("steered", on_busy="steer", **where)
    desk.gate.set()
    await desk.ask("refund A", replacing=(await run.result()).messages[0].message_id)
    timeline = await reviewer.timeline(await reviewer.sees("waiting"))
    assert [each["text"] for each in timeline if each["kind"] == "prompt"] == ["wait", "steered", "refund A"]
    assert {each["text"] for each in timeline if each["kind"] == "text"} == {"All done."}


async def test_the_timeline_has_every_run_and_follows_the_next_until_it_is_stopped(desk, start):
    reviewer = (await start(agents=desk.agents)).reviewer()
    await desk.ask("fail")
    await desk.ask("refund A")
    session = await reviewer.sees("waiting")
    told = [
        (entry["kind"], entry["text"]) for entry in await reviewer.timeline(session) if not entry["draft"]
    ]
    assert [kind for kind, _ in told if kind != "usage"] == [
        "prompt",
        "error",
        "prompt",
        "reasoning",
        "tool",
        "approval",
    ]
    assert {("prompt", "refund A"), ("error", "Down. (model_failed)")} <= set(told)

    batches = reviewer.follow(session)

    async def comes(**wanted):
        async for batch in batches:
            if found := [entry for entry in batch if wanted.items() <= entry.items()]:
                return found[0]
        raise AssertionError(wanted)

    await comes(kind="approval")
    await reviewer.decide((await reviewer.changes())[0])
    assert (await comes(kind="approval"))["outcome"]["decidedBy"] == "reviewer"
    await comes(kind="text", text="All done.", draft=False)
    waiting = asyncio.create_task(desk.ask("wait", on_busy="wait"))
    await comes(kind="prompt", text="wait")
    stopped = (await reviewer.stop(session)).json()
    assert (stopped["status"], stopped["stoppedBy"], (await waiting).status) == (
        "stopped",
        "reviewer",
        "cancelled",
    )
    await comes(kind="note")
    await batches.aclose()
    assert (await reviewer.stop(session)).status_code == 409


async def test_stop_withholds_what_a_run_waits_for_and_an_approval_stays_in_the_history(desk, start):
    reviewer = (await start(agents=desk.agents)).reviewer()
    await desk.ask("refund A B")
    session = await reviewer.sees("waiting")
    await reviewer.decide((await reviewer.changes())[0])
    await reviewer.stop(session)
    assert await history(reviewer) == [
        ("approved", "reviewer", False, "stopped"),
        ("rejected", "reviewer", False, "stopped"),
    ]
    assert desk.refunds == []


async def test_an_approval_stays_one_when_another_request_of_its_run_expires(clock, desk, start):
    clock.ahead = timedelta(hours=-1)  # The hub takes decisions until the test lets the time pass.
    site = await start(clock, agents=desk.agents)
    reviewer, run = site.reviewer(), await desk.ask("refund A B", approval_timeout=0.001)
    await reviewer.decide((await until(reviewer.changes))[0], reason="Fine.")
    clock.ahead = timedelta()
    await desk.finished(run)

    async def settled():
        return all(each["release"] for each in await reviewer.changes(state="decided"))

    await until(settled)
    assert await history(reviewer) == [
        ("approved", "reviewer", False, "expired"),
        ("expired", None, False, "expired"),
    ]
    assert {each["reason"] for each in await reviewer.changes(state="decided")} == {"Fine.", None}


@pytest.mark.parametrize("approved", [True, False])
async def test_a_decision_that_the_application_overrules_stays_in_the_history(approved, desk, start):
    site = await start(agents=desk.agents)
    reviewer, run = site.reviewer(), await desk.ask("refund A B")
    await reviewer.decide(
        (await until(reviewer.changes))[0], approved, "The run ended before it was resumed."
    )
    other = {"approved": not approved, "decided_by": "ops"}
    decisions = [{"approval_id": each.approval_id, **other} for each in run.approval_requests]
    await desk.agent.resume(run.run_id, decisions, session_id="s1", session_namespace="acme")
    await site.hub.sync("support", "acme")
    here, there = ("approved", "rejected") if approved else ("rejected", "approved")
    assert set(await history(reviewer)) == {
        (here, "reviewer", not approved, "decided_elsewhere"),
        (there, "ops", not approved, there),
    }


async def test_a_run_with_one_unpriced_call_marks_its_sum(start):
    @tool
    def look() -> str:
        """Look."""
        return "Seen."

    replies = [[ScriptedModel.call("look", {}), USAGE], ["Done.", Usage(input_tokens=5, output_tokens=5)]]
    async with AgentDock(ScriptedModel(replies), tools=[look]) as agent:
        await agent.run("Look.", session_id="s1")
        attached = Attached(agent, context_for=lambda *_: None, namespaces_for=lambda _: [None])
        usage = (await (await start(agents={"a": attached})).reviewer().sees("done"))["usage"]
    assert (usage["calls"], usage["unpricedCalls"], usage["cost"]) == (2, 1, 0.25)


async def test_no_run_is_missed_when_the_hubs_clock_is_ahead_of_the_agents(clock, desk, start):
    clock.ahead = timedelta(hours=1)
    site = await start(clock, agents=desk.agents)
    for name in "AB":
        await site.hub.sync("support", "acme")
        await desk.ask(f"refund {name}", name)
    await site.hub.sync("support", "acme")
    assert len(await site.reviewer().changes()) == 2


async def test_what_happens_to_a_run_outside_the_hub_has_the_last_word(desk, start):
    site = await start(agents=desk.agents)
    reviewer, where = site.reviewer(), {"session_namespace": "acme"}
    resumed, stopped, _ = [
        await desk.ask(f"refund {name}", name) for name in ("resumed", "stopped", "deleted")
    ]
    await site.hub.sync("support", "acme")
    changes = await reviewer.changes()
    decision = {
        "approval_id": resumed.approval_requests[0].approval_id,
        "approved": False,
        "decided_by": "elsewhere",
    }
    await desk.agent.resume(resumed.run_id, [decision], session_id="resumed", **where)
    await desk.agent.stop(stopped.run_id, **where)
    await desk.agent.delete_session("deleted", **where)

    assert [(await reviewer.decide(change)).status_code for change in changes] == [409] * 3
    assert outcomes(await reviewer.changes(state="decided")) == [
        ("order: deleted", "expired", None),
        ("order: resumed", "rejected", "elsewhere"),
        ("order: stopped", "expired", None),
    ]
    await site.hub.sync("support", "acme")
    assert [each["status"] for each in await reviewer.sessions()] == ["terminated", "stopped", "done"]
    (entry,) = await reviewer.timeline(await reviewer.sees("terminated"))
    assert entry["text"] == "The transcript was deleted."


async def test_an_expired_request_cant_be_approved(desk, start):
    site = await start(agents=desk.agents)
    await desk.ask("refund A", approval_timeout=0.01)
    (change,) = await until(lambda: site.reviewer().changes(state="decided"))
    assert (await site.reviewer().decide(change)).json()["code"] == "expired"
    assert desk.refunds == []


async def test_a_decision_whose_resume_failed_is_reported_once_and_delivered_unasked(desk, start, caplog):
    reviewer, run = (await start(agents=desk.agents)).reviewer(), await desk.ask("refund A")
    (change,) = await until(reviewer.changes)
    desk.directory_is_up = False
    reply = await reviewer.decide(change)
    assert (reply.status_code, reply.json()["code"]) == (502, "resume_failed")
    assert "directory" not in reply.text
    await until(lambda: desk.lookups > 4)
    assert ((await reviewer.get("overview"))["failing"], desk.refunds) == (["support:acme"], [])
    assert caplog.text.count("The hub keeps trying.") == 1

    desk.directory_is_up = True
    assert ((await desk.finished(run)).status, len(desk.refunds)) == ("completed", 1)


@pytest.mark.parametrize("namespace", ["acme", "a:b", None])
async def test_a_hub_that_starts_delivers_what_an_earlier_one_left(sqlite, desk, start, namespace):
    desk.namespaces, desk.directory_is_up = {"reviewer": [namespace]}, False
    site = await start(sqlite.open(), agents=desk.agents)
    await desk.ask("refund A", namespace=namespace)
    await site.reviewer().decide((await until(site.reviewer().changes))[0])
    await site.hub.close()

    desk.directory_is_up = True
    async with Hub(sqlite.open(), agents=desk.agents):
        assert await until(lambda: desk.refunds) == [("A", {"user": "user-1", "tenant": namespace})]


async def test_an_approved_run_whose_process_died_is_recovered_as_its_requester(
    sqlite, open_desk, start, tune
):
    storage, asked = Severable(), asyncio.Event()

    async def authorize(call, context):
        if context and not asked.is_set():
            asked.set()
            await asyncio.Event().wait()
        return True

    tune("maintenance._DELIVERY_SECONDS", 600)
    dying = await open_desk(storage, authorize=authorize, lease_ttl=1, concurrency=0)
    site = await start(sqlite.open(), agents=dying.agents)
    run = await dying.ask("refund A")
    deciding = asyncio.create_task(site.reviewer().decide((await until(site.reviewer().changes))[0]))
    await asked.wait()
    await site.hub.close()
    storage.severed.update(storage.tokens)

    tune("maintenance._DELIVERY_SECONDS", 0.05)
    desk = await open_desk(storage, authorize=authorize)
    async with Hub(sqlite.open(), agents=desk.agents):
        assert await until(lambda: desk.refunds) == [("A", {"user": "user-1", "tenant": "acme"})]
        assert (await desk.finished(run)).status == "completed"
    await dying.agent.close(grace_period=0)
    await deciding
    assert dying.refunds == []


async def test_a_context_for_that_hangs_holds_up_neither_the_reviewer_nor_a_later_try(desk, start, tune):
    async def context_for(principal, namespace):
        await desk.gate.wait()

    async def reviewer_for(request):
        return Reviewer(name="reviewer")

    tune("attached.sources._HOST_SECONDS", 0.05)
    agents = {"support": replace(desk.agents["support"], context_for=context_for)}
    reviewer = (await start(agents=agents, reviewer_for=reviewer_for)).reviewer()
    await desk.ask("refund A")
    assert (await reviewer.decide((await until(reviewer.changes))[0])).status_code == 502
    desk.gate.set()
    await until(lambda: desk.refunds)


async def test_a_deleted_session_takes_its_arguments_along_and_leaves_the_decision(sqlite, desk, start):
    site = await start(sqlite.open(), agents=desk.agents)
    reviewer = site.reviewer()
    for name in ("opened", "unopened", "kept"):
        run = await desk.ask(f"refund secret-{name}", name)
        await reviewer.decide((await until(reviewer.changes))[0], reason="Fine.")
        await desk.finished(run)
    changes = {change["sessionId"]: change for change in await reviewer.changes(state="decided")}
    for name in ("opened", "unopened"):
        await desk.agent.delete_session(name, session_namespace="acme")
    shown = await reviewer.get(f"changes/{changes['opened']['ref']}")
    assert (shown["blocks"], shown["summary"], shown["principal"]) == ([], "(deleted)", None)
    assert (shown["status"], shown["decidedBy"], shown["reason"]) == ("approved", "reviewer", "Fine.")

    async with Hub(sqlite.open(), agents=desk.agents):
        await until(lambda: b"secret-unopened" not in sqlite.dump())
    assert (b"secret-opened" in sqlite.dump(), b"secret-kept" in sqlite.dump()) == (False, True)


async def test_an_old_session_goes_unless_it_waits_and_its_usage_stays_counted_once(clock, desk, start, tune):
    tune("maintenance._DELETION_SECONDS", 0.02)
    site = await start(clock, agents=desk.agents, retention=timedelta(days=90))
    reviewer = site.reviewer()
    await desk.ask("refund A", "waits")
    await desk.ask("hello", "ended")
    await reviewer.sees("done")
    clock.ahead = timedelta(days=91)

    async def only_one_is_left():
        return [session["id"] for session in await reviewer.sessions()] == ["waits"]

    await until(only_one_is_left)
    await (await start(clock, agents=desk.agents)).hub.sync("support", "acme")
    assert sum(each["calls"] for each in (await reviewer.usage(days=100)).values()) == 2


async def test_stop_ends_a_run_that_began_after_the_last_reading(desk, start, tune):
    tune("attached.mirror._INTERVAL", 600)
    tune("attached.mirror._LONG_INTERVAL", 600)
    await desk.ask("hello")
    reviewer = (await start(agents=desk.agents)).reviewer()
    session = await reviewer.sees("done")
    run = await desk.agent.stream("wait", session_id="s1", session_namespace="acme")
    assert (await reviewer.stop(session)).json()["stoppedBy"] == "reviewer"
    assert (await run.result()).status == "cancelled"


async def test_a_crash_at_any_write_still_gives_one_resume_and_exact_usage(mortal, desk, start):
    site = await start(mortal, agents=desk.agents)
    reviewer = site.reviewer()

    async def review(run):
        await site.hub.sync("support", "acme")
        for change in await reviewer.changes():
            await reviewer.decide(change)
        if not mortal.died:
            await desk.finished(run)
        await site.hub.sync("support", "acme")
        return sum(each["calls"] for each in (await reviewer.usage()).values())

    for writes in count():
        run = await desk.ask("refund A", f"s{writes}")
        mortal.writes_left = writes
        await asyncio.gather(review(run), return_exceptions=True)
        died = mortal.died
        mortal.revive()
        assert (await review(run), len(desk.refunds)) == (2 * (writes + 1), writes + 1)
        if not died:
            break
    assert writes >= 8
    assert {each["status"] for each in await reviewer.changes(state="decided")} == {"approved"}


async def test_a_backlog_of_many_pages_is_counted_once_by_hubs_that_read_it_together(
    sqlite, desk, start, tune
):
    tune("attached.mirror._PAGE", 7)
    sites = [await start(sqlite.open(), agents=desk.agents) for _ in range(2)]
    for total in (40, 80):
        for number in range(40):
            await desk.ask("free" if number % 10 == 0 else "hello", f"s{number % 3}")
        await asyncio.gather(*[site.hub.sync("support", "acme") for site in sites])
        usage = (await sites[0].reviewer().usage()).values()
        figures = [sum(each[name] for each in usage) for name in ("calls", "unpricedCalls", "cost")]
        assert figures == [total, total / 10, total * 0.9 * 0.25]
        assert sum(each["usage"]["calls"] for each in await sites[1].reviewer().sessions()) == total


async def test_a_run_whose_agent_is_closed_shows_as_failing_and_other_projects_still_work(desk, start):
    site = await start(agents=desk.agents)
    await (await site.client()).propose()
    await desk.agent.close()
    overview = await site.reviewer().get("overview")
    assert (overview["failing"], overview["pending"]) == (["support:acme"], 1)


async def test_a_resumed_run_inherits_nothing_from_the_reviewers_request(desk, start):
    async def reviewer_for(request):
        CURRENT_USER.set("reviewer")
        return Reviewer(name="reviewer")

    reviewer = (await start(agents=desk.agents, reviewer_for=reviewer_for)).reviewer()
    run = await desk.ask("refund A")
    await reviewer.decide((await until(reviewer.changes))[0])
    await desk.finished(run)
    assert desk.ambient_users == [None]


async def test_a_call_too_large_to_show_cant_be_approved(desk, start):
    reviewer = (await start(agents=desk.agents)).reviewer()
    await desk.ask("refund " + "A" * 4_200_000)
    (change,) = await until(lambda: reviewer.changes(state="decided"))
    assert "the limit is" in change["reason"]
    assert (await reviewer.decide(change)).status_code == 409


async def test_a_run_that_lost_its_lease_shows_as_orphaned_and_can_be_stopped(open_desk, start):
    storage = Severable()
    dying = await open_desk(storage, lease_ttl=0.5)
    await dying.agent.stream("wait", session_id="s", session_namespace="acme")
    storage.severed.update(storage.tokens)
    reviewer = (await start(agents=(await open_desk(storage)).agents)).reviewer()
    session = await reviewer.sees("orphaned")
    assert (await reviewer.stop(session)).json()["status"] == "stopped"
    await dying.agent.close(grace_period=0)


async def test_reviewers_are_never_asked_a_users_question_and_see_the_runs_that_follow(dock, start):
    @tool
    async def order(ctx: ToolContext) -> list:
        return [await ctx.ask("Which size?"), await ctx.wait_for("paid")]

    script = [ScriptedModel.call("order", {}), "Ordered.", "Shipped."]
    agent = dock(script, order, name="shop", context_for=lambda *_: None)
    site = await start(agents={"shop": Attached(agent, namespaces_for=lambda _: [None])})
    reviewer, waiting = site.reviewer(), await agent.run("Order.", session_id="s")
    await agent.submit("Later.", session_id="s", after=3600)
    await agent.stop(await agent.submit("Never.", session_id="s", after=3600))

    session = await reviewer.sees("waiting")
    assert await reviewer.changes() == []
    answer = {"approval_id": waiting.approval_requests[0].approval_id, "approved": True, "output": "L"}
    await agent.resume(waiting.run_id, [answer], session_id="s")
    await agent.signal("paid")

    async def shipped():
        return (await agent.get_session("s")).messages[-1].text == "Shipped."

    await until(shipped)
    entries = await reviewer.timeline(session)
    assert [each["text"] for each in entries if each["kind"] in ("prompt", "note", "text")] == [
        "Order.",
        "Waiting for the user: Which size?",
        "Ordered.",
        "Shipped.",
    ]


async def test_the_approval_of_a_run_that_was_queued_behind_a_later_one_reaches_the_inbox(open_desk, start):
    storage = MemoryCheckpoint()
    front, desk = await open_desk(storage, concurrency=0), await open_desk(storage)
    site = await start(agents=desk.agents)
    await front.agent.hosted("desk", None).submit("refund A", session_id="s1", session_namespace="acme")
    await front.ask("free")
    await site.hub.sync("support", "acme")
    await desk.agent.hosted("desk", None).initialize()

    await site.reviewer().decide((await until(site.reviewer().changes))[0])

    assert await until(lambda: desk.refunds) == [("A", {"user": None, "tenant": "acme"})]

"""Real processes whose work nobody recovers, resumes or waits for."""

import asyncio
import signal
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest

from agentdock import AgentClosedError

from .deployment import SHORT, until
from .orders import Order, audit_session, is_over
from .replicas import DiedError
from .shop import answer
from .worker import Trap

pytestmark = pytest.mark.timeout(400)
TENANTS = (None, "acme", "globex")
on_postgres = pytest.mark.parametrize("database", ["postgres"], indirect=True)


def pids(site, order, what):
    return [line["pid"] for line in site.ledger.lines(order, what)]


async def test_a_run_is_finished_elsewhere_after_sigterm_with_no_wait_for_its_lease(site):
    old = await site.worker()
    running = old.run("o1 notify poll lookup", session_id="s", run_id="o1")
    await site.effect("o1", "poll")
    new = await site.worker()
    await old.terminate()
    site.ledger.release()

    await site.reaches("completed", "o1")
    with pytest.raises((AgentClosedError, DiedError)):
        await running
    assert (await site.texts())[-1] == answer("o1")
    effects = [(line["what"], line["pid"]) for line in site.ledger.lines("o1")]
    assert effects == [("notify", old.pid), ("poll", old.pid), ("poll", new.pid), ("lookup", new.pid)]


async def test_callers_that_wait_in_two_processes_go_in_the_order_of_their_arrival(site):
    replicas, lines = [await site.replica(), await site.replica()], site.agent._runs.storage.lines
    calls = [replicas[0].run("o1 ship", session_id="s")]
    await site.effect("o1", "ship")
    for number in range(4):
        calls.append(replicas[number % 2].run(f"m{number}", session_id="s", on_busy="wait"))

        async def in_line(length=number + 1):
            return (line := await lines.get("/s")) and len(line.items) == length

        await until(in_line)
    site.ledger.release()
    await asyncio.gather(*calls)
    assert (await site.texts())[-8::2] == ["m0", "m1", "m2", "m3"]


async def test_runs_are_recovered_and_approvals_expire_in_every_namespace_by_their_own_agent(site):
    victim, other = await site.replica(name="shop", lease_ttl=SHORT), await site.worker("sales", lease_ttl=3)
    for name in TENANTS:
        where = {"session_namespace": name}
        await victim.run("hello", session_id="s", **where)
        victim.run(f"{name} poll", session_id="s", run_id="cut", **where)
        await site.effect(str(name), "poll")
    await victim.kill()
    front = await site.replica(name="shop", concurrency=0)
    for name in TENANTS:
        await front.run(
            "o2 refund", session_id="t", run_id="asks", approval_timeout=0.1, session_namespace=name
        )
    await front.kill()
    site.ledger.release()
    for name in TENANTS:
        await site.reaches("orphaned", "cut", name)
    await other.submit("o3 lookup", session_id="u", run_id="sales")
    await site.reaches("completed", "sales")
    assert [await site.status("asks", name) for name in TENANTS] == ["waiting_for_approval"] * 3

    heir = await site.worker()
    for name in TENANTS:
        await site.reaches("completed", "cut", name)
        await site.reaches("completed", "asks", name)
        assert pids(site, str(name), "poll") == [victim.pid, heir.pid]
    assert (pids(site, "o3", "lookup"), site.ledger.count("o2", "refund")) == ([other.pid], 0)


async def test_retention_takes_orphans_and_expired_approvals_that_no_agent_continues(site):
    victim = await site.victim()
    victim.run("o1 ship", session_id="s", run_id="o1")
    await site.agent.run("o2 refund", session_id="s", session_namespace="acme", approval_timeout=0.01)
    await site.effect("o1", "ship")
    await victim.kill()
    await site.orphaned("o1")
    assert await site.agent.delete_idle_sessions(0, all_namespaces=True) == 2


async def test_a_run_whose_process_dies_four_times_fails_and_the_next_one_starts(site):
    await site.agent.run("hello", session_id="s")
    front = await site.replica(name="shop", concurrency=0)
    await front.submit("o1 poll", session_id="s", run_id="o1")
    await front.submit("o2", session_id="s", run_id="o2")
    for deaths in range(4):
        victim = await site.worker(lease_ttl=SHORT)
        await until(lambda deaths=deaths: site.ledger.count("o1", "poll") > deaths)
        await victim.kill()
    await site.worker(lease_ttl=3)

    await site.reaches("completed", "o2")
    assert ((await site.agent.get_run("o1")).error_code, site.ledger.count("o1", "poll")) == (
        "run_crashed",
        4,
    )


@on_postgres
async def test_a_queue_carries_work_to_other_processes_despite_a_lost_job_and_a_killed_worker(site):
    jobs = f"{site.database.name}_queue.procrastinate_jobs"
    front = await site.worker(queue=True, concurrency=0)
    await front.submit("o1 poll sell", session_id="s", run_id="o1")

    def has_job():
        made = site.database.execute("SELECT to_regclass($1)", jobs)[0][0]
        return made and site.database.execute(f"SELECT id FROM {jobs}")

    await until(lambda: asyncio.to_thread(has_job), interval=0.1)
    await front.kill()
    await asyncio.to_thread(site.database.execute, f"TRUNCATE {jobs} CASCADE")
    victim = await site.worker(queue=True, lease_ttl=SHORT)
    await site.effect("o1", "poll")
    await victim.kill()
    site.ledger.release()
    heir, front = await asyncio.gather(
        site.worker(queue=True, lease_ttl=3), site.worker(queue=True, concurrency=0)
    )
    await site.reaches("completed", "o1")
    await front.signal("paid:o1", "first")
    await front.submit("o2 remind", session_id="s", run_id="o2")

    await check(site, [Order(id="o1", plan="poll sell"), Order(id="o2", plan="remind")], "s")
    assert [line["pid"] for line in site.ledger.lines()] == [victim.pid, *[heir.pid] * 5]


async def check(site, orders, session_id):
    await until(lambda: is_over(site.agent, orders, session_id=session_id), interval=0.2)
    violations = await audit_session(site.agent, site.ledger, orders, Counter(), session_id=session_id)
    assert {kind: cases for kind, cases in violations.items() if cases} == {}


class Trial:
    """One process submits two runs, signals the first and does the work, until its trap springs.

    Each trial's agent has a name of its own, so the next process to take the work is this one's heir.
    """

    def __init__(self, site, trap):
        self.site, self.trap, self.id = site, trap, f"w{trap.write}"
        self.orders = [Order(id=f"{self.id}a", plan="sell"), Order(id=f"{self.id}b", plan="remind")]
        self.unanswered = [*self.orders, "signal"]

    async def strike(self):
        """Returns whether the trap sprang."""
        self.victim = await self.site.replica(name=self.id, lease_ttl=SHORT, trap=self.trap)
        self.serving = asyncio.create_task(self._serve(self.victim))
        struck = asyncio.create_task(self.victim.struck.wait())
        await asyncio.wait([self.serving, struck], return_when=asyncio.FIRST_COMPLETED)
        struck.cancel()
        self.serving.cancel()
        if not self.victim.struck.is_set():
            await self.serving
            await self.victim.kill()
        return self.victim.struck.is_set()

    async def carry_on(self):
        heir = self.site.local(None, name=self.id, lease_ttl=3)
        heir.use_default_checkpoint(self.site.adapter)
        await heir.initialize()
        await self._serve(heir)
        await heir.close()

    async def carry_on_and_thaw(self):
        await self.carry_on()
        before = await self.site.agent.get_session(self.id)
        await self.victim.thaw()
        await self.victim.terminate()
        assert await self.site.agent.get_session(self.id) == before

    async def _serve(self, agent):
        """A client repeats only what got no answer."""
        with suppress(DiedError):
            for request in list(self.unanswered):
                if request == "signal":
                    await until(self._first_has_ended, interval=0.1)
                    await agent.signal(f"paid:{self.id}a", "first")
                else:
                    await agent.submit(request.prompt, session_id=self.id, run_id=request.id)
                self.unanswered.remove(request)
            await check(self.site, self.orders, self.id)

    async def _first_has_ended(self):
        return await self.site.status(f"{self.id}a") == "completed"


async def sweep(site, sequel, number):
    """Move the trap on until the work gets past it. Before one write is also after the one before."""

    async def follow_up(trial):
        try:
            await sequel(trial)
        except Exception as error:
            error.add_note(f"The signal came before write {trial.trap.write}.")
            raise

    heirs = set()
    async with asyncio.TaskGroup() as group:
        for first in count(1, 4):
            # They all poll in this process, so on a slow machine too many would never finish.
            while len(heirs) > 4:
                _, heirs = await asyncio.wait(heirs, return_when=asyncio.FIRST_COMPLETED)
            traps = [Trap(write=write, when="before", number=number) for write in range(first, first + 4)]
            trials = [Trial(site, trap) for trap in traps]
            sprang = await asyncio.gather(*(trial.strike() for trial in trials))
            for trial, struck in zip(trials, sprang, strict=True):
                if struck:
                    heirs.add(group.create_task(follow_up(trial)))
            if not any(sprang):
                break
    assert first > 40
    for status in ("queued", "running", "orphaned"):
        assert await site.listed(status) == []


async def test_submitted_runs_a_signal_and_a_timer_survive_a_kill_at_any_write(site):
    await sweep(site, Trial.carry_on, signal.SIGKILL)


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
async def test_a_worker_frozen_at_any_write_changes_nothing_once_it_is_replaced(site):
    await sweep(site, Trial.carry_on_and_thaw, signal.SIGSTOP)

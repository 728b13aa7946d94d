"""A signal at each storage write of a run and its resumes, before and after the write takes effect."""

import asyncio
import signal
from contextlib import suppress
from itertools import count

import pytest

from agentdock import AgentDockError
from agentdock_contracts import reduce_agent_events
from support.agents import codes, collect

from .replicas import DiedError
from .shop import answer
from .worker import Trap

PLAN = "lookup+notify+refund+wipe"
CHILD = f"delegate {PLAN}"
LEASE = 3
"""The waits for leases overlap, so this can be long enough for a busy machine."""


class Trial:
    """One run in a session and a process of its own, cut short by one trap."""

    def __init__(self, site, plan, trap):
        self.site, self.agent, self.trap = site, site.agent, trap
        self.id = f"{trap.when}-{trap.write}"
        self.prompt = f"{self.id} {plan}"
        self.told = None
        """The last result that the victim gave."""

    async def strike(self):
        """Returns whether the trap sprang."""
        self.victim = await self.site.replica(lease_ttl=LEASE, trap=self.trap)
        self.serving = asyncio.create_task(self._serve())
        struck = asyncio.create_task(self.victim.struck.wait())
        await asyncio.wait([self.serving, struck], return_when=asyncio.FIRST_COMPLETED)
        struck.cancel()
        return self.victim.struck.is_set()

    async def _serve(self):
        with suppress(DiedError):
            self.told = await self.victim.stream(self.prompt, session_id=self.id, run_id=self.id)
            while self.told.status == "waiting_for_approval":
                decisions = self.site.ledger.review(self.told)
                self.told = await self.victim.resume_stream(self.id, decisions, session_id=self.id)

    async def settle(self):
        """Wait until the run's status is stable, and check that the lists agree with it."""
        while await self.site.status(self.id) == "running":  # noqa: ASYNC110 (the database's clock ends it)
            await asyncio.sleep(0.5)
        status, session = await self.site.status(self.id), await self.agent.get_session(self.id)
        waits = bool(session and session.pending_approvals)
        assert waits == (status == "waiting_for_approval")
        assert waits == (self.id in await self.site.listed("waiting_for_approval"))
        if self.told:
            assert all(message in session.messages for message in self.told.messages)
        return status

    async def carry_on(self):
        """What a client does that wants its answer."""
        where = {"session_id": self.id, "on_busy": "wait"}
        status = await self.settle()
        if status:
            result = await self.agent.recover(self.id, **where)
        else:
            result = await self.agent.run(self.prompt, run_id=self.id, **where)
        while result.status == "waiting_for_approval":
            result = await self.agent.resume(self.id, self.site.ledger.review(result), **where)

        assert (result.status, result.text) == ("completed", answer(self.id))
        assert set(codes(result)) <= {"tool_rejected", "tool_outcome_unknown"}
        self._check_effects()
        replay = await collect(self.agent.events(self.id, session_id=self.id))
        seen = self.victim.seen
        rest = self.agent.events(self.id, session_id=self.id, after=seen[-1].logical_sequence if seen else 0)
        assert reduce_agent_events(seen + await collect(rest)) == reduce_agent_events(replay)
        assert await self.site.works(self.id)

    async def move_on(self):
        """What a client does that has given up, and sends another prompt."""
        status = await self.settle()
        assert await self.site.works(self.id, on_busy="wait", on_pending_approval="supersede")
        ending = {"orphaned": "failed", "waiting_for_approval": "cancelled"}.get(status, status)
        assert await self.site.status(self.id) == ending

    def _check_effects(self):
        """What the model was last told of each call is true, and no call was dropped."""
        body = next(
            body
            for body in reversed(self.site.provider.requests)
            if f"{self.id} {PLAN}" in str(body["messages"]) and "refund" in _results(body)
        )
        results = _results(body)
        assert results["lookup"] == "lookup done"
        assert "rejected" in results["wipe"]
        for name in ("notify", "refund"):
            if "outcome is unknown" not in results[name]:
                assert (results[name], self.site.ledger.count(self.id, name)) == (f"{name} done", 1)


def _results(body):
    messages = body["messages"]
    names = {call["id"]: call["function"]["name"] for each in messages for call in each.get("tool_calls", ())}
    return {names[each["tool_call_id"]]: each["content"] for each in messages if each["role"] == "tool"}


async def sweep(site, sequel, *, plan=PLAN, number=signal.SIGKILL):
    """Move the trap on until a run gets past it."""

    async def follow_up(trial):
        try:
            await sequel(trial)
        except Exception as error:
            error.add_note(f"The signal came {trial.trap.when} write {trial.trap.write}.")
            raise

    async with asyncio.TaskGroup() as group:
        for write in count(1):
            traps = [Trap(write=write, when=when, number=number) for when in ("before", "after")]
            trials = [Trial(site, plan, trap) for trap in traps]
            sprang = await asyncio.gather(*(trial.strike() for trial in trials))
            for trial, struck in zip(trials, sprang, strict=True):
                if struck:
                    group.create_task(follow_up(trial))
                else:
                    assert trial.told.status == "completed"
            if not any(sprang):
                break
    assert write > 10
    for status in ("running", "orphaned", "waiting_for_approval"):
        assert await site.listed(status) == []


@pytest.mark.parametrize("plan", [PLAN, CHILD], ids=["agent", "child"])
async def test_a_run_killed_at_any_write_can_be_finished(site, plan):
    await sweep(site, Trial.carry_on, plan=plan)


async def test_a_run_killed_at_any_write_can_be_left_behind(site):
    await sweep(site, Trial.move_on)


async def test_a_process_frozen_at_any_write_changes_nothing_once_it_is_replaced(site):
    async def replace_and_thaw(trial):
        async def stored():
            return await site.agent.get_session_history(trial.id), await site.agent.get_run(trial.id)

        await trial.carry_on()
        before = await stored()
        await trial.victim.thaw()
        with suppress(AgentDockError):
            await trial.serving
        await trial.victim.close(60)
        await trial.victim.kill()
        assert await stored() == before
        if trial.told and trial.told.status == "completed":
            assert trial.told == await site.agent.recover(trial.id, session_id=trial.id)

    await sweep(site, replace_and_thaw, number=signal.SIGSTOP)

"""A storm over work that has no caller. Users only submit and signal. Nobody recovers or resumes a run."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from agentdock import AgentDockError, StorageError, open_checkpoint
from faults.orders import Order, audit_session, is_over
from faults.replicas import DiedError
from faults.shop import NAP, Ledger, make_agent, script
from support.provider import Provider

from .cluster import FAULTS, LEASE, Cluster, raging
from .storm import PATIENCE, USERS, Report, sessions_for

PLANS = ["sell", "sell", "lookup+sell notify", "delegate sell", "lapse", "remind", "lookup+notify", "refund"]
TENANTS = 3


async def unattended_storm(
    database, *, runs, seed, faults=("deploy", *FAULTS), every=20, mixin=None, time_limit=1800
):
    began, counts = time.monotonic(), Counter()
    with TemporaryDirectory() as folder, Provider(partial(script, pace=0.002)) as provider:
        ledger = Ledger(Path(folder))
        cluster = Cluster(database, provider.base_url, ledger, Random(seed), counts, mixin=mixin, name="shop")
        # It has no name, so it only reads.
        reader = make_agent(open_checkpoint(database.url), provider.base_url, ledger)
        async with asyncio.timeout(time_limit), reader:
            users = _Users(cluster, reader, seed, counts)
            async with (
                cluster,
                raging(cluster, faults, runs=runs, every=every, seed=seed, counts=counts) as next_run,
            ):
                sessions = enumerate(sessions_for(runs).items())
                await asyncio.gather(*(users.visit(sessions, next_run) for _ in range(USERS)))
            violations = {}
            for where, orders in users.sessions:
                for kind, cases in (await audit_session(reader, ledger, orders, counts, **where)).items():
                    violations.setdefault(kind, []).extend(cases)
        violations |= {
            "repeated effects": ledger.repeated(),
            "unapproved effects": ledger.unapproved(),
            "invalid model requests": provider.refusals,
            "unexpected errors": users.errors,
        }
    return Report(seconds=time.monotonic() - began, counts=counts, violations=violations)


class _Users:
    def __init__(self, cluster, reader, seed, counts):
        self.sessions, self.errors = [], []
        self._cluster, self._reader, self._seed, self._counts = cluster, reader, seed, counts

    async def visit(self, sessions, next_run):
        """Submit all of a session's runs at once, send their signals, and wait for the end."""
        for number, (session_id, run_ids) in sessions:
            rng, namespace = Random(f"{self._seed} {session_id}"), f"tenant{number % TENANTS}"
            where, orders = {"session_id": session_id, "session_namespace": namespace}, []
            self.sessions.append((where, orders))
            for run_id in run_ids:
                await next_run()
                orders.append(await self._submit(run_id, rng, where))
            for order in orders:
                if "sell" in order.plan:
                    await asyncio.sleep(rng.uniform(0, 2 * NAP))
                    await self._signal(
                        order, "first", namespace, "repeated" if order.paid else "after submit"
                    )
                    if rng.random() < 0.5:
                        await self._signal(order, "second", namespace, "repeated")
            await self._wait(orders, where)
            for order in orders:
                if order.plan == "lapse":
                    await self._signal(order, "late", namespace, "late")

    async def _submit(self, run_id, rng, where):
        plan, after = rng.choice(PLANS), 2 * NAP if rng.random() < 0.2 else None
        order = Order(id=run_id, plan=plan, not_before=after and time.time() + after)
        if "sell" in plan and rng.random() < 0.3:
            await self._signal(order, "first", where["session_namespace"], "early")
        await self._send("submit", order.prompt, run_id=run_id, after=after, approval_timeout=NAP, **where)
        self._counts["delayed runs"] += bool(after)
        return order

    async def _signal(self, order, payload, namespace, kind):
        await self._send("signal", f"paid:{order.id}", payload, session_namespace=namespace)
        order.paid = True
        self._counts[f"signals {kind}"] += 1

    async def _send(self, method, *args, **options):
        """Until a replica accepts it. Like a gateway that times out, this leaves a slow call running."""
        while True:
            call = getattr(self._cluster.pick(), method)(*args, **options)
            await asyncio.wait([call], timeout=2 * LEASE)
            if call.done() and (error := call.exception()) is None:
                return
            if call.done() and not (isinstance(error, DiedError) or _is_passing(error)):
                self.errors.append(f"{method} {args[0]}: {error!r}")
                return
            self._counts["retries"] += 1
            await asyncio.sleep(0.05)

    async def _wait(self, orders, where):
        """The audit names whatever is still open when patience ends."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            await asyncio.sleep(0.3)
            with suppress(StorageError):
                if await is_over(self._reader, orders, **where):
                    return


def _is_passing(error):
    return isinstance(error, AgentDockError) and error.code in ("storage_unavailable", "agent_closed")

"""One bounded storm: a number of runs, a fault after every so many of them, and then the audit."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from agentdock import open_checkpoint
from faults.shop import Ledger, make_agent, script
from support.provider import Provider

from .audit import audit
from .clients import TURNS_PER_SESSION, Clients
from .cluster import FAULTS, Cluster, raging

USERS = 12
PATIENCE = 120
"""Seconds after which a turn or a call that hasn't ended counts as stuck."""


@dataclass(frozen=True, kw_only=True)
class Report:
    seconds: float
    counts: Counter
    violations: dict[str, list]

    @property
    def found(self):
        return {kind: cases for kind, cases in self.violations.items() if cases}

    def __str__(self):
        lines = [f"{count:7,}  {name}" for name, count in sorted(self.counts.items())]
        lines += [f"{len(cases):7,}  {kind} {cases[:3] or ''}" for kind, cases in self.violations.items()]
        return "\n".join([*map(str.rstrip, lines), f"{self.seconds:7.0f}  seconds"])


async def storm(database, *, runs, seed, faults=FAULTS, every=20, mixin=None, time_limit=1800):
    """The seed fixes the users' choices and the order of faults, but not where a fault lands."""
    began, counts = time.monotonic(), Counter()
    with TemporaryDirectory() as folder, Provider(partial(script, pace=0.002)) as provider:
        ledger = Ledger(Path(folder))
        cluster = Cluster(database, provider.base_url, ledger, Random(seed), counts, mixin=mixin)
        clients = Clients(cluster, ledger, counts)
        sessions = sessions_for(runs)
        async with asyncio.timeout(time_limit):
            async with cluster:
                async with raging(
                    cluster, faults, runs=runs, every=every, seed=seed, counts=counts
                ) as next_run:
                    stuck = await _visit(clients, sessions, next_run, seed)
                _, unanswered = await asyncio.wait(clients.calls, timeout=PATIENCE)
            async with make_agent(open_checkpoint(database.url), provider.base_url, ledger) as agent:
                violations = await audit(agent, ledger, provider, clients, sessions, counts)
    violations["stuck sessions"] += stuck + ["a call was never answered"] * len(unanswered)
    return Report(seconds=time.monotonic() - began, counts=counts, violations=violations)


def sessions_for(runs):
    """By session id, the ids of its runs."""
    return {
        f"s{first}": [f"o{number}" for number in range(first, min(first + TURNS_PER_SESSION, runs))]
        for first in range(0, runs, TURNS_PER_SESSION)
    }


async def _visit(clients, sessions, next_run, seed):
    """Returns what never ended."""
    queue, stuck = iter(sessions.items()), []

    async def user():
        for session_id, run_ids in queue:
            for run_id in run_ids:
                await next_run()
                try:
                    async with asyncio.timeout(PATIENCE):
                        await clients.take_turn(session_id, run_id, Random(f"{seed} {run_id}"))
                except TimeoutError:
                    stuck.append(f"{session_id}: {run_id} never ended")
                    break

    await asyncio.gather(*(user() for _ in range(USERS)))
    return stuck

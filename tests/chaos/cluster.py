"""Four replicas behind a load balancer, and the faults that befall them."""

import asyncio
import signal
from contextlib import asynccontextmanager
from random import Random

from faults.replicas import Replica

WORKERS = 4
LEASE = 1.5
FAULTS = ("kill", "freeze", "restart")


class Cluster:
    def __init__(self, database, base_url, ledger, rng, counts, *, mixin=None, **options):
        self.replicas = []
        self._database, self._rng, self._counts = database, rng, counts
        self._arguments = (database.url, base_url, ledger)
        self._options = {"mixin": mixin, "lease_ttl": LEASE, "latency": 0.02, **options}
        self._frozen = set()

    async def __aenter__(self):
        self.replicas = [await self._start() for _ in range(WORKERS)]
        return self

    async def __aexit__(self, *_):
        for replica in self.replicas:
            await replica.kill()

    def pick(self):
        """Any replica that isn't frozen now."""
        return self._rng.choice([replica for replica in self.replicas if replica not in self._frozen])

    async def kill(self):
        victim, successor = self.pick(), await self._start()
        self.replicas[self.replicas.index(victim)] = successor
        await victim.kill()
        self._counts["SIGKILL"] += 1

    async def deploy(self):
        """Replace each replica in turn."""
        for place, old in enumerate(self.replicas):
            self.replicas[place] = await self._start()
            await old.terminate()
            self._counts["SIGTERM"] += 1

    async def freeze(self):
        """The busiest replica, at whatever instruction it is, until its sessions have been taken over."""
        victim = max(self.replicas, key=lambda replica: len(replica.calls))
        self._frozen.add(victim)
        victim.send_signal(signal.SIGSTOP)
        await asyncio.sleep(2 * LEASE)
        await victim.thaw()
        self._frozen.remove(victim)
        self._counts["SIGSTOP"] += 1

    async def restart(self):
        """SQLite has no server, so there every process that has the file open dies at once."""
        if server := self._database.server:
            await asyncio.to_thread(server.kill)
            await asyncio.to_thread(server.start)
        elif self._database.url.startswith("sqlite:"):
            victims, self.replicas = self.replicas, [await self._start() for _ in range(WORKERS)]
            await asyncio.gather(*(victim.kill() for victim in victims))
        else:
            return
        self._counts["database restarts"] += 1

    async def _start(self):
        replica = await Replica.start(*self._arguments, **self._options)
        await replica.initialize()
        return replica


@asynccontextmanager
async def raging(cluster, faults, *, runs, every, seed, counts):
    """Gives a function to await before each run. It waits if the runs get ahead of the faults."""
    # Each fault comes up. Kills come three times as often as restarts, and freezes twice.
    deck = [*faults, *(fault for fault in ("kill", "kill", "freeze") if fault in faults)]
    schedule, due = (deck * runs)[: runs // every], asyncio.Queue(1)
    Random(seed).shuffle(schedule)

    async def next_run():
        counts["runs"] += 1
        if counts["runs"] % every == every // 2 and schedule:
            await due.put(schedule.pop())

    async def strike():
        while fault := await due.get():
            await getattr(cluster, fault)()

    async with asyncio.TaskGroup() as group:
        group.create_task(strike())
        yield next_run
        await due.put(None)

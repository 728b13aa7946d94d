"""What the processes of the background workloads do. Times are on the machine's monotonic clock."""

import asyncio
import os
import random
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from importlib import import_module

from .contenders import WORKERS
from .script import Script

_THREE_TOOLS = Script(tools=3, deltas=50)


class Marks:
    """When each run first got to each point, in this process."""

    def __init__(self):
        self.times = defaultdict(dict)

    def add(self, point, key):
        self.times[point].setdefault(key, time.monotonic())

    async def hold(self, key):
        """A tool that lasts for as long as its process."""
        self.add("held", key)
        await asyncio.Event().wait()

    async def reached(self, point, count):
        async with asyncio.timeout(120):
            while len(self.times[point]) < count:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        return self.times[point]


async def load(job):
    """Import the contender, and return the process's id."""
    job.kept["module"] = import_module(f"{__package__}.contenders.{WORKERS[job.contender]}")
    return os.getpid()


async def start(job, *, url, works=True, waiting=True, at=0):
    """Open the contender, not before `at`, for as long as the process lives."""
    await load(job)
    await asyncio.sleep(at - time.monotonic())
    marks, stack = job.kept["marks"], job.kept["stack"] = Marks(), AsyncExitStack()
    client = job.kept["module"].open_client(job.setup(url), marks, works=works, waiting=waiting)
    job.kept["client"] = await stack.enter_async_context(client)


async def reached(job, *, point, count):
    return await job.kept["marks"].reached(point, count)


async def send(job, *, keys, prompt=None, gap=0):
    """Submit the prompt for each key, or else send its signal, `gap` seconds apart on average."""
    client, sent, gaps = job.kept["client"], {}, random.Random(0)
    for key in keys:
        await asyncio.sleep(gaps.uniform(0.5, 1.5) * gap)
        sent[key] = time.monotonic()
        await (client.submit(prompt, key) if prompt else client.signal(key))
    return sent


async def throughput(job, *, url, runs):
    """Twenty callers submit runs, which this same process does. Every stored answer is checked afterwards."""
    await start(job, url=url, waiting=False)
    client, marks, keys = job.kept["client"], job.kept["marks"], [f"r{n}" for n in range(20 + runs)]

    async def work_through(first, stop):
        shared = iter(keys[first:stop])
        await asyncio.gather(*[send(job, keys=shared, prompt=_THREE_TOOLS.prompt) for _ in range(20)])
        await marks.reached("ended", stop)

    await work_through(0, 20)
    with job.timed(runs=runs):
        await work_through(20, len(keys))
    for key in keys:
        _THREE_TOOLS.check(await client.answer(key))
    figures = job.medians()
    return {"runs_per_s": 1000 / figures["wall_ms"], "cpu_ms": figures["cpu_ms"]}


async def idle(job, *, seconds):
    """The CPU that the process uses in each second of doing nothing, in ms."""
    with job.timed(runs=seconds):
        await asyncio.sleep(seconds)
    return job.medians()["cpu_ms"]

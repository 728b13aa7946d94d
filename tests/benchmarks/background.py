"""Work that goes on without its caller. Each round has new processes and an empty database."""

import asyncio
import os
import signal
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from statistics import median
from urllib.parse import urlsplit

from .compare import p99
from .contenders import WORKERS
from .script import check
from .workloads import ALONE, Target, Workload

_WAKES = 100
_HELD = 20
_SLEEPING = 100
_IDLE_SECONDS = 5
"""A worker looks for orphans once in this time."""


@asynccontextmanager
async def _processes(bench, contender, kind, count):
    """The database, then a way to call each process, with the process's id as its `pid`."""
    async with AsyncExitStack() as stack:
        place, calls = stack.enter_context(bench.place(kind)), []
        for number in range(count):
            worker = bench.worker(contender, role=f"background-{number}")
            stack.push_async_callback(worker.close)
            calls.append(partial(_call, worker))
        for call, pid in zip(calls, await asyncio.gather(*[call("load") for call in calls]), strict=True):
            call.pid = pid
        yield place, *calls


def _call(worker, function, **arguments):
    return worker.call(f"background_jobs.{function}", **arguments)


def _keys(count):
    return [f"k{number}" for number in range(count)]


async def _throughput(bench, contender):
    async with _processes(bench, contender, "postgres", 1) as (place, worker):
        return await worker("throughput", url=place.url, runs=200, profile=bench.profile)


async def _wake(kind, bench, contender):
    """Runs are submitted one by one and wait for a signal. Then the signals are sent one by one."""
    keys, figures = _keys(5 + _WAKES), {}
    async with _processes(bench, contender, kind, 2) as (place, worker, client):
        await worker("start", url=place.url)
        await client("start", url=place.url, works=False)
        for name, prompt, point in [("submit", "signal", "began"), ("signal", None, "woken")]:
            # The worker is asked first, since a process collects its garbage when it is asked anything.
            reached, sent = await asyncio.gather(
                worker("reached", point=point, count=len(keys)),
                client("send", keys=keys, prompt=prompt, gap=0.03),
            )
            await worker("reached", point="ended", count=len(keys))
            delays = [reached[key] - sent[key] for key in keys[-_WAKES:]]
            figures |= {f"{name}_p50_ms": median(delays) * 1000, f"{name}_p99_ms": p99(delays)}
    return figures


async def _hand_over(bench, contender):
    """From SIGTERM until another process has entered the tool of each run that the first one had."""
    async with _processes(bench, contender, "postgres", 2) as (place, leaving, staying):
        await leaving("start", url=place.url)
        await leaving("send", keys=_keys(_HELD), prompt="here")
        await leaving("reached", point="held", count=_HELD)
        # DBOS recovers a process's workflows when one with its id launches, which here is at the signal.
        at = time.monotonic() + 1

        async def take_over():
            await staying("start", url=place.url, at=0 if contender == "agentdock" else at)
            return await staying("reached", point="held", count=_HELD)

        taking = asyncio.create_task(take_over())
        await asyncio.sleep(at - time.monotonic())
        os.kill(leaving.pid, signal.SIGTERM)
        held = (await taking).values()
    check("no run moved before the signal", min(held) > at, True)
    return {"last_run_ms": (max(held) - at) * 1000}


class _Relay:
    """Counts the bytes between a process and its database, and the time that it waits for replies."""

    def __init__(self, url):
        self.bytes = self.seconds = 0
        self._url, self._target = url, urlsplit(url)

    async def start(self):
        self.server = await asyncio.start_server(self._link, "127.0.0.1", 0)
        port = self.server.sockets[0].getsockname()[1]
        return self._url.replace(f"{self._target.hostname}:{self._target.port}", f"127.0.0.1:{port}")

    async def _link(self, client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection(self._target.hostname, self._target.port)
        asked = None

        async def pump(reader, writer, *, outward):
            nonlocal asked
            with closing(writer):
                while data := await reader.read(2**20):
                    self.bytes += len(data)
                    self.seconds += 0 if outward or asked is None else time.monotonic() - asked
                    asked = time.monotonic() if outward else None
                    writer.write(data)

        both = (
            pump(client_reader, server_writer, outward=True),
            pump(server_reader, client_writer, outward=False),
        )
        await asyncio.gather(*both, return_exceptions=True)


def _copy_sleepers(place, copies):
    """Store each sleeping call's session and queue under more keys. So many runs would take too long."""
    table = f"{place.name}.agentdock_documents"
    columns = "collection, incarnation, version, tags, sort, body"
    place.execute(
        f"""INSERT INTO {table} (key, {columns}) SELECT key || '-' || n, {columns}
        FROM {table}, generate_series(2, {copies}) n WHERE collection IN ('sessions', 'lines')"""
    )
    listed = place.execute(f"SELECT count(*) FROM {table} WHERE collection = 'lines' AND tags <> '{{}}'")
    check("sleeping calls that workers' lists hold", listed, [(_SLEEPING * copies,)])
    place.execute(f"VACUUM ANALYZE {table}, {place.name}.agentdock_tags")


async def _idle(copies, bench, contender):
    """One process, first with an empty database and then with calls that sleep for a day."""
    figures = {}

    async def measure(label):
        await asyncio.sleep(1)
        began, sent, waited = time.monotonic(), relay.bytes, relay.seconds
        figures[f"{label}_cpu_ms_per_s"] = await worker("idle", seconds=_IDLE_SECONDS)
        seconds = time.monotonic() - began
        figures[f"{label}_bytes_per_s"] = (relay.bytes - sent) / seconds
        figures[f"{label}_database_ms_per_s"] = (relay.seconds - waited) * 1000 / seconds

    async with _processes(bench, contender, "postgres", 1) as (place, worker):
        url = await (relay := _Relay(place.url)).start()
        with closing(relay.server):
            await worker("start", url=url)
            await measure("none")
            await worker("send", keys=_keys(_SLEEPING), prompt="day")
            await worker("reached", point="ended", count=_SLEEPING)
            if copies > 1:
                await asyncio.sleep(1)
                await asyncio.to_thread(_copy_sleepers, place, copies)
            await measure("sleeping")
    return figures | {
        f"{name}_growth": figures[f"sleeping_{unit}"] / figures[f"none_{unit}"]
        for name, unit in {"cpu": "cpu_ms_per_s", "traffic": "bytes_per_s"}.items()
    }


def _workload(name, title, measure, targets, *, beside_dbos=True):
    contenders = tuple(WORKERS) if beside_dbos else ALONE
    return Workload(
        name=f"background-{name}",
        title=title,
        measure=measure,
        targets=targets,
        contenders=contenders,
        once=True,
        baseline=False,
    )


_WAKE_LIMITS = {
    "postgres": ("PostgreSQL", 50),
    "redis": ("Redis", 50),
    "mongodb": ("MongoDB", 300),
    "sqlite": ("SQLite", 300),
}
# Such small figures vary by about a tenth between samples. Work for each sleeping call would multiply them.
_NO_GROWTH = dict.fromkeys(("cpu_growth", "traffic_growth"), Target(at_most=1.25))

WORKLOADS = [
    _workload("runs", "Submitted runs with three tool calls", _throughput, {"runs_per_s": Target(times=5)}),
    *[
        _workload(
            f"wake-{kind}",
            f"From a submit or a signal to work in another process, {title}",
            partial(_wake, kind),
            dict.fromkeys(("submit_p99_ms", "signal_p99_ms"), Target(at_most=limit)),
            beside_dbos=kind == "postgres",
        )
        for kind, (title, limit) in _WAKE_LIMITS.items()
    ],
    _workload(
        "hand-over",
        f"From SIGTERM to {_HELD} runs going on elsewhere",
        _hand_over,
        {"last_run_ms": Target(at_most=1000)},
    ),
    _workload("idle-100", "Idle, with no sleeping calls and with 100", partial(_idle, 1), _NO_GROWTH),
    _workload(
        "idle-100000",
        "Idle, with no sleeping calls and with 100,000",
        partial(_idle, 1000),
        _NO_GROWTH,
        beside_dbos=False,
    ),
]

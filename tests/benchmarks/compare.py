"""Measurements that any contender can run. Each returns figures by name, and checks every answer."""

import asyncio
import re
import shutil
import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import quantiles
from urllib.parse import urlsplit

from .script import Script, stamps

TURN = Script(deltas=50)
"""One turn of a long session."""


async def answer(stream, script, session):
    script.check("".join([text async for text in stream(script.prompt, session)]))


async def warm_up(stream, script=TURN, runs=2):
    for number in range(runs):
        await answer(stream, script, f"warm-{number}")


async def in_sequence(job, *, script, runs, setup=None):
    """Runs one after another, each in a new session, timed together so that garbage collection counts."""
    script = Script(**script)
    async with job.open(**setup or {}) as stream:
        await warm_up(stream)
        with job.timed(runs=runs):
            for number in range(runs):
                await answer(stream, script, f"s{number}")
    return job.medians()


async def paced(job, *, sessions):
    """Sessions that start at once, with the delay of each delta from the provider to the consumer.

    A runtime that is slow to start sessions has fewer streaming at a time, and so delays their deltas less.
    The wait for the first text shows that.
    """
    script = Script(deltas=100, pace_ms=20)

    async def follow(session):
        return [(time.monotonic(), text) async for text in stream(script.prompt, session)]

    async with job.open() as stream:
        await warm_up(stream)
        await asyncio.gather(*[answer(stream, TURN, f"pool-{number}") for number in range(10)])
        started = time.monotonic()
        with job.timed(runs=sessions):
            arrivals = await asyncio.gather(*[follow(f"s{number}") for number in range(sessions)])
    for session in arrivals:
        script.check("".join(text for _, text in session))
    delays = [now - sent for session in arrivals for now, text in session for sent in stamps(text)]
    figures = job.medians()
    return {
        "cpu_ms": figures["cpu_ms"],
        "wall_ms": figures["wall_ms"] * sessions,
        "p99_delay_ms": p99(delays),
        "p99_first_text_ms": p99([session[0][0] - started for session in arrivals]),
    }


async def grow_session(job, *, turns, snapshots):
    """Hold one long session, and keep a copy of the database after each turn in `snapshots`."""
    database, sizes = job.setup().database, {}
    async with job.open(database) as stream:
        for turn in range(1, turns + 1):
            await answer(stream, replace(TURN, turn=turn), "long")
            if turn in snapshots:
                sizes[turn] = _snapshot(database, job.file(f"turn-{turn}"))
    return sizes


async def turn_100(job, *, seen, samples):
    """Each sample opens a new agent on a copy of a session that another process made."""
    for _ in range(samples):
        async with job.open(restore(job, 98 if seen else 99)) as stream:
            await warm_up(stream)
            if seen:
                await answer(stream, replace(TURN, turn=99), "long")
            with job.timed():
                await answer(stream, replace(TURN, turn=100), "long")
    return job.medians()


async def first_token(job, *, launched):
    """In a new process: the time from its launch to the first text, then its peak memory under load."""
    async with job.open() as stream:
        script = Script(tools=0, deltas=50)
        arrivals = [(time.monotonic(), text) async for text in stream(script.prompt, "first")]
        script.check("".join(text for _, text in arrivals))
        await asyncio.gather(*[answer(stream, TURN, f"s{number}") for number in range(20)])
    return {"first_token_ms": (arrivals[0][0] - launched) * 1000, "peak_memory_mb": memory("VmHWM")}


async def throughput(job, *, url, sessions=100, turns=2):
    """Sessions at once on a database server, then the round trips of runs on their own."""

    async def converse(session):
        for turn in range(1, turns + 1):
            await answer(stream, replace(TURN, turn=turn), session)

    async with job.open(url) as stream:
        await asyncio.gather(*[answer(stream, TURN, f"warm-{number}") for number in range(20)])
        with job.timed(runs=sessions * turns):
            await asyncio.gather(*[converse(f"s{number}") for number in range(sessions)])
    figures = job.medians()
    trips = await _round_trips(job, url)
    return {"runs_per_s": 1000 / figures["wall_ms"], "cpu_ms": figures["cpu_ms"], "round_trips": trips}


def restore(job, turn):
    return shutil.copy(job.file(f"turn-{turn}"), job.setup().database)


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def p99(seconds):
    return quantiles(seconds, n=100, method="inclusive")[98] * 1000


def _snapshot(source, target):
    """Copy the database with its write-ahead log folded in, and return its size in MB."""
    with closing(sqlite3.connect(source)) as reader, closing(sqlite3.connect(target)) as writer:
        reader.backup(writer)
    return Path(target).stat().st_size / 1e6


async def _round_trips(job, url, runs=10):
    """Counted on the wire: each time that a connection sends after it has received is one."""
    server, trips = urlsplit(url), 0

    async def relay(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection(server.hostname, server.port)
        sending = False

        async def pump(reader, writer, outward):
            nonlocal sending, trips
            with closing(writer):
                while data := await reader.read(2**20):
                    trips += outward and not sending
                    sending = outward
                    writer.write(data)

        both = pump(client_reader, server_writer, True), pump(server_reader, client_writer, False)
        await asyncio.gather(*both, return_exceptions=True)

    with closing(await asyncio.start_server(relay, "127.0.0.1", 0)) as proxy:
        address = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        async with job.open(url.replace(f"{server.hostname}:{server.port}", address)) as stream:
            for number in range(2 * runs):
                if number == runs:  # By now, connections are open and statements are prepared.
                    trips = 0
                await answer(stream, TURN, f"counted-{number}")
            return trips / runs

"""Measure Agentdock and its peers, and write results.json, results.md and results.svg."""

import argparse
import asyncio
import json
import os
import platform
import pstats
import sys
import time
from dataclasses import asdict
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

from support.databases import MissingServerError

from . import background, baseline, report, workloads
from .bench import Bench
from .contenders import BASELINE, CONTENDERS
from .worker import WorkerError

WORKLOADS = [*workloads.WORKLOADS, *background.WORKLOADS]
_PACKAGES = [
    "agentdock",
    "langchain",
    "langgraph",
    "pydantic-ai-slim",
    "openai-agents",
    "agno",
    "dbos",
    "openai",
    "anthropic",
]
_OUTPUT = Path(__file__).parents[2] / ".tools" / "bench-results"


def parse():
    names = " ".join(workload.name for workload in WORKLOADS)
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__, epilog=f"Workloads: {names}")
    parser.add_argument("workloads", nargs="*", default=["*"], help="names, or patterns such as 'wide-*'")
    parser.add_argument("-c", "--contender", action="append", choices=CONTENDERS, help="repeat for several")
    parser.add_argument("-b", "--baseline", metavar="COMMIT", help="also measure Agentdock at that commit")
    parser.add_argument("-r", "--rounds", type=int, help="default: 3, and 1 for the long workloads")
    parser.add_argument(
        "-p", "--profile", action="store_true", help="profile Agentdock's main thread instead"
    )
    parser.add_argument("-o", "--output", type=lambda path: Path(path).resolve(), default=_OUTPUT)
    options = parser.parse_args()
    for pattern in options.workloads:
        if not any(fnmatch(workload.name, pattern) for workload in WORKLOADS):
            parser.error(f"No workload matches {pattern!r}. There are: {names}")
    if BASELINE in (options.contender or ()) and not options.baseline:
        parser.error("Name the baseline's commit with --baseline.")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    options.workloads = [w for w in WORKLOADS if any(fnmatch(w.name, each) for each in options.workloads)]
    return options


async def measure(bench, workload, options):
    """Each contender's figures for each round, and why any has none. The order turns with each round."""
    contenders = [name for name in workload.contenders if name in (options.contender or CONTENDERS)]
    contenders += [BASELINE] if options.baseline and workload.baseline else []
    rounds, failures = {name: [] for name in contenders}, {}
    for number in range(options.rounds or (1 if workload.once else 3)):
        shift = number % max(len(contenders), 1)
        for name in contenders[shift:] + contenders[:shift]:
            if name in failures:
                continue
            try:
                rounds[name].append(await workload.measure(bench, name))
            except (WorkerError, MissingServerError) as error:
                failures[name] = str(error)
                del rounds[name]
                print(f"{workload.name} failed for {name}:\n{error}", file=sys.stderr)
    bench.tidy()
    return rounds, failures


async def profile(bench, workload, output):
    path = output / f"{workload.name}.prof"
    path.unlink(missing_ok=True)
    for bench.profile in [str(path)] if workload.once else [None, str(path)]:
        await workload.measure(bench, "agentdock")
    if path.exists():
        pstats.Stats(str(path)).sort_stats("tottime").print_stats(30).sort_stats("cumtime").print_stats(50)
    else:
        print(f"{workload.name} times no span that can be profiled.", file=sys.stderr)


async def main(options):
    started, rows, details = time.monotonic(), [], {}
    async with Bench(
        options.output, options.baseline and baseline.environment_for(options.baseline)
    ) as bench:
        if options.baseline:
            await bench.call(BASELINE, "baseline.check_source")
        for workload in options.workloads:
            if options.profile:
                await profile(bench, workload, options.output)
                continue
            rounds, failures = await measure(bench, workload, options)
            details[workload.name] = {"rounds": rounds, "failures": failures}
            rows += report.rows(workload, rounds)
            print(f"{time.monotonic() - started:4.0f} s  {workload.name}", file=sys.stderr)
    return rows, details


def write(output, rows, details):
    machine = {
        "platform": platform.platform(),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
    }
    results = {"machine": machine, "versions": {name: version(name) for name in _PACKAGES}}
    results |= {"rows": [asdict(row) for row in rows], "workloads": details}
    (output / "results.json").write_text(json.dumps(results, indent=1))
    (output / "results.md").write_text(report.markdown(rows))
    (output / "results.svg").write_text(report.chart(rows))
    print(f"{report.markdown(rows)}\nWritten to {output}")


if __name__ == "__main__":
    options = parse()
    options.output.mkdir(parents=True, exist_ok=True)
    rows, details = asyncio.run(main(options))
    if not options.profile:
        write(options.output, rows, details)
    if failed := [
        f"{name} ({', '.join(each['failures'])})" for name, each in details.items() if each["failures"]
    ]:
        sys.exit(f"Failed: {'; '.join(failed)}")

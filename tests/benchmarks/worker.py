"""A process that runs measurements on request, one JSON line each way, and the handle that drives it."""

import asyncio
import gc
import json
import os
import resource
import sys
import time
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from secrets import token_hex
from statistics import median

from .contenders import BASELINE, MODULES, Setup

_QUIET = {
    "AGNO_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "NO_PROXY": "127.0.0.1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
_TIMEOUT = 300


class WorkerError(Exception):
    """A measurement failed."""


class Worker:
    """Runs `module.function(job, **arguments)` of this package in another process."""

    def __init__(self, environment=None, **job):
        self._environment = environment or {}
        self._job = job
        self._process = None

    async def call(self, function, *, profile=None, **arguments):
        if self._process is None:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", __name__),
                cwd=Path(__file__).parents[1],
                env=os.environ | _QUIET | self._environment,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                limit=2**24,
            )
        request = [function, {**self._job, "profile": profile}, arguments]
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        try:
            line = await asyncio.wait_for(self._process.stdout.readline(), _TIMEOUT)
        except TimeoutError:
            line = b""
        reply = json.loads(line) if line else {"error": f"The process died, or took over {_TIMEOUT} s."}
        if "error" in reply:
            await self.close()  # What failed may have left work running, which would count against the next.
            raise WorkerError(reply["error"])
        return reply["result"]

    async def close(self):
        process, self._process = self._process, None
        if process and process.returncode is None:
            process.kill()
            await process.wait()


@dataclass(kw_only=True)
class Job:
    """What a measurement is given."""

    kept: dict
    """Lasts from one call to the next."""
    contender: str = ""
    provider: str = ""
    folder: str = ""
    profiler: object = None
    samples: dict = field(default_factory=dict)

    def setup(self, database=None, **options):
        return Setup(provider=self.provider, database=database or self.file(token_hex(6)), **options)

    def file(self, name):
        return f"{self.folder}/{self.contender}-{name}.sqlite"

    def open(self, database=None, **options):
        name = MODULES["agentdock" if self.contender == BASELINE else self.contender]
        module = import_module(f"{__package__}.contenders.{name}")
        return module.open_agent(self.setup(database, **options))

    @contextmanager
    def timed(self, label="", *, runs=1):
        """Take one sample of the wall time, and of the CPU time of every thread, for each of `runs`."""
        if self.profiler:
            self.profiler.enable()
        cpu, wall = time.process_time(), time.perf_counter()
        yield
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        if self.profiler:
            self.profiler.disable()
        self.samples.setdefault(f"{label}cpu_ms", []).append(cpu * 1000 / runs)
        self.samples.setdefault(f"{label}wall_ms", []).append(wall * 1000 / runs)

    def medians(self):
        return {name: median(values) for name, values in self.samples.items()}


async def _run(function, fields, arguments, kept):
    module, name = function.split(".")
    path = fields.pop("profile")
    job = Job(**fields, kept=kept, profiler=path and import_module("cProfile").Profile())
    if kept.setdefault("calls", 0):
        gc.collect()
    kept["calls"] += 1
    result = await getattr(import_module(f"{__package__}.{module}"), name)(job, **arguments)
    if path and job.samples:
        job.profiler.dump_stats(path)
    return result


async def _serve():
    # Whatever a library prints goes to stderr, and leaves the replies alone.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    kept, requests = {}, asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(requests), sys.stdin
    )
    async for line in requests:
        try:
            reply = {"result": await _run(*json.loads(line), kept)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    asyncio.run(_serve())

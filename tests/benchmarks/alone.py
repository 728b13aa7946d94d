"""Measurements of Agentdock alone: long lives, tracing, and what crosses processes."""

import asyncio
import gc
import time
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

from .compare import TURN, answer, memory, p99, warm_up
from .contenders.for_agentdock import build, open_agent
from .script import Script, check, stamps


async def many_runs(job, *, runs):
    """Resident memory as runs go by, 20 at a time, each in a new session."""
    script, figures = Script(deltas=10), {}

    async def work(numbers):
        for number in numbers:
            await answer(stream, script, f"s{number}")

    async with job.open() as stream:
        for name, span in {"early_mb": range(runs // 5), "final_mb": range(runs // 5, runs)}.items():
            numbers = iter(span)
            with job.timed(runs=len(span)):
                await asyncio.gather(*[work(numbers) for _ in range(20)])
            gc.collect()
            figures[name] = memory("VmRSS")
    return {**figures, "growth": figures["final_mb"] / figures["early_mb"]}


async def summarized(job, *, turns):
    """The 100 turns around turn 100 against the last 100. Both spans include making summaries."""
    script = replace(TURN, turn=0)
    management = {"summarization": {"trigger": {"tokens": 8000}, "keep": {"tokens": 2000}}}
    spans = [("", 50), ("turn_100_", 100), ("", turns - 250), (f"turn_{turns}_", 100)]
    async with open_agent(job.setup(), context_management=management) as stream:
        for label, count in spans:
            with job.timed(label, runs=count):
                for _ in range(count):
                    await answer(stream, script, "long")
    figures = {name: value for name, value in job.medians().items() if name.startswith("turn_")}
    return {**figures, "growth": figures[f"turn_{turns}_cpu_ms"] / figures["turn_100_cpu_ms"]}


async def tracing(job, *, runs):
    """No tracing, tracing into the API's no-op provider, and tracing into the SDK, taking turns."""
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from opentelemetry.trace import NoOpTracerProvider

    from agentdock.tracing import Tracing

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    modes = {
        "off_": {},
        "no_op_": {"tracing": Tracing(tracer_provider=NoOpTracerProvider())},
        "on_": {"tracing": Tracing(tracer_provider=provider)},
    }
    async with AsyncExitStack() as stack:
        streams = {
            mode: await stack.enter_async_context(open_agent(job.setup(), **modes[mode])) for mode in modes
        }
        for stream in streams.values():
            await warm_up(stream)
        for number in range(runs):
            for mode, stream in streams.items():
                with job.timed(mode):
                    await answer(stream, Script(), f"s{number}")
    check("a span for each run, model call and tool", len(exporter.get_finished_spans()) >= 4 * runs, True)
    figures = {name: value for name, value in job.medians().items() if name.endswith("cpu_ms")}
    return {**figures, "on_to_off": figures["on_cpu_ms"] / figures["off_cpu_ms"]}


async def own_run(job, *, url, session):
    """Start a run that lasts a minute unless it is stopped, and return its id."""
    agent = build(job.setup(url))
    handle = await agent.stream(Script(tools=0, deltas=3000, pace_ms=20).prompt, session_id=session)

    async def end():
        async with agent:
            return (await handle.result()).status, time.monotonic()

    job.kept["end"] = asyncio.create_task(end())
    return handle.run_id


async def await_end(job):
    """When the owner's run ended."""
    status, ended = await job.kept.pop("end")
    check("the stopped run", status, "cancelled")
    return ended


async def follow_and_stop(job, *, url, session, run_id, deltas):
    """Follow another process's run, timing the text that was sent after joining it, and then stop it."""
    text, lags = "", []
    async with build(job.setup(url)) as agent:
        joined = time.monotonic()
        async with aclosing(agent.events(run_id, session_id=session)) as events:
            async for event in events:
                if event.type == "message.part.delta":
                    text += event.part.text
                    lags += [time.monotonic() - sent for sent in stamps(event.part.text) if sent > joined]
                if len(lags) >= deltas:
                    break
        Script(deltas=text.count(" ")).check(text)
        # Text has just arrived, so the owner has just written. A stop comes at any point of that cycle.
        await asyncio.sleep(time.monotonic() * 1000 % 1 * 0.3)
        asked = time.monotonic()
        check("stop", await agent.stop(run_id), True)
    return {"asked": asked, "p99_lag_ms": p99(lags)}

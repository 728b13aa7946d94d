"""Every workload, with its targets. A workload's `measure(bench, contender)` takes one round's figures."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from . import servers
from .contenders import SERVERS

ALONE = ("agentdock",)
WITH_LANGCHAIN = ("agentdock", "langchain")
EVERYONE = (*WITH_LANGCHAIN, "pydantic-ai", "openai-agents", "agno")


@dataclass(frozen=True, kw_only=True)
class Target:
    """Either `times` better than the best peer (or than `peer`), or `at_most` a figure."""

    times: float | None = None
    peer: str | None = None
    at_most: float | None = None


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    title: str
    measure: Callable
    targets: dict[str, Target] = field(default_factory=dict)
    contenders: tuple[str, ...] = EVERYONE
    once: bool = False
    """Whether it takes one round by default, because it is long or its figure doesn't vary."""
    baseline: bool = True
    """Whether an earlier commit can run it too."""


def _call(function, **arguments):
    return lambda bench, contender: bench.call(contender, function, **arguments)


def _sequence(runs, setup=None, **script):
    return _call("compare.in_sequence", script=script, runs=runs, setup=setup)


def _turn_100(*, seen):
    async def measure(bench, contender):
        await bench.long_session(contender, 100)
        return await bench.call(contender, "compare.turn_100", seen=seen, samples=4)

    return measure


async def _storage(bench, contender):
    return {"storage_mb": await bench.long_session(contender, 100)}


async def _storage_1000(bench, contender):
    early, late = [await bench.long_session(contender, turns) for turns in (100, 1000)]
    return {"storage_mb": late, "growth": late / early}


async def _start(bench, contender):
    return await bench.call_fresh(contender, "compare.first_token", launched=time.monotonic())


def _throughput(kind):
    async def measure(bench, contender):
        with bench.database(kind) as url:
            return await bench.call(contender, "compare.throughput", url=url)

    return measure


def _remote(kind):
    async def measure(bench, contender):
        owner = bench.worker(contender, role="owner")
        with bench.database(kind) as url:
            place = {"url": url, "session": "watched"}
            run_id = await owner.call("alone.own_run", **place)
            figures = await bench.call(contender, "alone.follow_and_stop", **place, run_id=run_id, deltas=75)
            ended = await owner.call("alone.await_end")
        return {"p99_lag_ms": figures["p99_lag_ms"], "stop_ms": (ended - figures["asked"]) * 1000}

    return measure


def _wide(case, title, *, samples=9, long_session=False):
    async def measure(bench, contender):
        for turns in (100, 1000) if long_session else ():
            await bench.long_session(contender, turns)
        return await bench.call(contender, "wide.measure", case=case, samples=samples)

    # Ten times the size should cost at most ten times as much; quadratic work would cost a hundred.
    targets = {"growth": Target(at_most=15)}
    return Workload(
        name=f"wide-{case}", title=title, measure=measure, targets=targets, contenders=ALONE, once=True
    )


def _cpu(times):
    return {"cpu_ms": Target(times=times)}


_SERVERS = {"postgres": "PostgreSQL", "mongodb": "MongoDB", "redis": "Redis"}
_SIZES = "1 tool and 200 deltas, then 10 and 2,000"

WORKLOADS = [
    Workload(name="one-tool", title="One tool call, 200 deltas", measure=_sequence(20), targets=_cpu(2.5)),
    Workload(
        name="ten-tools",
        title="Ten tool calls in sequence, 200 deltas",
        measure=_sequence(8, tools=10),
        targets=_cpu(2),
    ),
    Workload(
        name="long-answer", title="2,000 deltas", measure=_sequence(4, tools=0, deltas=2000), targets=_cpu(3)
    ),
    Workload(name="turn-100", title="Turn 100", measure=_turn_100(seen=True), targets=_cpu(3)),
    Workload(
        name="turn-100-cold",
        title="Turn 100, session not seen",
        measure=_turn_100(seen=False),
        targets=_cpu(2),
    ),
    *[
        Workload(
            name=f"paced-{sessions}",
            title=f"{sessions} sessions at once, paced",
            measure=_call("compare.paced", sessions=sessions),
            targets={**_cpu(2), "p99_delay_ms": Target(times=1)},
            contenders=(*EVERYONE, "agno-async"),
            once=sessions > 50,
        )
        for sessions in (50, 500)
    ],
    Workload(
        name="storage-100",
        title="Storage after 100 turns",
        measure=_storage,
        targets={"storage_mb": Target(at_most=0.7)},
        once=True,
    ),
    Workload(
        name="storage-1000",
        title="Storage after 1,000 turns, and against 100",
        measure=_storage_1000,
        targets={"growth": Target(at_most=10.5)},
        contenders=ALONE,
        once=True,
    ),
    Workload(
        name="start",
        title="Launch to first token; peak memory with 20 sessions",
        measure=_start,
        targets=dict.fromkeys(("first_token_ms", "peak_memory_mb"), Target(times=1, peer="langchain")),
    ),
    Workload(
        name="memory",
        title="Memory after 2,000 and 10,000 runs",
        measure=lambda bench, contender: bench.call_fresh(contender, "alone.many_runs", runs=10_000),
        targets={"growth": Target(at_most=1.05)},
        contenders=ALONE,
        once=True,
    ),
    *[
        Workload(
            name=kind,
            title=f"{title}, 100 sessions at once",
            measure=_throughput(kind),
            targets={"runs_per_s": Target(times=2)} if kind == "postgres" else {},
            contenders=WITH_LANGCHAIN if kind == "postgres" else ALONE,
            once=kind != "postgres",
        )
        for kind, title in _SERVERS.items()
    ],
    Workload(
        name="chat-openai",
        title="Through ChatOpenAI",
        measure=_sequence(10, {"api": "ChatOpenAI"}),
        targets=_cpu(1.3),
        contenders=WITH_LANGCHAIN,
    ),
    Workload(name="responses", title="Responses API", measure=_sequence(6, {"api": "responses"})),
    Workload(
        name="anthropic",
        title="Anthropic's API",
        measure=_sequence(10, {"api": "anthropic"}),
        baseline=False,
        targets=_cpu(3),
    ),
    Workload(
        name="ollama",
        title="Ollama's own API",
        measure=_sequence(6, {"api": "ollama"}),
        contenders=(*WITH_LANGCHAIN, "agno"),
    ),
    Workload(
        name="many-tools", title="128 registered tools", measure=_sequence(3, {"tools": 128}, deltas=50)
    ),
    Workload(
        name="large-result",
        title="A 1 MB tool result",
        measure=_sequence(3, result_bytes=1_000_000, deltas=50),
    ),
    Workload(
        name="summarized",
        title="Turn 2,000 against turn 100, with summarization",
        measure=_call("alone.summarized", turns=2000),
        contenders=ALONE,
        once=True,
    ),
    Workload(name="tracing", title="Tracing", measure=_call("alone.tracing", runs=30), contenders=ALONE),
    *[
        Workload(
            name=f"middleware-{tools}",
            title=f"Three middlewares that do nothing, {calls}",
            measure=_call("middleware.three_against_none", tools=tools, runs=runs),
            targets={"three_to_none": Target(at_most=1.03)},
            contenders=ALONE,
            baseline=False,
        )
        for tools, calls, runs in [(1, "one tool call", 100), (10, "ten tool calls", 40)]
    ],
    *[
        Workload(
            name=f"remote-{kind}",
            title=f"Live text and stop from another process, {title}",
            measure=_remote(kind),
            targets={"p99_lag_ms": Target(at_most=250), "stop_ms": Target(at_most=1000)},
            contenders=ALONE,
        )
        for kind, title in {"sqlite": "SQLite", **_SERVERS}.items()
    ],
    Workload(
        name="server",
        title="Agent Protocol server, a streamed run of 21 tokens",
        measure=servers.measure,
        targets=dict.fromkeys(("runs_per_s", "first_event_ms", "first_token_ms"), Target(times=2)),
        contenders=SERVERS,
        baseline=False,
    ),
    _wide("run", f"`run`: {_SIZES}"),
    _wide("stream", f"`stream`: {_SIZES}"),
    _wide("resume", f"`resume`: {_SIZES}"),
    _wide("blocking", f"The blocking facade's `stream`: {_SIZES}"),
    _wide("events", f"`events` of a finished run: {_SIZES}"),
    _wide("get-session", "`get_session`: 100 turns, then 1,000", samples=5, long_session=True),
    _wide("history", "A page of history: 100 turns, then 1,000", samples=5, long_session=True),
    _wide("lists", "Four pages of lists: 10,000 sessions, then 100,000"),
    _wide("tools", "Registered tools: 128, then 1,280"),
    _wide("results", "A tool result: 1 MB, then 10 MB", samples=3),
    _wide("reducer", "`reduce_agent_events`: 10,000 events, then 100,000", samples=3),
    _wide("reducer-stepwise", "`reduce_agent_event` on each: 10,000 events, then 100,000", samples=1),
]

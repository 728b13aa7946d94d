"""The rest of Agentdock's API, at a usual size and at ten times that.

Each case is an async context manager that prepares for a scale and gives the operation to time.
"""

import asyncio
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import count

from agentdock import BlockingAgentDock
from agentdock.sessions import catalog
from agentdock_checkpoint_sqlite import SqliteCheckpoint
from agentdock_contracts import parse_agent_event, reduce_agent_event, reduce_agent_events

from .compare import TURN, answer, restore
from .contenders.for_agentdock import build
from .script import Script, check


async def measure(job, *, case, samples):
    for label, scale in (("usual_", 1), ("tenfold_", 10)):
        async with CASES[case](job, scale) as operation:
            await operation("warm", nullcontext)
            for number in range(samples):
                await operation(f"s{number}", partial(job.timed, label))
    figures = job.medians()
    return {**figures, "growth": figures["tenfold_cpu_ms"] / figures["usual_cpu_ms"]}


def _sized(scale):
    return Script(tools=scale, deltas=200 * scale)


@asynccontextmanager
async def run(job, scale):
    async def operation(session, timed):
        with timed():
            result = await agent.run(_sized(scale).prompt, session_id=session)
        _sized(scale).check(result.text)

    async with build(job.setup()) as agent:
        yield operation


@asynccontextmanager
async def _streaming(job, script, **setup):
    async def operation(session, timed):
        with timed():
            await answer(stream, script, session)

    async with job.open(**setup) as stream:
        yield operation


@asynccontextmanager
async def resume(job, scale):
    script = replace(_sized(scale), together=1)

    async def operation(session, timed):
        paused = await agent.run(script.prompt, session_id=session)
        check("approvals", len(paused.approval_requests), scale)
        decisions = [{"approval_id": each.approval_id, "approved": True} for each in paused.approval_requests]
        with timed():
            result = await agent.resume(paused.run_id, decisions, session_id=session)
        script.check(result.text)

    async with build(job.setup(), gated=True) as agent:
        yield operation


@asynccontextmanager
async def blocking(job, scale):
    def call(session, timed):
        with timed():
            events = list(agent.stream(_sized(scale).prompt, session_id=session))
        _sized(scale).check(_text(events))

    agent = BlockingAgentDock(build(job.setup()))
    yield lambda *arguments: asyncio.to_thread(call, *arguments)
    await asyncio.to_thread(agent.close)


@asynccontextmanager
async def events(job, scale):
    async def operation(session, timed):
        result = await owner.run(_sized(scale).prompt, session_id=session)
        with timed():
            replayed = [event async for event in reader.events(result.run_id, session_id=session)]
        _sized(scale).check(_text(replayed))

    setup = job.setup()
    async with build(setup) as owner, build(setup) as reader:
        yield operation


@asynccontextmanager
async def _reading(job, scale, read):
    """A new agent each time, so that nothing is cached."""
    setup = job.setup(restore(job, 100 * scale))

    async def operation(_, timed):
        async with build(setup) as agent:
            with timed():
                messages = await read(agent)
        check("messages", len(messages), 400 * scale)
        TURN.check(messages[-1].text)

    yield operation


async def _session(agent):
    return (await agent.get_session("long")).messages


async def _history(agent):
    return (await agent.get_session_history("long")).checkpoints[0].messages


async def _fill(setup, sessions):
    """Real runs would take many minutes, so one finished session is stored again under other ids."""
    adapter = SqliteCheckpoint(setup.database)
    store = adapter.store
    async with build(setup, checkpoint=adapter) as agent:
        await agent.run(Script(tools=0, deltas=1).prompt, session_id="model", run_id="model")
        key = catalog.Address(session_id="model").key
        document = await store.get(catalog.SESSIONS, key)
        head, listing = catalog.head_of(document), catalog.record_of(await store.get(catalog.RUNS, key))
        records = await store.read(document, 0, document.length)

        async def copy(number):
            address, when = catalog.Address(session_id=f"s{number}"), head.created_at - number
            lease, _ = await store.acquire(catalog.SESSIONS, address.key, 60)
            content = replace(head, address=address, updated_at=when).content(None)
            await store.append(lease, 0, records, content=content, release=True)
            run = replace(
                listing, run_id=f"s{number}", address=address, incarnation=lease.token, created_at=when
            )
            await store.put(catalog.RUNS, address.key, run.content(), expected=None)

        for start in range(1, sessions, 200):
            await asyncio.gather(*map(copy, range(start, min(start + 200, sessions))))


@asynccontextmanager
async def lists(job, scale):
    setup = job.setup()
    await _fill(setup, 10_000 * scale)

    async def operation(_, timed):
        with timed():
            first = await agent.list_sessions()
            pages = [first, await agent.list_sessions(cursor=first.next_cursor)]
            pages += [
                await agent.list_runs(status=status) for status in ("completed", "waiting_for_approval")
            ]
        check("pages", [len({item.session_id for item in page.items}) for page in pages], [50] * 4)

    async with build(setup, gated=True) as agent:
        await asyncio.gather(*[agent.run(TURN.prompt, session_id=f"waiting{n}") for n in range(50)])
        yield operation


@asynccontextmanager
async def _reducing(scale, reduce):
    """Messages of 1,000 events each."""
    numbers, now = count(1), datetime.now(UTC)

    def event(kind, **payload):
        number = next(numbers)
        head = {"event_id": str(number), "run_id": "r", "session_id": "s", "phase_id": "p", "timestamp": now}
        return parse_agent_event(
            {**head, "type": kind, "sequence": number, "logical_sequence": number, **payload}
        )

    log = [event("run.started")]
    for message in map(str, range(10 * scale)):
        log.append(event("message.started", message_id=message, role="assistant"))
        parts = [{"type": "text", "text": f"w{number} "} for number in range(999)]
        log += [event("message.part.delta", message_id=message, part=part) for part in parts]

    async def operation(_, timed):
        with timed():
            state = reduce(log)
        check("messages", len(state.messages), 10 * scale)
        Script(deltas=999).check(state.messages[-1].text)

    yield operation


def _one_at_a_time(log):
    state = reduce_agent_events(log[:1])
    for event in log[1:]:
        state = reduce_agent_event(state, event)
    return state


def _text(events):
    return "".join(event.part.text for event in events if event.type == "message.part.delta")


CASES = {
    "run": run,
    "stream": lambda job, scale: _streaming(job, _sized(scale)),
    "resume": resume,
    "blocking": blocking,
    "events": events,
    "get-session": lambda job, scale: _reading(job, scale, _session),
    "history": lambda job, scale: _reading(job, scale, _history),
    "lists": lists,
    "tools": lambda job, scale: _streaming(job, TURN, tools=128 * scale),
    "results": lambda job, scale: _streaming(job, replace(TURN, result_bytes=1_000_000 * scale)),
    "reducer": lambda job, scale: _reducing(scale, reduce_agent_events),
    "reducer-stepwise": lambda job, scale: _reducing(scale, _one_at_a_time),
}

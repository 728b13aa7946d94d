"""Several servers on one database: following and cancelling across them, and going on when one is lost."""

import asyncio
import random
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from uuid import uuid4

import httpx
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import interrupt
from langgraph_sdk import Auth, get_client
from langgraph_sdk.errors import ConflictError, NotFoundError

from agentdock_server import Settings
from agentdock_server.engine.requests import RunRequest
from support import graphs
from support.serving import until

EMPTY = {"log": []}
QUICK = Settings(lease_ttl=1, sweep_interval=0.1, poll_interval=0.02)
CALM = Settings(sweep_interval=3600, poll_interval=0.02)
"""A server that does only the runs which it is given."""

on_sql = pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


@pytest.fixture
async def replica(database, serve):
    return lambda graph, settings=CALM, **options: serve(
        {"graph": graph}, checkpoint=database.open(), settings=settings, **options
    )


async def new_thread(client):
    return (await client.threads.create())["thread_id"]


async def collect(parts):
    return [part async for part in parts]


async def die(client):
    """Everything that the server does in the background stops, with nothing written and no lease released."""
    client.server.engine.draining = True
    await client.server.tasks.cancel(timeout=5)


async def die_before_the_commit(client, thread, **options):
    """The id of a run whose graph did all its work."""
    finished = asyncio.Event()

    async def hang(run, values):
        finished.set()
        await asyncio.Event().wait()

    client.server.on_run_end.append(hang)
    run = await client.runs.create(thread, "graph", **options)
    await finished.wait()
    await die(client)
    return run["run_id"]


async def test_any_replica_streams_cancels_and_rolls_back_any_run(replica):
    gate = graphs.Gate()
    here, there = await replica(gate.graph), await replica(graphs.Gate().graph)
    thread = await new_thread(there)
    parts = here.runs.stream(thread, "graph", input={"log": ["a"]})
    first = await anext(parts)
    joined = there.runs.join_stream(thread, first.data["run_id"], last_event_id=first.id)
    early = [await anext(joined), await anext(joined)]
    gate.open("a")
    assert early + await collect(joined) == await collect(parts)

    for word, action, log in (("b", "rollback", []), ("c", "interrupt", ["c", "before"])):
        run = await here.runs.create(thread, "graph", input={"log": [word]})
        await gate.reached(word)
        await there.runs.cancel(thread, run["run_id"], wait=True, action=action)
        assert (await there.threads.get(thread))["values"] == {"log": ["a", "before", "after", *log]}
    assert [run["status"] for run in await there.runs.list(thread)] == ["interrupted", "success"]
    copy = await there.threads.copy(thread)
    await here.threads.delete(thread)
    assert await there.threads.search() == [copy]


async def test_runs_sent_to_both_replicas_never_overlap_and_keep_their_order(replica):
    active, overlaps = set(), []

    async def work(state):
        overlaps.extend(active)
        active.add(state["log"][-1])
        await asyncio.sleep(0.005)
        active.clear()

    graph = graphs.chain(work=work).compile()
    clients = [await replica(graph, Settings(sweep_interval=0.05, poll_interval=0.02)) for _ in range(2)]
    thread = await new_thread(clients[0])
    runs = [await clients[n % 2].runs.create(thread, "graph", input={"log": [n]}) for n in range(12)]
    waits = [clients[n % 2].runs.wait(thread, "graph", input={"log": [n]}) for n in range(12, 24)]
    results = await asyncio.gather(*waits)
    assert [result["log"][-1] for result in results] == list(range(12, 24))
    log = (await clients[0].threads.get(thread))["values"]["log"]
    assert (log[: len(runs)], sorted(log), overlaps) == (list(range(12)), list(range(24)), [])


SERVER = """
import asyncio, sys
from agentdock_checkpoint import open_checkpoint
from agentdock_langgraph import langgraph_resolver
from agentdock_server import Settings, create_app
from support import graphs, serving

async def main():
    served = langgraph_resolver({"graph": graphs.Gate().graph})
    app = create_app(graphs=served, checkpoint=open_checkpoint(sys.argv[1]), settings=Settings(lease_ttl=3))
    async with serving.serving(app) as url:
        print(url, flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


@asynccontextmanager
async def server_process(database):
    command = (sys.executable, "-c", SERVER, database.url)
    process = await asyncio.create_subprocess_exec(*command, stdout=-1, cwd=Path(graphs.__file__).parents[1])
    try:
        async with get_client(url=(await process.stdout.readline()).decode().strip(), api_key=None) as client:
            yield client
    finally:
        process.kill()
        await process.wait()


async def test_a_killed_processs_run_continues_from_its_checkpoint_and_the_line_moves_on(database, replica):
    async with server_process(database) as doomed:
        thread = await new_thread(doomed)
        first, second = [await doomed.runs.create(thread, "graph", input={"log": [word]}) for word in "ab"]

        async def at_the_gate():
            return [state["next"] for state in await doomed.threads.get_history(thread, limit=1)] == [
                ["wait"]
            ]

        await until(at_the_gate)
        parts = doomed.runs.join_stream(thread, first["run_id"], last_event_id="-1")
        seen = [await anext(parts) for _ in range(3)]
        await parts.aclose()

    gate = graphs.Gate()
    gate.open("a", "b")
    heir = await replica(gate.graph, Settings(sweep_interval=0.1))
    rest = await collect(heir.runs.join_stream(thread, first["run_id"], last_event_id=seen[-1].id))
    assert (rest[0].data["attempt"], rest[-1].data) == (2, {"log": ["a", "before", "after"]})
    assert await heir.runs.join(thread, second["run_id"]) == {
        "log": ["a", "before", "after", "b", "before", "after"]
    }


@on_sql
async def test_a_draining_server_hands_its_runs_over_and_its_readers_reconnect(replica):
    old_gate, new_gate = graphs.Gate(), graphs.Gate()
    new_gate.open("a")
    old = await replica(old_gate.graph)
    thread = await new_thread(old)
    body = {"assistant_id": "graph", "input": {"log": ["a"]}}
    async with old.http.client.stream("POST", f"/threads/{thread}/runs/wait", json=body) as response:
        await old_gate.reached("a")
        await old.server.drain(0)
        with pytest.raises(httpx.RemoteProtocolError):
            await response.aread()
    new = await replica(new_gate.graph, Settings(max_attempts=1))
    assert await new.http.get(response.headers["location"]) == {"log": ["a", "before", "after"]}


@on_sql
async def test_the_end_hook_is_called_again_after_a_crash_and_the_work_is_not_redone(replica):
    doomed, ended = await replica(graphs.steps(), QUICK), []
    thread = await new_thread(doomed)
    run_id = await die_before_the_commit(doomed, thread, input=EMPTY)

    async def hook(run, values):
        ended.append((run.run_id, run.status, values))
        raise RuntimeError("A hook's failure doesn't hold the run up.")

    heir = await replica(graphs.steps(), QUICK, extensions=[lambda server: server.on_run_end.append(hook)])
    assert await heir.runs.join(thread, run_id) == {"log": ["one", "two"]}
    assert set(map(repr, ended)) == {repr((run_id, "success", {"log": ["one", "two"]}))}


@on_sqlite
@pytest.mark.parametrize("breakpoint", [{"interrupt_before": ["two"]}, {"interrupt_after": ["one"]}])
async def test_a_crash_doesnt_carry_a_run_past_a_breakpoint(replica, breakpoint):
    doomed = await replica(graphs.steps(), QUICK)
    thread = await new_thread(doomed)
    run_id = await die_before_the_commit(doomed, thread, input=EMPTY, **breakpoint)
    heir = await replica(graphs.steps(), QUICK)
    assert await heir.runs.join(thread, run_id) == {"log": ["one"]}
    assert (await heir.threads.get(thread))["status"] == "interrupted"


@on_sqlite
async def test_a_crash_doesnt_give_one_answer_to_two_questions_or_apply_an_update_twice(replica):
    async def ask(state):
        return {"log": [interrupt("Refund?"), interrupt("Delete the account?")]}

    graph = graphs.chain(ask=ask).compile()
    doomed = await replica(graph, QUICK)
    thread = await new_thread(doomed)
    await doomed.runs.wait(thread, "graph", input=EMPTY)
    run_id = await die_before_the_commit(
        doomed, thread, command={"resume": "yes", "update": {"log": ["note"]}}
    )
    heir = await replica(graph, QUICK)
    result = await heir.runs.join(thread, run_id)
    assert [each["value"] for each in result["__interrupt__"]] == ["Delete the account?"]
    assert await heir.runs.wait(thread, "graph", command={"resume": "no"}) == {"log": ["note", "yes", "no"]}


@on_sqlite
async def test_a_run_that_keeps_killing_its_process_fails(replica):
    gate = graphs.Gate()
    doomed = await replica(gate.graph, QUICK)
    thread = await new_thread(doomed)
    run = await doomed.runs.create(thread, "graph", input={"log": ["a"]})
    await gate.reached("a")
    await die(doomed)
    heir = await replica(gate.graph, Settings(sweep_interval=0.1, max_attempts=1))
    assert (await heir.runs.join(thread, run["run_id"]))["__error__"]["error"] == "RunAbandoned"
    assert (await heir.threads.get(thread))["status"] == "error"


@on_sql
async def test_a_dead_processs_run_can_be_rolled_back(replica):
    gate = graphs.Gate()
    doomed = await replica(gate.graph, QUICK)
    thread = await new_thread(doomed)
    run = await doomed.runs.create(thread, "graph", input={"log": ["a"]})
    await gate.reached("a")
    await die(doomed)
    await doomed.runs.cancel(thread, run["run_id"], action="rollback")
    heir = await replica(gate.graph, QUICK)

    async def idle():
        return (await heir.threads.get(thread))["status"] == "idle"

    await until(idle)
    assert (await heir.runs.list(thread), await heir.threads.get_history(thread)) == ([], [])


@on_sql
async def test_a_process_that_was_taken_for_dead_gives_the_run_up(replica, monkeypatch):
    async def stall(leases, ttl):
        return leases

    old_gate, new_gate = graphs.Gate(), graphs.Gate()
    old = await replica(old_gate.graph, Settings(lease_ttl=2, sweep_interval=3600))
    thread = await new_thread(old)
    streaming = asyncio.create_task(collect(old.runs.stream(thread, "graph", input={"log": ["a"]})))
    await old_gate.reached("a")
    monkeypatch.setattr(old.server.checkpoint.store, "renew", stall)
    await replica(new_gate.graph, Settings(sweep_interval=0.1))
    await new_gate.reached("a")
    await until(lambda: not old.server.events.buffers)
    new_gate.open("a")
    parts = await streaming
    assert [part.data["attempt"] for part in parts if part.event == "metadata"] == [1, 2]
    assert parts[-1].data == {"log": ["a", "before", "after"]}


@on_sql
async def test_a_queue_carries_only_background_runs_and_a_lost_job_is_submitted_again(replica):
    class Leaky:
        def __init__(self):
            self.jobs = []

        async def submit(self, thread_id):
            self.jobs.append(thread_id)
            if len(self.jobs) == 1:
                raise ConnectionError("The queue is down.")

        @asynccontextmanager
        async def serve(self, work):
            self.work = work
            yield

    queue = Leaky()
    client = await replica(graphs.steps(), Settings(sweep_interval=0.05), queue=queue)
    thread = await new_thread(client)
    await client.runs.wait(thread, "graph", input=EMPTY)
    assert queue.jobs == []
    run = await client.runs.create(thread, "graph", input=EMPTY)
    await until(lambda: len(queue.jobs) > 2)
    assert (await client.runs.get(thread, run["run_id"]))["status"] == "pending"
    await asyncio.gather(*map(queue.work, queue.jobs))
    assert await client.runs.join(thread, run["run_id"]) == {"log": ["one", "two"] * 2}


@on_sql
async def test_repeating_a_run_id_from_code_makes_one_run(replica):
    clients = [await replica(graphs.steps()) for _ in range(2)]
    thread, run_id = await new_thread(clients[0]), str(uuid4())
    request = RunRequest(assistant_id="graph", input=EMPTY)
    for _ in range(2):
        tries = [
            client.server.admission.create(request, thread_id=thread, run_id=run_id) for client in clients * 2
        ]
        await asyncio.gather(*tries)
        await clients[0].runs.join(thread, run_id)
    assert (await clients[0].threads.get(thread))["values"] == {"log": ["one", "two"]}


@on_sqlite
@pytest.mark.parametrize("slow_one_is_first", [False, True])
async def test_a_slow_creator_leaves_alone_a_run_that_ended_meanwhile(
    replica, monkeypatch, slow_one_is_first
):
    gate, stalled, go_on = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def wait(state):
        await gate.wait()
        return {"log": ["done"]}

    slow, quick = [await replica(graphs.chain(wait=wait).compile()) for _ in range(2)]
    thread, run_id, change = await new_thread(quick), str(uuid4()), slow.server.threads.change

    async def stall(*arguments, **options):
        stalled.set()
        await go_on.wait()
        return await change(*arguments, **options)

    def create(client):
        request = RunRequest(assistant_id="graph", input=EMPTY)
        return client.server.admission.create(request, thread_id=thread, run_id=run_id)

    monkeypatch.setattr(slow.server.threads, "change", stall)
    if not slow_one_is_first:
        await create(quick)
    late = asyncio.create_task(create(slow))
    await stalled.wait()
    await create(quick)
    gate.set()
    assert await quick.runs.join(thread, run_id) == {"log": ["done"]}
    go_on.set()

    run = await late
    assert (await quick.threads.get(thread))["status"] == "idle"
    assert run.status == "success"


@on_sqlite
@pytest.mark.parametrize("nested", [False, True])
async def test_a_handover_between_two_questions_keeps_the_first_answer_for_the_first(replica, nested):
    between, go_on = asyncio.Event(), asyncio.Event()

    async def ask(state):
        first = interrupt("Refund?")
        between.set()
        await go_on.wait()
        return {"log": [first, interrupt("Delete the account?")]}

    graph = graphs.chain(ask=ask).compile()
    graph = graphs.chain(inner=graph).compile() if nested else graph
    old = await replica(graph)
    thread = await new_thread(old)
    await old.runs.wait(thread, "graph", input=EMPTY)
    run = await old.runs.create(thread, "graph", command={"resume": "yes"})
    await between.wait()
    await old.server.drain(0)
    go_on.set()
    new = await replica(graph)
    result = await new.runs.join(thread, run["run_id"])
    assert [each["value"] for each in result["__interrupt__"]] == ["Delete the account?"]
    assert await new.runs.wait(thread, "graph", command={"resume": "no"}) == {"log": ["yes", "no"]}


@on_sqlite
async def test_a_run_whose_record_is_lost_doesnt_hold_up_the_line(replica):
    gate = graphs.Gate()
    client = await replica(gate.graph, Settings(sweep_interval=0.05))
    thread = await new_thread(client)
    runs = [(await client.runs.create(thread, "graph", input={"log": [word]}))["run_id"] for word in "abc"]
    await client.server.runs.delete(runs[1])
    gate.open(*"abc")
    await client.runs.join(thread, runs[2])
    assert gate.entered == ["a", "c"]


async def test_a_run_outlasts_an_outage_of_its_database(postgres, serve):
    if postgres.server is None:
        pytest.skip("This server can't be restarted.")
    gate = graphs.Gate()
    client = await serve({"graph": gate.graph}, checkpoint=postgres.open(outage_timeout=3), settings=QUICK)
    thread = await new_thread(client)
    run = await client.runs.create(thread, "graph", input={"log": ["a"]}, durability="sync")
    await gate.reached("a")
    await asyncio.to_thread(postgres.server.stop)
    gate.open("a")
    assert (await client.http.client.get(f"/threads/{thread}")).status_code == 503
    await until(lambda: not client.server.events.buffers)
    await asyncio.to_thread(postgres.server.start)
    assert await client.runs.join(thread, run["run_id"]) == {"log": ["a", "before", "after"]}


@on_sqlite
@pytest.mark.parametrize("durability", ["async", "sync"])
@pytest.mark.parametrize(("action", "log"), [("rollback", []), ("interrupt", ["one", "two"])])
async def test_a_cancel_waits_for_the_last_checkpoint(database, serve, monkeypatch, durability, action, log):
    checkpoint = database.open()
    saver, writing, written = checkpoint.saver, asyncio.Event(), asyncio.Event()
    put = type(saver).aput

    async def late(*arguments):
        writing.set()
        await asyncio.sleep(0.3)
        stored = await put(*arguments)
        written.set()
        return stored

    async def slow_put(self, config, state, metadata, versions):
        last = state["channel_values"].get("log") == ["one", "two"]
        # As with a database, a write that has been sent can't be called back.
        return await asyncio.shield((late if last else put)(self, config, state, metadata, versions))

    monkeypatch.setattr(type(saver), "aput", slow_put)
    client = await serve({"graph": graphs.steps()}, checkpoint=checkpoint)
    thread = await new_thread(client)
    run = await client.runs.create(thread, "graph", input=EMPTY, durability=durability)
    await writing.wait()
    await client.runs.cancel(thread, run["run_id"], action=action, wait=True)

    assert written.is_set()
    assert (await client.threads.get_state(thread))["values"].get("log", []) == log


@on_sql
@pytest.mark.parametrize("seed", range(2))
async def test_no_mix_of_runs_cancels_and_edits_leaves_a_thread_stuck_or_a_run_miscounted(replica, seed):
    dice, settings = random.Random(seed), Settings(sweep_interval=0.2, poll_interval=0.02)

    async def work(state, config):
        await asyncio.sleep(dice.random() / 50)
        return {"log": [config["configurable"]["run_id"]]}

    clients = [await replica(graphs.chain(work=work).compile(), settings) for _ in range(2)]
    threads = [(await clients[0].threads.create(graph_id="graph"))["thread_id"] for _ in range(2)]

    async def meddle():
        for _ in range(8):
            client, thread = dice.choice(clients), dice.choice(threads)
            strategy = dice.choice(["enqueue", "enqueue", "reject", "interrupt", "rollback"])
            options = {"input": EMPTY, "multitask_strategy": strategy}
            with suppress(ConflictError, NotFoundError):
                match dice.randrange(4):
                    case 0:
                        await collect(client.runs.stream(thread, "graph", **options))
                    case 1:
                        await client.threads.update_state(thread, EMPTY, as_node="work")
                    case 2:
                        await client.runs.create(thread, "graph", **options)
                    case 3:
                        run = await client.runs.create(thread, "graph", **options)
                        action = dice.choice(["interrupt", "rollback"])
                        await dice.choice(clients).runs.cancel(thread, run["run_id"], action=action)

    async def settled():
        return await clients[0].threads.count(status="busy") == 0

    await asyncio.gather(*(meddle() for _ in range(6)))
    await until(settled)
    for thread in threads:
        statuses = {run["run_id"]: run["status"] for run in await clients[0].runs.list(thread, limit=100)}
        log = (await clients[1].threads.get_state(thread))["values"].get("log", [])
        assert log == ((await clients[1].threads.get(thread))["values"] or EMPTY).get("log", [])
        assert set(statuses.values()) <= {"success", "interrupted"}
        assert len(set(log)) == len(log)
        assert {run for run in statuses if statuses[run] == "success"} <= set(log) <= set(statuses)


@on_sqlite
@pytest.mark.parametrize("route", ["runs", "runs/wait"])
async def test_a_run_that_makes_its_thread_anew_outlasts_the_old_ones_erasure(replica, route):
    client = await replica(graphs.steps())
    thread = await new_thread(client)
    await client.runs.wait(thread, "graph", input={"log": ["old"]})
    # As a process leaves it that dies while deleting.
    await client.server.threads.update(thread, lambda old: old.but(deleted=True))
    body = {"assistant_id": "graph", "input": EMPTY, "if_not_exists": "create"}
    response = await client.http.client.post(f"/threads/{thread}/{route}", json=body)
    assert await client.http.get(f"{response.headers['content-location']}/join") == {"log": ["one", "two"]}


@on_sqlite
async def test_a_thread_is_erased_by_a_server_that_no_longer_has_its_graph(database, replica, serve):
    old = await replica(graphs.steps())
    new = await serve({"renamed": graphs.steps()}, checkpoint=database.open())
    thread = await new_thread(old)
    await old.runs.wait(thread, "graph", input={"log": ["private"]})
    await new.threads.delete(thread)
    await new.threads.create(thread_id=thread, graph_id="renamed")
    assert await new.threads.get_history(thread) == []


@on_sqlite
async def test_a_context_too_large_for_the_threads_record_is_refused_before_the_run(replica):
    client = await replica(graphs.steps())
    thread = (await client.threads.create(metadata={"notes": "x" * 250_000}))["thread_id"]
    await client.runs.wait(thread, "graph", input=EMPTY)
    body = {"assistant_id": "graph", "input": EMPTY, "context": {"thread_id": "x" * 3_990_000}}
    assert (await client.http.client.post(f"/threads/{thread}/runs", json=body)).status_code == 413


@on_sqlite
async def test_a_run_whose_end_is_stored_is_committed_without_its_users_fields(replica, monkeypatch):
    auth, stored = Auth(), asyncio.Event()

    @auth.authenticate
    async def authenticate():
        return {"identity": "ann", "tenant": "acme"}

    def factory(config):
        assert config["configurable"]["langgraph_auth_user"]["tenant"]
        return graphs.asking()

    doomed = await replica(factory, QUICK, auth=auth)
    change = doomed.server.runs.change

    async def change_and_hang(*arguments, **options):
        await change(*arguments, **options)
        stored.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(doomed.server.runs, "change", change_and_hang)
    thread = await new_thread(doomed)
    run = await doomed.runs.create(thread, "graph", input=EMPTY)
    await stored.wait()
    await die(doomed)
    heir = await replica(factory, QUICK, auth=auth)
    assert (await heir.runs.join(thread, run["run_id"]))["__interrupt__"]
    shown = await heir.threads.get(thread)
    assert (shown["status"], shown["values"]) == ("interrupted", {"log": ["one"]})
    assert await heir.runs.wait(thread, "graph", command={"resume": "yes"}) == {"log": ["one", "yes"]}


@pytest.mark.parametrize("options", [{}, {"checkpoint_during": True}])
async def test_a_step_is_stored_before_the_next_begins(serve, options):
    class SlowSaver(InMemorySaver):
        async def aput(self, *arguments):
            for _ in range(200):
                await asyncio.sleep(0)
            return await super().aput(*arguments)

    async def look(state):
        return {"log": [(await saver.aget({"configurable": {"thread_id": thread}}))["channel_values"]["log"]]}

    saver, inner = SlowSaver(), graphs.chain(look=look).compile(checkpointer=False)
    client = await serve({"graph": graphs.chain(one=graphs.note("one"), inner=inner)}, checkpointer=saver)
    thread = await new_thread(client)
    body = {"assistant_id": "graph", "input": EMPTY, **options}
    assert (await client.http.post(f"/threads/{thread}/runs/wait", json=body))["log"][-1] == ["one"]

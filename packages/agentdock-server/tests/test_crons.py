"""Crons through the SDK. A schedule with six fields counts seconds, so these fire while the test waits."""

import asyncio
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from uuid import uuid4
from zoneinfo import ZoneInfo

import pytest
from langchain_core.runnables import RunnableConfig
from langgraph_sdk.errors import NotFoundError, UnprocessableEntityError

from agentdock_checkpoint import CheckpointUnavailableError
from agentdock_server import Settings
from agentdock_server.crons.schedule import Cron
from agentdock_server.records import Records
from support import graphs
from support.serving import until
from support.tenants import owner_auth, signed_in

GRAPHS = {"steps": graphs.steps(), "mirror": graphs.mirror()}
EVERY_SECOND = "* * * * * *"
YEARLY = "0 9 1 1 *"
EMPTY = {"log": []}


def counting(fired):
    async def node(state, config: RunnableConfig):
        fired.append(config["configurable"])

    return {"count": graphs.chain(node=node).compile()}


async def test_crons_are_created_searched_updated_and_deleted(database, serve):
    client = await serve(GRAPHS, checkpoint=database.open())
    crons, thread = client.crons, (await client.threads.create())["thread_id"]
    first = await crons.create("steps", schedule=YEARLY, input=EMPTY, metadata={"team": "a"})
    second = await crons.create_for_thread(thread, "mirror", schedule="0 9 2 1 *", enabled=False)
    assert (first["payload"]["input"], first["on_run_completed"], first["enabled"]) == (EMPTY, "delete", True)
    assert first["next_run_date"].endswith("-01-01T09:00:00Z")
    assert (second["thread_id"], second["next_run_date"]) == (thread, None)
    assert await crons.search() == [second, first]
    assert await crons.search(sort_by="next_run_date", sort_order="asc", limit=1) == [first]
    assert await crons.search(offset=1, select=["cron_id"]) == [{"cron_id": first["cron_id"]}]
    for asked in ({"assistant_id": "steps"}, {"metadata": {"team": "a"}}, {"enabled": True}):
        assert await crons.search(**asked) == [first]
    assert (
        await crons.count(),
        await crons.count(thread_id=thread),
        await crons.count(thread_id=str(uuid4())),
    ) == (2, 1, 0)

    changed = await crons.update(first["cron_id"], timezone="Asia/Tokyo", metadata={"b": 1}, context={"x": 1})
    assert changed["next_run_date"].endswith("-01-01T00:00:00Z")
    assert (changed["metadata"], changed["payload"]["input"]) == ({"team": "a", "b": 1}, EMPTY)
    assert (await crons.update(first["cron_id"], end_time=datetime.now(UTC)))["next_run_date"] is None
    assert (await crons.update(first["cron_id"], end_time=None))["next_run_date"] == changed["next_run_date"]
    await crons.delete(first["cron_id"])
    assert await crons.search() == [second]
    with pytest.raises(NotFoundError):
        await crons.delete(first["cron_id"])


async def test_each_time_fires_once_among_three_replicas(database, serve):
    fired = []
    replicas = [await serve(counting(fired), checkpoint=database.open()) for _ in range(3)]
    made = [await replicas[0].crons.create("count", schedule=EVERY_SECOND, input=EMPTY) for _ in range(4)]
    await until(lambda: all(sum(run["cron_id"] == cron["cron_id"] for run in fired) >= 3 for cron in made))
    for cron in made:
        await replicas[1].crons.update(cron["cron_id"], enabled=False)
    assert len({run["run_id"] for run in fired}) == len(fired)
    elapsed = datetime.now(UTC) - datetime.fromisoformat(made[0]["created_at"])
    assert len(fired) <= len(made) * (elapsed.total_seconds() + 1)


async def test_a_firing_that_broke_off_after_making_its_run_is_not_repeated(serve, monkeypatch):
    fired = []
    client = await serve(counting(fired), settings=Settings(lease_ttl=1))
    admit = client.server.admission.admit

    async def admit_and_lose_the_database(*arguments, **options):
        await admit(*arguments, **options)
        raise CheckpointUnavailableError

    monkeypatch.setattr(client.server.admission, "admit", admit_and_lose_the_database)
    await client.crons.create("count", schedule=EVERY_SECOND, input=EMPTY)
    await until(lambda: len(fired) >= 3)
    assert len({run["run_id"] for run in fired}) == len(fired)


@pytest.mark.parametrize("step", ["prepare", "save"])
@pytest.mark.parametrize("until_the_run", ["is erased", "is under way"])
async def test_a_process_that_froze_in_a_firing_neither_repeats_nor_harms_it(
    sqlite, serve, monkeypatch, step, until_the_run
):
    gate, stalled, thaw = graphs.Gate(), asyncio.Event(), asyncio.Event()
    options = {"settings": Settings(lease_ttl=1, sweep_interval=0.1)}
    frozen = await serve({"gate": gate.graph}, checkpoint=sqlite.open(), **options)
    cron_id = (await frozen.crons.create("gate", schedule=YEARLY, input={"log": ["go"]}))["cron_id"]
    runs, admission = frozen.server.runs, frozen.server.admission
    part = runs if hasattr(runs, step) else admission
    do_step = getattr(part, step)

    async def stall(*arguments, **options):
        result = await do_step(*arguments, **options)
        if not stalled.is_set():
            stalled.set()
            await thaw.wait()
        return result

    monkeypatch.setattr(part, step, stall)
    stored = Records(frozen.server.checkpoint.store, "server_crons", Cron)
    run_id = (await stored.update(cron_id, lambda old: old.but(due_at=datetime.now(UTC)))).run_id
    await stalled.wait()
    other = await serve({"gate": gate.graph}, checkpoint=sqlite.open(), **options)
    await gate.reached("go")

    async def is_erased():
        return not await runs.get(run_id) and not await other.threads.count()

    if until_the_run == "is erased":
        gate.open("go")
        await until(is_erased)
    thaw.set()
    await asyncio.sleep(0.3)
    assert await is_erased() if until_the_run == "is erased" else await runs.get(run_id)
    gate.open("go")
    await until(is_erased)
    assert gate.entered == ["go"]


async def test_times_missed_while_no_server_ran_give_one_run(sqlite, serve):
    stopped = await serve(counting([]), checkpoint=sqlite.open())
    await stopped.server.drain(0)
    cron = await stopped.crons.create("count", schedule=YEARLY, input=EMPTY)
    stored = Records(stopped.server.checkpoint.store, "server_crons", Cron)
    await stored.update(cron["cron_id"], lambda old: old.but(due_at=datetime(2020, 1, 1, 9, tzinfo=UTC)))
    fired = []
    client = await serve(counting(fired), checkpoint=sqlite.open())

    async def has_caught_up():
        return fired and (await client.crons.search())[0]["next_run_date"] == cron["next_run_date"]

    await until(has_caught_up)
    assert len(fired) == 1


async def test_a_cron_runs_as_its_owner_and_no_one_else_reaches_it(database, serve):
    ann, bob = signed_in(await serve(GRAPHS, checkpoint=database.open(), auth=owner_auth()), "ann", "bob")
    options = {"input": EMPTY, "context": {"tone": "dry"}, "metadata": {"owner": "bob"}}
    cron = await ann.crons.create("mirror", schedule=EVERY_SECOND, on_run_completed="keep", **options)
    thread = (await until(lambda: ann.threads.search(status="idle")))[0]
    (told,) = thread["values"]["log"]
    assert (told["langgraph_auth_user"]["identity"], told["cron_id"]) == ("ann", cron["cron_id"])
    assert (told["context"], cron["user_id"], cron["metadata"]) == ({"tone": "dry"}, "ann", {"owner": "ann"})
    assert await bob.crons.search() == await bob.crons.search(metadata={"owner": "ann"}) == []
    assert (await bob.crons.count(), await bob.threads.search()) == (0, [])
    for attempt in (
        bob.crons.update(cron["cron_id"], enabled=False),
        bob.crons.delete(cron["cron_id"]),
        bob.http.get(f"/runs/crons/{cron['cron_id']}"),
        bob.crons.create_for_thread(thread["thread_id"], "steps", schedule=YEARLY),
    ):
        with pytest.raises(NotFoundError):
            await attempt
    assert await ann.crons.count() == 1


async def test_whoever_changes_what_a_cron_runs_becomes_its_user(serve):
    auth = owner_auth()

    @auth.on.crons
    async def shared(ctx, value):
        return True

    admin, bob = signed_in(await serve(GRAPHS, auth=auth), "admin", "bob")
    cron_id = (await admin.crons.create("steps", schedule=YEARLY))["cron_id"]
    assert (await bob.crons.update(cron_id, enabled=False))["user_id"] == "admin"
    assert (await bob.crons.update(cron_id, input={"log": ["mine"]}))["user_id"] == "bob"


async def test_a_threads_cron_builds_on_its_state_and_goes_with_it(serve):
    client = await serve(GRAPHS)
    thread = (await client.threads.create())["thread_id"]
    await client.crons.create_for_thread(thread, "steps", schedule=EVERY_SECOND, input=EMPTY)

    async def has_run_twice():
        return len((await client.threads.get_state(thread))["values"].get("log", ())) >= 4

    async def is_gone():
        return await client.crons.count() == 0

    await until(has_run_twice)
    await client.threads.delete(thread)
    await until(is_gone)


async def test_a_stateless_cron_leaves_no_thread_and_stops_at_its_end(serve):
    client = await serve(counting(fired := []))
    cron = await client.crons.create("count", schedule=EVERY_SECOND, input=EMPTY)
    await until(lambda: fired)
    await client.crons.update(cron["cron_id"], end_time=datetime.now(UTC) + timedelta(seconds=2))

    async def is_over():
        return (await client.crons.search())[0]["next_run_date"] is None and not await client.threads.count()

    await until(is_over)


@pytest.mark.parametrize("start", ["2027-03-27", "2027-10-30"])
@pytest.mark.parametrize("step", [20, 24 * 60])
def test_a_daily_time_comes_once_a_day_when_the_clocks_change(start, step):
    cron = Cron.model_construct(schedule="30 2 * * *", timezone="Europe/Paris", end_time=None, enabled=True)
    moments = [datetime.fromisoformat(f"{start}T00:00Z") + timedelta(minutes=n) for n in range(0, 4000, step)]
    dues = [cron.next_after(moment).due_at for moment in moments]
    assert all(due > moment for due, moment in zip(dues, moments, strict=True))
    days = [due.astimezone(ZoneInfo("Europe/Paris")).date() for due in sorted(set(dues))]
    assert {later - earlier for earlier, later in pairwise(days)} == {timedelta(days=1)}


@pytest.mark.parametrize(
    "bad",
    [
        {"schedule": "every day"},
        {"schedule": "0 0 31 2 *"},
        {"schedule": "*/0 * * * *"},
        {"schedule": "² * * * *"},
        {"schedule": None},
        {"timezone": "Mars/Olympus"},
        {"timezone": "Europe"},
        {"timezone": "../x"},
        {"end_time": "soon"},
        {"assistant_id": "missing"},
        {"webhook": "ftp://localhost/hook"},
        {"multitask_strategy": "shuffle"},
        {"on_completion": "keep"},
        {"priority": 1},
    ],
    ids=str,
)
async def test_a_bad_cron_is_refused_by_name_when_it_is_made(serve, bad):
    client = await serve(GRAPHS)
    with pytest.raises(UnprocessableEntityError, match=next(iter(bad))):
        await client.http.post("/runs/crons", json={"assistant_id": "steps", "schedule": YEARLY, **bad})
    assert await client.crons.count() == 0

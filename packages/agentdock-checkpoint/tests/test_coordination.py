"""Leases, watchers, flags, records and agendas. Two objects on one database stand for two processes."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from agentdock_checkpoint import CheckpointError, Content, Document, MemoryCheckpoint, time_key
from agentdock_checkpoint.coordination import (
    Agenda,
    Codec,
    Flags,
    LeaseLostError,
    Leases,
    Records,
    Tasks,
    Watcher,
    add_format,
    due,
    split_format,
    watching,
)
from support.agents import until


class Database(MemoryCheckpoint):
    """Notes the size of each batch, lets other tasks in at each read, and can be made to fail."""

    def __init__(self):
        super().__init__()
        self.reads, self.renewals, self.listed, self.down = [], [], 0, False

    async def get(self, collection, keys):
        self.reads.append(len(keys))
        documents = await super().get(collection, keys)
        await asyncio.sleep(0)
        self.check()
        return documents

    async def renew(self, leases, ttl):
        self.renewals.append(len(leases))
        self.check()
        return await super().renew(leases, ttl)

    async def select_page(self, *args, **kwargs):
        documents = await super().select_page(*args, **kwargs)
        self.listed += len(documents)
        return documents

    def check(self):
        if self.down:
            raise OSError("down")


class Numbers(Codec):
    """A number, which is also the time at which it is due."""

    def encode(self, record):
        return Content(body=add_format(1, b"%d" % record), tags=("all",), sort=time_key(record))

    def decode(self, document):
        return int(split_format(document, latest=1)[1])


@pytest.fixture
def database():
    return Database()


@pytest.fixture
def store(database):
    return database.store


@pytest.fixture
async def tasks():
    tasks = Tasks()
    yield tasks
    await tasks.cancel()


@pytest.fixture
def records(store):
    return Records(store, "c", Numbers())


async def test_a_held_lease_keeps_others_out_until_it_is_released(database, store, tasks):
    mine, theirs = Leases(store, tasks, ttl=600), Leases(store, tasks, ttl=600)
    held = await mine.acquire("c", "k")
    assert isinstance(await theirs.acquire("c", "k"), Document)
    await held.confirm()
    assert database.renewals == []
    await held.release()
    assert not isinstance(await theirs.acquire("c", "k"), Document)
    with pytest.raises(LeaseLostError):
        await held.confirm(always=True)


async def test_one_task_renews_all_leases_in_one_batch_through_an_outage(database, store, tasks, records):
    leases, before = Leases(store, tasks, ttl=0.01), len(asyncio.all_tasks())
    for key in "abc":
        await records.put(key, 1)
    held = [await leases.acquire("c", key) for key in "abc"]
    assert len(asyncio.all_tasks()) == before + 1
    database.down = True
    await until(lambda: len(database.renewals) > 4)
    database.down = False
    for each in held:
        await each.confirm(always=True)
        each.forget()
    assert database.renewals[:5] == [3] * 5
    await tasks.wait()


async def test_the_holder_of_a_lost_lease_is_told_and_other_leases_go_on(store, tasks, records):
    leases, told = Leases(store, tasks, ttl=0.01, lost_error=KeyError), asyncio.Event()
    for key in "ab":
        await records.put(key, 1)
    first, second = [await leases.acquire("c", key) for key in "ab"]
    first.on_lost, second.on_lost = lambda: 1 / 0, told.set
    await records.delete("a")
    await until(lambda: first.lost)
    await second.confirm()
    await records.delete("b")
    await told.wait()
    with pytest.raises(KeyError):
        await second.confirm()


async def test_confirming_after_a_stall_finds_that_the_lease_was_taken(store, tasks):
    held = await Leases(store, tasks, ttl=0.01).acquire("c", "k")
    await tasks.cancel()

    async def take():
        return (await store.acquire("c", "k", 600))[1].granted

    await until(take)
    with pytest.raises(LeaseLostError):
        await held.confirm()


async def test_one_read_serves_all_who_wait_for_a_change(database, store, tasks, records):
    watcher = Watcher(store, tasks, interval=0.001)
    for key in "abcd":
        await records.put(key, 1)
    seen = await store.get_many("c", [*"abcd"])
    waits = [tasks.spawn(watcher.changed(seen[key])) for key in "abcd"]
    database.reads.clear()
    await until(lambda: len(database.reads) > 2)
    assert set(database.reads) == {4}
    await store.acquire("c", "a", 600)
    await records.update("b", lambda number: number + 1)
    await records.delete("c")
    await records.put("c", 1)
    leased, written, replaced = await asyncio.gather(*waits[:3])
    assert (leased.leased, written.body, replaced, waits[3].done()) == (True, b"1 2", None, False)
    database.down = True
    with pytest.raises(CheckpointError, match="down"):
        await waits[3]
    await tasks.wait()


async def test_a_watch_sees_another_process_write_after_an_outage(database, store, tasks, records):
    with Watcher(store, tasks, interval=0.001).watch(("c", "k"), ("c", "k"), ("other", "k")) as event:
        await event.wait()
        event.clear()
        database.down = True
        await until(lambda: len(database.reads) > 6)
        assert not event.is_set()
        database.down = False
        await records.put("k", 1)
        await event.wait()
    await tasks.wait()


async def test_a_notification_reports_a_change_between_polls(database, store, tasks, records, monkeypatch):
    for key in "ab":
        await records.put(key, 1)
    watcher, seen = Watcher(store, tasks, interval=0.01), await store.get_many("c", [*"ab"])
    waits = [tasks.spawn(watcher.changed(seen[key])) for key in "ab"]
    with watcher.watch(("c", "new")) as event:
        await event.wait()
        event.clear()
        # With the watcher's clock stopped, no further poll falls due.
        monkeypatch.setattr(watching, "time", SimpleNamespace(monotonic=lambda: 0))
        await records.put("new", 1)
        await event.wait()
        await records.update("a", lambda number: 2)
        assert ((await waits[0]).body, waits[1].done()) == (b"1 2", False)


async def test_a_waiter_that_comes_during_a_read_is_not_given_older_news(database, store, tasks, records):
    watcher, reading, go, get = (
        Watcher(store, tasks, interval=0.001),
        asyncio.Event(),
        asyncio.Event(),
        database.get,
    )

    async def slow_get(collection, keys):
        documents, database.get = await get(collection, keys), get
        reading.set()
        await go.wait()
        return documents

    database.get = slow_get
    with watcher.watch(("c", "k")):
        await reading.wait()
        await records.put("k", 1)
        waiting = tasks.spawn(watcher.changed(await store.get("c", "k")))
        await asyncio.sleep(0)
        go.set()
        await records.update("k", lambda number: 2)
        assert (await waiting).body == b"1 2"


async def test_a_bad_name_fails_only_the_watch_that_gave_it(store, tasks):
    with (
        pytest.raises(CheckpointError, match="make_key"),
        Watcher(store, tasks, interval=1).watch(("c", "a b")),
    ):
        pass


async def test_a_watch_sees_its_own_process_write_at_once(store, tasks):
    watcher = Watcher(store, tasks, interval=600)
    records = Records(store, "c", Numbers(), watcher=watcher)
    with watcher.watch(("c", "k")) as event, watcher.watch(("c", "other")) as other:
        await records.put("k", 1)
        assert (event.is_set(), other.is_set()) == (True, False)
        watcher.announce_all()
        assert other.is_set()


async def test_a_flag_reaches_those_who_listen_for_its_key(store, tasks):
    here, there = [Flags(store, tasks, "stops", ttl=600, interval=0.001) for _ in range(2)]
    heard = set()
    with here.listen("a", lambda: heard.add("a")), here.listen("b", lambda: heard.add("b")):
        assert [await there.set("a"), await there.set("a")] == [True, False]
        assert await until(lambda: heard) == {"a"}
    await there.clear("a")
    assert await there.set("a")
    await tasks.wait()


async def test_updates_from_several_processes_are_all_kept(store, records):
    processes = [Records(store, "c", Numbers()) for _ in range(4)]
    await asyncio.gather(*[each.update("k", lambda number: number + 1, default=0) for each in processes * 5])
    assert await records.get_many(["k", "absent"]) == {"k": 20}


async def test_an_edit_that_changes_nothing_writes_nothing(records):
    assert await records.update("k", lambda number: 1) is None
    assert await records.update("k", lambda number: None, default=0) == 0
    first = await records.put("k", 5)
    assert await records.update("k", lambda number: number) == 5
    assert await records.put("k", 6) is None
    assert not await records.delete("k", expected="another")
    assert await records.get_versioned("k") == first


async def test_a_known_reading_saves_a_read_and_a_stale_one_is_read_again(database, records):
    async def increase(number):
        return number + 1

    known = await records.put("k", 1)
    assert (await records.update("k", increase, known=known), database.reads) == (2, [])
    assert await records.update("k", increase, known=known) == 3
    assert await records.update("k", lambda number: 1, known=known) == 1
    assert [each async for each in records.scan("all")] == [1]
    await records.delete_all("all")
    assert await records.get("k") is None


async def test_a_body_with_no_format_is_in_the_first_and_a_later_format_is_refused(store, records):
    await store.put("c", "old", Content(body=b"12"), expected=None)
    await store.put("c", "new", Content(body=b"2 12"), expected=None)
    assert await records.get("old") == 12
    with pytest.raises(CheckpointError, match=r"format 2.*Upgrade"):
        await records.get("new")


async def test_work_that_is_not_due_adds_nothing_to_the_cost_of_looking(database, store, records):
    for number in range(200):
        await records.put(str(number), 1000 + number)
    assert [each async for each in due(store, "c", "all", 999)] == []
    assert [each.key async for each in due(store, "c", "all", 1001)] == ["0", "1"]
    assert database.listed == 2


async def test_an_agenda_starts_a_new_record_without_waiting_for_its_interval(tasks, records):
    handled = []

    async def handle(number):
        await records.delete(str(number))
        handled.append(number)

    Agenda(records, tasks, handle, tag="all", retry_after=600).keep_starting(interval=600)
    for number in (1, 2):
        await records.put(str(number), number)
        await until(lambda number=number: number in handled)


async def test_each_due_record_is_handled_by_one_process_a_few_at_a_time(tasks, records):
    handled, running = Counter(), []

    async def handle(number):
        running.append(len(asyncio.all_tasks()))
        handled[number] += 1
        await asyncio.sleep(0)
        await records.delete(str(number))

    for number in [*range(20), int(time.time()) + 3600]:
        await records.put(str(number), number)
    agendas = [Agenda(records, tasks, handle, tag="all", retry_after=600, concurrency=2) for _ in range(2)]
    before = len(asyncio.all_tasks())
    await asyncio.gather(*[agenda.start_due() for agenda in agendas])
    await tasks.wait()
    assert handled == Counter(range(20))
    assert max(running) <= before + 2 + 4


async def test_a_failed_record_waits_for_its_retry_and_a_cancelled_one_does_not(tasks, records):
    handled = []

    async def handle(number):
        handled.append(number)
        if number == 1:
            raise OSError
        await asyncio.Event().wait()

    for number in (1, 2, 30):
        await records.put(str(number), number)
    agenda = Agenda(records, tasks, handle, tag="all", retry_after=600, clock=lambda: 10)
    for expected in ([1, 2], [1, 2, 2]):
        await agenda.start_due()
        agenda.start("30")
        await until(lambda expected=expected: handled == expected)
        await tasks.cancel()
    agenda.paused = True
    await agenda.start_due()
    await tasks.wait()
    assert handled == [1, 2, 2]

"""What is particular to MongoDB: two drivers, the write concern, and appends without transactions."""

import asyncio

import pytest
from motor.motor_asyncio import AsyncIOMotorClient
from pymongo import AsyncMongoClient, MongoClient, monitoring

from agentdock_checkpoint import Content, Cursor
from agentdock_checkpoint.conformance import run_conformance
from agentdock_checkpoint_mongodb import MongoDBCheckpoint
from support.databases import Proxy


class Commands(monitoring.CommandListener):
    def __init__(self):
        self.sent = []

    def started(self, event):
        self.sent.append(event.command)

    def succeeded(self, event):
        pass

    failed = succeeded


@pytest.mark.parametrize("database", ["mongodb", "mongodb_replica_set"], indirect=True)
async def test_a_motor_client_conforms_and_stays_open(database):
    client = AsyncIOMotorClient(database.server_url)
    async with MongoDBCheckpoint(client=client, database=database.name) as adapter:
        await run_conformance(adapter, peer=database.open())
    assert await client.admin.command("ping")
    client.close()


@pytest.mark.parametrize(
    ("database", "w"), [("mongodb", 1), ("mongodb_replica_set", "majority")], indirect=["database"]
)
async def test_a_lax_client_still_writes_durably_and_reads_from_the_primary(database, w):
    commands = Commands()
    lax = {"w": 0, "readPreference": "secondary", "event_listeners": [commands]}
    async with AsyncMongoClient(database.server_url, **lax) as client:
        async with MongoDBCheckpoint(client=client, database=database.name) as adapter:
            commands.sent.clear()
            lease, _ = await adapter.store.acquire("c", "k", 60)
            assert await adapter.store.append(lease, 0, [b"0"])
            assert await adapter.store.append(lease, 1, [b"1"])
            concerns = [command["writeConcern"] for command in commands.sent]
            assert concerns == [{"w": w, "j": True}] * 5
            assert await adapter.store.get("c", "k")
        assert await client.admin.command("ping")


async def test_a_page_reads_only_its_own_documents(mongodb):
    store = mongodb.open().store
    await asyncio.gather(
        *[store.put("c", f"{n}", Content(tags=("t", "u")), expected=None) for n in range(100, 300)]
    )
    with mongodb.client() as client:
        client[mongodb.name].command("profile", 2)
        for descending in (False, True):
            await store.query("c", "t", after=Cursor("", "200"), limit=5, descending=descending)
        await store.get_many("c", ["100", "101", "102", "103", "104"])
        client[mongodb.name].command("profile", 0)
        examined = [
            entry["docsExamined"] for entry in client[mongodb.name].system.profile.find({"op": "query"})
        ]
    assert examined == [5, 5, 5]


async def test_records_of_an_abandoned_append_never_replace_the_holders_later_ones(mongodb):
    async with Proxy(mongodb) as proxy:
        store = proxy.open().store
        lease, _ = await store.acquire("c", "k", 60)
        trap = proxy.trap("delayed")
        delayed = asyncio.create_task(store.append(lease, 0, [b"delayed"] * 2))
        assert await trap.catches(delayed)
        assert await store.append(lease, 0, [b"0"])
        assert await store.append(lease, 1, [b"1"])
        commit = proxy.trap(lease.token)
        trap.deliver()
        assert await commit.catches(delayed)
        assert b"delayed" in mongodb.dump()
        assert await store.read(await store.get("c", "k"), 0, 2) == [b"0", b"1"]
        commit.deliver()
        assert await delayed is False
        assert b"delayed" not in mongodb.dump()


async def test_the_database_may_be_the_path_of_the_url(mongodb):
    server, _, options = mongodb.server_url.partition("?")
    async with MongoDBCheckpoint(f"{server.rstrip('/')}/{mongodb.name}?{options}") as adapter:
        await adapter.store.put("c", "k", Content(body=b"here"), expected=None)
    assert b"here" in mongodb.dump()


def test_a_blocking_client_is_refused():
    with pytest.raises(ValueError, match="asynchronous"):
        MongoDBCheckpoint(client=MongoClient(connect=False))


@pytest.mark.parametrize(("delay", "option"), [(1.2, ""), (2.2, "&serverSelectionTimeoutMS=20000")])
async def test_a_server_whose_handshake_is_slow_is_reached(mongodb, delay, option):
    class Distant(Proxy):
        async def _link(self, *streams):
            await asyncio.sleep(delay)
            await super()._link(*streams)

    async with Distant(mongodb) as proxy, MongoDBCheckpoint(proxy.url + option) as adapter:
        assert await adapter.store.get("c", "k") is None


async def test_a_database_of_schema_version_1_gets_the_index_that_pages_by_an_order(mongodb):
    old = mongodb.open().store
    await asyncio.gather(
        *[old.put("c", f"{n}", Content(body=b"x", tags=("t",)), expected=None) for n in range(200)]
    )
    mongodb.set_schema_version(1)

    async def index(document):
        return Content(tags=("t",), orders={"o": document.key.zfill(3)})

    with mongodb.client() as client:
        database, store = client[mongodb.name], mongodb.open().store
        database.agentdock_documents.drop_index("orders.$**_1")
        await store.reindex("c", index, version=2, listed_under=["t"])
        database.command("profile", 2)
        page = await store.query("c", "t", order="o", limit=2, descending=True)
        database.command("profile", 0)
        assert [document.key for document in page] == ["199", "198"]
        assert [entry["docsExamined"] for entry in database.system.profile.find({"op": "query"})] == [2]


@pytest.mark.parametrize("database", ["mongodb_replica_set"], indirect=True)
async def test_a_motor_client_hears_of_writes(database):
    heard = asyncio.Event()
    client = AsyncIOMotorClient(database.server_url)
    async with MongoDBCheckpoint(client=client, database=database.name) as adapter, database.open() as writer:
        with adapter.store.watch("c", "k", heard.set):
            await heard.wait()
            heard.clear()
            await writer.store.put("c", "k", Content(), expected=None)
            await heard.wait()
    client.close()

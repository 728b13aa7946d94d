"""Rebuilding a collection's tags."""

import asyncio

import pytest

from agentdock_checkpoint import Content, MemoryCheckpoint


async def by_body(document):
    return Content(tags=("all", document.body.decode()))


async def fill(store, count):
    await asyncio.gather(
        *[store.put("c", f"{n:04}", Content(body=b"old"), expected=None) for n in range(count)]
    )


async def test_a_pass_that_fails_goes_on_from_there_and_then_visits_nothing(checkpoint):
    store, visited = checkpoint.store, []
    await fill(store, 120)
    await store.put("c2", "k", Content(body=b"another collection"), expected=None)

    async def index(document):
        visited.append(document.key)
        if visited.count("0110") == 1 and document.key == "0110":
            raise RuntimeError("cut short")
        return await by_body(document)

    with pytest.raises(RuntimeError, match="cut short"):
        await store.reindex("c", index, version=2, listed_under=[])
    await store.reindex("c", index, version=2, listed_under=[])
    assert (await store.count("c", ["all", "old"]), len(visited)) == (120, 140)
    for version, visits in [(2, 140), (1, 140), (3, 260)]:
        await store.reindex("c", index, version=version, listed_under=[])
        assert len(visited) == visits


async def test_a_document_that_is_written_or_deleted_during_the_pass_keeps_that_change(checkpoint):
    store = checkpoint.store
    await fill(store, 2)

    async def index(document):
        if document.key == "0001":
            await store.delete("c", "0001")
        elif document.body == b"old":
            await store.put("c", "0000", Content(body=b"new"), expected=document.version)
        return await by_body(document)

    await store.reindex("c", index, version=2, listed_under=[])
    assert [(each.key, each.body) async for each in store.scan("c", ["all", "new"])] == [("0000", b"new")]
    assert await store.count("c", "old") == 0


async def test_the_pass_keeps_the_expiry_whatever_the_new_content_says(checkpoint):
    async def index(document):
        return Content(tags=("t",), ttl=None if document.key == "ending" else 0)

    store = checkpoint.store
    lease, _ = await store.acquire("c", "ending", 600)
    await store.append(lease, 0, [b"0"], content=Content(body=b"body", ttl=0))
    await store.put("c", "lasting", Content(body=b"body"), expected=None)
    await store.reindex("c", index, version=2, listed_under=[])
    assert await store.count("c", "t") == 2
    await store.release(lease)
    assert [document.key async for document in store.scan("c", "t")] == ["lasting"]


async def test_a_finished_pass_costs_one_read():
    calls = []

    class Counted(MemoryCheckpoint):
        def __getattribute__(self, name):
            if name in ("get", "put", "query", "list_keys"):
                calls.append(name)
            return super().__getattribute__(name)

    store = Counted().store
    await store.reindex("c", by_body, version=2, listed_under=["all"])
    calls.clear()
    await store.reindex("c", by_body, version=2, listed_under=["all"])
    assert calls == ["get"]

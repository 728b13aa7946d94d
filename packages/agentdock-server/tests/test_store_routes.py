"""Long-term memory, through the SDK and from a graph's nodes."""

import asyncio

import pytest
from langgraph.config import get_store
from langgraph.store.memory import InMemoryStore
from langgraph_sdk.errors import APIStatusError, PermissionDeniedError, UnprocessableEntityError

from agentdock_checkpoint import MemoryCheckpoint
from agentdock_langgraph import semantic_index
from agentdock_server import ItemStore
from support import graphs
from support.serving import until
from support.tenants import owner_auth, signed_in

GRAPHS = {"steps": graphs.steps()}
WORDS = ("cat", "dog", "fish")


def embed(texts):
    return [[float(text.count(word)) for word in WORDS] for text in texts]


INDEX = {"dims": 3, "embed": embed, "fields": ["text", "notes[*]"]}


async def keys(store, prefix=(), **options):
    return [item["key"] for item in (await store.search_items(list(prefix), **options))["items"]]


async def namespaces(store, **options):
    return [".".join(each) for each in (await store.list_namespaces(**options))["namespaces"]]


async def test_items_are_written_replaced_paged_and_deleted(database, serve):
    store = (await serve(GRAPHS, checkpoint=database.open())).store
    value = {"text": "nul \0 and 日本", "big": 2**62, "none": None}
    assert await store.get_item(["users", "ann"], "a") is None
    for key in "abc":
        await store.put_item(["users", "ann"], key, {"n": 1})
    first = await store.get_item(["users", "ann"], "a")
    await store.put_item(["users", "ann"], "a", value)
    second = await store.get_item(["users", "ann"], "a")
    assert (second["namespace"], second["key"], second["value"]) == (["users", "ann"], "a", value)
    assert first["created_at"] == second["created_at"] < second["updated_at"]
    assert await keys(store, ["users"]) == ["a", "c", "b"]
    assert await keys(store, ["users"], limit=1, offset=1) == ["c"]
    await store.delete_item(["users", "ann"], "a")
    await store.delete_item(["users", "ann"], "a")
    assert await keys(store) == ["c", "b"]


async def test_namespaces_are_apart_however_they_are_spelled(database, serve):
    store = (await serve(GRAPHS, checkpoint=database.open())).store
    labels = ["ann", "anna", "Ann", "a/b", "a", "%", "*", "$ne", "{x}", "é" * 900]
    for label in labels:
        await store.put_item([label], "b/c", {"label": label})
    await store.put_item(["a", "b"], "c", {"label": "a"})
    for label in labels:
        assert {item["value"]["label"] for item in (await store.search_items([label]))["items"]} == {label}
        assert (await store.get_item([label], "b/c"))["namespace"] == [label]


async def test_namespaces_are_listed_by_prefix_suffix_and_depth(database, serve):
    store = (await serve(GRAPHS, checkpoint=database.open())).store
    for namespace in ("a.b.c", "a.b.d", "a.x.c", "ab.c", "z"):
        await store.put_item(namespace.split("."), "k", {})
    await store.delete_item(["z"], "k")
    assert await namespaces(store) == ["a.b.c", "a.b.d", "a.x.c", "ab.c"]
    assert await namespaces(store, prefix=["a"], max_depth=2) == ["a.b", "a.x"]
    assert await namespaces(store, prefix=["a", "*", "c"]) == ["a.b.c", "a.x.c"]
    assert await namespaces(store, suffix=["c"], limit=2, offset=1) == ["a.x.c", "ab.c"]


async def test_filters_compare_values_of_the_same_kind(serve):
    store = (await serve(GRAPHS)).store
    values = {"one": 1, "two": 2.5, "text": "2027-01", "yes": True, "deep": {"a": [1], "b": 2}}
    for key, value in values.items():
        await store.put_item(["n"], key, {"v": value})
    for wanted, expected in [
        (1, ["one"]),
        (True, ["yes"]),
        ({"$gte": 1, "$lt": 2}, ["one"]),
        ({"$gt": 1, "$lte": 2.5}, ["two"]),
        ({"$gt": "2026"}, ["text"]),
        ({"$ne": 1}, ["deep", "text", "two", "yes"]),
        ({"a": [1]}, ["deep"]),
        ({"b": {"$eq": 3}}, []),
    ]:
        assert sorted(await keys(store, filter={"v": wanted})) == expected, wanted


async def test_a_filter_applies_before_paging_through_many_items(serve):
    client = await serve(GRAPHS)
    for n in range(250):
        await client.server.store.put(["n"], str(n), {"fifth": n % 5 == 0}, index=None, ttl=None)
    assert await keys(client.store, filter={"fifth": True}, offset=47) == ["10", "5", "0"]


async def test_writers_of_one_item_all_succeed(database, serve):
    replicas = [(await serve(GRAPHS, checkpoint=database.open())).store for _ in range(2)]
    await asyncio.gather(*(replicas[n % 2].put_item(["n"], "k", {"n": n}) for n in range(12)))
    assert await keys(replicas[0]) == ["k"]


async def test_an_item_expires_by_its_own_ttl_or_the_default(database, serve):
    checkpoint = database.open()
    client = await serve(GRAPHS, checkpoint=checkpoint, store=ItemStore(checkpoint, default_ttl=0.01))
    await client.store.put_item(["kept"], "long", {}, ttl=60)
    await client.http.put(
        "/store/items", json={"namespace": ["kept"], "key": "ever", "value": {}, "ttl": None}
    )
    await client.store.put_item(["gone"], "default", {})

    async def has_expired():
        return await client.store.get_item(["gone"], "default", refresh_ttl=False) is None

    await until(has_expired)
    assert await keys(client.store) == ["ever", "long"]
    assert await namespaces(client.store) == ["kept"]


@pytest.mark.parametrize("by_default", [True, False])
async def test_reading_an_item_starts_its_ttl_again(serve, by_default):
    checkpoint = MemoryCheckpoint()
    items = ItemStore(checkpoint, refresh_on_read=by_default)
    store = (await serve(GRAPHS, store=items)).store
    for key in ("got", "found", "asked", "declined", "unread"):
        await store.put_item([key], key, {}, ttl=10)
    checkpoint._clock_offset += 6 * 60
    before = await store.get_item(["got"], "got")
    await store.search_items(["found"])
    await store.get_item(["asked"], "asked", refresh_ttl=True)
    await store.search_items(["declined"], refresh_ttl=False)
    assert await store.get_item(["got"], "got") == before
    checkpoint._clock_offset += 6 * 60
    assert await keys(store, refresh_ttl=False) == (["asked", "found", "got"] if by_default else ["asked"])


async def test_a_query_ranks_items_by_their_nearest_text(database, serve):
    checkpoint = database.open()
    items = ItemStore(checkpoint, index=semantic_index(INDEX))
    store = (await serve(GRAPHS, checkpoint=checkpoint, store=items)).store
    await store.put_item(["pets"], "mixed", {"text": "cat dog", "kind": "two"})
    await store.put_item(["pets"], "noted", {"text": "fish", "notes": ["dog", "cat"]})
    await store.put_item(["pets"], "other", {"text": "cat", "name": "dog"}, index=["name"])
    await store.put_item(["pets"], "hidden", {"text": "cat"}, index=False)
    await store.put_item(["wild"], "lion", {"text": "cat"})
    found = (await store.search_items(["pets"], query="cat"))["items"]
    assert [item["key"] for item in found] == ["noted", "mixed", "other", "hidden"]
    assert [item["score"] for item in found] == pytest.approx([1, 0.5**0.5, 0, None], abs=1e-6)
    assert await keys(store, ["pets"], query="cat", limit=1, offset=1) == ["mixed"]
    assert await keys(store, ["pets"], query="cat", filter={"kind": "two"}) == ["mixed"]
    await store.put_item(["pets"], "noted", {"text": "fish"})
    assert await keys(store, ["pets"], query="cat", limit=1) == ["mixed"]


async def test_a_tenant_reaches_none_of_anothers_items(database, serve):
    client = await serve(GRAPHS, checkpoint=database.open(), auth=owner_auth())
    ann, bob, star = (each.store for each in signed_in(client, "ann@example.com", "ann", "*"))
    await ann.put_item(["notes"], "k", {"secret": 1})
    for namespace in (["notes"], ["*", "notes"]):
        assert await bob.get_item(namespace, "k") is None
        await bob.delete_item(namespace, "k")
    assert await keys(bob) == await keys(star) == []
    assert await namespaces(bob) == await namespaces(bob, prefix=["*"], suffix=["notes"]) == []
    with pytest.raises(PermissionDeniedError):
        await star.list_namespaces()
    await bob.put_item(["notes"], "k", {"secret": 2})
    assert (await ann.get_item(["notes"], "k"))["value"] == {"secret": 1}
    with pytest.raises(APIStatusError, match="Unauthorized"):
        await client.store.search_items([])


async def test_a_metadata_filter_is_not_mistaken_for_protection(serve):
    (ann,) = signed_in(await serve(GRAPHS, auth=owner_auth(store=False)), "ann")
    with pytest.raises(PermissionDeniedError, match=r"auth\.on\.store"):
        await ann.store.put_item(["notes"], "k", {})


@pytest.mark.parametrize(
    ("method", "path", "body", "named"),
    [
        ("put", "items", {"namespace": [], "key": "k", "value": {}}, "namespace"),
        ("put", "items", {"namespace": ["a.b"], "key": "k", "value": {}}, "namespace"),
        ("put", "items", {"namespace": [""], "key": "k", "value": {}}, "namespace"),
        ("put", "items", {"namespace": ["a"] * 33, "key": "k", "value": {}}, "namespace"),
        ("put", "items", {"namespace": ["a"], "key": "k", "value": [1]}, "value"),
        ("put", "items", {"namespace": ["a"], "key": "k", "value": {}, "ttl": -1}, "ttl"),
        ("put", "items", {"namespace": ["a"], "key": "k", "value": {}, "index": ["x"]}, "index"),
        ("post", "items/search", {"query": "cat"}, "query"),
        ("post", "items/search", {"filter": {"v": {"$regex": "x"}}}, "filter"),
        ("post", "items/search", {"filter": {"v": {"$gt": []}}}, "filter"),
        ("post", "namespaces", {"max_depth": 0}, "max_depth"),
    ],
)
async def test_bad_input_is_refused_by_name(serve, method, path, body, named):
    client = await serve(GRAPHS)
    with pytest.raises(UnprocessableEntityError, match=named):
        await getattr(client.http, method)(f"/store/{path}", json=body)


async def test_an_item_too_large_to_store_is_413(serve):
    with pytest.raises(APIStatusError, match="the limit is") as refusal:
        await (await serve(GRAPHS)).store.put_item(["n"], "k", {"text": "x" * 5_000_000})
    assert refusal.value.status_code == 413


def remembering():
    def blocking(state):
        store = get_store()
        store.put(("pets",), "sync", {"text": store.get(("pets",), "given").value["text"] + " dog"})
        store.delete(("pets",), "given")
        return {"log": [list(each) for each in store.list_namespaces(prefix=("pets",))]}

    async def awaiting(state):
        await get_store().aput(("pets",), "async", {"text": "fish"})
        return {"log": [item.key for item in await get_store().asearch(("pets",), query="dog")]}

    def on_its_own_loop(state):
        return {"log": [asyncio.run(get_store().aget(("pets",), "async")).value]}

    return graphs.chain(blocking=blocking, awaiting=awaiting, own=on_its_own_loop).compile()


async def check_nodes_and_clients_share_items(client):
    await client.store.put_item(["pets"], "given", {"text": "cat"})
    result = await client.runs.wait(None, "graph", input={"log": []})
    assert result["log"] == [["pets"], "sync", "async", {"text": "fish"}]
    assert (await client.store.get_item(["pets"], "sync"))["value"] == {"text": "cat dog"}
    assert await keys(client.store, ["pets"], query="fish") == ["async", "sync"]
    await client.store.delete_item(["pets"], "sync")
    assert (await keys(client.store), await namespaces(client.store)) == (["async"], ["pets"])


async def test_nodes_and_clients_share_the_servers_store(database, serve):
    checkpoint = database.open()
    items = ItemStore(checkpoint, index=semantic_index(INDEX))
    await check_nodes_and_clients_share_items(
        await serve({"graph": remembering()}, checkpoint=checkpoint, store=items)
    )


async def test_nodes_and_clients_share_any_base_store(serve):
    client = await serve({"graph": remembering()}, store=(own := InMemoryStore(index=INDEX)))
    await check_nodes_and_clients_share_items(client)
    assert own.get(("pets",), "async").value == {"text": "fish"}
    with pytest.raises(UnprocessableEntityError, match="ttl"):
        await client.store.put_item(["pets"], "k", {}, ttl=5)


async def test_a_base_store_keeps_tenants_apart_and_names_a_label_that_it_refuses(serve):
    client = await serve(GRAPHS, store=InMemoryStore(), auth=owner_auth())
    ann, bob, dotted = (each.store for each in signed_in(client, "ann", "bob", "a.b"))
    await ann.put_item(["notes"], "k", {})
    assert (await keys(ann), await keys(bob), await namespaces(bob)) == (["k"], [], [])
    with pytest.raises(UnprocessableEntityError, match="namespace"):
        await dotted.put_item(["notes"], "k", {})


async def test_a_blocking_call_in_an_async_node_fails_the_run_and_not_the_server(serve):
    async def node(state):
        get_store().get(("a",), "b")

    client = await serve({"graph": graphs.chain(node=node).compile()})
    with pytest.raises(Exception, match=r"await store\.aget"):
        await client.runs.wait(None, "graph", input={"log": []})

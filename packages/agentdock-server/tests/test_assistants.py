"""Assistants and their versions, through the unmodified SDK."""

import asyncio
from uuid import uuid4

import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError

from support import graphs

pytestmark = pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
async def client(database, serve):
    deep = graphs.chain(outer=graphs.nested()).compile()
    return await serve({"agent": graphs.mirror(), "deep": deep}, checkpoint=database.open())


async def test_each_graph_has_a_default_assistant_with_the_id_that_langgraph_gives(client):
    default = await client.assistants.get("fe096781-5601-53d2-b2f6-0d3403f7e9ca")
    assert (default["graph_id"], default["metadata"]) == ("agent", {"created_by": "system"})
    assert await client.assistants.get("agent") == default
    with pytest.raises(ConflictError):
        await client.assistants.delete(default["assistant_id"])


async def test_an_assistant_is_created_once_and_for_a_known_graph(client):
    made = await client.assistants.create("agent", assistant_id=str(uuid4()), description="D")
    assert (made["name"], made["description"], made["version"]) == ("Untitled", "D", 1)
    with pytest.raises(ConflictError):
        await client.assistants.create("deep", assistant_id=made["assistant_id"])
    assert (
        await client.assistants.create("deep", assistant_id=made["assistant_id"], if_exists="do_nothing")
        == made
    )
    with pytest.raises(NotFoundError, match="graph_id"):
        await client.assistants.create("absent")


async def test_updates_make_versions_and_any_can_be_active(client):
    assistants = client.assistants
    made = await assistants.create("agent", {"configurable": {"a": 1}}, metadata={"m": 1})
    assistant = made["assistant_id"]
    assert [each["version"] for each in await assistants.get_versions(assistant)] == [1]
    second = await assistants.update(
        assistant, config={"configurable": {"b": 2}}, metadata={"n": 2}, name="N"
    )
    assert (second["version"], second["name"]) == (2, "N")
    assert (second["config"], second["metadata"]) == ({"configurable": {"b": 2}}, {"m": 1, "n": 2})

    assert (await assistants.set_latest(assistant, 1))["config"] == made["config"]
    assert (await client.runs.wait(None, assistant, input={"log": []}))["log"][0]["context"] == {"a": 1}
    assert (await assistants.update(assistant, description="D"))["version"] == 3
    assert [each["version"] for each in await assistants.get_versions(assistant, offset=1)] == [2, 1]
    assert [each["version"] for each in await assistants.get_versions(assistant, {"n": 2})] == [2]
    with pytest.raises(NotFoundError):
        await assistants.set_latest(assistant, 9)

    racing = await asyncio.gather(*(assistants.update(assistant, metadata={key: 1}) for key in "wxyz"))
    assert len({each["version"] for each in racing}) == 4
    assert set((await assistants.get(assistant))["metadata"]) == set("mwxyz")


async def test_context_and_configurable_replace_each_other(client):
    assistant = (await client.assistants.create("agent", {"tags": ["t"]}, context={"a": 1}))["assistant_id"]
    for change, expected in (
        ({"context": {"b": 2}}, {"b": 2}),
        ({"config": {"tags": ["t"], "configurable": {"b": 3}}}, {"b": 3}),
        ({"context": {}}, None),
    ):
        assert (await client.assistants.update(assistant, **change))["config"]["tags"] == ["t"]
        assert (await client.runs.wait(None, assistant, input={"log": []}))["log"][0]["context"] == expected


async def test_assistants_are_searched_in_pages_and_counted(client):
    for name in ("Bravo", "alpha", "Charlie"):
        await client.assistants.create("deep", name=name, metadata={"team": "t"})
    options = {"metadata": {"team": "t"}, "select": ["name"], "response_format": "object", "limit": 2}
    first = await client.assistants.search(**options)
    assert first == {"assistants": [{"name": "Charlie"}, {"name": "alpha"}], "next": "2"}
    last = await client.assistants.search(**options, offset=2, sort_by="name", sort_order="asc")
    assert last == {"assistants": [{"name": "alpha"}], "next": None}
    assert [
        await client.assistants.count(**only) for only in ({}, {"graph_id": "deep"}, {"name": "RAV"})
    ] == [5, 4, 1]


@pytest.mark.parametrize(("delete_threads", "left"), [(False, 2), (True, 1)])
async def test_deleting_an_assistant_takes_its_threads_if_asked(client, delete_threads, left):
    assistant = (await client.assistants.create("agent"))["assistant_id"]
    await client.assistants.update(assistant, name="Old")
    for used in (assistant, "agent"):
        await client.runs.wait(None, used, input={"log": []}, on_completion="keep")
    await client.assistants.delete(assistant, delete_threads=delete_threads)
    assert await client.threads.count() == left
    with pytest.raises(NotFoundError):
        await client.assistants.get(assistant)
    await client.assistants.create("agent", assistant_id=assistant)
    assert len(await client.assistants.get_versions(assistant)) == 1


async def test_a_graph_is_drawn_and_described(client):
    async def nodes(**options):
        return {node["id"] for node in (await client.assistants.get_graph("deep", **options))["nodes"]}

    assert await nodes() == {"__start__", "outer", "__end__"}
    assert "outer:inner:ask" in await nodes(xray=True)
    assert "outer:inner:ask" not in await nodes(xray=1)
    schemas = await client.assistants.get_schemas("deep")
    assert (schemas["graph_id"], schemas["context_schema"]) == ("deep", None)
    for name in ("input_schema", "output_schema", "state_schema"):
        assert schemas[name]["properties"]["log"]["type"] == "array"
    assert list(await client.assistants.get_subgraphs("deep")) == ["outer"]
    assert list(await client.assistants.get_subgraphs("deep", recurse=True)) == ["outer", "outer|inner"]
    inner = await client.assistants.get_subgraphs("deep", "outer")
    assert "log" in inner["outer"]["state_schema"]["properties"]

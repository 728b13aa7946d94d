"""Records of an earlier format are upgraded, and those of a later one are refused."""

import json

import pytest
from langgraph_sdk import Auth
from langgraph_sdk.errors import InternalServerError, NotFoundError

from agentdock_checkpoint import Content
from agentdock_server import Settings
from support import graphs
from support.serving import until
from support.tenants import signed_in

GRAPHS = {"steps": graphs.steps()}
EMPTY = {"log": []}


def by_header():
    auth = Auth()

    @auth.authenticate
    async def authenticate(authorization):
        return authorization

    return auth


async def rewrite(store, collection, key, listed="all", **fields):
    """Store the record as format 1 did, with these fields."""
    document = await store.get(collection, key)
    body = {
        name: value for name, value in json.loads(document.body).items() if name not in ("format", "owner")
    }
    content = Content(
        body=json.dumps(body | fields).encode(), tags=(listed,), orders={"due": "0"}, sort=document.sort
    )
    assert await store.put(collection, key, content, expected=document.version)


def with_token(name):
    return {"identity": name, "token": "secret"}


async def test_format_1_gets_its_owners_and_loses_its_tokens(database, serve):
    before = await serve(GRAPHS, checkpoint=database.open())
    store = before.server.checkpoint.store
    used, unused = [(await before.threads.create())["thread_id"] for _ in range(2)]
    run_ids = []
    for name in ("ann", "bob"):
        run_ids.append((await before.runs.create(used, "steps", input=EMPTY))["run_id"])
        await before.runs.join(used, run_ids[-1])
        await rewrite(store, "server_runs", run_ids[-1], used, user=with_token(name))
    cron = (await before.crons.create("steps", schedule="0 9 1 1 *", enabled=False))["cron_id"]
    await rewrite(store, "server_crons", cron, user=with_token("ann"))
    for thread in (used, unused):
        await rewrite(store, "server_threads", thread)

    after = await serve(
        GRAPHS, checkpoint=database.open(), auth=by_header(), settings=Settings(sweep_interval=0.05)
    )
    ann, bob = signed_in(after, "ann", "bob")
    assert [await each.threads.count() for each in (ann, bob)] == [1, 0]
    assert [await each.crons.count() for each in (ann, bob)] == [1, 0]
    for collection, key in (("server_crons", cron), *(("server_runs", each) for each in run_ids)):
        assert b"secret" not in (await store.get(collection, key)).body

    await bob.runs.wait(unused, "steps", input=EMPTY)
    with pytest.raises(NotFoundError):
        await ann.runs.create(unused, "steps", input=EMPTY)

    # A process of the earlier version is still running, and writes the thread again.
    await rewrite(store, "server_threads", used)
    await until(ann.threads.count)


async def test_a_newer_format_is_refused_and_left_as_it_is(serve):
    client = await serve(GRAPHS)
    store, thread = client.server.checkpoint.store, (await client.threads.create())["thread_id"]
    await rewrite(store, "server_threads", thread, "listed", format=3, created_at=["changed"])
    stored = await store.get("server_threads", thread)
    for attempt in (client.threads.get, client.threads.delete):
        with pytest.raises(InternalServerError, match=r"stored in format 3.*Upgrade"):
            await attempt(thread)
    await client.server.engine.sweep()
    assert await store.get("server_threads", thread) == stored

"""What users reach where no auth handler applies, or where one handler forgets its filter."""

from datetime import UTC, datetime
from uuid import uuid4

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph_sdk import Auth
from langgraph_sdk.errors import ConflictError, NotFoundError, PermissionDeniedError

from support import graphs
from support.serving import until
from support.tenants import signed_in

GRAPHS = {"steps": graphs.steps(), "mirror": graphs.mirror()}
EMPTY = {"log": []}
YEARLY = "0 9 1 1 *"


def by_header():
    auth = Auth()

    @auth.authenticate
    async def authenticate(authorization):
        return {"identity": authorization, "token": f"secret of {authorization}"}

    return auth


def filtered_only_on_read():
    auth = by_header()

    @auth.on
    async def stamp(ctx, value):
        if ctx.action != "search":
            value.setdefault("metadata", {})["owner"] = ctx.user.identity
        return {"owner": ctx.user.identity} if ctx.action == "read" else None

    return auth


either_auth = pytest.mark.parametrize("auth", [by_header, filtered_only_on_read])


async def stored(client, collection, key):
    return (await client.server.checkpoint.store.get(collection, key)).body


@either_auth
async def test_nothing_shows_another_user_a_threads_content(serve, auth):
    ann, bob = signed_in(await serve(GRAPHS, auth=auth()), "ann", "bob")
    thread = (await ann.threads.create())["thread_id"]
    await ann.runs.wait(thread, "steps", input={"log": ["private"]})
    (run,) = await ann.runs.list(thread)
    start = {"assistant_id": "steps", "input": EMPTY, "if_not_exists": "create"}
    requests = [
        *[("GET", tail, None) for tail in ("", "/state", "/stream", "/runs")],
        *[("GET", f"/runs/{run['run_id']}{tail}", None) for tail in ("", "/join", "/stream")],
        *[("POST", tail, {}) for tail in ("/copy", "/state", "/state/checkpoint", "/history")],
        *[("POST", f"/runs{tail}", start) for tail in ("/wait", "/stream", "")],
        ("POST", "/runs/crons", {**start, "schedule": YEARLY}),
        ("POST", "/stream/events", {"channels": ["values"]}),
        ("PATCH", "", {}),
    ]
    for method, path, body in [
        (method, f"/threads/{thread}{tail}", body) for method, tail, body in requests
    ] + [
        ("GET", f"/runs/{run['run_id']}/join", None),
        ("POST", "/runs/batch", [{**start, "thread_id": thread}]),
        ("POST", "/threads", {"thread_id": thread, "if_exists": "do_nothing"}),
    ]:
        async with bob.http.client.stream(method, path, json=body) as response:
            assert response.status_code == 404, (method, path)
    command = {"id": 1, "method": "run.start", "params": {"assistant_id": "steps", "input": EMPTY}}
    assert (await bob.http.post(f"/threads/{thread}/commands", json=command))["type"] == "error"
    assert await bob.threads.search() == await bob.threads.search(ids=[thread]) == []
    assert await bob.threads.count(values={"log": ["private"]}) == 0
    assert [each["values"] for each in await ann.threads.search()] == [{"log": ["private", "one", "two"]}]


async def test_a_thread_is_its_creators_to_delete_and_stop(serve):
    ann, bob = signed_in(await serve(GRAPHS, auth=by_header()), "ann", "bob")
    thread = str(uuid4())
    run = await ann.runs.create(thread, "steps", input=EMPTY, if_not_exists="create", after_seconds=86400)
    for attempt in (bob.threads.delete(thread), bob.runs.cancel(thread, run["run_id"])):
        with pytest.raises(NotFoundError):
            await attempt
    await bob.runs.cancel_many(status="all")
    assert await bob.threads.prune([thread]) == {"pruned_count": 0}
    assert (await ann.runs.get(thread, run["run_id"]))["status"] == "pending"
    await ann.threads.delete(thread)


async def test_a_stateless_runs_result_is_its_creators(serve):
    ann, bob = signed_in(await serve(GRAPHS, auth=by_header()), "ann", "bob")
    response = await ann.http.client.post("/runs/wait", json={"assistant_id": "steps", "input": EMPTY})
    assert (await bob.http.client.get(response.headers["location"])).status_code == 404
    assert (await ann.http.client.get(response.headers["location"])).json() == response.json()


@either_auth
async def test_nothing_shows_another_user_an_assistant_or_a_cron(serve, auth):
    ann, bob = signed_in(await serve(GRAPHS, auth=auth()), "ann", "bob")
    assistant = await ann.assistants.create("mirror", name="Ann's", context={"key": "private"})
    assistant_id, cron = (
        assistant["assistant_id"],
        (await ann.crons.create("steps", schedule=YEARLY))["cron_id"],
    )
    for attempt in (
        lambda: bob.assistants.get(assistant_id),
        lambda: bob.assistants.update(assistant_id, name="Mine"),
        lambda: bob.assistants.set_latest(assistant_id, 1),
        lambda: bob.assistants.get_versions(assistant_id),
        lambda: bob.runs.create(None, assistant_id, input=EMPTY),
        lambda: bob.crons.update(cron, enabled=False),
        lambda: bob.http.get(f"/runs/crons/{cron}"),
    ):
        with pytest.raises(NotFoundError):
            await attempt()
    assert [each["name"] for each in await bob.assistants.search()] == ["mirror", "steps"]
    assert [each["name"] for each in await ann.assistants.search()] == ["Ann's", "mirror", "steps"]
    assert (await bob.crons.search(), await ann.crons.count()) == ([], 1)


async def test_what_everyone_shares_takes_a_handler(serve):
    (ann,) = signed_in(await serve(GRAPHS, auth=by_header()), "ann")
    for attempt in (
        lambda: ann.store.put_item(["notes"], "a", {}),
        lambda: ann.store.get_item(["notes"], "a"),
        lambda: ann.store.delete_item(["notes"], "a"),
        lambda: ann.store.search_items(["notes"]),
        lambda: ann.store.list_namespaces(),
        lambda: ann.assistants.update("steps", context={"for": "everyone"}),
    ):
        with pytest.raises(PermissionDeniedError, match="auth handler"):
            await attempt()


async def test_a_handler_opens_only_its_own_action_and_a_copy_is_the_copiers(serve):
    auth = by_header()

    @auth.on.threads.read
    async def anyone(ctx, value):
        return True

    ann, bob = signed_in(await serve(GRAPHS, auth=auth), "ann", "bob")
    thread = (await ann.threads.create())["thread_id"]
    await ann.runs.wait(thread, "steps", input=EMPTY)
    assert len(await bob.runs.list(thread)) == 1
    copy = (await bob.threads.copy(thread))["thread_id"]
    for attempt in (
        lambda: bob.runs.create(thread, "steps", input=EMPTY),
        lambda: bob.threads.delete(thread),
        lambda: ann.threads.delete(copy),
    ):
        with pytest.raises(NotFoundError):
            await attempt()
    await bob.threads.delete(copy)


@pytest.mark.parametrize("ending", ["success", "error", "interrupted"])
async def test_a_run_that_has_ended_keeps_only_its_users_identity(serve, ending):
    (ann,) = signed_in(await serve({"error": graphs.failing(), **GRAPHS}, auth=by_header()), "ann")
    thread = (await ann.threads.create())["thread_id"]
    graph, delay = "error" if ending == "error" else "steps", 86400 if ending == "interrupted" else 0
    run_id = (await ann.runs.create(thread, graph, input=EMPTY, after_seconds=delay))["run_id"]
    if delay:
        await ann.runs.cancel(thread, run_id)
    await ann.runs.join(thread, run_id)
    assert (await ann.runs.get(thread, run_id))["status"] == ending
    for collection, key in (("server_runs", run_id), ("server_events", run_id), ("server_threads", thread)):
        assert b"secret" not in await stored(ann, collection, key)


async def test_a_graph_that_needs_the_users_fields_is_read_with_the_readers(serve):
    def factory(config):
        assert config["configurable"]["langgraph_auth_user"]["token"]
        return graphs.steps()

    (ann,) = signed_in(await serve({"made": factory}, auth=by_header()), "ann")
    thread = (await ann.threads.create())["thread_id"]
    result = await ann.runs.wait(thread, "made", input=EMPTY)
    (run,) = await ann.runs.list(thread)
    await ann.server.checkpoint.store.delete("server_events", run["run_id"])
    assert await ann.runs.join(thread, run["run_id"]) == result


async def test_a_cron_keeps_its_users_fields_only_while_it_has_a_next_time(serve):
    auth = by_header()

    @auth.on.crons
    async def shared(ctx, value):
        return True

    ann, bob = signed_in(await serve(GRAPHS, auth=auth), "ann", "bob")
    options = {"schedule": YEARLY, "input": EMPTY, "on_run_completed": "keep"}
    cron = (await ann.crons.create("mirror", **options))["cron_id"]
    await bob.crons.update(cron, enabled=False)
    assert b"secret" not in await stored(ann, "server_crons", cron)
    with pytest.raises(PermissionDeniedError, match="Only its user"):
        await bob.crons.update(cron, enabled=True)
    await ann.crons.update(cron, enabled=True, schedule="* * * * * *")
    thread = (await until(lambda: ann.threads.search(status="idle")))[0]
    assert thread["values"]["log"][0]["langgraph_auth_user"]["token"] == "secret of ann"
    await ann.crons.update(cron, end_time=datetime(2020, 1, 1, tzinfo=UTC))
    assert b"secret" not in await stored(ann, "server_crons", cron)


async def test_a_user_cant_take_over_a_thread_that_other_code_keeps_in_the_saver(serve):
    saver, thread = InMemorySaver(), str(uuid4())
    own = graphs.chain(one=graphs.note("private")).compile(saver)
    await own.ainvoke(EMPTY, {"configurable": {"thread_id": thread}})
    (bob,) = signed_in(await serve(GRAPHS, checkpointer=saver, auth=by_header()), "bob")
    for attempt in (
        lambda: bob.threads.create(thread_id=thread, graph_id="steps"),
        lambda: bob.runs.create(thread, "steps", input=EMPTY, if_not_exists="create"),
    ):
        with pytest.raises(ConflictError, match="didn't store"):
            await attempt()

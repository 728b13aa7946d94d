"""`langgraph_sdk.Auth` handlers, and tenants kept apart by them."""

from dataclasses import dataclass
from uuid import UUID, uuid4, uuid5

import httpx
import pytest
from langgraph_sdk import Auth
from langgraph_sdk.errors import AuthenticationError, NotFoundError, PermissionDeniedError

from agentdock_server import create_app
from support import graphs

EMPTY = {"log": []}
both_databases = pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)


def by_header():
    auth = Auth()

    @auth.authenticate
    async def authenticate(authorization):
        if not authorization:
            raise Auth.exceptions.HTTPException(401, "Sign in.", {"WWW-Authenticate": "Bearer"})
        return {"identity": authorization, "permissions": ["chat"], "token": f"secret of {authorization}"}

    return auth


def by_owner():
    auth = by_header()

    @auth.on
    async def own(ctx, value):
        value.setdefault("metadata", {})["owner"] = ctx.user.identity
        return {"owner": ctx.user.identity}

    return auth


def as_user(client, name):
    return client.connect(headers={"Authorization": name})


@pytest.fixture
def gate():
    return graphs.Gate()


@pytest.fixture
async def tenants(database, serve, gate):
    served = {"steps": graphs.steps(), "mirror": graphs.mirror(), "gate": gate.graph}
    client = await serve(served, checkpoint=database.open(), auth=by_owner())
    return as_user(client, "ann"), as_user(client, "bob")


async def test_every_route_but_the_public_ones_needs_credentials(serve):
    client = await serve({"steps": graphs.steps()}, auth=by_owner())
    with pytest.raises(AuthenticationError, match="Sign in") as refusal:
        await client.threads.create()
    assert refusal.value.response.headers["www-authenticate"] == "Bearer"
    assert (await client.http.get("/info"))["flags"]["strict_resume"] is True
    guarded = [
        each for each in client.server.routes if each.path.startswith(("/threads", "/runs", "/assistants"))
    ]
    assert len(guarded) > 40
    for route in guarded:
        path = route.path_format.format_map(dict.fromkeys(route.param_convertors, uuid4()))
        assert (await client.http.client.request(min(route.methods), path)).status_code == 401


@both_databases
async def test_no_route_reaches_another_tenants_thread(tenants, gate):
    ann, bob = tenants
    thread = (await ann.threads.create(metadata={"owner": "bob"}))["thread_id"]
    await ann.runs.wait(thread, "steps", input=EMPTY)
    checkpoint = (await ann.threads.get_state(thread))["checkpoint"]
    run = (await ann.runs.create(thread, "gate", input={"log": ["a"]}))["run_id"]
    await gate.reached("a")
    own = (await bob.threads.create(graph_id="steps"))["thread_id"]

    start = {
        "assistant_id": "steps",
        "input": EMPTY,
        "if_not_exists": "create",
        "multitask_strategy": "rollback",
    }
    requests = [
        *[
            ("GET", tail, None)
            for tail in ("", "/state", f"/state/{checkpoint['checkpoint_id']}", "/stream", "/runs")
        ],
        *[("GET", f"/runs/{run}{tail}", None) for tail in ("", "/join", "/stream")],
        *[
            ("POST", tail, {})
            for tail in ("/copy", "/state", "/state/checkpoint", "/history", f"/runs/{run}/cancel")
        ],
        *[("POST", f"/runs{tail}", start) for tail in ("", "/stream", "/wait")],
        ("PATCH", "", {"metadata": {"owner": "bob"}}),
        ("DELETE", f"/runs/{run}", None),
        ("DELETE", "", None),
    ]
    requests = [(method, f"/threads/{thread}{tail}", body) for method, tail, body in requests] + [
        *[("GET", f"/threads/{own}/runs/{run}{tail}", None) for tail in ("", "/join", "/stream")],
        *[("GET", f"/runs/{run}{tail}", None) for tail in ("/join", "/stream")],
        ("POST", f"/threads/{own}/runs/{run}/cancel", None),
        ("POST", f"/threads/{own}/state/checkpoint", {"checkpoint": checkpoint}),
        ("POST", f"/threads/{own}/runs", {"assistant_id": "steps", "checkpoint": checkpoint}),
        ("POST", "/runs/cancel", {"thread_id": thread, "run_ids": [run]}),
        ("POST", "/runs/batch", [{**start, "thread_id": thread}]),
        ("POST", "/threads", {"thread_id": thread, "if_exists": "do_nothing"}),
    ]
    for method, path, body in requests:
        assert (await bob.http.client.request(method, path, json=body)).status_code == 404, (method, path)
    await bob.runs.cancel_many(status="all")
    assert await bob.threads.prune([thread]) == {"pruned_count": 0}
    assert await bob.threads.search(ids=[thread]) == []
    borrowed = {"configurable": {"thread_id": thread}}
    assert await bob.runs.wait(own, "steps", input=EMPTY, config=borrowed) == {"log": ["one", "two"]}

    gate.open("a")
    assert await ann.runs.join(thread, run) == {"log": ["one", "two", "a", "before", "after"]}


@both_databases
async def test_a_stateless_runs_events_stay_its_owners(tenants):
    ann, bob = tenants
    response = await ann.http.client.post("/runs/wait", json={"assistant_id": "steps", "input": EMPTY})
    assert (await ann.http.client.get(response.headers["location"])).json() == response.json()
    assert (await bob.http.client.get(response.headers["location"])).status_code == 404


@both_databases
async def test_filters_apply_before_paging(tenants):
    ann, bob = tenants
    for n in range(6):
        await (ann if n < 3 else bob).threads.create(metadata={"n": n})
        await (ann if n < 3 else bob).assistants.create("steps", metadata={"n": n})
    for records in (ann.threads, ann.assistants):
        assert [each["metadata"]["n"] for each in await records.search(limit=2, offset=1)] == [1, 0]
        assert await records.count() == 3


@both_databases
async def test_assistants_are_private_and_the_default_ones_shared(tenants):
    ann, bob = tenants
    assistant = (await ann.assistants.create("mirror", context={"key": "ann's"}))["assistant_id"]
    for attempt in (
        bob.assistants.get(assistant),
        bob.assistants.update(assistant, name="Mine"),
        bob.assistants.get_versions(assistant),
        bob.assistants.set_latest(assistant, 1),
        bob.assistants.get_schemas(assistant),
        bob.assistants.delete(assistant),
        bob.assistants.create("mirror", assistant_id=assistant, if_exists="do_nothing"),
        bob.runs.create(None, assistant, input=EMPTY),
        bob.assistants.update("mirror", context={"for": "everyone"}),
    ):
        with pytest.raises(NotFoundError):
            await attempt
    assert (await bob.assistants.get_graph("mirror"))["nodes"]

    await ann.runs.wait(None, assistant, input=EMPTY, on_completion="keep")
    await bob.threads.create(metadata={"assistant_id": assistant})
    await ann.assistants.delete(assistant, delete_threads=True)
    assert (await ann.threads.count(), await bob.threads.count()) == (0, 1)


@both_databases
async def test_a_background_run_knows_its_user_and_responses_dont_show_their_fields(tenants):
    ann, _ = tenants
    thread = str(uuid4())
    options = {"input": EMPTY, "if_not_exists": "create", "stream_mode": ["debug", "checkpoints", "events"]}
    run = await ann.runs.create(thread, "steps", **options)
    events = [part async for part in ann.runs.join_stream(thread, run["run_id"], last_event_id="-1")]
    shown = [
        events,
        await ann.runs.list(thread),
        await ann.threads.get(thread),
        await ann.threads.get_history(thread),
    ]
    assert "secret" not in repr(shown)

    run = await ann.runs.create(thread, "mirror", input=EMPTY)
    told = (await ann.runs.join(thread, run["run_id"]))["log"][-1]
    assert told["langgraph_auth_user"]["token"] == "secret of ann"
    assert (told["langgraph_auth_user_id"], told["langgraph_auth_permissions"]) == ("ann", ["chat"])


async def test_only_the_most_specific_handler_runs(serve):
    auth, seen = by_header(), []

    def record(name, verdict=None):
        async def handler(ctx, value):
            seen.append((name, ctx.action))
            return verdict

        return handler

    auth.on(record("global", False))
    auth.on(actions="search")(record("any search"))
    auth.on.threads(record("threads"))
    auth.on.threads.create_run(record("create_run", True))
    client = as_user(await serve({"steps": graphs.steps()}, auth=auth), "ann")
    await client.runs.wait(None, "steps", input=EMPTY)
    await client.threads.count()
    await client.assistants.count()
    with pytest.raises(PermissionDeniedError):
        await client.assistants.create("steps")
    assert seen == [
        ("create_run", "create_run"),
        ("threads", "create"),
        ("threads", "search"),
        ("any search", "search"),
        ("global", "read"),
        ("global", "create"),
    ]


async def test_a_handler_changes_what_a_run_is_given(serve):
    auth = by_header()

    @auth.on.threads.create_run
    async def limit(ctx, value):
        assert isinstance(value["run_id"], UUID)
        assert "chat" in ctx.permissions
        assert value["kwargs"]["input"], "Say something."
        value["kwargs"]["config"]["configurable"]["plan"] = "free"

    client = as_user(await serve({"mirror": graphs.mirror()}, auth=auth), "ann")
    assert (await client.runs.wait(None, "mirror", input=EMPTY))["log"][0]["plan"] == "free"
    with pytest.raises(PermissionDeniedError, match="Say something"):
        await client.runs.create(None, "mirror")


@pytest.mark.parametrize(
    ("conditions", "found"),
    [
        ({"team": {"$eq": "x"}}, [0]),
        ({"readers": {"$contains": "ann"}}, [1, 0]),
        ({"readers": {"$contains": ["ann", "bob"]}}, [1]),
        ({"team": "y", "readers": {"$contains": "ann"}}, [1]),
        ({"$or": [{"team": "x"}, {"n": 2}]}, [2, 0]),
        ({"team": None}, []),
    ],
)
async def test_filter_operators(serve, conditions, found):
    auth = by_header()

    @auth.on.threads.search
    async def only(ctx, value):
        return conditions

    client = as_user(await serve({}, auth=auth), "ann")
    kinds = [
        {"team": "x", "readers": ["ann"]},
        {"team": "y", "readers": ["bob", "ann"]},
        {"readers": "annette"},
    ]
    for n, metadata in enumerate(kinds):
        await client.threads.create(metadata={**metadata, "n": n})
    assert [thread["metadata"]["n"] for thread in await client.threads.search()] == found


@pytest.mark.parametrize("verdict", [{"team": {"$ne": "x"}}, {"$not": {"team": "x"}}, "yes"])
async def test_a_verdict_that_isnt_understood_shows_nothing(serve, verdict):
    auth = by_header()

    @auth.on.threads.read
    async def odd(ctx, value):
        return verdict

    client = as_user(await serve({}, auth=auth), "ann")
    thread = (await client.threads.create(metadata={"team": "y"}))["thread_id"]
    with pytest.raises(httpx.HTTPStatusError):
        await client.threads.get(thread)


async def test_authenticate_takes_arguments_by_name_and_may_return_an_object(serve):
    @dataclass
    class Person:
        identity: str
        seen: list
        is_authenticated: bool

    auth = Auth()

    @auth.authenticate
    def authenticate(method, path, headers, query_params, path_params, request):
        seen = [method, path, headers[b"x-who"].decode(), query_params, path_params]
        return Person("ann", seen, request.headers["x-who"] == "ann")

    client = await serve({"mirror": graphs.mirror()}, auth=auth)
    result = await client.runs.wait(None, "mirror", input=EMPTY, headers={"X-Who": "ann"}, params={"q": "1"})
    assert result["log"][0]["langgraph_auth_user"]["seen"] == ["POST", "/runs/wait", "ann", {"q": "1"}, {}]
    with pytest.raises(AuthenticationError):
        await client.threads.count(headers={"X-Who": "bob"})


def test_handlers_with_no_way_to_authenticate_are_refused_at_the_start():
    with pytest.raises(ValueError, match="authenticate"):
        create_app(graphs={}, auth=Auth())


async def test_a_client_cant_tell_the_graph_that_it_is_another_user(serve):
    ann = as_user(await serve({"mirror": graphs.mirror()}, auth=by_owner()), "ann")
    posing = {"user_id": "bob"}
    assistant = (await ann.assistants.create("mirror", context=posing))["assistant_id"]
    for attempt in (
        ann.runs.create(None, "mirror", input=EMPTY, config={"configurable": posing}),
        ann.runs.create(None, "mirror", input=EMPTY, context=posing),
        ann.runs.create(None, assistant, input=EMPTY),
        ann.assistants.get_graph(assistant),
        ann.crons.create("mirror", schedule="0 9 * * *", context=posing),
    ):
        with pytest.raises(PermissionDeniedError, match="user_id"):
            await attempt

    thread, forged = str(uuid4()), {"langgraph_auth_user_id": "bob"}
    context = {**forged, "user_id": "ann", "cron_id": "nightly"}
    options = {"context": context, "metadata": forged, "if_not_exists": "create"}
    (told,) = (await ann.runs.wait(thread, "mirror", input=EMPTY, **options))["log"]
    assert (told["user_id"], "cron_id" in told, forged.keys() & told["context"]) == ("ann", False, set())
    assert (await ann.threads.get_state(thread))["metadata"]["langgraph_auth_user_id"] == "ann"


async def test_a_backend_with_the_permission_names_the_user(serve):
    auth = Auth()

    @auth.authenticate
    async def authenticate():
        return {"identity": "backend", "permissions": ["set_user_id"]}

    client = await serve({"mirror": graphs.mirror()}, auth=auth)
    (told,) = (await client.runs.wait(None, "mirror", input=EMPTY, context={"user_id": "bob"}))["log"]
    assert (told["user_id"], told["langgraph_auth_user_id"]) == ("bob", "backend")


async def test_an_assistants_config_cant_name_a_user_or_a_thread_to_a_factory(serve):
    seen = []

    def factory(config):
        seen.append(config["configurable"])
        return graphs.steps()

    client = await serve({"made": factory})
    forged = {"langgraph_auth_user_id": "bob", "thread_id": str(uuid4()), "__pregel_checkpointer": 1}
    assistant = await client.assistants.create("made", context={**forged, "tone": "dry"})
    await client.assistants.get_schemas(assistant["assistant_id"])
    assert set(seen[0]) == {"tone", "graph_id", "assistant_id"}


async def test_a_record_cant_be_put_in_anothers_name_where_the_handler_only_filters(serve):
    auth = by_header()

    @auth.on
    async def own(ctx, value):
        return {"owner": ctx.user.identity}

    client = await serve({"steps": graphs.steps()}, auth=auth)
    ann, bob, mine, hers = as_user(client, "ann"), as_user(client, "bob"), {"owner": "bob"}, {"owner": "ann"}
    thread = (await bob.threads.create(metadata=mine))["thread_id"]
    assistant = (await bob.assistants.create("steps", metadata=mine))["assistant_id"]
    for attempt in (
        bob.threads.create(metadata=hers),
        bob.threads.update(thread, metadata=hers),
        bob.assistants.create("steps", metadata=hers),
        bob.assistants.update(assistant, metadata=hers),
    ):
        with pytest.raises(PermissionDeniedError, match="metadata"):
            await attempt
    await bob.runs.wait(None, "steps", input=EMPTY, metadata=hers, on_completion="keep")
    assert (await ann.threads.count(), await ann.assistants.count()) == (0, 0)
    assert len(await bob.assistants.get_versions(assistant)) == 1


async def test_an_assistant_made_under_a_future_graphs_id_doesnt_become_its_default(sqlite, serve):
    async def release(**served):
        return as_user(await serve(served, checkpoint=sqlite.open(), auth=by_owner()), "bob")

    taken = str(uuid5(UUID("6ba7b821-9dad-11d1-80b4-00c04fd430c8"), "steps"))
    before = await release(mirror=graphs.mirror())
    await before.assistants.create("mirror", assistant_id=taken, metadata={"created_by": "system"})
    after = await release(mirror=graphs.mirror(), steps=graphs.steps())
    assert await after.runs.wait(None, "steps", input=EMPTY) == {"log": ["one", "two"]}
    assert await after.assistants.count() == 0

    await after.server.assistants.update(taken, lambda default: default.but(name="Edited"))
    assert (await (await release(steps=graphs.steps())).assistants.get(taken))["name"] == "Edited"

"""Each key of langgraph.json has its effect, or stops the start with its reason."""

import json
import re
from base64 import b64encode

import httpx
import pytest
from standardwebhooks import Webhook
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from agentdock_server.project.config import ConfigError, read_config
from support.projects import GRAPH
from support.serving import serving, until

EMPTY = {"log": []}
DEV = ("dev", "--no-reload")
SECRET = "whsec_" + b64encode(b"0123456789abcdef01234567").decode()

AUTH = """
    from langgraph_sdk import Auth

    auth = Auth()

    @auth.authenticate
    async def authenticate(authorization, body):
        return authorization
"""


def from_windows(text):
    return b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()


async def log_of(client, graph, **options):
    return (await client.runs.wait(None, graph, input=EMPTY, **options))["log"]


async def test_files_from_windows_and_build_only_keys_change_nothing(project):
    told = "graph = build(lambda _: {'log': [SEEN]})"
    project.write("agent.py", GRAPH + f"    SEEN = [os.environ[name] for name in 'ABC']\n    {told}")
    project.write(".env", from_windows('A=one\nB="two\nlines"\nC=file\n'))
    build = {
        "$schema": "x",
        "python_version": "3.12",
        "dockerfile_lines": ["RUN true"],
        "image_distro": "wolfi",
    }
    config = {
        "dependencies": [".", "a-package"],
        "graphs": {"agent": ".\\agent.py:graph"},
        "env": ".env",
        **build,
    }
    project.write("langgraph.json", from_windows(json.dumps(config, indent=2)))
    server = await project.serve(*DEV, env={"C": "process"})
    assert await log_of(server.client, "agent") == [["one", "two\nlines", "process"]]


async def test_every_kind_of_target_is_served(project):
    project.write("lib/src/shop/__init__.py", "loads = []")
    project.write(
        "lib/src/shop/graphs.py",
        """
        import asyncio, os
        from contextlib import asynccontextmanager
        from agent import build
        from . import loads

        asyncio.run(asyncio.sleep(0))
        loads.append(os.environ["MODE"])
        plain = build(lambda _: {"log": loads})

        def factory(config):
            return build(lambda _: {"log": [config["configurable"]["tone"]]})

        @asynccontextmanager
        async def managed(config):
            yield build(lambda _: {"log": ["managed"]})
        """,
    )
    project.write("odd folder/json.py", "from agent import graph")
    project.write(
        "desk.py",
        """
        from agentdock import AgentDock
        from agentdock_models import ScriptedModel

        agent = AgentDock(ScriptedModel(["Docked."]))
        """,
    )
    graphs = {
        "plain": {"path": "./lib/src/shop/graphs.py:plain", "description": "Counts its loads."},
        "factory": "shop.graphs:factory",
        "managed": "lib/src/shop/graphs.py:managed",
        "odd": "./odd folder/json.py:graph",
        "desk": "./desk.py:agent",
    }
    project.configure(graphs=graphs, dependencies=["./lib"], env={"MODE": "once"})
    client = (await project.serve(*DEV)).client
    assert await log_of(client, "plain") == ["once"]
    assert await log_of(client, "factory", config={"configurable": {"tone": "dry"}}) == ["dry"]
    assert (await log_of(client, "managed"), await log_of(client, "odd")) == (["managed"], ["hello"])
    assert (await client.assistants.search(graph_id="plain"))[0]["description"] == "Counts its loads."
    answer = await client.runs.wait(None, "desk", input={"messages": [{"role": "user", "content": "Hi"}]})
    assert answer["messages"][-1]["content"] == "Docked."


async def test_the_store_the_checkpointer_and_webhooks_are_configured(receiver, project):
    project.write(
        "parts.py",
        """
        import pathlib
        from contextlib import asynccontextmanager
        from langgraph.checkpoint.memory import InMemorySaver

        async def embed(texts):
            return [[text.count("cat"), text.count("dog")] for text in texts]

        @asynccontextmanager
        async def saver():
            yield (own := InMemorySaver())
            pathlib.Path("saved").write_text(" ".join(own.storage))
        """,
    )
    project.configure(
        env={"LG_WEBHOOK_TOKEN": "t0ken", "AGENTDOCK_WEBHOOK_SECRET": SECRET},
        store={
            "index": {"embed": "./parts.py:embed", "dims": 2, "fields": ["text"]},
            "ttl": {"default_ttl": 0.005, "refresh_on_read": False},
        },
        checkpointer={
            "path": "./parts.py:saver",
            "ttl": {"default_ttl": 0.005, "sweep_interval_minutes": 0.005},
        },
        webhooks={
            "headers": {"Authorization": "Bearer ${{ env.LG_WEBHOOK_TOKEN }}"},
            "url": {"disable_loopback": False, "require_https": False, "allowed_domains": ["127.0.0.1"]},
        },
    )
    server = await project.serve(*DEV)
    client = server.client
    for text in ("cat", "dog"):
        await client.store.put_item(["pets"], text, {"text": text}, ttl=60)
    assert (await client.store.search_items(["pets"], query="cat"))["items"][0]["key"] == "cat"
    await client.store.put_item(["brief"], "k", {})
    await client.threads.create()
    kept = (await client.threads.create(ttl=60))["thread_id"]
    await client.runs.wait(kept, "agent", input=EMPTY, webhook=receiver.url)
    headers, body = (await until(lambda: receiver.requests))[0]
    assert (Webhook(SECRET).verify(body, headers)["thread_id"], headers["authorization"]) == (
        kept,
        "Bearer t0ken",
    )

    async def have_expired():
        return await client.threads.count() == 1 and not await client.store.get_item(["brief"], "k")

    await until(have_expired)
    assert await server.stop() == 0
    assert kept in (project.folder / "saved").read_text()


async def test_the_serializer_takes_only_the_listed_classes(project):
    classes = """
    from dataclasses import dataclass

    @dataclass
    class Listed:
        n: int

    @dataclass
    class Other:
        n: int

    graph = build(lambda state: {"log": [Listed(1), Other(2), [type(x).__name__ for x in state["log"]]]})
    """
    project.write("agent.py", GRAPH + classes)
    project.configure(checkpointer={"serde": {"allowed_msgpack_modules": [["agent", "Listed"]]}})
    client = (await project.serve(*DEV)).client
    thread = (await client.threads.create())["thread_id"]
    await client.runs.wait(thread, "agent", input=EMPTY)
    assert (await client.runs.wait(thread, "agent", input=EMPTY))["log"][-1] == ["Listed", "dict", "list"]


async def test_the_http_options_shape_the_app(project):
    project.write("auth.py", AUTH)
    project.write(
        "web.py",
        """
        from contextlib import asynccontextmanager
        from fastapi import APIRouter, FastAPI, Request
        from agent import build

        @asynccontextmanager
        async def lifespan(_):
            yield {"pool": "open"}

        app, router = FastAPI(lifespan=lifespan), APIRouter()

        @app.middleware("http")
        async def stamp(request, proceed):
            response = await proceed(request)
            response.headers["x-stamp"] = "custom"
            return response

        @router.post("/echo")
        async def echo(request: Request):
            return [await request.json(), request.user.identity, request.state.pool]

        app.include_router(router)
        headers = build(lambda _, config: {"log": [k for k in config["configurable"] if k.startswith("x-")]})
        """,
    )
    project.configure(
        graphs={"headers": "./web.py:headers"},
        auth={"path": "./auth.py:auth", "disable_studio_auth": True},
        http={
            "app": "./web.py:app",
            "mount_prefix": "/api/",
            "enable_custom_route_auth": True,
            "cors": {"allow_origins": ["https://app.example"]},
            "configurable_headers": {"includes": ["X-*"], "excludes": ["*token*"]},
            **dict.fromkeys(("disable_store", "disable_meta", "disable_webhooks", "disable_mcp"), True),
        },
    )
    server = await project.serve(*DEV, "--max-body-bytes", "2000", "--allow-host", "proxy.example")
    ann = {"authorization": "ann", "x-team": "a", "x-token": "b", "x-api-key": "c"}
    async with httpx.AsyncClient(base_url=server.url, headers=ann, timeout=60) as http:
        assert (await http.post("/echo", json=1)).json() == [1, "ann", "open"]
        body = {"assistant_id": "headers", "input": EMPTY, "context": {"tone": "dry"}}
        ran = await http.post("/runs/wait", json=body, headers={"origin": "https://app.example"})
        assert (ran.json(), ran.headers["x-stamp"]) == ({"log": ["x-team"]}, "custom")
        assert ran.headers["access-control-allow-origin"] == "https://app.example"
        assert ran.headers["content-location"].startswith("/api/runs/")
        for expected, response in [
            (401, await http.post("/echo", json=1, headers={"authorization": ""})),
            (401, await http.post("/threads", headers={"authorization": ""})),
            (403, await http.post("/echo", json=1, headers={"host": "other.example"})),
            (200, await http.get("/ok", headers={"authorization": "", "host": "proxy.example"})),
            (413, await http.post("/echo", json="x" * 2000)),
            (404, await http.post("/store/namespaces")),
            (404, await http.get("/info")),
            (422, await http.post("/runs", json={**body, "webhook": "https://localhost/hook"})),
        ]:
            assert response.status_code == expected, response.url


@pytest.mark.parametrize(
    ("group", "answers"),
    [("runs", [200, 200, 404]), ("threads", [200, 404, 200]), ("assistants", [404, 200, 200])],
)
async def test_a_group_of_routes_is_turned_off(project, group, answers):
    project.configure(http={f"disable_{group}": True})
    async with httpx.AsyncClient(base_url=(await project.serve(*DEV)).url, timeout=60) as http:
        paths = ("/assistants/count", "/threads/count", "/runs/crons/count")
        assert [(await http.post(path)).status_code for path in paths] == answers


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"graphs": {"a": "./agent.py:missing"}}, "graphs.a: ./agent.py has no 'missing'"),
        ({"graphs": {"a": "./gone.py:graph"}}, "graphs.a: There is no file"),
        ({"graphs": {"a": "./agent.py:os"}}, "graphs.a: "),
        ({"graphs": {"a": "./agent.ts:graph"}}, "Python only"),
        ({"auth": {"path": "./agent.py:graph"}}, "auth.path: ./agent.py:graph must be of type Auth"),
        ({"checkpointer": {"path": "./agent.py:graph"}}, "checkpointer.path: It must name a saver"),
        ({"webhooks": {"headers": {"X": "${{ env.HOME }}"}}}, "HOME must start with LG_WEBHOOK_"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_target_that_cannot_be_used_is_named(project, keys, said):
    project.configure(**keys)
    errors = await project.refusal(*DEV, "--port", "0")
    assert said in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"encryption": {"path": "a.py:b"}}, "encryption: This server doesn't encrypt"),
        ({"priority": {"path": "a.py:b"}}, "priority: Runs start in the order"),
        ({"ui": {"a": "./ui.tsx"}}, "ui: This server doesn't bundle"),
        ({"auth": {"path": "a.py:b", "cache": {"ttl_seconds": 5}}}, "auth.cache: Every request"),
        ({"auth": {}}, "auth.path: Field required"),
        ({"checkpointer": {"ttl": {"sweep_limit": 5}}}, "checkpointer.ttl.sweep_limit: A sweep"),
        ({"http": {"disable_mcp": False}}, "http.disable_mcp: This server has no"),
        ({"http": {"middleware_order": "auth_first"}}, "http.middleware_order: A request"),
        ({"http": {"enable_custom_route_auth": True}}, "needs auth"),
        ({"http": {"cors": {"allow_origin_regex": "("}}}, "http.cors.allow_origin_regex"),
        ({"store": {"ttl": {"default_ttl": 1e30}}}, "store.ttl.default_ttl"),
        ({"graphs": {}}, "graphs: "),
        ({"auht": {"path": "a.py:b"}}, "auht: "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_would_have_no_effect_is_refused_with_the_reason(project, keys, said):
    project.configure(**keys)
    with pytest.raises(ConfigError, match=re.escape(said)):
        read_config(project.folder / "langgraph.json")


@pytest.mark.parametrize("text", [b"", b"{,}", b"[]", b"\xff\xff\xff", b"[" * 100_000], ids=range(5))
def test_a_file_that_is_no_json_object_is_named(project, text):
    project.write("langgraph.json", text)
    with pytest.raises(ConfigError, match=r"langgraph\.json.* JSON"):
        read_config(project.folder / "langgraph.json")


async def test_an_index_names_its_model_by_provider(project):
    models = set()

    async def embed(request):
        asked = await request.json()
        models.add(asked["model"])
        return JSONResponse(
            {"embeddings": [[text.count("cat"), text.count("dog")] for text in asked["input"]]}
        )

    async with serving(Starlette(routes=[Route("/api/embed", embed, methods=["POST"])])) as url:
        project.configure(store={"index": {"embed": "ollama:tiny", "dims": 2, "fields": ["text"]}})
        store = (await project.serve(*DEV, env={"OLLAMA_HOST": url})).client.store
        for pet in ("cat", "dog"):
            await store.put_item(["pets"], pet, {"text": f"A {pet} sleeps."})
        found = (await store.search_items(["pets"], query="Where is the cat?"))["items"]
    assert [(item["key"], round(item["score"], 3)) for item in found] == [("cat", 1), ("dog", 0)]
    assert models == {"tiny"}

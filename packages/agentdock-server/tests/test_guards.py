"""What the server refuses before a route sees it, and its health routes."""

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from agentdock_server import Guards, Webhooks, create_app
from agentdock_server.project.custom import in_front_of
from support import graphs
from support.tenants import owner_auth

GRAPHS = {"steps": graphs.steps()}


@pytest.fixture
async def http():
    async with httpx.AsyncClient(timeout=60) as http:
        yield http


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({"host": "localhost:2024"}, True),
        ({"host": "[::1]:2024"}, True),
        ({"host": "proxy.example"}, True),
        ({"origin": "http://localhost:3000"}, True),
        ({"host": "proxy.example", "origin": "https://proxy.example"}, True),
        ({"host": "other.example"}, False),
        ({"host": "localhost.other.example"}, False),
        ({"host": "127.0.0.1.other.example"}, False),
        ({"host": "["}, False),
        ({"origin": "https://other.example"}, False),
        ({"origin": "http://localhost.other.example"}, False),
        ({"origin": "null"}, False),
    ],
    ids=str,
)
async def test_on_loopback_another_sites_host_or_origin_is_refused(serve, http, headers, allowed):
    client = await serve(GRAPHS, guards=Guards(allowed_hosts=["Proxy.example"]))
    response = await http.post(f"{client.url}/threads", headers=headers)
    assert (response.status_code, await client.threads.count()) == ((200, 1) if allowed else (403, 0))


@pytest.mark.parametrize(
    ("origin", "options"),
    [
        ("http://localhost:3000", {}),
        ("https://app.example", {"guards": Guards(cors={"allow_origins": ["https://app.example"]})}),
    ],
)
async def test_an_allowed_page_can_sign_in_and_read_the_headers_that_clients_need(
    serve, http, origin, options
):
    url = f"{(await serve(GRAPHS, auth=owner_auth(), **options)).url}/threads/search"
    asking = {"access-control-request-method": "PATCH", "access-control-request-headers": "authorization"}
    assert (await http.options(url, headers={"origin": origin, **asking})).status_code == 200
    response = await http.post(url, headers={"origin": origin})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (401, origin)
    exposed = set(response.headers["access-control-expose-headers"].split(", "))
    assert exposed == {"Content-Location", "Location", "X-Pagination-Next", "X-Pagination-Total"}
    assert (await http.post(url, headers={"origin": "https://other.example"})).status_code == 403


async def test_a_body_past_the_limit_is_refused_whether_or_not_it_says_its_length(serve, http):
    url = f"{(await serve(GRAPHS, guards=Guards(max_body_bytes=1000))).url}/threads"

    async def pieces():
        for _ in range(11):
            yield b" " * 100

    assert (await http.post(url, content=b"{}".ljust(1000))).status_code == 200
    assert (await http.post(url, content=b"{}".ljust(1001))).status_code == 413
    assert (await http.post(url, content=pieces())).status_code == 413


@pytest.mark.parametrize(("depth", "status"), [(90, 204), (110, 422), (100_000, 422)])
async def test_a_body_may_nest_only_so_deep(serve, http, depth, status):
    body = '{"namespace": ["a"], "key": "k", "value": {"v": ' + "[" * depth + "]" * depth + "}}"
    assert (await http.put(f"{(await serve(GRAPHS)).url}/store/items", content=body)).status_code == status


async def test_readiness_follows_the_database_and_draining_while_health_stays(postgres, serve, http):
    if postgres.server is None:
        pytest.skip("The server isn't ours to stop.")
    client = await serve(GRAPHS, checkpoint=postgres.open(), auth=owner_auth())

    async def statuses():
        return [(await http.get(client.url + path)).status_code for path in ("/ok", "/ready")]

    assert await statuses() == [200, 200]
    postgres.server.stop()
    assert await statuses() == [200, 503]
    postgres.server.start()
    assert await statuses() == [200, 200]
    await client.server.drain(0)
    assert await statuses() == [200, 503]


async def test_readiness_needs_a_database_that_takes_writes(redis, serve, http):
    if redis.server is None:
        pytest.skip("The server isn't ours to reconfigure.")
    client = await serve(GRAPHS, checkpoint=redis.open())
    with redis.client() as raw:
        raw.config_set("min-replicas-to-write", 1)
        try:
            assert (await http.get(f"{client.url}/ready")).status_code == 503
        finally:
            raw.config_set("min-replicas-to-write", 0)
    assert (await http.get(f"{client.url}/ready")).status_code == 200


@pytest.mark.parametrize("kind", [{"content-type": "text/plain; application/json"}, {}], ids=["form", "none"])
async def test_a_page_cant_post_a_body_that_needs_no_preflight(serve, http, kind):
    client = await serve(GRAPHS, guards=Guards(allowed_hosts=["*"]))
    url, page = f"{client.url}/threads", {"origin": "https://other.example"}
    assert (await http.post(url, content="{}", headers=page | kind)).status_code == 415
    assert await client.threads.count() == 0
    assert (await http.post(url, content="{}", headers=kind)).status_code == 200
    assert (await http.post(url, json={}, headers=page)).status_code == 200


@pytest.mark.parametrize(("kind", "option"), [(Guards, "allowed_hosts"), (Webhooks, "allowed_domains")])
def test_one_host_as_bare_text_is_refused(kind, option):
    with pytest.raises(TypeError, match=f"{option} must be a list"):
        kind(**{option: "*.example.com"})


@pytest.mark.parametrize(
    ("options", "status"),
    [
        (dict, 403),
        (lambda: {"guards": Guards(allow_unauthenticated=True)}, 200),
        (lambda: {"auth": owner_auth()}, 200),
    ],
)
async def test_an_app_with_no_auth_answers_only_on_loopback(options, status):
    app = create_app(graphs={}, **options())
    # The transport calls the app in this process, and tells it that the request came to this address.
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://192.0.2.1")
    async with app.state.server, http:
        assert (await http.post("/threads", headers={"authorization": "ann"})).status_code == status


async def test_a_custom_route_authenticates_before_its_body_is_read():
    read = []

    async def body():
        read.append(True)
        yield b"{}"

    async def echo(request):
        return Response(await request.body())

    custom = Starlette(routes=[Route("/echo", echo, methods=["POST"])])
    protocol = create_app(graphs={}, auth=owner_auth())
    app = in_front_of(protocol, custom, protocol.state.server.authority)
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
    async with protocol.state.server, http:
        for path in ("/echo", "/threads"):
            assert ((await http.post(path, content=body())).status_code, read) == (401, [])
        assert (await http.post("/echo", content=body(), headers={"authorization": "ann"})).text == "{}"

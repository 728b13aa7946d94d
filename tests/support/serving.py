"""Serves an app over real HTTP on loopback, in the test's own event loop."""

import asyncio
import inspect
import socket
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

import pytest


@asynccontextmanager
async def serving(app):
    """Gives the app's URL."""
    import uvicorn

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        app, log_config=None, ws="none", timeout_graceful_shutdown=1, timeout_keep_alive=300
    )
    server = uvicorn.Server(config)
    server.capture_signals = nullcontext
    task = asyncio.create_task(server.serve([listener]))
    try:
        await until(lambda: server.started or task.done())
        assert server.started, "The app didn't start."
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        await task
        listener.close()


async def until(condition, timeout=60):
    """The condition's first true value. It may be async."""
    async with asyncio.timeout(timeout):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)


@pytest.fixture
async def serve(places):
    """`await serve(graphs, **create_app_options)` gives an SDK client that also has `url` and `server`.

    `client.connect(**get_client_options)` gives another client of the same server. List a database's fixture
    before this one, so that the server stops first.
    """
    from langgraph_sdk import get_client

    from agentdock_langgraph import langgraph_resolver
    from agentdock_server import create_app

    async def serve(graphs, **options):
        app = create_app(graphs=langgraph_resolver(graphs), **options)
        url = await stack.enter_async_context(serving(app))

        def connect(**options):
            client = get_client(url=url, api_key=None, **options)
            client.url, client.server, client.connect = url, app.state.server, connect
            stack.push_async_callback(client.aclose)
            return client

        return connect()

    async with AsyncExitStack() as stack:
        yield serve

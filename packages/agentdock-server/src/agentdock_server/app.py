"""The ASGI application."""

import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from langgraph_sdk import Auth
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response

from agentdock_checkpoint import (
    CheckpointAdapter,
    CheckpointError,
    CheckpointUnavailableError,
    MemoryCheckpoint,
)
from agentdock_checkpoint.coordination import RunQueue

from . import health, protocol
from .calls import json_response
from .crons import routes as crons
from .errors import ApiError, ClosingError
from .graph import AgentGraph
from .guards import Guards, LoopbackOnly
from .memory import routes as memory
from .routes import assistants, meta, runs, state, streams, threads
from .server import Server
from .settings import Settings
from .webhooks.outbox import Outbox
from .webhooks.policy import Webhooks

Extension = Callable[[Server], object]
"""Adds routes, middleware, services or hooks to a server that has not started."""

_GUARDS, _WEBHOOKS = Guards(), Webhooks()


def create_app(
    *,
    graphs: Mapping[str, AgentGraph],
    checkpoint: CheckpointAdapter | None = None,
    checkpointer: Any = None,
    store: Any = None,
    queue: RunQueue | None = None,
    auth: Auth | None = None,
    settings: Settings | None = None,
    guards: Guards | None = _GUARDS,
    webhooks: Webhooks | None = _WEBHOOKS,
    extensions: Sequence[Extension] = (),
) -> Starlette:
    """An Agent Protocol server for `graphs`, which keeps its records in `checkpoint` and closes it.

    `checkpointer` is any LangGraph saver and `store` any `BaseStore`. By default both use `checkpoint` too.
    `webhooks=None` refuses webhooks, and `guards=None` is for an app that has guards further out.
    """
    if os.environ.get("LANGGRAPH_AES_KEY"):
        raise CheckpointError(
            "LANGGRAPH_AES_KEY is set, but this server doesn't encrypt what it stores. Encrypt the "
            "database's storage, and unset the variable."
        )
    server = Server(
        graphs=graphs,
        checkpoint=checkpoint or MemoryCheckpoint(),
        checkpointer=checkpointer,
        store=store,
        queue=queue,
        auth=auth,
        settings=settings or Settings(),
    )
    if guards and auth is None and not guards.allow_unauthenticated:
        server.middleware.append(Middleware(LoopbackOnly))
    server.middleware += guards.middleware() if guards else []
    if webhooks:
        Outbox(server, webhooks)
    built_in: list[Extension] = [memory.install, crons.install, protocol.install]
    for extend in (*built_in, *extensions):
        extend(server)
    for module in (streams, runs, threads, state, assistants, meta, health):
        server.routes += module.ROUTES

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with server:
            yield

    app = Starlette(
        routes=server.routes,
        middleware=server.middleware,
        lifespan=lifespan,
        exception_handlers=dict.fromkeys(
            (ApiError, HTTPException, CheckpointUnavailableError, ClosingError, Exception), _answer
        ),
    )
    app.state.server = server
    return app


async def _answer(_: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return json_response({"detail": error.detail}, status=error.status, headers=error.headers)
    if isinstance(error, HTTPException):
        return json_response({"detail": error.detail}, status=error.status_code, headers=error.headers)
    if isinstance(error, CheckpointUnavailableError | ClosingError):
        return json_response({"detail": "The server can't answer now. Try again."}, status=503)
    return json_response({"detail": "Internal server error. The server's log has the cause."}, status=500)

"""Puts the routes, their limits and their errors together."""

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from agentdock_contracts import Agent, AgentDockError

from ..guards import MAX_BODY_BYTES
from .callers import ContextFor, Identify
from .errors import respond
from .routes import router
from .service import Service


def agent_api(
    agent: Agent,
    *,
    identify: Identify,
    context_for: ContextFor | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
) -> FastAPI:
    """An ASGI app for the agent, to serve or to mount. Closing the agent is left to its owner.

    `identify` says who made each request. `context_for` gives the requester's context when someone else
    approves or recovers a run, so that no tool runs with a reviewer's rights. An agent that has its own
    `context_for` needs none here.
    """
    # The interactive pages would load their scripts from another site.
    app = FastAPI(title="Agentdock agent", version="1", docs_url=None, redoc_url=None)
    app.state.identify = identify
    app.state.service = Service(agent, context_for)
    app.include_router(router)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=max_body_bytes)
    for kind in (AgentDockError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)
    return app

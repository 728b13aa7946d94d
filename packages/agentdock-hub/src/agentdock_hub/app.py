"""The ASGI app: routes, pages, errors and the headers that every answer carries."""

import logging
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentdock_checkpoint import CheckpointError
from agentdock_contracts import AgentClosedError, Contract, StorageError

from .errors import HubError
from .routes import approvals, overview, reporting, sessions, signing_in
from .routes.callers import cookie_scheme, refuse_forgery
from .services import Services

logger = logging.getLogger("agentdock.hub")

MAX_BODY_BYTES = 8 * 1024 * 1024
_MAX_REVIEWER_BODY_BYTES = 64 * 1024
_TOO_LARGE = "The body is too large. A client may send 8 MiB, and a reviewer 64 KiB."
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Problem(Contract):
    """Why a request failed. `code` is stable, and `message` is for people."""

    code: str
    message: str


def create_app(services: Services) -> ASGIApp:
    app = FastAPI(
        title="Agentdock hub",
        version=version("agentdock-hub"),
        openapi_url="/api/v1/openapi.json",
        # Both of these pages would load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": Problem}, "5XX": {"model": Problem}},
        generate_unique_id_function=lambda route: route.name,
        max_body_size=_MAX_REVIEWER_BODY_BYTES,
    )
    app.state.services = services
    app.include_router(reporting.router, prefix="/api/v1", max_body_size=MAX_BODY_BYTES)
    if services.reviewer_for is None:
        app.include_router(signing_in.router, prefix="/api/v1")
    guards = [Depends(refuse_forgery), Depends(cookie_scheme)]
    for router in (overview.router, sessions.router, approvals.router):
        app.include_router(router, prefix="/api/v1/review", dependencies=guards)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    for kind in (
        HubError,
        HTTPException,
        RequestValidationError,
        CheckpointError,
        StorageError,
        AgentClosedError,
    ):
        app.add_exception_handler(kind, _known_error)
    app.add_exception_handler(Exception, _internal_error)
    return _ResponseHeaders(app)


async def _known_error(request: Request, error: Exception) -> JSONResponse:
    match error:
        case HubError():
            status, code, message = error.status, error.code, str(error)
        case HTTPException(status_code=413):
            status, code, message = 413, "too_large", _TOO_LARGE
        case HTTPException():
            status, code, message = (
                error.status_code,
                HTTPStatus(error.status_code).name.lower(),
                error.detail,
            )
        case RequestValidationError():
            faults = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:3]]
            status, code, message = 422, "invalid_request", ascii("; ".join(faults)[:500])[1:-1]
        case _:
            # A driver's message may name the database's host or user.
            logger.error("%s %s failed: %s", request.method, request.url.path, error)
            status, code, message = 503, "unavailable", "The hub can't use its storage. Its log says why."
    return JSONResponse({"code": code, "message": message}, status)


async def _internal_error(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"code": "internal_error", "message": "The hub failed. Its log says why."}, 500)


class _ResponseHeaders:
    """Adds the headers, and gives the body limit's refusal, which is plain text, the form of the others."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        replaced = False

        async def finish(message: Message) -> None:
            nonlocal replaced
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if message["status"] == 413 and headers["content-type"] != "application/json":
                    await JSONResponse({"code": "too_large", "message": _TOO_LARGE}, 413)(
                        scope, receive, finish
                    )
                    replaced = True
                headers.update(_HEADERS)
                # Only the assets have an ETag. They are checked at each use, so an upgrade shows at once.
                headers["Cache-Control"] = "no-cache" if "etag" in headers else "no-store"
            if not replaced:
                await send(message)

        await self._app(scope, receive, finish)

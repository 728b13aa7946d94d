"""A project's own app, in front of the protocol's routes."""

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from ..auth import Authority
from ..errors import ApiError


def in_front_of(protocol: ASGIApp, custom: Starlette, authority: Authority | None) -> Starlette:
    """The custom app's middleware sees every request, and its routes come first.

    With an `authority`, those routes need credentials too, and find the caller in `request.user`.
    """

    def choose(own: ASGIApp) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if not any(route.matches(scope)[0] is Match.FULL for route in custom.routes):
                await protocol(scope, receive, send)
            elif authority is None:
                await own(scope, receive, send)
            elif scope["type"] == "http":
                await _authenticated(own, authority, Request(scope, receive), send)
            else:
                # An `authenticate` handler is written for requests, so it can vouch for no WebSocket.
                await WebSocketClose(1008)(scope, receive, send)

        return app

    custom.user_middleware.append(Middleware(choose))
    return custom


async def _authenticated(app: ASGIApp, authority: Authority, request: Request, send: Send) -> None:
    # The handler may read the body, and the route must still find it.
    read: list[Message] = []

    async def record() -> Message:
        read.append(await request.receive())
        return read[-1]

    async def receive() -> Message:
        return read.pop(0) if read else await request.receive()

    try:
        request.scope["user"] = await authority.authenticate(Request(request.scope, record))
    except ApiError as error:
        app = JSONResponse({"detail": error.detail}, error.status, error.headers)
    await app(request.scope, receive, send)

"""Checks that a request passes before any route sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

MAX_BODY_BYTES = 10 * 1024 * 1024

_CLIENT_HEADERS = ("Content-Location", "Location", "X-Pagination-Next", "X-Pagination-Total")
_EXPOSED = (
    "This server has no auth, so it answers only on loopback. Give create_app an auth, or, if something in "
    "front of it checks callers, guards=Guards(allow_unauthenticated=True)."
)
_LOCAL_PAGES = r"https?://(([a-z0-9-]+\.)*localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?"


@dataclass(frozen=True, slots=True, kw_only=True)
class Guards:
    """What the server accepts, and from where."""

    max_body_bytes: int = MAX_BODY_BYTES
    """A larger request gets 413."""
    cors: Mapping[str, Any] | None = None
    """Arguments of Starlette's `CORSMiddleware`. By default only pages on loopback are allowed."""
    allowed_hosts: Sequence[str] = ()
    """Other names by which a request may arrive on loopback, as from a proxy. `*` ends the checks there."""
    allow_unauthenticated: bool = False
    """Lets a server that has no `auth` answer on addresses other than loopback."""

    def __post_init__(self) -> None:
        refuse_bare_text("allowed_hosts", self.allowed_hosts)

    def middleware(self) -> list[Middleware]:
        """The guards as Starlette's middleware, outermost first."""
        given = {"allow_origin_regex": _LOCAL_PAGES} if self.cors is None else self.cors
        cors: dict[str, Any] = {"allow_methods": ["*"], "allow_headers": ["*"], **given}
        cors["expose_headers"] = [*_CLIENT_HEADERS, *given.get("expose_headers", ())]
        checks = [Middleware(_LoopbackChecks, cors, self.allowed_hosts)]
        return [
            *([] if "*" in self.allowed_hosts else checks),
            Middleware(CORSMiddleware, **cors),
            Middleware(RequestBodyLimitMiddleware, self.max_body_bytes),
        ]


class LoopbackOnly:
    """For a server with no `auth`, which lets anyone who reaches it do anything."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        address, _ = scope.get("server") or ("", None)
        exposed = scope["type"] == "http" and _is_address(address) and not is_loopback(address)
        await (JSONResponse({"detail": _EXPOSED}, 403) if exposed else self._app)(scope, receive, send)


class _LoopbackChecks:
    """Keeps other sites' pages away from a server that may trust whoever can reach it.

    A page can send requests to loopback, which its Origin gives away. It can also point its own name at
    loopback and so be the same origin, which the Host gives away.
    """

    def __init__(self, app: ASGIApp, cors: Mapping[str, Any], hosts: Sequence[str]) -> None:
        self._app = app
        self._cors = CORSMiddleware(app, **cors)
        self._hosts = {host.lower() for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        address, _ = scope.get("server") or ("", None)
        if not is_loopback(address) or not (detail := self._objection(Headers(scope=scope))):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await JSONResponse({"detail": detail}, 403)(scope, receive, send)
        else:
            await WebSocketClose(1008)(scope, receive, send)

    def _objection(self, headers: Headers) -> str | None:
        if not self._is_ours(f"//{headers.get('host', '')}"):
            return "The Host header doesn't name this machine. Allow another name with --allow-host."
        origin = headers.get("origin")
        if origin is not None and not (self._is_ours(origin) or self._cors.is_allowed_origin(origin)):
            return "The Origin header names another site. Allow it in http.cors of langgraph.json."
        return None

    def _is_ours(self, url: str) -> bool:
        try:
            host = urlsplit(url).hostname or ""
        except ValueError:
            return False
        return host in self._hosts or is_loopback(host)


def refuse_bare_text(name: str, hosts: Sequence[str]) -> None:
    """Read letter by letter, `"*.example.com"` would have a `*`, and so allow every host."""
    if isinstance(hosts, str):
        raise TypeError(f"{name} must be a list, as in [{hosts!r}].")


def _is_address(host: str) -> bool:
    """A Unix socket has a path instead, and a test's client a name."""
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    """Whether a name or address can mean only this machine."""
    try:
        return ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")

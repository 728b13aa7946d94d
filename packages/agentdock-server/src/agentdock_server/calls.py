"""What a route's function is given, and how its result becomes a response."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, get_origin
from uuid import UUID

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .auth import Filter, User
from .bodies import M, parse
from .configurable import clients_part
from .encoding import Json, dumps, loads
from .errors import ApiError
from .owned import Owned
from .server import Server


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """One authenticated request."""

    request: Request
    server: Server
    user: User | None

    async def body(self, model: type[M]) -> M:
        body, headers = await self.request.body(), self.request.headers
        # Any site's page can send another type, with the user's cookies, and CORS is never asked.
        if (
            body
            and "origin" in headers
            and not headers.get("content-type", "").startswith("application/json")
        ):
            raise ApiError(415, "Content-Type: A browser's request must have application/json.")
        return parse(model, loads(body or b"{}"))

    def query(self, model: type[M]) -> M:
        """The model's fields from the query. A list may be repeated, joined by commas or a JSON array."""
        given: Json = {}
        for name, field in model.model_fields.items():
            values = [value for value in self.request.query_params.getlist(name) if value]
            if values and get_origin(field.annotation) is list:
                given[name] = [item.strip('[]" ') for value in values for item in value.split(",")]
                given[name] = [item for item in given[name] if item]
            elif values:
                given[name] = values[-1]
        return parse(model, given)

    def id(self, name: str) -> str:
        """A UUID from the path."""
        try:
            return str(UUID(self.request.path_params[name]))
        except ValueError:
            raise ApiError(422, f"{name}: It must be a UUID.") from None

    @property
    def thread_id(self) -> str | None:
        """The thread in the path, which a stateless route doesn't have."""
        return self.id("thread_id") if "thread_id" in self.request.path_params else None

    async def authorize(self, resource: str, action: str, value: Json) -> Filter:
        """Raises if the caller is refused. The handler may have changed `value`, so read it afterwards."""
        return await self.server.authority.authorize(self.user, resource, action, value)

    async def readable(self, resource: str, key: str) -> Filter:
        """Raises if the caller may not read the record at all."""
        return await self.server.authority.readable(self.user, resource, key)

    async def may_read(self, resource: str, record: Owned, *, shared: bool = False) -> bool:
        """Whether a search may show the record. No filter hides one that is `shared`."""
        try:
            return (await self.readable(resource, record.key)).allows(record) or shared
        except ApiError as refusal:
            if refusal.status not in (401, 403, 404):
                raise
            return False

    @property
    def configurable(self) -> Json:
        """What the request's headers add to the config of a run."""
        wanted = self.server.settings.configurable_headers
        return clients_part(wanted.pick(self.request.headers)) if wanted.includes else {}

    def link(self, path: str) -> str:
        """The path as a client must ask for it, wherever the app is mounted."""
        return f"{self.request.scope.get('root_path', '').rstrip('/')}{path}"


def route(
    method: str, path: str, handler: Callable[[Call], Awaitable[Any]], *, public: bool = False
) -> Route:
    """A route whose handler returns a `Response`, `None` for 204, or a value to send as JSON."""

    async def endpoint(request: Request) -> Response:
        server: Server = request.app.state.server
        if not server.started:
            raise ApiError(503, "The server isn't running. Where it is mounted, enter `app.state.server`.")
        user = None if public else await server.authority.authenticate(request)
        result = await handler(Call(request=request, server=server, user=user))
        if isinstance(result, Response):
            return result
        return Response(status_code=204) if result is None else json_response(result)

    return Route(path, endpoint, methods=[method], name=handler.__name__)


def json_response(value: Any, *, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dumps(value), status, headers, "application/json")

"""The store's routes."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field, field_validator
from starlette.responses import Response

from ..bodies import Body
from ..calls import Call, json_response, route
from ..encoding import Json
from ..errors import ApiError
from ..pages import json_list, listed
from ..search import Paging, Wanted
from ..server import Server
from ..settings import MAX_TTL
from .foreign import ForeignStore
from .items import MAX_LABELS, Item, ItemStore


def _label(label: str) -> str:
    if "." in label or "\0" in label:
        raise ValueError("A label can't have a period or a NUL in it")
    return label


Label = Annotated[str, Field(min_length=1, max_length=1000), AfterValidator(_label)]
Labels = Annotated[tuple[Label, ...], Field(max_length=MAX_LABELS)]


class Address(Body, frozen=True):
    namespace: Labels = ()
    key: str = Field(min_length=1, max_length=4000)


class Get(Address, frozen=True):
    refresh_ttl: bool | None = None

    @field_validator("namespace", mode="before")
    @classmethod
    def _split(cls, given: Any) -> Any:
        return given.split(".") if isinstance(given, str) else given


class Put(Address, frozen=True):
    value: Json
    index: Annotated[list[str], Field(max_length=100)] | Literal[False] | None = None
    ttl: float | None = Field(default=None, gt=0, le=MAX_TTL)

    nullable = ("ttl",)


class Search(Paging, frozen=True):
    namespace_prefix: Labels = ()
    filter: Wanted | None = None
    query: str | None = None
    refresh_ttl: bool | None = None


class ListNamespaces(Paging, frozen=True):
    prefix: Labels = ()
    suffix: Labels = ()
    max_depth: int | None = Field(default=None, ge=1)
    limit: int = Field(default=100, ge=1, le=1000)


_Request = TypeVar("_Request", bound=Body)


def install(server: Server) -> None:
    if server.store is None:
        server.store = ItemStore(server.checkpoint)
    routes = _Routes(server.store if isinstance(server.store, ItemStore) else ForeignStore(server.store))
    server.routes += [
        route("PUT", "/store/items", routes.put_item),
        route("GET", "/store/items", routes.get_item),
        route("DELETE", "/store/items", routes.delete_item),
        route("POST", "/store/items/search", routes.search_items),
        route("POST", "/store/namespaces", routes.list_namespaces),
    ]


class _Routes:
    def __init__(self, store: ItemStore | ForeignStore) -> None:
        self._store = store

    async def put_item(self, call: Call) -> None:
        put = await _authorized(call, "put", await call.body(Put))
        if not put.namespace or put.namespace[0] == "langgraph":
            raise ApiError(422, 'namespace: It needs a first label, other than "langgraph".')
        if put.index:
            self._need_index("index")
        ttl = put.ttl if "ttl" in put.model_fields_set else self._store.default_ttl
        await self._store.put(put.namespace, put.key, put.value, index=put.index, ttl=ttl)

    async def get_item(self, call: Call) -> Response:
        get = await _authorized(call, "get", call.query(Get))
        item = await self._store.get(get.namespace, get.key, refresh=self._refreshes(get.refresh_ttl))
        return json_response(item and _show(item))

    async def delete_item(self, call: Call) -> None:
        address = await _authorized(call, "delete", await call.body(Address))
        await self._store.delete(address.namespace, address.key)

    async def search_items(self, call: Call) -> Response:
        search = await _authorized(call, "search", await call.body(Search), "namespace_prefix")
        if search.query:
            self._need_index("query")
        items = self._store.search(
            search.namespace_prefix,
            filter=search.filter,
            query=search.query,
            limit=search.limit,
            offset=search.offset,
            refresh=self._refreshes(search.refresh_ttl),
        )
        shown = ({**_show(item), "score": item.score} async for item in items)
        return await json_list(shown, limit=search.limit, field="items")

    async def list_namespaces(self, call: Call) -> Response:
        asked = await call.body(ListNamespaces)
        allowed = await _authorized(call, "list_namespaces", asked, "prefix")
        if call.user and call.user.identity == "*" and "*" in allowed.prefix:
            raise ApiError(403, 'The identity "*" would match the namespaces of every user.')
        found = await self._store.namespaces(**dict(allowed))
        return await json_list(listed(found), limit=allowed.limit, field="namespaces")

    def _refreshes(self, asked: bool | None) -> bool:
        return self._store.refresh_on_read if asked is None else asked

    def _need_index(self, field: str) -> None:
        if not self._store.index:
            raise ApiError(
                422, f"{field}: The store has no semantic index. Set store.index in langgraph.json."
            )


async def _authorized(call: Call, action: str, request: _Request, field: str = "namespace") -> _Request:
    """The request as the auth handler leaves it. Handlers know its `field` as the namespace."""
    value = dict(request)
    asked = value["namespace"] = value.pop(field)
    allowed = await call.authorize("store", action, value)
    value[field] = tuple(value.pop("namespace") or ())
    if allowed.conditions and value[field] == asked:
        raise ApiError(
            403,
            "The auth handler gave a metadata filter, and store items have no metadata to filter by. "
            "Add an @auth.on.store handler that checks or rewrites the namespace.",
        )
    changes = {name: value[name] for name, was in request if value.get(name, was) != was}
    # Not validated again: a handler may put an identity with a period in it, such as an address, in front.
    return request.model_copy(update=changes)


def _show(item: Item) -> Json:
    times = {"created_at": item.created_at, "updated_at": item.updated_at}
    return {"namespace": item.namespace, "key": item.name, "value": item.value, **times}

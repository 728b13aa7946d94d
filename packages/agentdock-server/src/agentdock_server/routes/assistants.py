"""Assistants, their versions, and descriptions of their graphs."""

from collections.abc import AsyncIterator
from operator import attrgetter
from typing import Annotated, Literal
from uuid import UUID, uuid4

from pydantic import Field
from starlette.responses import Response

from ..assistants import Assistant, Version, version_key, versions_tag
from ..bodies import Body, Id
from ..calls import Call, route
from ..encoding import Json, now
from ..engine.requests import Config
from ..errors import ApiError, not_found
from ..owned import ALL, search_tags
from ..search import Page, Paging, SortedPage, Sorting, Wanted, contains

SortKey = Literal["assistant_id", "graph_id", "name", "created_at", "updated_at"]
_CONTENT = ("graph_id", "name", "description", "config", "context", "metadata")


class Update(Body, frozen=True):
    graph_id: str | None = None
    name: str | None = None
    description: str | None = None
    config: Config | None = None
    context: Json | None = None
    metadata: Json = {}


class Create(Update, frozen=True):
    graph_id: str
    name: str = "Untitled"
    config: Config = {}
    context: Json = {}
    assistant_id: Id | None = None
    if_exists: Literal["raise", "do_nothing"] = "raise"


class Count(Body, frozen=True):
    metadata: Wanted = {}
    graph_id: str | None = None
    name: str = ""


class Search(Count, Sorting, frozen=True):
    sort_by: SortKey = "created_at"
    select: list[Literal[SortKey, "description", "config", "context", "metadata", "version"]] = []


class Versions(Paging, frozen=True):
    metadata: Wanted = {}


class Latest(Body, frozen=True):
    version: int = Field(ge=1, lt=10**10)


class Options(Body, frozen=True):
    xray: Annotated[int, Field(ge=0, le=100)] | bool = False
    recurse: bool = False
    delete_threads: bool = False


async def create(call: Call) -> Json:
    body, assistants = await call.body(Create), call.server.assistants
    assistant_id = body.assistant_id or str(uuid4())
    value: Json = body.model_dump() | {"assistant_id": UUID(assistant_id)}
    allowed = await call.authorize("assistants", "create", value)
    allowed.require(value["metadata"])
    call.server.graphs.get(value["graph_id"])
    at, content = now(), _mirrored({name: value[name] for name in _CONTENT}, {})
    owner = call.user.identity if call.user else None
    if made := await assistants.save(
        Assistant(assistant_id=assistant_id, owner=owner, created_at=at, updated_at=at, **content)
    ):
        return made.show()
    if value["if_exists"] == "do_nothing":
        return (await assistants.read(assistant_id, call.user)).show()
    raise ApiError(409, f"Assistant {assistant_id} already exists.")


async def get(call: Call) -> Json:
    return (await _read(call)).show()


async def update(call: Call) -> Json:
    value, assistants = (await call.body(Update)).model_dump(), call.server.assistants
    assistant = await _find(call, "update", value)
    changes = _mirrored(
        {name: value[name] for name in _CONTENT if value.get(name) is not None}, assistant.config
    )
    call.server.graphs.get(changes.get("graph_id", assistant.graph_id))
    while True:
        # A version's number is taken by writing it, so racing updates each get their own.
        number = (await anext(_versions(call, assistant))).version + 1
        merged = {"metadata": assistant.metadata | changes.get("metadata", {})}
        edited = assistant.but(**changes | merged, version=number, updated_at=now())
        if taken := await assistants.versions.save(Version(assistant=edited)):
            if saved := await _activate(call, assistant, edited):
                return saved.show()
            await assistants.versions.delete(taken.key)
        assistant = await _find(call, "update", value)


async def set_latest(call: Call) -> Json:
    value: Json = {"version": (await call.body(Latest)).version, "metadata": {}}
    while True:
        assistant = await _find(call, "update", value)
        if value["version"] == assistant.version:
            return assistant.show()
        found = await call.server.assistants.versions.get(version_key(assistant, value["version"]))
        if found is None:
            raise not_found("Version", value["version"])
        edited = found.assistant.but(revision=assistant.revision, updated_at=now())
        if saved := await _activate(call, assistant, edited):
            return saved.show()


async def versions(call: Call) -> Response:
    body, assistant = await call.body(Versions), await _read(call)
    found = Page((v async for v in _versions(call, assistant) if contains(v.metadata, body.metadata)), body)
    return await found.response(
        lambda each: each.model_dump(exclude={"owner", "updated_at"}) | {"created_at": each.updated_at}
    )


async def delete(call: Call) -> None:
    server, options = call.server, call.query(Options)
    assistant = await _find(call, "delete", {})
    if server.assistants.is_default(assistant.assistant_id):
        raise ApiError(409, "A graph's default assistant can't be deleted while the graph is served.")
    if options.delete_threads:
        async for thread in server.threads.scan(ALL):
            if thread.metadata.get("assistant_id") == assistant.assistant_id:
                allowed = await call.authorize("threads", "delete", {"thread_id": UUID(thread.thread_id)})
                if allowed.allows(thread):
                    await server.editor.delete(thread)
    await server.assistants.delete(assistant.assistant_id)
    async for version in server.assistants.versions.scan(versions_tag(assistant)):
        await server.assistants.versions.delete(version.key)


async def search(call: Call) -> Response:
    body = await call.body(Search)
    descending = body.sort_order == "desc"
    matches = _matches(call, body, descending)
    found = Page(matches, body)
    if body.sort_by != "created_at":
        found = SortedPage(
            matches, body, call.server.assistants, key=attrgetter(body.sort_by), descending=descending
        )
    return await found.response(Assistant.show, body.select)


async def count(call: Call) -> int:
    return sum([1 async for _ in _matches(call, await call.body(Count))])


async def graph(call: Call) -> Json:
    return await _describe(call, "get_graph", xray=call.query(Options).xray)


async def schemas(call: Call) -> Json:
    return await _describe(call, "get_schemas")


async def subgraphs(call: Call) -> Json:
    namespace = call.request.path_params.get("namespace")
    return await _describe(call, "get_subgraphs", namespace=namespace, recurse=call.query(Options).recurse)


def _mirrored(content: Json, old_config: Json) -> Json:
    """`context` and `configurable` are two names for the same settings, so writing one writes the other."""
    config = content.get("config", {})
    if config.get("configurable") and not content.get("context"):
        return {**content, "context": config["configurable"]}
    if "context" in content and not config.get("configurable"):
        rest = {
            name: each for name, each in content.get("config", old_config).items() if name != "configurable"
        }
        return {
            **content,
            "config": {**rest, "configurable": content["context"]} if content["context"] else rest,
        }
    return content


async def _describe(call: Call, method: str, **options: object) -> Json:
    scope = (await _read(call)).scope(call.user)
    described: Json = await call.server.graphs.require(scope.graph_id, method)(scope, **options)
    return {"graph_id": scope.graph_id, **described} if method == "get_schemas" else described


async def _read(call: Call) -> Assistant:
    return await call.server.assistants.read(call.request.path_params["assistant_id"], call.user)


async def _find(call: Call, action: str, value: Json) -> Assistant:
    assistant_id = call.server.assistants.id_of(call.request.path_params["assistant_id"])
    value["assistant_id"] = UUID(assistant_id)
    allowed = await call.authorize("assistants", action, value)
    if allowed.owner is not None and call.server.assistants.is_default(assistant_id):
        raise ApiError(403, "Everyone uses a default assistant, so changing it takes an auth handler.")
    # An update answers with the assistant, so it is a read as well.
    assistant = await (_read(call) if action == "update" else call.server.assistants.get(assistant_id))
    if assistant is None or not allowed.allows(assistant):
        raise not_found("Assistant", assistant_id)
    allowed.require(assistant.metadata | value.get("metadata", {}))
    return assistant


async def _activate(call: Call, old: Assistant, new: Assistant) -> Assistant | None:
    # Creation is one write, so the first version is put on file only when it is replaced.
    if old.version == 1:
        await call.server.assistants.versions.save(Version(assistant=old))
    return await call.server.assistants.save(new)


async def _versions(call: Call, assistant: Assistant) -> AsyncIterator[Assistant]:
    """Newest first."""
    last = None
    async for version in call.server.assistants.versions.scan(versions_tag(assistant), descending=True):
        yield (last := version.assistant)
    if assistant.version == 1 and (last is None or last.version > 1):
        yield assistant


async def _matches(call: Call, body: Count, descending: bool = True) -> AsyncIterator[Assistant]:
    value = body.model_dump(include={"graph_id", "metadata", "limit", "offset"})
    allowed = await call.authorize("assistants", "search", value)
    assistants = call.server.assistants
    listed = assistants.scan(search_tags(allowed, value["metadata"]), descending=descending)
    # Where no handler applies, a user finds the default assistants beside their own.
    defaults = [] if allowed.owner is None else await assistants.defaults()
    async for assistant in _merged(listed, defaults, descending):
        shared = assistants.is_default(assistant.assistant_id)
        if (
            (allowed.allows(assistant) or assistant in defaults)
            and contains(assistant.metadata, value["metadata"])
            and value["graph_id"] in (None, assistant.graph_id)
            and body.name.casefold() in assistant.name.casefold()
            and await call.may_read("assistants", assistant, shared=shared)
        ):
            yield assistant


async def _merged(
    listed: AsyncIterator[Assistant], others: list[Assistant], descending: bool
) -> AsyncIterator[Assistant]:
    """Both, in the order of creation."""
    others = sorted(others, key=attrgetter("created_at"), reverse=descending)
    async for assistant in listed:
        while others and (others[0].created_at > assistant.created_at) == descending:
            yield others.pop(0)
        yield assistant
    for assistant in others:
        yield assistant


ROUTES = [
    route("POST", "/assistants", create),
    route("POST", "/assistants/search", search),
    route("POST", "/assistants/count", count),
    route("GET", "/assistants/{assistant_id}", get),
    route("PATCH", "/assistants/{assistant_id}", update),
    route("DELETE", "/assistants/{assistant_id}", delete),
    route("POST", "/assistants/{assistant_id}/versions", versions),
    route("POST", "/assistants/{assistant_id}/latest", set_latest),
    route("GET", "/assistants/{assistant_id}/graph", graph),
    route("GET", "/assistants/{assistant_id}/schemas", schemas),
    route("GET", "/assistants/{assistant_id}/subgraphs", subgraphs),
    route("GET", "/assistants/{assistant_id}/subgraphs/{namespace:path}", subgraphs),
]

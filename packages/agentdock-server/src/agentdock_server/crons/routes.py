"""The routes of crons."""

from collections.abc import AsyncIterator
from uuid import UUID, uuid4

from starlette.responses import Response

from ..auth import Filter, identity_only
from ..bodies import parse
from ..calls import Call, route
from ..encoding import Json, now
from ..errors import ApiError, not_found
from ..owned import search_tags
from ..search import SortedPage, contains
from ..server import Server
from .bodies import Count, Create, Search, Update
from .schedule import Cron, Scheduler

_TIMING = {"schedule", "timezone", "end_time", "enabled"}


def install(server: Server) -> None:
    routes = _Routes(server)
    server.flags["crons"] = True
    server.routes += [
        route("POST", "/runs/crons", routes.create_cron),
        route("POST", "/threads/{thread_id}/runs/crons", routes.create_cron),
        route("POST", "/runs/crons/search", routes.search_crons),
        route("POST", "/runs/crons/count", routes.count_crons),
        route("GET", "/runs/crons/{cron_id}", routes.get_cron),
        route("PATCH", "/runs/crons/{cron_id}", routes.update_cron),
        route("DELETE", "/runs/crons/{cron_id}", routes.delete_cron),
    ]


class _Routes:
    def __init__(self, server: Server) -> None:
        self._crons = Scheduler(server).crons

    async def create_cron(self, call: Call) -> Json:
        body, thread_id, cron_id, at = await call.body(Create), call.thread_id, uuid4(), now()
        about = {"thread_id": thread_id and UUID(thread_id), "user_id": call.user and call.user.identity}
        allowed, given = await _authorized(call, "create", body, cron_id=cron_id, **about)
        cron = Cron(
            cron_id=str(cron_id),
            owner=call.user.identity if call.user else None,
            assistant_id="",
            thread_id=thread_id,
            schedule=given.schedule or body.schedule,
            timezone=given.timezone,
            end_time=given.end_time,
            enabled=given.enabled,
            on_run_completed=given.on_run_completed or (None if thread_id else "delete"),
            payload=given.payload,
            metadata=given.metadata,
            user=call.user.to_json() if call.user else None,
            created_at=at,
            updated_at=at,
            due_at=None,
        )
        cron = (await _checked(call, cron, allowed)).next_after(at)
        await self._crons.save(cron)
        return cron.show()

    async def get_cron(self, call: Call) -> Json:
        allowed = await call.readable("crons", call.id("cron_id"))
        return (await self._find(call, allowed)).show()

    async def update_cron(self, call: Call) -> Json:
        asked = await call.body(Update)
        allowed, body = await _authorized(call, "update", asked, cron_id=UUID(call.id("cron_id")))
        changes = body.model_dump(include={*_TIMING, "on_run_completed"}, exclude_unset=True)
        readable = await call.readable("crons", call.id("cron_id"))
        while True:
            old = await self._find(call, allowed & readable)
            merged = {"payload": old.payload | body.payload, "metadata": old.metadata | body.metadata}
            cron = old.but(**changes, **merged, updated_at=now())
            if asked.payload or asked.metadata or asked.on_run_completed:
                # What one user wrote must not run with the rights of another.
                cron = await _checked(call, cron.but(user=call.user and call.user.to_json()), allowed)
            if any(getattr(cron, name) != getattr(old, name) for name in _TIMING):
                cron = cron.next_after(cron.updated_at)
            if cron.due_at and not old.due_at:
                cron = _restarted(call, cron)
            elif not cron.due_at:
                cron = cron.but(user=identity_only(cron.user))
            if await self._crons.save(cron):
                return cron.show()

    async def delete_cron(self, call: Call) -> None:
        allowed = await call.authorize("crons", "delete", {"cron_id": UUID(call.id("cron_id"))})
        await self._crons.delete((await self._find(call, allowed)).key)

    async def search_crons(self, call: Call) -> Response:
        search = await call.body(Search)

        def key(cron: Cron) -> tuple[bool, object, str]:
            value = getattr(cron, "due_at" if search.sort_by == "next_run_date" else search.sort_by)
            return value is None, value, cron.cron_id

        matches, descending = self._matches(call, search), search.sort_order == "desc"
        extra = {"now": now()} if "now" in search.select else {}
        found = SortedPage(matches, search, self._crons, key=key, descending=descending)
        return await found.response(lambda cron: cron.show() | extra, search.select)

    async def count_crons(self, call: Call) -> int:
        return sum([1 async for _ in self._matches(call, await call.body(Count))])

    async def _find(self, call: Call, allowed: Filter) -> Cron:
        cron = await self._crons.get(call.id("cron_id"))
        if cron is None or not allowed.allows(cron):
            raise not_found("Cron", call.id("cron_id"))
        return cron

    async def _matches(self, call: Call, asked: Count) -> AsyncIterator[Cron]:
        value = {
            **asked.model_dump(),
            "assistant_id": asked.assistant_id and UUID(call.server.assistants.id_of(asked.assistant_id)),
            "thread_id": asked.thread_id and UUID(asked.thread_id),
        }
        allowed = await call.authorize("crons", "search", value)
        ids = {name: str(value[name]) for name in ("assistant_id", "thread_id") if value[name]}
        async for cron in self._crons.scan(search_tags(allowed, value["metadata"])):
            if (
                allowed.allows(cron)
                and contains(cron.metadata, value["metadata"])
                and value["enabled"] in (None, cron.enabled)
                and all(getattr(cron, name) == wanted for name, wanted in ids.items())
                and await call.may_read("crons", cron)
            ):
                yield cron


async def _authorized(call: Call, action: str, body: Update, **about: object) -> tuple[Filter, Update]:
    """The body as the auth handler leaves it. A handler may look for the metadata in either of two places."""
    shared = dict(body.metadata)
    timing = {"schedule": body.schedule, "end_time": body.end_time}
    value: Json = {**about, **timing, "metadata": shared, "payload": {**body.payload, "metadata": shared}}
    allowed = await call.authorize("crons", action, value)
    payload = dict(value["payload"])
    inner = payload.pop("metadata", shared)
    changes = {name: value[name] for name in timing if value[name] != timing[name]}
    own = body.model_dump(include=set(Update.model_fields), exclude_unset=True) | changes
    metadata = inner if value["metadata"] is shared else value["metadata"]
    return allowed, parse(Update, {**payload, **own, "metadata": metadata})


def _restarted(call: Call, cron: Cron) -> Cron:
    """A stopped cron has only its user's identity, and no one else can supply the rest."""
    if call.user is None:
        return cron
    if cron.user and cron.user["identity"] != call.user.identity:
        raise ApiError(
            403, "Only its user can restart a stopped cron. To run it as yourself, send its input."
        )
    return cron.but(user=call.user.to_json())


async def _checked(call: Call, cron: Cron, allowed: Filter) -> Cron:
    """Refuses now what each of its runs would be refused for."""
    if cron.thread_id and cron.on_run_completed:
        raise ApiError(422, "on_run_completed: A cron on a thread always keeps the thread.")
    allowed.require(cron.metadata)
    prepared = await call.server.admission.prepare(cron.request(), thread_id=cron.thread_id, user=call.user)
    return cron.but(assistant_id=prepared.run.assistant_id)

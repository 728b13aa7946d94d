"""Background runs: creating, listing, cancelling and deleting."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Literal, Self
from uuid import UUID

from pydantic import Field, RootModel, model_validator
from starlette.responses import Response

from ..bodies import Body, Id
from ..calls import Call, json_response, route
from ..encoding import Json, dumps
from ..engine.requests import BackgroundRequest, BatchItem, RunRequest
from ..engine.run import Run, RunStatus
from ..errors import ApiError
from ..search import Page, Paging
from ..threads import CancelAction, Thread, status_tag
from .access import thread_for

_BATCH_BYTES = 64 * 1024 * 1024

RunField = Literal[
    "run_id",
    "thread_id",
    "assistant_id",
    "created_at",
    "updated_at",
    "status",
    "metadata",
    "kwargs",
    "multitask_strategy",
    "cancel_reason",
]


class Batch(RootModel[Annotated[list[BatchItem], Field(max_length=1000)]]):
    pass


class ListOptions(Paging, frozen=True):
    status: RunStatus | None = None
    select: list[RunField] = []


class Cancel(Body, frozen=True):
    wait: bool = False
    action: CancelAction = "interrupt"
    reason: str | None = Field(default=None, max_length=256)


class CancelMany(Body, frozen=True):
    thread_id: Id | None = None
    run_ids: list[Id] | None = Field(default=None, max_length=1000)
    status: Literal["pending", "running", "all"] | None = None

    @model_validator(mode="after")
    def _names_runs(self) -> Self:
        if not (self.status or self.run_ids) or (self.run_ids and not self.thread_id):
            raise ValueError("Send either status, or thread_id and run_ids")
        return self


def path_of(call: Call, run_id: str) -> str:
    """A run's address, which for a stateless one has no thread."""
    thread = f"/threads/{thread_id}" if (thread_id := call.thread_id) else ""
    return call.link(f"{thread}/runs/{run_id}")


async def start(call: Call, body: RunRequest, *, attached: bool) -> Run:
    return await call.server.admission.create(
        body, thread_id=call.thread_id, user=call.user, attached=attached, configurable=call.configurable
    )


async def create(call: Call) -> Response:
    run = await start(call, await call.body(BackgroundRequest), attached=False)
    return json_response(run.show(), headers={"Content-Location": path_of(call, run.run_id)})


async def create_batch(call: Call) -> list[Json]:
    admission, items = call.server.admission, (await call.body(Batch)).root
    checked, size = [], 0
    for item in items:
        each = await admission.prepare(
            item, thread_id=item.thread_id, user=call.user, configurable=call.configurable
        )
        checked.append(each)
        # Each run has a copy of its assistant's config, so a small request can make a large batch.
        if (size := size + len(dumps(each.run)) + each.thread.size) > _BATCH_BYTES:
            raise ApiError(
                413, f"With their threads, a batch's runs may take at most {_BATCH_BYTES:,} bytes."
            )
    created: list[Json] = []
    try:
        for each in checked:
            created.append((await admission.admit(each, attached=False)).show())
    except ApiError as refusal:
        if created:
            ids = ", ".join(run["run_id"] for run in created)
            refusal.detail += f" The batch's first {len(created)} runs were created, and go on: {ids}."
        raise
    return created


async def get(call: Call) -> Json:
    run_id = call.id("run_id")
    return (await call.server.runs.find(await thread_for(call, "read", run_id=UUID(run_id)), run_id)).show()


async def list_runs(call: Call) -> Response:
    options, thread = call.query(ListOptions), await thread_for(call, "read")
    value = {
        "thread_id": UUID(thread.thread_id),
        "metadata": {},
        "limit": options.limit,
        "offset": options.offset,
    }
    allowed = await call.authorize("threads", "search", value)

    async def matches() -> AsyncIterator[Run]:
        if allowed.matches(thread.metadata):
            async for stored in call.server.runs.scan(thread.thread_id, descending=True):
                if (run := stored.within(thread)) and options.status in (None, run.status):
                    yield run

    return await Page(matches(), options).response(Run.show, options.select)


async def delete(call: Call) -> None:
    run_id = call.id("run_id")
    run = await call.server.runs.find(await thread_for(call, "delete", run_id=UUID(run_id)), run_id)
    if run.status in ("pending", "running"):
        raise ApiError(409, f"Run {run_id} hasn't ended. Cancel it first.")
    await call.server.runs.erase(run_id)


async def cancel(call: Call) -> Response:
    options, run_id, server = call.query(Cancel), call.id("run_id"), call.server
    thread = await _cancellable(call, call.id("thread_id"), options)
    if not await server.admission.cancel(thread.thread_id, [run_id], options.action, options.reason):
        raise ApiError(404, f"Run {run_id} was not found, or has ended.")
    if not options.wait:
        return Response(status_code=202)
    await _ended(call, thread.thread_id, run_id)
    return json_response({})


async def cancel_many(call: Call) -> None:
    body, options, server = await call.body(CancelMany), call.query(Cancel), call.server
    if body.thread_id:
        threads = [await _cancellable(call, body.thread_id, options)]
    else:
        threads = []
        async for thread in server.threads.scan(status_tag("busy")):
            # Someone else's thread is passed over, whether the handler filters it out or refuses it.
            with suppress(ApiError):
                threads.append(await _cancellable(call, thread.thread_id, options))
    named, cancelled = set(body.run_ids or ()), []
    for thread in threads:
        run_ids = [
            open_run.run_id
            for open_run in thread.line
            if (not named or open_run.run_id in named)
            and body.status in (None, "all", "running" if open_run.turn else "pending")
        ]
        told = await server.admission.cancel(thread.thread_id, run_ids, options.action, options.reason)
        cancelled += [(thread.thread_id, run_id) for run_id in told]
    if named and not cancelled:
        raise ApiError(404, "run_ids: None of them is an unfinished run of the thread.")
    for thread_id, run_id in cancelled if options.wait else ():
        await _ended(call, thread_id, run_id)


async def _ended(call: Call, thread_id: str, run_id: str) -> None:
    async for _ in call.server.events.follow(thread_id, run_id, None, reader=call.user):
        pass


async def _cancellable(call: Call, thread_id: str, options: Cancel) -> Thread:
    return await thread_for(call, "update", thread_id, action=options.action, metadata={})


ROUTES = [
    route("POST", "/threads/{thread_id}/runs", create),
    route("GET", "/threads/{thread_id}/runs", list_runs),
    route("GET", "/threads/{thread_id}/runs/{run_id}", get),
    route("DELETE", "/threads/{thread_id}/runs/{run_id}", delete),
    route("POST", "/threads/{thread_id}/runs/{run_id}/cancel", cancel),
    route("POST", "/runs", create),
    route("POST", "/runs/batch", create_batch),
    route("POST", "/runs/cancel", cancel_many),
]

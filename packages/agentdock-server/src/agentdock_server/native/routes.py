"""The routes. Their docstrings are the OpenAPI descriptions."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response
from fastapi.routing import APIRoute
from sse_starlette import EventSourceResponse

from agentdock_checkpoint.coordination import call
from agentdock_contracts import (
    AgentEvent,
    Message,
    Page,
    RunInfo,
    RunStatus,
    Session,
    SessionHistory,
    SessionInfo,
    SessionNotFoundError,
)

from ..encoding import loads
from ..errors import ApiError
from . import agui
from .bodies import (
    Cancelled,
    ForkRequest,
    Id,
    ImportRequest,
    ResumeRequest,
    RunRequest,
    RunResponse,
    SessionUpdate,
    Stopped,
    SubmitRequest,
)
from .callers import Caller
from .errors import Problem
from .service import Service
from .streams import NDJSON, SEND_TIMEOUT, SSE

_CALLER = "agentdock.caller"


class _CheckedRequest(Request):
    async def json(self) -> Any:
        try:
            return loads(await self.body())
        except ApiError as error:
            raise HTTPException(error.status, error.detail) from None


class _CheckedRoute(APIRoute):
    """Authenticates before a body is read. JSON is read strictly, and to a limited depth."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def checked(request: Request) -> Response:
            request = _CheckedRequest(request.scope, request.receive)
            caller = request.scope[_CALLER] = await call(request.app.state.identify, request)
            if not isinstance(caller, Caller):
                raise TypeError(f"identify must return a Caller or raise, not {type(caller).__name__}.")
            return await handler(request)

        return checked


async def _caller(request: Request) -> Caller:
    caller: Caller = request.scope[_CALLER]
    return caller


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _paging(
    limit: Annotated[int, Query(ge=1, le=1000)] = 50, cursor: str | None = None
) -> dict[str, Any]:
    return {"limit": limit, "cursor": cursor}


Who = Annotated[Caller, Depends(_caller)]
Runs = Annotated[Service, Depends(_service)]
Paging = Annotated[dict[str, Any], Depends(_paging)]
LastEventId = Annotated[int, Header(ge=0, description="The `logicalSequence` of the last event received.")]

_STREAM: dict[str, Any] = {
    "response_class": EventSourceResponse,
    "responses": {200: {"model": AgentEvent, "description": "One event at a time.", "content": {NDJSON: {}}}},
}

router = APIRouter(
    route_class=_CheckedRoute,
    responses={"4XX": {"model": Problem}, "5XX": {"model": Problem}},
    generate_unique_id_function=lambda route: route.name,
)


@router.post("/runs")
async def run(caller: Who, runs: Runs, body: RunRequest) -> RunResponse:
    """Run a prompt until it ends or waits for approval."""
    return RunResponse.of(await runs.result(await runs.start(caller, body)))


@router.post("/runs/stream", **_STREAM)
async def stream(
    request: Request, caller: Who, runs: Runs, body: RunRequest, last_event_id: LastEventId = 0
) -> Response:
    """Run a prompt, and follow its events."""
    events = await runs.start(caller, body)
    return runs.streams.respond(request, events.run_id, events, last_event_id)


@router.post("/runs/submit", status_code=202)
async def submit(caller: Who, runs: Runs, body: SubmitRequest) -> RunInfo:
    """Store a run for a worker to start in its turn, and return at once."""
    return await runs.submit(caller, body)


@router.post("/runs/{run_id}/resume")
async def resume(caller: Who, runs: Runs, run_id: str, body: ResumeRequest) -> RunResponse:
    """Answer what a run waits for, and wait until it ends or pauses again."""
    return RunResponse.of(await runs.result(await runs.resume(caller, run_id, body.decisions)))


@router.post("/runs/{run_id}/resume/stream", **_STREAM)
async def resume_stream(
    request: Request,
    caller: Who,
    runs: Runs,
    run_id: str,
    body: ResumeRequest,
    last_event_id: LastEventId = 0,
) -> Response:
    """Answer what a run waits for, and follow its events."""
    return runs.streams.respond(
        request, run_id, await runs.resume(caller, run_id, body.decisions), last_event_id
    )


@router.get("/runs/{run_id}/events", **_STREAM)
async def rejoin(
    request: Request,
    caller: Who,
    runs: Runs,
    run_id: str,
    after: Annotated[int, Query(ge=0)] = 0,
    last_event_id: LastEventId = 0,
) -> Response:
    """Replay a run's events past a position, then follow it. 204 means that there is nothing to come."""
    found, after = await runs.find(caller, run_id), max(after, last_event_id)
    # A browser's EventSource reconnects whenever a stream ends, until it gets another status than 200.
    to_come = found.status in ("queued", "running") or (
        found.status == "orphaned" and runs.agent.continues_runs
    )
    if not to_come and await anext(runs.events(found, after), None) is None:
        return Response(status_code=204)
    return runs.streams.respond(request, run_id, runs.events(found, after))


@router.post("/runs/{run_id}/stop")
async def stop(caller: Who, runs: Runs, run_id: str) -> Stopped:
    """Cancel a run that is queued, running, waiting or orphaned."""
    return Stopped(stopped=await runs.stop(caller, run_id))


@router.post("/runs/{run_id}/recover")
async def recover(caller: Who, runs: Runs, run_id: str) -> RunResponse:
    """Continue a run whose process died. For a run that has ended or waits, return its result."""
    return RunResponse.of(await runs.recover(caller, run_id))


@router.get("/runs/{run_id}")
async def get_run(caller: Who, runs: Runs, run_id: str) -> RunInfo:
    """A run's status, usage and approval requests."""
    return await runs.find(caller, run_id)


@router.get("/runs")
async def list_runs(
    caller: Who, runs: Runs, paging: Paging, status: RunStatus | None = None
) -> Page[RunInfo]:
    """The caller's runs and those that they may decide, newest first. Go on until `nextCursor` is null."""
    return await runs.list_runs(caller, status, **paging)


@router.get("/approvals")
async def list_approvals(caller: Who, runs: Runs, paging: Paging) -> Page[RunInfo]:
    """The runs that wait for the caller's approval. A page may be short; go on until `nextCursor` is null."""
    return await runs.list_approvals(caller, **paging)


@router.get("/sessions")
async def list_sessions(caller: Who, runs: Runs, paging: Paging) -> Page[SessionInfo]:
    """The caller's sessions, most recently active first."""
    return await runs.agent.list_sessions(**caller.scope, **paging)


@router.get("/sessions/{session_id}")
async def get_session(
    caller: Who, runs: Runs, session_id: str, run_id: Annotated[str | None, Query(alias="runId")] = None
) -> Session:
    """A session's current branch, or the one that ends with `runId`, and the approvals that it waits for."""
    if session := await runs.agent.get_session(session_id, run_id=run_id, **caller.scope):
        return session
    raise SessionNotFoundError(f"There is no session {session_id!r}.")


@router.get("/sessions/{session_id}/messages")
async def get_messages(caller: Who, runs: Runs, paging: Paging, session_id: str) -> Page[Message]:
    """The messages of the current branch, newest first."""
    page = await runs.agent.get_messages(session_id, **caller.scope, **paging)
    if not page.items:
        await get_session(caller, runs, session_id)  # A missing session is 404, like someone else's.
    return page


@router.patch("/sessions/{session_id}")
async def update_session(caller: Who, runs: Runs, session_id: str, body: SessionUpdate) -> SessionInfo:
    """Set a session's title or metadata, also during a run."""
    return await runs.agent.update_session(session_id, **dict(body), **caller.scope)


@router.post("/sessions/{session_id}/fork", status_code=201)
async def fork_session(caller: Who, runs: Runs, session_id: str, body: ForkRequest) -> SessionInfo:
    """Start a session with a copy of this one's conversation. It has the same owner."""
    return await runs.fork(caller, session_id, body)


@router.post("/sessions/{session_id}/import", status_code=201)
async def import_session(caller: Who, runs: Runs, session_id: Id, body: ImportRequest) -> SessionInfo:
    """Start a session from messages, if the application lets this caller do so."""
    return await runs.import_session(caller, session_id, body.messages)


@router.get("/sessions/{session_id}/history")
async def get_session_history(caller: Who, runs: Runs, paging: Paging, session_id: str) -> SessionHistory:
    """The session as it stood at each pause and at each end of a run, newest first."""
    return await runs.agent.get_session_history(session_id, **caller.scope, **paging)


@router.delete("/sessions/{session_id}", status_code=204)
async def delete_session(caller: Who, runs: Runs, session_id: str) -> None:
    """Delete a session with its runs, if it exists. One that is running is refused."""
    await runs.agent.delete_session(session_id, **caller.scope)


@router.post("/sessions/{session_id}/calls/{tool_call_id:path}/cancel")
async def cancel_call(caller: Who, runs: Runs, session_id: str, tool_call_id: str) -> Cancelled:
    """End one of the session's `backgroundCalls`."""
    return Cancelled(
        cancelled=await runs.agent.cancel_call(tool_call_id, session_id=session_id, **caller.scope)
    )


@router.post("/ag-ui", response_class=EventSourceResponse, responses={200: {"content": {SSE: {}}}})
async def ag_ui(caller: Who, runs: Runs, body: agui.Input) -> Response:
    """Run or resume in the AG-UI protocol. The thread is the session, and a pause is an interrupt."""
    return EventSourceResponse(await agui.run(runs, caller, body), sep="\n", send_timeout=SEND_TIMEOUT)

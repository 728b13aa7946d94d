"""Turns errors into what a client may see."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from agentdock_contracts import AgentDockError, ApprovalPendingError, ApprovalRequest, RefusedError

from ..errors import logger

_CLIENT_FAULTS = {
    "forbidden": 403,
    "run_not_found": 404,
    "session_not_found": 404,
    "session_deleted": 404,
    "approval_pending": 409,
    "invalid_resume": 409,
    "run_conflict": 409,
    "run_orphaned": 409,
    "run_queued": 409,
    "session_busy": 409,
    "session_exists": 409,
    "invalid_argument": 422,
    "tool_input_invalid": 422,
    "queue_full": 429,
}
_HTTP_CODES = {401: "unauthorized", 403: "forbidden", 404: "not_found", 422: "invalid_argument"}
_PASSING_FAULTS = {"agent_closed", "run_lease_lost", "storage_unavailable"}


class HandedOverError(AgentDockError):
    """The run that a request waited for goes on in another process."""

    code = "run_handed_over"

    def __init__(self, run_id: str) -> None:
        super().__init__(f"Run {run_id!r} was handed over.")
        self.run_id = run_id


class Problem(BaseModel):
    """Why a request was refused, or why a stream broke off."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True)

    code: str
    detail: str
    run_id: str | None = None
    """With `approval_pending`, the run that waits. With `run_handed_over`, the one to rejoin."""
    approval_requests: list[ApprovalRequest] | None = None


def explain(error: Exception) -> tuple[int, Problem]:
    """The status and the body for an error. The text of a fault on our side goes only to the log."""
    if isinstance(error, RequestValidationError):
        return 422, Problem(code="invalid_argument", detail=describe(error.errors()))
    if isinstance(error, HTTPException):
        code = _HTTP_CODES.get(error.status_code, "refused")
        return error.status_code, Problem(code=code, detail=str(error.detail))
    code = error.code if isinstance(error, AgentDockError) else "internal_error"
    if isinstance(error, ApprovalPendingError):
        return 409, Problem(
            code=code,
            detail='The session waits for approval. Resume or stop that run, or send "onPendingApproval".',
            run_id=error.run_id,
            approval_requests=error.approval_requests,
        )
    if code == HandedOverError.code:
        # Not 503, which clients and proxies repeat: without a run id, that would start a second run.
        named = {"run_id": error.run_id} if isinstance(error, HandedOverError) else {}
        return 409, Problem(code=code, detail="The run goes on elsewhere. Rejoin its events.", **named)
    if isinstance(error, RefusedError):
        logger.warning("A request to an agent was refused with %s: %s", code, error)
        return 403, Problem(code=code, detail="The application refused this run.")
    if code in _CLIENT_FAULTS:
        return _CLIENT_FAULTS[code], Problem(code=code, detail=str(error))
    logger.error("A request to an agent failed.", exc_info=error)
    if code in _PASSING_FAULTS:
        return 503, Problem(code=code, detail="The agent is unavailable for now. Try again.")
    return 500, Problem(code=code, detail="The request failed. The server's log has the cause.")


def describe(errors: Iterable[Mapping[str, Any]]) -> str:
    """The first few of pydantic's errors, each with its field and without its value."""
    first = zip(range(5), errors, strict=False)
    text = "; ".join(f"{'.'.join(map(str, error['loc']))[:200]}: {error['msg'][:300]}" for _, error in first)
    return text.encode(errors="replace").decode()


async def respond(_: Request, error: Exception) -> Response:
    status, problem = explain(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    body = problem.model_dump_json(include=problem.model_fields_set)
    return Response(body, status, headers, "application/json")

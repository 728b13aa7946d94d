"""The errors that become HTTP responses, and the log for those that don't."""

import logging
from collections.abc import Mapping

logger = logging.getLogger("agentdock.server")


class ApiError(Exception):
    """Answers the request with `status` and `{"detail": detail}`. Routes and graphs raise it."""

    def __init__(self, status: int, detail: str, *, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.headers = headers


class ClosingError(Exception):
    """This process is shutting down, and a reader of events should go on at another."""


def not_found(kind: str, name: object) -> ApiError:
    """Also the answer for what exists and belongs to someone else."""
    return ApiError(404, f"{kind} {name} was not found.")

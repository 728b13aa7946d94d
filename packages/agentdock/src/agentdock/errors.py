"""Turns any exception into one that an application may see."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from agentdock_checkpoint import CheckpointError, CheckpointUnavailableError
from agentdock_contracts import AgentDockError, StorageError

logger = logging.getLogger("agentdock")


def as_public(error: Exception) -> AgentDockError:
    if isinstance(error, AgentDockError):
        return error
    public: AgentDockError
    if isinstance(error, CheckpointError):
        unavailable = isinstance(error, CheckpointUnavailableError)
        public = StorageError(str(error), code="storage_unavailable" if unavailable else None)
    else:
        logger.error("A run failed unexpectedly.", exc_info=error)
        message = f"The runtime raised {type(error).__name__}. The log has the traceback."
        public = AgentDockError(message, code="agent_internal_error")
    public.__cause__ = error
    return public


@contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise as_public(error) from error

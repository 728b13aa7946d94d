"""What a client is told when a run fails."""

from .errors import logger

_PLAIN_FAILURES = {"agent_step_limit", "agent_usage_limit", "run_abandoned"}
"""Failures whose message is Agentdock's own. Any other may quote a provider or a database."""

_PLAIN_ERRORS = {
    *("AttributeError", "KeyError", "RuntimeError", "TimeoutError", "TypeError", "ValueError"),
    *("EmptyInputError", "GraphBubbleUp", "GraphRecursionError", "InvalidUpdateError", "TaskNotFound"),
    *("AgentDockError", "ApiError", "HTTPException", "ToolException"),
}
"""What graphs raise on purpose. They go by name, since a checkpoint keeps only an exception's `repr`."""
_QUOTING_ERRORS = {"McpError", "ModelError", "StorageError"}
"""The kinds of `AgentDockError` that pass on another system's words."""
_WITHHELD = "An internal error occurred. The server's log has the cause."


def public_failure(run_id: str, code: str, message: str) -> str:
    """What a client is told of why a run failed."""
    if code in _PLAIN_FAILURES:
        return message
    logger.warning("Run %r failed with %s: %s", run_id, code, message)
    return f"The run failed with {code}. The server's log has the cause."


def public_error(error: BaseException | str) -> dict[str, str]:
    """What a client is told of a graph's exception, or of its `repr`: `error` (the class) and `message`."""
    names = [error.partition("(")[0]] if isinstance(error, str) else _lineage(type(error))
    plain = _QUOTING_ERRORS.isdisjoint(names) and not _PLAIN_ERRORS.isdisjoint(names)
    return {"error": names[0], "message": str(error) if plain else _WITHHELD}


def _lineage(kind: type) -> list[str]:
    """By first bases alone: libraries mix `ValueError` or `TimeoutError` into errors that quote a URL."""
    return [kind.__name__, *(_lineage(kind.__bases__[0]) if kind.__bases__ else ())]

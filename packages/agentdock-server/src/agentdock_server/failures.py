"""What a client is told when a run fails."""

from .tasks import logger

_PLAIN_FAILURES = {"agent_step_limit", "agent_usage_limit", "run_abandoned"}
"""Failures whose message is Agentdock's own. Any other may quote a provider or a database."""

_PLAIN_ERRORS = {
    *("AttributeError", "KeyError", "RuntimeError", "TimeoutError", "TypeError", "ValueError"),
    *("EmptyInputError", "GraphBubbleUp", "GraphRecursionError", "InvalidUpdateError", "TaskNotFound"),
    *("AgentDockError", "ApiError", "HTTPException"),
}
"""What graphs raise on purpose. They go by name, since a checkpoint keeps only an exception's `repr`."""
_WITHHELD = "An internal error occurred. The server's log has the cause."


def public_failure(run_id: str, code: str, message: str) -> str:
    """What a client is told of why a run failed."""
    if code in _PLAIN_FAILURES:
        return message
    logger.warning("Run %r failed with %s: %s", run_id, code, message)
    return f"The run failed with {code}. The server's log has the cause."


def public_error(error: BaseException | str) -> dict[str, str]:
    """What a client is told of a graph's exception, or of its `repr`: `error` (the class) and `message`."""
    if isinstance(error, str):
        names = [error.partition("(")[0]]
    else:
        names = [kind.__name__ for kind in type(error).__mro__]
    return {"error": names[0], "message": _WITHHELD if _PLAIN_ERRORS.isdisjoint(names) else str(error)}

"""What a client is told when an agent's run fails."""

from .tasks import logger

_PLAIN_FAILURES = {"agent_step_limit", "agent_usage_limit", "run_abandoned"}
"""Failures whose message is Agentdock's own. Any other may quote a provider or a database."""


def public_failure(run_id: str, code: str, message: str) -> str:
    """What a client is told of why a run failed."""
    if code in _PLAIN_FAILURES:
        return message
    logger.warning("Run %r failed with %s: %s", run_id, code, message)
    return f"The run failed with {code}. The server's log has the cause."

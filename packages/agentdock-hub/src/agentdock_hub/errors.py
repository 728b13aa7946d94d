"""The error that the hub gives its callers."""

from agentdock_contracts import AgentDockError


class HubError(AgentDockError):
    """A request that the hub refuses. Over HTTP it is `status`, with `code` and the message as JSON."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message, code=code)
        self.status = status


def not_found(kind: str) -> HubError:
    """Also for what belongs to someone else, so that its existence stays unknown."""
    return HubError(404, "not_found", f"There is no such {kind}.")

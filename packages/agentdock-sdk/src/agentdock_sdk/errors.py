"""What a wrapped client raises besides Anthropic's own errors."""


class HubError(Exception):
    """A call or its answer was withheld. The message starts with `[AgentDock]`."""

    def __str__(self) -> str:
        return f"[AgentDock] {super().__str__()}"


class ChangeRejectedError(HubError):
    """A reviewer rejected a call to `tool`, perhaps with a `reason`."""

    def __init__(self, tool: str, tool_call_id: str, reason: str | None, decided_by: str | None) -> None:
        super().__init__(tool, tool_call_id, reason, decided_by)
        self.tool = tool
        self.tool_call_id = tool_call_id
        self.reason = reason
        self.decided_by = decided_by

    def __str__(self) -> str:
        reason = f": {self.reason}" if self.reason else "."
        return f"[AgentDock] The {self.tool} call was rejected{reason}"


class ApprovalTimeoutError(HubError):
    """Nobody decided within `approval_timeout`."""


class HubUnavailableError(HubError):
    """Approval couldn't be had: the hub is unreachable, or it refused the key."""


class NotReviewableError(HubError):
    """A write can't be shown whole to a reviewer, or a request could return writes that none would see."""


class SessionStoppedError(HubError):
    """The session was stopped in the hub, so the call wasn't sent."""

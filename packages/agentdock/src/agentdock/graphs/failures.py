"""How a tool that wraps other people's code fails."""

from agentdock_contracts import ToolErrorCode

from ..tools.context import ToolError


class PartlyDoneError(ToolError):
    """Unlike a `ToolError`, it doesn't say that nothing happened. So a repeat gets the same key."""

    def __init__(self, message: str) -> None:
        super().__init__(message, outcome_unknown=True)

    @property
    def error_code(self) -> ToolErrorCode:
        return "tool_execution_failed"

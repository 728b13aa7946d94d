"""What went wrong with a server, and whether its tool can have run."""

import httpx2
import mcp
from mcp import types

from agentdock_contracts import AgentDockError

from ..tools.context import ToolError
from ..values import as_text

_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, types.HEADER_MISMATCH)


class McpError(AgentDockError):
    """An MCP server can't be reached, or its tools can't be listed."""

    code = "mcp_unavailable"


class StatusError(httpx2.RequestError):
    """A status by which a server turns a request away. The SDK would hide which it was."""


def failure_of(error: Exception) -> ToolError:
    """What the model is told of a request that got no result."""
    if isinstance(error, McpError):
        return ToolError(f"{error} The call was not made.")
    if isinstance(error, mcp.MCPError) and error.code == types.URL_ELICITATION_REQUIRED:
        return ToolError(f"The MCP server needs the user to open a page first: {as_text(error.data)}")
    if _was_refused(error):
        return ToolError(f"The MCP server didn't take the call: {reason_of(error)}.")
    return ToolError(
        f"The MCP server gave no result ({reason_of(error)}), so the outcome is unknown.",
        outcome_unknown=True,
    )


def reason_of(error: BaseException) -> str:
    """What the server or the system said. Other errors' text may quote a header."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error.__cause__, StatusError):
        return str(error.__cause__)
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return str(error).rstrip(".") if isinstance(error, mcp.MCPError | OSError) else type(error).__name__


def _was_refused(error: Exception) -> bool:
    if isinstance(cause := error.__cause__, httpx2.ConnectError | StatusError):
        return cause.request.method == "POST"  # A GET only tried to rejoin a call that had been made.
    return isinstance(error, mcp.SessionNotFoundError) or getattr(error, "code", None) in _REFUSALS

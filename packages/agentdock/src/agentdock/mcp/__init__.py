"""The tools of an MCP server, as tools of an agent."""

try:
    import mcp  # noqa: F401
except ImportError as error:
    raise ImportError(
        "MCP servers need the package mcp. Install agentdock with its [mcp] extra, from the same path, wheel "
        "folder or git URL as before."
    ) from error

from .errors import McpError
from .server import McpServer

__all__ = ["McpError", "McpServer"]

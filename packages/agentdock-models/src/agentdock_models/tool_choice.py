"""Decides what `tool_choice` means for one request."""

from .exchange import ModelError, ModelRequest
from .options import ToolChoice


def choice_for(request: ModelRequest, choice: ToolChoice | None) -> ToolChoice | None:
    """The choice to send, if any. A model that had to call a tool at every step could never answer."""
    if choice == "auto" or not request.tools or (choice != "none" and not request.first_step):
        return None
    if isinstance(choice, dict) and all(tool.name != choice["name"] for tool in request.tools):
        message = f"tool_choice names {choice['name']!r}, which isn't one of the request's tools."
        raise ModelError(message, code="model_request_invalid", refused=False)
    return choice

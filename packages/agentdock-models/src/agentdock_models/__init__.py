"""Model providers for Agentdock."""

from .exchange import Conversation, DeltaKind, ModelError, ModelReply, ModelRequest, OnDelta, ToolSchema

__all__ = ["Conversation", "DeltaKind", "ModelError", "ModelReply", "ModelRequest", "OnDelta", "ToolSchema"]

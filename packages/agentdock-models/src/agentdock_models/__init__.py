"""Model providers for Agentdock."""

from .exchange import (
    Conversation,
    DeltaKind,
    Model,
    ModelError,
    ModelReply,
    ModelRequest,
    OnDelta,
    ToolSchema,
)
from .model import AgentDockModel
from .options import CallOptions, ModelOptions, RequestOptions
from .scripted import RecordedRequest, ScriptedCall, ScriptedModel, ScriptedReply

__all__ = [
    "AgentDockModel",
    "CallOptions",
    "Conversation",
    "DeltaKind",
    "Model",
    "ModelError",
    "ModelOptions",
    "ModelReply",
    "ModelRequest",
    "OnDelta",
    "RecordedRequest",
    "RequestOptions",
    "ScriptedCall",
    "ScriptedModel",
    "ScriptedReply",
    "ToolSchema",
]

"""A runtime for tool-using agents in multi-tenant backends."""

from agentdock_checkpoint import MemoryCheckpoint, open_checkpoint
from agentdock_contracts import (
    AgentClosedError,
    AgentDockError,
    AgentEvent,
    AgentEventType,
    ApprovalDecision,
    ApprovalPendingError,
    ApprovalRequest,
    AudioPart,
    FilePart,
    ImagePart,
    InvalidArgumentError,
    InvalidResumeError,
    Message,
    QueueFullError,
    RefusedError,
    RunConflictError,
    RunNotFoundError,
    RunOptions,
    RunOrphanedError,
    RunResult,
    SessionBusyError,
    SessionExistsError,
    SessionNotFoundError,
    StorageError,
    TextPart,
    ToolCall,
    Usage,
    UsageLimits,
    VideoPart,
)
from agentdock_models import ModelReply

from .agent import AgentDock
from .blocking import BlockingAgentDock, BlockingRunHandle
from .middleware import CallModel, CallRun, CallTool, Middleware, ModelCall, RunContext
from .runs.handle import RunHandle
from .screening import Screen
from .shutdown import close_on_signal
from .summarization import ContextManagement
from .tools.client import client_tool
from .tools.context import ToolContext, ToolError
from .tools.definition import Authorization, Tool, define_tool, tool
from .tools.registry import ToolRegistry

__all__ = [
    "AgentClosedError",
    "AgentDock",
    "AgentDockError",
    "AgentEvent",
    "AgentEventType",
    "ApprovalDecision",
    "ApprovalPendingError",
    "ApprovalRequest",
    "AudioPart",
    "Authorization",
    "BlockingAgentDock",
    "BlockingRunHandle",
    "CallModel",
    "CallRun",
    "CallTool",
    "ContextManagement",
    "FilePart",
    "ImagePart",
    "InvalidArgumentError",
    "InvalidResumeError",
    "MemoryCheckpoint",
    "Message",
    "Middleware",
    "ModelCall",
    "ModelReply",
    "QueueFullError",
    "RefusedError",
    "RunConflictError",
    "RunContext",
    "RunHandle",
    "RunNotFoundError",
    "RunOptions",
    "RunOrphanedError",
    "RunResult",
    "Screen",
    "SessionBusyError",
    "SessionExistsError",
    "SessionNotFoundError",
    "StorageError",
    "TextPart",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolRegistry",
    "Usage",
    "UsageLimits",
    "VideoPart",
    "client_tool",
    "close_on_signal",
    "define_tool",
    "open_checkpoint",
    "tool",
]

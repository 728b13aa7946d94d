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
    RunConflictError,
    RunNotFoundError,
    RunOptions,
    RunOrphanedError,
    RunResult,
    SessionBusyError,
    StorageError,
    TextPart,
    ToolCall,
    Usage,
    UsageLimits,
    VideoPart,
)

from .agent import AgentDock
from .blocking import BlockingAgentDock, BlockingRunHandle
from .runs.handle import RunHandle
from .screening import RefusedError, Screen
from .summarization import ContextManagement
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
    "ContextManagement",
    "FilePart",
    "ImagePart",
    "InvalidArgumentError",
    "InvalidResumeError",
    "MemoryCheckpoint",
    "Message",
    "RefusedError",
    "RunConflictError",
    "RunHandle",
    "RunNotFoundError",
    "RunOptions",
    "RunOrphanedError",
    "RunResult",
    "Screen",
    "SessionBusyError",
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
    "define_tool",
    "open_checkpoint",
    "tool",
]

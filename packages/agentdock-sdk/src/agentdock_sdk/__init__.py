"""Reports an Anthropic client's work to the Agentdock hub, and holds its writes for approval."""

from .clients import (
    WrappedAnthropic,
    WrappedAnthropicBedrock,
    WrappedAnthropicBedrockMantle,
    WrappedAnthropicVertex,
    WrappedAsyncAnthropic,
    WrappedAsyncAnthropicBedrock,
    WrappedAsyncAnthropicBedrockMantle,
    WrappedAsyncAnthropicVertex,
)
from .errors import (
    ApprovalTimeoutError,
    ChangeRejectedError,
    HubError,
    HubUnavailableError,
    NotReviewableError,
    SessionStoppedError,
)
from .hub import AgentDockHub
from .scopes import AsyncSession, Session
from .sessions import SessionStatus
from .writes import WRITE_TOOLS

__all__ = [
    "WRITE_TOOLS",
    "AgentDockHub",
    "ApprovalTimeoutError",
    "AsyncSession",
    "ChangeRejectedError",
    "HubError",
    "HubUnavailableError",
    "NotReviewableError",
    "Session",
    "SessionStatus",
    "SessionStoppedError",
    "WrappedAnthropic",
    "WrappedAnthropicBedrock",
    "WrappedAnthropicBedrockMantle",
    "WrappedAnthropicVertex",
    "WrappedAsyncAnthropic",
    "WrappedAsyncAnthropicBedrock",
    "WrappedAsyncAnthropicBedrockMantle",
    "WrappedAsyncAnthropicVertex",
]

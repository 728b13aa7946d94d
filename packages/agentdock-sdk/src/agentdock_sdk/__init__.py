"""Reports an Anthropic client's work to the Agentdock hub, and holds its writes for approval."""

from .clients import AsyncSession, Session, WrappedAnthropic, WrappedAsyncAnthropic
from .errors import (
    ApprovalTimeoutError,
    ChangeRejectedError,
    HubError,
    HubUnavailableError,
    NotReviewableError,
    SessionStoppedError,
)
from .hub import WRITE_TOOLS, AgentDockHub
from .sessions import SessionStatus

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
    "WrappedAsyncAnthropic",
]

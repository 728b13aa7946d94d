"""The interface by which a server or dashboard drives an agent without importing the runtime."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Protocol, TypeAlias, Unpack

from .approvals import ApprovalDecision
from .events import AgentEvent
from .messages import Message
from .options import Duration, ResumeOptions, RunOptions, SubmitOptions
from .parts import MediaPart, TextPart
from .results import Page, RunInfo, RunResult, RunStatus, Session, SessionHistory, SessionInfo

Prompt: TypeAlias = str | Sequence[str | TextPart | MediaPart | Mapping[str, Any]]
"""A user's message: text, or a list of text and media parts, as objects or as their JSON."""
Decisions: TypeAlias = Sequence[ApprovalDecision | Mapping[str, Any]]
"""One decision for each pending request, as objects or as their JSON."""


class RunStream(Protocol):
    """The events and the result of a run. Leaving either doesn't cancel the run."""

    @property
    def run_id(self) -> str:
        """The id by which the agent's methods find the run."""

    def __aiter__(self) -> AsyncIterator[AgentEvent]: ...

    async def result(self) -> RunResult:
        """Wait until the run ends or pauses."""


class Agent(Protocol):
    """What `agentdock.AgentDock` offers to a host, which documents each method."""

    @property
    def continues_runs(self) -> bool:
        """Whether it has a `context_for`, and so continues its own runs and needs no context from a host."""

    def hosted(
        self, name: str, context_for: Callable[[Any, Any], Any] | None, *, takes_work: bool = True
    ) -> "Agent":
        """The agent for a host to start and resume runs with, so that they go on unattended."""

    async def initialize(self) -> None:
        """Connect to the database, and begin to take this agent's work."""

    async def stream(
        self, prompt: Prompt, context: Any = None, *, session_id: str, **options: Unpack[RunOptions]
    ) -> RunStream:
        """Start a run."""

    async def submit(
        self,
        prompt: Prompt,
        *,
        session_id: str,
        after: Duration | None = None,
        at: datetime | None = None,
        **options: Unpack[SubmitOptions],
    ) -> str:
        """Store a run for a worker to start, and return its id."""

    async def cancel_call(
        self,
        tool_call_id: str,
        *,
        session_id: str,
        principal: str | None = None,
        session_namespace: str | None = None,
    ) -> bool:
        """End a call in the background. Returns whether it did."""

    async def resume_stream(
        self,
        run_id: str,
        approvals: Decisions,
        context: Any = None,
        *,
        session_id: str,
        **options: Unpack[ResumeOptions],
    ) -> RunStream:
        """Continue a waiting run, with one decision for each request."""

    async def recover(
        self, run_id: str, context: Any = None, *, session_id: str, **options: Unpack[ResumeOptions]
    ) -> RunResult:
        """Continue a run whose process died."""

    def events(
        self, run_id: str, *, session_id: str, after: int = 0, session_namespace: str | None = None
    ) -> AsyncIterator[AgentEvent]:
        """A run's events past the `logical_sequence` `after`, until it ends or waits."""

    async def stop(self, run_id: str, *, session_namespace: str | None = None) -> bool:
        """Cancel a run in any process. Returns whether it did."""

    async def get_run(self, run_id: str, *, session_namespace: str | None = None) -> RunInfo | None:
        """A run's status, principal, usage and pending requests."""

    async def list_runs(
        self,
        *,
        status: RunStatus | None = None,
        principal: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
        session_namespace: str | None = None,
    ) -> Page[RunInfo]:
        """Runs, newest first."""

    async def get_session(
        self,
        session_id: str,
        *,
        run_id: str | None = None,
        principal: str | None = None,
        session_namespace: str | None = None,
    ) -> Session | None:
        """A session's whole transcript, and the approvals that it waits for."""

    async def get_session_history(
        self,
        session_id: str,
        *,
        principal: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
        session_namespace: str | None = None,
    ) -> SessionHistory:
        """The session as it stood at each pause and at each end of a run, newest first."""

    async def get_messages(
        self,
        session_id: str,
        *,
        limit: int = 50,
        cursor: str | None = None,
        principal: str | None = None,
        session_namespace: str | None = None,
    ) -> Page[Message]:
        """The messages of the session's current branch, newest first."""

    async def update_session(
        self,
        session_id: str,
        *,
        title: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        principal: str | None = None,
        session_namespace: str | None = None,
    ) -> SessionInfo:
        """Set a session's title or metadata."""

    async def fork_session(
        self,
        session_id: str,
        new_session_id: str,
        *,
        before: str | None = None,
        principal: str | None = None,
        session_namespace: str | None = None,
    ) -> SessionInfo:
        """Start a session with a copy of another's conversation."""

    async def import_session(
        self,
        session_id: str,
        messages: Iterable[Message | Mapping[str, Any]],
        *,
        principal: str | None = None,
        session_namespace: str | None = None,
    ) -> SessionInfo:
        """Start a session from messages."""

    async def list_sessions(
        self,
        *,
        principal: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
        session_namespace: str | None = None,
    ) -> Page[SessionInfo]:
        """Sessions, most recently active first."""

    async def delete_session(
        self, session_id: str, *, principal: str | None = None, session_namespace: str | None = None
    ) -> bool:
        """Delete a session with its runs, and return whether it existed."""

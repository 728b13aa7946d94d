"""The interface by which a server or dashboard drives an agent without importing the runtime."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, Unpack

from .approvals import ApprovalDecision
from .events import AgentEvent
from .options import ResumeOptions, RunOptions
from .parts import MediaPart, TextPart
from .results import Page, RunInfo, RunResult, RunStatus, Session, SessionHistory, SessionInfo

Prompt: TypeAlias = str | Sequence[str | TextPart | MediaPart | Mapping[str, Any]]
Decisions: TypeAlias = Sequence[ApprovalDecision | Mapping[str, Any]]


class RunStream(Protocol):
    """The events and the result of a run. Leaving either doesn't cancel the run."""

    @property
    def run_id(self) -> str: ...

    def __aiter__(self) -> AsyncIterator[AgentEvent]: ...

    async def result(self) -> RunResult: ...


class Agent(Protocol):
    """What `agentdock.AgentDock` offers to a host, which documents each method."""

    async def stream(
        self, prompt: Prompt, context: Any = None, *, session_id: str, **options: Unpack[RunOptions]
    ) -> RunStream: ...

    async def resume_stream(
        self,
        run_id: str,
        approvals: Decisions,
        context: Any = None,
        *,
        session_id: str,
        **options: Unpack[ResumeOptions],
    ) -> RunStream: ...

    async def recover(
        self, run_id: str, context: Any = None, *, session_id: str, **options: Unpack[ResumeOptions]
    ) -> RunResult: ...

    def events(
        self, run_id: str, *, session_id: str, after: int = 0, session_namespace: str | None = None
    ) -> AsyncIterator[AgentEvent]: ...

    async def stop(self, run_id: str, *, session_namespace: str | None = None) -> bool: ...

    async def get_run(self, run_id: str, *, session_namespace: str | None = None) -> RunInfo | None: ...

    async def list_runs(
        self,
        *,
        status: RunStatus | None = None,
        limit: int = 50,
        cursor: str | None = None,
        session_namespace: str | None = None,
    ) -> Page[RunInfo]: ...

    async def get_session(
        self, session_id: str, *, session_namespace: str | None = None
    ) -> Session | None: ...

    async def get_session_history(
        self,
        session_id: str,
        *,
        limit: int = 50,
        cursor: str | None = None,
        session_namespace: str | None = None,
    ) -> SessionHistory: ...

    async def list_sessions(
        self, *, limit: int = 50, cursor: str | None = None, session_namespace: str | None = None
    ) -> Page[SessionInfo]: ...

    async def delete_session(self, session_id: str, *, session_namespace: str | None = None) -> bool: ...

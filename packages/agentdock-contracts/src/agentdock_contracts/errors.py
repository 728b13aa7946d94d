"""The errors that callers catch."""

from collections.abc import Sequence

from .approvals import ApprovalRequest


class AgentDockError(Exception):
    """The root of every error that Agentdock raises. `code` is stable; the message is for people."""

    code: str = "agentdock_error"

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code


class InvalidArgumentError(AgentDockError, ValueError):
    """An argument, option or definition is wrong."""

    code = "invalid_argument"


class SessionBusyError(AgentDockError):
    """Another run holds the session."""

    code = "session_busy"


class ApprovalPendingError(AgentDockError):
    """The session has a run that waits for approval."""

    code = "approval_pending"

    def __init__(
        self, message: str, *, run_id: str = "", approval_requests: Sequence[ApprovalRequest] = ()
    ) -> None:
        super().__init__(message)
        self.run_id = run_id
        self.approval_requests = list(approval_requests)


class InvalidResumeError(AgentDockError):
    """The run isn't waiting, or the decisions don't answer its requests."""

    code = "invalid_resume"


class RunConflictError(AgentDockError):
    """The run id is already used with another session or prompt."""

    code = "run_conflict"


class RunNotFoundError(AgentDockError):
    """The session has no such run."""

    code = "run_not_found"


class SessionNotFoundError(AgentDockError):
    """There is no such session, or it is another principal's."""

    code = "session_not_found"


class SessionExistsError(AgentDockError):
    """A session can't be forked or imported under an id that is in use."""

    code = "session_exists"


class QueueFullError(AgentDockError):
    """The session has as many runs queued as it may."""

    code = "queue_full"


class RunOrphanedError(AgentDockError):
    """The run's process died or lost its lease. `recover` continues the run."""

    code = "run_orphaned"


class AgentClosedError(AgentDockError):
    """The agent has been closed."""

    code = "agent_closed"


class StorageError(AgentDockError):
    """The database is out of reach (`storage_unavailable`), or a session in it can't be read."""

    code = "storage_failed"


class RefusedError(AgentDockError):
    """Raised by a middleware, a `Screen` or a function of the run to refuse it, or in `wrap_tool` the call.

    With `retry`, a `Screen` first tells the model why, and asks it again.
    """

    code = "content_refused"

    def __init__(self, message: str, *, code: str | None = None, retry: bool = False) -> None:
        super().__init__(message, code=code)
        self.retry = retry

"""What the host application says about a request."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from starlette.requests import Request

from agentdock_contracts import ApprovalRequest, RunInfo, RunOptions


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    """Who made a request. Nothing that a client sends can set or change any of this."""

    principal: str
    """A non-secret id. It is stored with the caller's runs and decisions."""
    namespace: str | None
    """The tenant. Nothing outside it can be reached. `None` is the agent's own."""
    context: Any = field(default=None, repr=False)
    """What the tools of the caller's runs receive."""
    approves: Literal["none", "own", "any"] = "none"
    """Whose runs the caller may approve or reject."""
    sees: Literal["own", "any"] = "own"
    """Whose sessions the caller may list, read, continue, stop and delete."""
    imports: Literal["none", "text", "any"] = "none"
    """What history the caller may import: the text of the user and the assistant, or any message."""
    options: RunOptions = field(default_factory=RunOptions)
    """Options for the runs that the caller starts, such as a system prompt and limits."""

    def __post_init__(self) -> None:
        if not self.principal:
            raise ValueError("A Caller needs a principal.")
        if self.approves not in ("none", "own", "any"):
            raise ValueError(f'approves must be "none", "own" or "any", not {self.approves!r}.')
        if self.sees not in ("own", "any"):
            raise ValueError(f'sees must be "own" or "any", not {self.sees!r}.')
        if self.imports not in ("none", "text", "any"):
            raise ValueError(f'imports must be "none", "text" or "any", not {self.imports!r}.')
        if taken := self.options.keys() & {"run_id", "principal", "session_namespace", "on_other_owner"}:
            raise ValueError(f"A Caller's options can't set {', '.join(sorted(taken))}.")

    @property
    def scope(self) -> dict[str, Any]:
        """The arguments that keep one of the agent's methods to this caller's sessions."""
        return {
            "session_namespace": self.namespace,
            "principal": None if self.sees == "any" else self.principal,
        }

    def owns(self, run: RunInfo) -> bool:
        """Whether the caller started the run, owns its session, or has been given the whole namespace."""
        return self.sees == "any" or self.principal in (run.principal, run.session_owner)

    def may_see(self, run: RunInfo) -> bool:
        """A reviewer sees a run from the moment that it first asks for approval."""
        return self.owns(run) or (run.has_paused and self.reviews(run))

    def reviews(self, run: RunInfo) -> bool:
        """Whether that run's approvals are the caller's to decide."""
        return self.approves == "any" or (self.approves == "own" and run.principal == self.principal)

    def may_answer(self, run: RunInfo) -> bool:
        """Whether the run waits, and only for what this caller may answer."""
        requests = run.approval_requests
        return bool(requests) and all(self._may_answer(run, request) for request in requests)

    def _may_answer(self, run: RunInfo, request: ApprovalRequest) -> bool:
        if request.kind != "approval":
            return run.principal == self.principal
        return self.approves == "any" if request.is_hook else self.reviews(run)


Identify: TypeAlias = Callable[[Request], Caller | Awaitable[Caller]]
"""Says who made a request, or raises Starlette's `HTTPException` to refuse it."""

ContextFor: TypeAlias = Callable[[str | None, str | None], Any]
"""Gives the current context of a principal in a namespace. It may be async."""

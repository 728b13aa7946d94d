"""What the host application says about a request."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from starlette.requests import Request

from agentdock_contracts import RunInfo, RunOptions


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    """Who made a request. Nothing that a client sends can set or change any of this."""

    principal: str
    """A non-secret id. It is stored with the caller's runs and decisions."""
    namespace: str | None
    """The tenant. Its callers share its sessions and runs, and see no others. `None` is the agent's own."""
    context: Any = field(default=None, repr=False)
    """What the tools of the caller's runs receive."""
    approves: Literal["none", "own", "any"] = "none"
    """Whose runs the caller may approve or reject."""
    options: RunOptions = field(default_factory=RunOptions)
    """Options for the runs that the caller starts, such as a system prompt and limits."""

    def __post_init__(self) -> None:
        if not self.principal:
            raise ValueError("A Caller needs a principal.")
        if self.approves not in ("none", "own", "any"):
            raise ValueError(f'approves must be "none", "own" or "any", not {self.approves!r}.')
        if taken := self.options.keys() & {"run_id", "principal", "session_namespace"}:
            raise ValueError(f"A Caller's options can't set {', '.join(sorted(taken))}.")

    def may_decide(self, run: RunInfo) -> bool:
        """Whether the caller may answer that run's approval requests."""
        return self.approves == "any" or (self.approves == "own" and run.principal == self.principal)


Identify: TypeAlias = Callable[[Request], Caller | Awaitable[Caller]]
"""Says who made a request, or raises Starlette's `HTTPException` to refuse it."""

ContextFor: TypeAlias = Callable[[str | None, str | None], Any]
"""Gives the current context of a principal in a namespace. It may be async."""

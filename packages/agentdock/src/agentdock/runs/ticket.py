"""A caller's request, from the call until this process has nothing more to do for it."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextvars import copy_context
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from agentdock_contracts import AgentDockError, Part, RunResult

from ..journal.run_state import CallState
from ..options import Settings
from ..sessions.catalog import Address, FoundRun

if TYPE_CHECKING:
    from ..blueprint import Blueprint
    from ..runtime import Runtime
    from .phase import Phase

_T = TypeVar("_T")

Admission: TypeAlias = "Phase | FoundRun | RunResult"
"""A phase that has begun, an existing run to join, or the result of a run that was cancelled unwritten."""


class HaltedError(AgentDockError):
    """The request was told to stop."""

    code = "run_aborted"


@dataclass(frozen=True, kw_only=True)
class Order:
    """What a caller asked for."""

    runtime: "Runtime"
    blueprint: "Blueprint"
    address: Address
    run_id: str
    context: Any
    options: Mapping[str, object]
    """As the caller gave them, since they override those that a run has stored."""
    settings: Settings
    parent: "tuple[Phase, CallState] | None" = None
    """For a child agent, the phase and the call that it works for."""
    shares_limits: bool = False
    """It is a child that draws on its parent's `max_steps`."""

    @cached_property
    def run_key(self) -> str:
        return self.address.key_of(self.run_id)


class Ticket:
    """How far an order has come, and the means to halt it."""

    def __init__(self, order: Order) -> None:
        self.order = order
        kind = order.settings.output_type
        self.output = None if kind is None else order.blueprint.outputs.of(kind)
        self.context = copy_context()
        """The caller's context variables, in which models and tools run."""
        self.admission: Admission | AgentDockError | None = None
        self.admitted = asyncio.Event()
        self.done = asyncio.Event()
        self.queued = False
        """It waits for the session, and has written nothing."""
        self.halted: str | None = None
        """Why it was told to stop."""
        self.screened: tuple[list[Part], AgentDockError | None] | None = None
        """The prompt as the agent's screen left it, and its refusal."""
        self._work: asyncio.Task[Any] | None = None

    def halt(self, reason: str) -> bool:
        """Returns whether this was the first to ask."""
        if self.halted is not None:
            return False
        self.halted = reason
        if self._work:
            self._work.cancel()
        return True

    async def attempt(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Do `work` in the caller's context, unless `halt` cuts it short with a `HaltedError`."""
        if self.halted is None:
            self._work = task = asyncio.create_task(work, context=self.context.copy())
            try:
                return await task
            except asyncio.CancelledError:
                current = asyncio.current_task()
                if current and current.cancelling():
                    raise
                self.halt("The model call was cancelled.")
            finally:
                self._work = None
        work.close()
        raise HaltedError(f"The request was withdrawn. {self.halted}")

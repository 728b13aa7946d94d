"""A phase: one stream, resume or recovery of a run, in this process."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from agentdock_contracts import AgentDockError, RunResult

from ..journal.entries import Ended, Paused
from ..options import Settings
from ..sessions.catalog import Address, FoundRun
from ..values import clean_text
from .writer import Writer

if TYPE_CHECKING:
    from ..blueprint import Blueprint
    from ..runtime import Runtime

_T = TypeVar("_T")


class HaltedError(Exception):
    """The phase was told to stop."""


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
    parent: "Phase | None" = None
    parent_key: str | None = None
    """The idempotency key of the parent's call."""

    @cached_property
    def run_key(self) -> str:
        return self.address.key_of(self.run_id)


class Phase:
    """What the steps of a run share."""

    writer: Writer
    """Set once the phase is admitted."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self.settings = order.settings
        kind = order.settings.output_type
        self.output = None if kind is None else order.blueprint.outputs.of(kind)
        self.resumed = False
        self.queued = False
        """It waits for the session, and has written nothing."""
        self.halted: str | None = None
        """Why it was told to stop."""
        self.outcome: Paused | Ended | None = None
        """The entry that will end the phase, once a step has decided it."""
        self.error: AgentDockError | None = None
        self.calls_in_flight = 0
        self.context: Context = copy_context()
        """The caller's context variables, in which models and tools run."""
        self.admitted = asyncio.Event()
        self.joined: FoundRun | None = None
        """Set if admission found that the run already exists."""
        self.done = asyncio.Event()
        self.result: RunResult | None = None
        self._work: asyncio.Task[Any] | None = None

    def lineage(self) -> list["Phase"]:
        """This phase, then its parent's, and so on up."""
        return [self, *self.order.parent.lineage()] if self.order.parent else [self]

    def halt(self, reason: str) -> None:
        if self.halted is None:
            self.halted = reason
            if self._work:
                self._work.cancel()

    def fail(self, error: AgentDockError) -> None:
        self.error = error
        self.outcome = Ended(status="failed", code=error.code, message=clean_text(str(error)))

    async def attempt(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Do `work` in the caller's context, unless `halt` cuts it short with a `HaltedError`."""
        if self.halted is not None:
            work.close()
            raise HaltedError
        self._work = task = asyncio.create_task(work, context=self.context.copy())
        try:
            return await task
        except asyncio.CancelledError:
            current = asyncio.current_task()
            if current and current.cancelling():
                raise
            self.halt("The model call was cancelled.")
            raise HaltedError from None
        finally:
            self._work = None

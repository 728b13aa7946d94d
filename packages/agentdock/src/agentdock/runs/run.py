"""A run as this process works on it, and the set of all such runs."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from contextvars import copy_context
from secrets import token_hex
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from agentdock_contracts import AgentClosedError, AgentDockError, Json, RunResult, Usage, clean_text
from agentdock_models import Conversation, Model

from ..definition import AgentDefinition, Hooks
from ..journal.entries import Ended, Paused
from ..journal.run_state import CallState, RunState
from ..middleware import RunContext
from ..options import settle
from ..sessions.catalog import Address, FoundRun, RunRecord
from ..sessions.storage import SessionStorage
from ..tools.registry import ToolRegistry
from ..values import normalize
from .pacer import Pacer
from .writer import JournalWriter

_T = TypeVar("_T")

_SHUTDOWN_PATIENCE = 3.0
"""Seconds that cancelled runs get to store their end."""
CLOSED = "The agent was closed."


class StoppedError(AgentDockError):
    """The run was told to stop."""

    code = "run_aborted"


def new_run_id() -> str:
    return f"run_{token_hex(12)}"


class Run:
    """One call of `run`, `resume` or `recover`, from the call until this process has done its part.

    Admission ends in one of four ways. The run has `begun`, it has `joined` one that exists already, it has
    a `result` because it was stopped before anything was stored, or it was turned away with an `error`.
    """

    # These are set when it begins.
    writer: JournalWriter
    state: RunState
    agents: list[AgentDefinition]
    """Its own agent, then each one that the conversation was handed to. The rest is that of the last."""
    route: tuple[str, ...]
    hooks: Hooks
    model: Model
    tools: ToolRegistry
    system_prompt: str | None
    own_prompt: str | None
    """The system prompt of its own agent."""
    view: RunContext
    """The run as middleware sees it."""

    def __init__(
        self,
        active: "ActiveRuns",
        agent: AgentDefinition,
        address: Address,
        run_id: str,
        context: Any,
        options: Mapping[str, object],
        *,
        parent: "tuple[Run, CallState] | None" = None,
        shares_limits: bool = False,
        can_hand_over: bool = False,
    ) -> None:
        self.active = active
        self.storage = active.storage
        self.agent = agent
        self.address = address
        self.run_id = run_id
        self.key = address.key_of(run_id)
        self.context = context
        self.options = options
        """As the caller gave them, since they override those that the run has stored."""
        self.settings = settle(agent.defaults, options)
        kind = self.settings.output_type
        self.output = None if kind is None else agent.outputs.of(kind)
        self.parent = parent
        """For a child agent, the run and the call that it works for."""
        self.ancestors: list[Run] = [parent[0], *parent[0].ancestors] if parent else []
        self.shares_limits = shares_limits
        """It is a child that draws on its parent's `max_steps`."""
        self.can_hand_over = can_hand_over if parent else agent.context_for is not None
        """For a child, whether its parent's tool may be entered again, and so will join it."""
        self.variables = copy_context()
        """The caller's context variables, in which models and tools run."""

        self.queued = False
        """It waits for its session, and has stored nothing."""
        self.admitted = asyncio.Event()
        self.begun = False
        self.joined: FoundRun | None = None

        self.calls_in_flight = 0
        """Model calls of this run and its children."""
        self.unstored_usage: Usage | None = None
        """Of the last model call, until the journal has it."""
        self.changed_conversation = Conversation()
        """The messages that middleware last sent in place of the session's."""

        self.told_to_leave = False
        self.stop_reason: str | None = None
        self.outcome: Paused | Ended | None = None
        """The entry that will pause or end the run, once a step has decided it."""
        self.answer: Any = None
        """The final answer as an instance of the output type."""
        self.error: AgentDockError | None = None
        self.result: RunResult | None = None
        self.done = asyncio.Event()
        self.stoppable: asyncio.Task[Any] | None = None
        """The work that `stop` cancels."""

    @property
    def is_leaving(self) -> bool:
        """It is to start nothing more and be handed over: it was told to, or its agent or parent is going."""
        asked = self.told_to_leave or (self.can_hand_over and self.active.closing)
        if asked and self.stop_reason in (None, CLOSED):
            return True
        return self.can_hand_over and any(each.writer.lease.held.lost for each in self.ancestors)

    def again(self) -> "Run":
        """The same request, to be made once more."""
        request = (self.active, self.agent, self.address, self.run_id, self.context, self.options)
        return Run(
            *request, parent=self.parent, shares_limits=self.shares_limits, can_hand_over=self.can_hand_over
        )

    def new_view(self, metadata: dict[str, Json] | None, usage: Usage | None = None) -> RunContext:
        """`usage` is what the run had used before this call."""
        return RunContext(
            context=self.context,
            principal=self.settings.principal,
            session_namespace=self.address.namespace,
            session_id=self.address.session_id,
            run_id=self.run_id,
            metadata=normalize(metadata) if metadata else {},
            _usage=lambda: self._usage() if self.begun else usage or Usage(),
        )

    def stop(self, reason: str) -> bool:
        """Returns whether this was the first to ask."""
        if self.stop_reason is not None:
            return False
        self.stop_reason = reason
        if self.stoppable:
            self.stoppable.cancel()
        return True

    async def hand_over(self, grace_period: float) -> None:
        """Leave this run alone to another process, which will recover it."""
        self.told_to_leave = True
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.done.wait(), grace_period)
        finally:
            self.stop(CLOSED)
        await self.done.wait()

    def fail(self, error: AgentDockError, *, refused: bool = False) -> None:
        self.error = error
        message = clean_text(str(error))
        self.outcome = Ended(status="failed", code=error.code, message=message, refused=refused or None)

    async def unless_stopped(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Do `work` with the caller's context variables. `stop` cuts it short with a `StoppedError`."""
        if self.stop_reason is None:
            self.stoppable = task = asyncio.create_task(work, context=self.variables.copy())
            try:
                return await task
            except asyncio.CancelledError:
                current = asyncio.current_task()
                if current and current.cancelling():
                    raise
                self.stop("The model call was cancelled.")
            finally:
                if self.stoppable is task:
                    self.stoppable = None
        work.close()
        raise StoppedError(f"The request was withdrawn. {self.stop_reason}")

    def _usage(self) -> Usage:
        return self.state.usage + self.unstored_usage if self.unstored_usage else self.state.usage


class ActiveRuns:
    """The runs that one agent, with its children, has in this process."""

    def __init__(self, storage: SessionStorage, continued: str | None) -> None:
        self.storage = storage
        self.continued = continued
        """The agent's name, if it continues its own runs."""
        self.by_key: dict[str, list[Run]] = {}
        self.by_session: dict[str, Run] = {}
        """Those that hold their session."""
        self.queues: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self.pacer = Pacer(2)
        self.cut_off: list[str] = []
        """Ids of runs whose end a shutdown kept from being stored."""
        self.closing = False
        self._loop: asyncio.AbstractEventLoop | None = None

    def all(self) -> list[Run]:
        return [run for runs in self.by_key.values() for run in runs]

    def add(self, run: Run) -> None:
        # A run that is finishing within the grace period may still start children.
        if self.storage.closed or (self.closing and not run.parent):
            raise AgentClosedError("The agent is closed.")
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._move_to(loop)
        self.by_key.setdefault(run.key, []).append(run)

    def remove(self, run: Run) -> None:
        self.by_key[run.key].remove(run)
        if not self.by_key[run.key]:
            del self.by_key[run.key]
        if self.by_session.get(run.address.key) is run:
            del self.by_session[run.address.key]

    def continues(self, record: RunRecord) -> bool:
        """Whether a worker of this agent will take the run up if its process dies."""
        return self.continued is not None and record.agent == self.continued

    def writing(self, record: RunRecord) -> Run | None:
        """That run, if this process is writing it."""
        run = self.by_session.get(record.address.key)
        if run is None or run.writer.feed.closed:
            return None
        own = run.writer.record
        return run if (own.incarnation, own.position) == (record.incarnation, record.position) else None

    async def close(self, grace_period: float) -> None:
        for run in self.all():
            if run.queued:
                run.stop(CLOSED)
        await self._wait(grace_period)
        for run in self.all():
            run.stop(CLOSED)
        await self._wait(_SHUTDOWN_PATIENCE)
        await self.storage.close()

    def _move_to(self, loop: asyncio.AbstractEventLoop) -> None:
        """Leases are renewed by one task, which would end with its loop while the other's runs went on."""
        if self.by_key and self._loop and not self._loop.is_closed():
            raise AgentDockError(
                "This agent has a run in progress on another event loop. To share an agent among threads, "
                "wrap it in BlockingAgentDock."
            )
        self._loop = loop

    async def _wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while runs := self.all():
                    for run in runs:
                        await run.done.wait()
                await self.storage.changes.wait()

"""A run's record. It is written when the run is created and when it ends; its thread tells the rest."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Literal, Self

from agentdock_checkpoint import time_key

from ..auth import User
from ..encoding import Json
from ..errors import not_found
from ..graph import GraphRun, Scope
from ..records import Record, Records
from ..threads import Thread
from .log import EVENTS
from .requests import Strategy

UNFINISHED = "unfinished"
"""The order of runs that have no end, by when each was last known to be wanted."""

RunStatus = Literal["pending", "running", "success", "error", "timeout", "interrupted"]


class Run(Record, frozen=True):  # type: ignore[no-redef]  # mypy's plugin has a `kwargs` of its own.
    """One use of an assistant on a thread."""

    run_id: str
    thread_id: str
    assistant_id: str
    graph_id: str
    status: RunStatus = "pending"
    metadata: Json
    kwargs: Json
    multitask_strategy: Strategy
    user: Json | None = None
    """What `authenticate` returned. Once the run has ended, only the identity."""
    created_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    error: Json | None = None
    cancel_reason: str | None = None
    turn: int = 0
    wanted_at: float = 0
    seen_interrupts: tuple[str, ...] = ()
    delayed: bool = False
    outcome: tuple[str, tuple[str, ...]] | None = None
    """The thread's outcome and interrupt ids at the run's end, for a process that has only to commit it."""

    @property
    def key(self) -> str:
        return self.run_id

    @property
    def tags(self) -> Sequence[str]:
        return [self.thread_id]

    @property
    def sort(self) -> str:
        return time_key(self.created_at.timestamp())

    @property
    def orders(self) -> Mapping[str, str]:
        return {} if self.ended_at else {UNFINISHED: time_key(self.wanted_at or self.created_at.timestamp())}

    def within(self, thread: Thread) -> Self | None:
        """The run as clients may see it, given a reading of the thread that is no newer than its own."""
        if open_run := thread.open_run(self.run_id):
            return self.but(status="running" if open_run.turn else "pending")
        # With no place in line and no end, it hasn't been admitted.
        return self if self.ended_at and self.thread_id == thread.thread_id else None

    def show(self) -> Json:
        """Its JSON in the protocol."""
        return {
            "run_id": self.run_id,
            "thread_id": self.thread_id,
            "assistant_id": self.assistant_id,
            "created_at": self.created_at,
            "updated_at": self.ended_at or self.created_at,
            "status": self.status,
            "metadata": self.metadata,
            "kwargs": self.kwargs,
            "multitask_strategy": self.multitask_strategy,
            "cancel_reason": self.cancel_reason,
        }

    def graph_run(self) -> GraphRun:
        kwargs = self.kwargs
        scope = Scope(
            graph_id=self.graph_id,
            assistant_id=self.assistant_id,
            thread_id=self.thread_id,
            config=kwargs["config"],
            context=kwargs["context"],
            user=User(self.user) if self.user else None,
            checkpoint=kwargs["checkpoint"],
        )
        return GraphRun(
            run_id=self.run_id,
            scope=scope,
            input=kwargs["input"],
            command=kwargs["command"],
            seen_interrupts=self.seen_interrupts,
            metadata=self.metadata,
            stream_mode=kwargs["stream_mode"],
            subgraphs=kwargs["subgraphs"],
            interrupt_before=kwargs["interrupt_before"],
            interrupt_after=kwargs["interrupt_after"],
            durability=kwargs["durability"] or "sync",
            strict_resume=kwargs["strict_resume"],
            scheduled=self.delayed or "cron_id" in kwargs["config"]["configurable"],
        )


class Runs(Records[Run]):
    """All runs."""

    async def find(self, thread: Thread, run_id: str) -> Run:
        """The thread's run, or 404."""
        stored = await self.get(run_id)
        if run := stored and stored.within(thread):
            return run
        raise not_found("Run", run_id)

    async def erase(self, run_id: str) -> None:
        await self.store.delete(EVENTS, run_id)
        await self.delete(run_id)

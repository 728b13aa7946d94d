"""A thread's record, which also holds its line of unfinished runs.

Every step of a run's life (admitted, started, told to stop, ended) is one compare-and-set on this record.
That alone keeps a thread's runs in order across processes.
"""

import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from secrets import token_urlsafe
from typing import Any, Literal, Self

from pydantic import BaseModel

from agentdock_checkpoint import make_key, time_key

from .auth import Filter, User
from .encoding import Json, dumps, now
from .errors import not_found
from .graph import Scope
from .owned import Owned
from .records import Records
from .settings import Ttl

THREADS = "server_threads"
DUE = "due"
"""The order of threads that have runs to do or are yet to be erased, by when that is due."""

CancelAction = Literal["interrupt", "rollback"]
ThreadStatus = Literal["idle", "busy", "interrupted", "error"]

EDIT_SECONDS = 55
"""How long an edit may take. Its hold on the thread lasts a little longer."""

_SUMMARY_BYTES = 32 * 1024
_RECENT = 20


class OpenRun(BaseModel, frozen=True):
    """An unfinished run's place in line."""

    run_id: str
    graph_id: str
    due: float = 0
    attached: bool = False
    """A client waits for it, so it passes the queue by."""
    turn: int = 0
    """Which of the thread's starts was its latest. Zero until it starts."""
    attempt: int = 0
    handovers: int = 0
    """Attempts that ended in an orderly shutdown, which don't count against it."""
    cancel: CancelAction | None = None
    cancel_reason: str | None = None


class Thread(Owned, frozen=True):
    """A conversation."""

    thread_id: str
    state_updated_at: datetime
    ttl: Ttl | None = None
    temporary: bool = False

    graph_id: str | None = None
    """With the next three, what last wrote its state. Clients can't edit these, as they can metadata."""
    assistant_id: str | None = None
    config: Json = {}
    context: Json = {}
    graph_ids: tuple[str, ...] = ()
    """Every graph that may hold state for it."""

    outcome: Literal["idle", "interrupted", "error"] = "idle"
    error: Json | None = None
    summary: str | None = '{"values":null,"interrupts":{}}'
    """`values` and `interrupts` as JSON, or `None` if they are too large and the graph must be asked."""
    interrupt_ids: tuple[str, ...] = ()

    line: tuple[OpenRun, ...] = ()
    turns: int = 0
    recent: tuple[tuple[int, str], ...] = ()
    """The turn and id of the last runs to start."""
    holder: str | None = None
    held_until: float = 0
    """No run starts before this, because the holder is editing the state."""
    deleted: bool = False

    @property
    def key(self) -> str:
        return self.thread_id

    @property
    def tags(self) -> Sequence[str]:
        return [] if self.deleted else [*super().tags, status_tag(self.status)]

    @property
    def orders(self) -> Mapping[str, str]:
        if self.deleted:
            return {DUE: time_key(0)}
        orders = {
            "thread_id": self.thread_id,
            "status": f"{self.status}/{self.sort}",
            "updated_at": time_key(self.updated_at.timestamp()),
            "state_updated_at": time_key(self.state_updated_at.timestamp()),
        }
        if self.line:
            orders[DUE] = time_key(min(0 if each.cancel else each.due for each in self.line))
        return orders

    @property
    def sort(self) -> str:
        return time_key(self.created_at.timestamp())

    @property
    def status(self) -> ThreadStatus:
        return "busy" if self.line else self.outcome

    @property
    def held(self) -> bool:
        return self.held_until > time.time()

    def hold(self) -> Self:
        return self.but(holder=token_urlsafe(9), held_until=time.time() + EDIT_SECONDS + 5)

    def claimed_by(self, identity: str | None) -> Self:
        """A thread that has no owner and no state, as format 1 left them, goes to its first run's user."""
        return self.but(owner=identity) if identity and self.owner is None and not self.graph_id else self

    def open_run(self, run_id: str) -> OpenRun | None:
        return next((open_run for open_run in self.line if open_run.run_id == run_id), None)

    def current(self) -> OpenRun | None:
        """The run that has started, or else the one that may."""
        started = next((open_run for open_run in self.line if open_run.turn), None)
        if started or self.held:
            return started
        now = time.time()
        return next((open_run for open_run in self.line if open_run.due <= now and not open_run.cancel), None)

    def amend(self, run_id: str, **changes: Any) -> Self:
        line = [each.model_copy(update=changes) if each.run_id == run_id else each for each in self.line]
        return self.but(line=tuple(line))

    def start(self, run_id: str) -> Self:
        """With a new attempt at the run begun, if it is that run's turn."""
        open_run, turn = self.current(), self.turns + 1
        if open_run is None or open_run.run_id != run_id:
            return self
        recent = (*[each for each in self.recent if each[1] != run_id][1 - _RECENT :], (turn, run_id))
        return self.amend(run_id, turn=turn, attempt=open_run.attempt + 1).but(turns=turn, recent=recent)

    def cancel(self, run_ids: Sequence[str] | None, action: CancelAction, reason: str | None = None) -> Self:
        """With those runs, or all, told to stop. A rollback is never weakened to an interrupt."""
        wanted = None if run_ids is None else set(run_ids)
        line = [
            each.model_copy(update={"cancel": action, "cancel_reason": reason})
            if (wanted is None or each.run_id in wanted) and each.cancel != "rollback"
            else each
            for each in self.line
        ]
        return self.but(line=tuple(line))

    def without(self, run_id: str) -> Self:
        """A temporary thread goes with its last run."""
        line = tuple(open_run for open_run in self.line if open_run.run_id != run_id)
        return self.but(line=line, updated_at=now(), deleted=self.deleted or (self.temporary and not line))

    def used_by(self, scope: Scope) -> Self:
        return self.but(
            graph_id=scope.graph_id,
            assistant_id=scope.assistant_id,
            config=scope.config,
            context=scope.context,
            graph_ids=tuple(dict.fromkeys((*self.graph_ids, scope.graph_id))),
        )

    def scope(self, user: User | None, checkpoint: Json | None = None) -> Scope | None:
        """How to ask a graph about this thread, if it has one."""
        graph_id = self.graph_id or self.metadata.get("graph_id")
        if not isinstance(graph_id, str):
            return None
        return Scope(
            graph_id=graph_id,
            assistant_id=self.assistant_id,
            thread_id=self.thread_id,
            config=self.config,
            context=self.context,
            user=user,
            checkpoint=checkpoint or {},
        )


class Threads(Records[Thread]):
    """All threads."""

    async def find(self, thread_id: str, allowed: Filter) -> Thread:
        """The thread, or 404."""
        return visible(await self.get(thread_id), thread_id, allowed)


def status_tag(status: str) -> str:
    return make_key("status", status)


def visible(thread: Thread | None, thread_id: str, allowed: Filter) -> Thread:
    if thread is None or thread.deleted or not allowed.allows(thread):
        raise not_found("Thread", thread_id)
    return thread


def state_fields(state: Json) -> Json:
    """What a thread's record keeps of a new state."""
    text = dumps(summarize(state))
    return outcome_fields(
        "interrupted" if state["next"] or state["interrupts"] else "idle",
        tuple(str(each["id"]) for each in state["interrupts"]),
    ) | {"summary": text.decode() if len(text) <= _SUMMARY_BYTES else None}


def outcome_fields(outcome: str, interrupt_ids: tuple[str, ...]) -> Json:
    """The same where the state isn't at hand, so that readers must ask the graph for it."""
    times = dict.fromkeys(("updated_at", "state_updated_at"), now())
    return {"summary": None, "outcome": outcome, "interrupt_ids": interrupt_ids, "error": None, **times}


def summarize(state: Json) -> Json:
    interrupts = {task["id"]: task["interrupts"] for task in state["tasks"] if task.get("interrupts")}
    return {"values": state["values"], "interrupts": interrupts}

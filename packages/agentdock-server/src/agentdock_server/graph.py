"""What the server asks of a graph. Any object with these methods will do."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from agentdock_checkpoint import CheckpointAdapter

from .auth import User
from .encoding import Json


@dataclass(frozen=True, slots=True, kw_only=True)
class Scope:
    """Whom and what a call to a graph is for."""

    graph_id: str
    assistant_id: str | None = None
    thread_id: str = ""
    """Empty for the methods that describe the graph."""
    config: Json = field(default_factory=dict)
    context: Json = field(default_factory=dict)
    user: User | None = None
    checkpoint: Json = field(default_factory=dict)
    """Any of `checkpoint_id`, `checkpoint_ns` and `checkpoint_map`. Empty means the latest state."""


@dataclass(frozen=True, slots=True, kw_only=True)
class GraphRun:
    """One attempt at a run."""

    run_id: str
    scope: Scope
    attempt: int = 1
    """Above 1, an earlier attempt's process is gone, and the graph should continue from what that stored."""
    input: Any = None
    command: Json | None = None
    """Any of `resume`, `update` and `goto`."""
    pending_interrupts: Sequence[str] = ()
    """The ids of the thread's interrupts as the run before left them, the same on every attempt."""
    seen_interrupts: Sequence[str] = ()
    """The ids of those that waited when the run was asked for, which may be before other runs ended."""
    metadata: Json = field(default_factory=dict)
    stream_mode: Sequence[str] = ("values",)
    subgraphs: bool = False
    interrupt_before: Sequence[str] | Literal["*"] | None = None
    interrupt_after: Sequence[str] | Literal["*"] | None = None
    durability: Literal["sync", "async", "exit"] = "sync"
    strict_resume: bool = False
    scheduled: bool = False
    """A cron or `after_seconds` set its time, so its sender couldn't see what the thread now waits for."""
    is_leaving: Callable[[], bool] | None = None
    """Whether a cancellation means that the server is shutting down, and another process will go on."""
    confirm: Callable[[], Awaitable[None]] | None = None
    """Await it before storing state. It raises if this process stalled, and another has taken the run."""


class Chunk(NamedTuple):
    """One event of a run, under the name that clients see, such as `values` or `messages/partial`."""

    event: str
    data: Any
    namespace: Sequence[str] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Storage:
    """What the server offers a graph to keep its state in."""

    checkpoint: CheckpointAdapter
    checkpointer: Any = None
    """The LangGraph saver that the application chose, if any."""
    store: Any = None
    """Long-term memory."""
    graph_ids: Sequence[str] = ()
    """All the graphs that are offered this storage."""
    graph_id: str = ""
    """The one that it is being offered to."""
    takes_work: bool = True
    """False in a replica that leaves its queue's work to other processes."""


class AgentGraph(Protocol):
    """A graph that the server can run. See `FullGraph` for what else it may have."""

    def stream(self, run: GraphRun) -> AsyncIterator[Chunk]:
        """Do the run. An exception fails it, and cancelling the task stops it."""

    async def get_state(self, scope: Scope, *, subgraphs: bool = False) -> Json:
        """The thread's state: `values`, and any other fields of the protocol's `ThreadState`."""


class FullGraph(AgentGraph, Protocol):
    """The optional methods. A request that needs one which the graph lacks gets 422."""

    stream_modes: Sequence[str]
    """The modes that it streams, where `check_run` refuses others."""

    def attach(self, storage: Storage) -> AgentGraph:
        """The graph to serve, on the server's storage. Without this, a graph keeps its own state."""

    def check_run(self, run: GraphRun) -> None:
        """Raise `ApiError` to refuse a run before it is created."""

    async def stop(self, run: GraphRun) -> None:
        """The run is cancelled or given up, not handed over. End any work that outlives `stream`."""

    async def get_state_history(
        self, scope: Scope, *, limit: int, before: str | None, metadata: Json
    ) -> list[Json]:
        """States, newest first. Without this, naming a checkpoint anywhere is refused as well."""

    async def update_state(self, scope: Scope, values: Any, *, as_node: str | None) -> Json:
        """Returns the new checkpoint."""

    async def bulk_update_state(self, scope: Scope, supersteps: Sequence[Sequence[Json]]) -> None:
        """Apply steps of updates, each with `values` or `command`, and `as_node`."""

    async def rollback(self, scope: Scope, run_id: str) -> None:
        """Remove what the run stored. It may be called again after a crash."""

    async def copy_thread(self, scope: Scope, target: str) -> None:
        """Copy the thread's history to the new thread `target`."""

    async def prune_thread(self, scope: Scope) -> None:
        """Keep only the latest state."""

    async def delete_thread(self, scope: Scope) -> None:
        """Remove the thread's state. Without this, the server removes only its own records."""

    async def has_state(self, thread_id: str) -> bool:
        """Whether other code has stored state under this id, which a user's new thread mustn't take over."""

    async def get_graph(self, scope: Scope, *, xray: int | bool) -> Json:
        """`nodes` and `edges`."""

    async def get_schemas(self, scope: Scope) -> Json:
        """`input_schema`, `output_schema`, `state_schema`, `config_schema` and `context_schema`."""

    async def get_subgraphs(self, scope: Scope, *, namespace: str | None, recurse: bool) -> dict[str, Json]:
        """Schemas by namespace."""

"""What every part of a server works with."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from langgraph_sdk import Auth

from agentdock_checkpoint import CheckpointAdapter
from agentdock_checkpoint.coordination import Tasks, Watcher

from ..assistants import Assistants
from ..auth import Authority
from ..errors import logger
from ..graph import AgentGraph
from ..graphs import Graphs
from ..reminders import Reminders
from ..settings import Settings
from ..threads import THREADS, Thread, Threads
from .run import Run, Runs


class Services:
    """The records, graphs, settings and hooks. None of them depends on the parts that use them."""

    def __init__(
        self,
        graphs: Mapping[str, AgentGraph],
        checkpoint: CheckpointAdapter,
        auth: Auth | None,
        settings: Settings,
    ) -> None:
        store = checkpoint.store
        self.checkpoint = checkpoint
        self.settings = settings
        self.tasks = Tasks(logger)
        self.watcher = Watcher(store, self.tasks, interval=settings.poll_interval)
        self.authority = Authority(auth)
        self.graphs = Graphs(graphs)
        self.assistants = Assistants(store, self.graphs.ids, self.authority)
        self.threads = Threads(store, THREADS, Thread, watcher=self.watcher)
        self.runs = Runs(store, "server_runs", Run)
        self.reminders = Reminders(store)
        self.on_run_end: list[Callable[[Run, Any], Awaitable[object]]] = []
        """Given a run and its values before it is committed, and again if the process dies first."""
        self.check_webhook: Callable[[str], Awaitable[object]] | None = None

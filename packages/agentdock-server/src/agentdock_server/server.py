"""Everything that one server process consists of, and its life."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from typing import Any, Self

from langgraph_sdk import Auth
from starlette.middleware import Middleware
from starlette.routing import BaseRoute

from agentdock_checkpoint import CheckpointAdapter
from agentdock_checkpoint.coordination import RunQueue

from .assistants import Assistants
from .auth import Authority
from .editor import Editor
from .engine.changes import Changes
from .engine.dispatch import Engine
from .engine.events import Events
from .engine.queue import LocalQueue
from .engine.run import Run
from .engine.runs import Runs
from .expiry import Expiry
from .graph import AgentGraph, Storage
from .graphs import Graphs
from .settings import Settings
from .tasks import Tasks, repeat
from .threads import Threads
from .upgrade import Upgrade, upgrade_thread


class Server:
    """The parts behind the routes. Entering it with `async with` starts its background work."""

    def __init__(
        self,
        *,
        graphs: Mapping[str, AgentGraph],
        checkpoint: CheckpointAdapter,
        checkpointer: Any,
        store: Any,
        queue: RunQueue | None,
        auth: Auth | None,
        settings: Settings,
    ) -> None:
        self.checkpoint = checkpoint
        self.checkpointer = checkpointer
        self.store = store
        self.settings = settings
        self.started = False

        self.routes: list[BaseRoute] = []
        self.middleware: list[Middleware] = []
        self.services: list[Callable[[], AbstractAsyncContextManager[object]]] = []
        """Entered at the start, and left in reverse at the end."""
        self.on_run_end: list[Callable[[Run, Any], Awaitable[object]]] = []
        """Given a run and its values before it is committed, and again if the process dies first."""
        self.check_webhook: Callable[[str], Awaitable[object]] | None = None
        self.flags: dict[str, bool] = {"assistants": True, "stream_lifecycle": True, "strict_resume": True}

        self.tasks = Tasks()
        self.authority = Authority(auth)
        self.graphs = Graphs(graphs)
        self.changes = Changes(checkpoint.store)
        self.assistants = Assistants(checkpoint.store, self.graphs.ids, self.authority)
        self.threads = Threads(checkpoint.store, self.changes)
        self.runs = Runs(self)
        self.events = Events(self)
        self.editor = Editor(self)
        self.expiry = Expiry(self)
        self.engine = Engine(self, queue or LocalQueue(settings.concurrency))
        self.upgrades: list[Upgrade[Any]] = [
            Upgrade(self.assistants),
            Upgrade(self.threads, partial(upgrade_thread, self.runs)),
        ]

        self._jobs: list[tuple[float, Callable[[], Awaitable[object]]]] = [
            (settings.poll_interval, self.changes.poll),
            (settings.lease_ttl / 3, self.engine.claims.renew),
            (settings.sweep_interval, self.engine.sweep),
            (settings.sweep_interval, self._catch_up),
            (settings.expiry_interval, self.expiry.sweep),
        ]

    def every(self, seconds: float, job: Callable[[], Awaitable[object]]) -> None:
        """Run the job at the start, and then with this pause between. Its errors are logged."""
        self._jobs.append((seconds, job))

    async def drain(self, grace: float) -> None:
        """Let runs finish for `grace` seconds, leave the rest to other processes, and end open streams."""
        await self.engine.drain(grace)
        self.events.close()

    async def _catch_up(self) -> None:
        for upgrade in self.upgrades:
            await upgrade.catch_up()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.checkpoint)
            for upgrade in self.upgrades:
                await upgrade.run()
            storage = Storage(
                checkpoint=self.checkpoint,
                checkpointer=self.checkpointer,
                store=self.store,
                graph_ids=self.graphs.ids,
            )
            await self.graphs.open(storage, stack)
            await self.assistants.create_defaults()
            self.engine.draining = self.events.closing = False
            for service in self.services:
                await stack.enter_async_context(service())
            await stack.enter_async_context(self.engine.queue.serve(self.engine.work))
            stack.push_async_callback(self.tasks.close)
            for seconds, job in self._jobs:
                self.tasks.spawn(repeat(seconds, job))
            stack.push_async_callback(self.drain, self.settings.shutdown_grace)
            self._stack, self.started = stack.pop_all(), True
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._stack.aclose()
        finally:
            self.started = False

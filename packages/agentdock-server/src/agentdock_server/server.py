"""Everything that one server process consists of, and its life."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from typing import Any, Self

from langgraph_sdk import Auth
from starlette.middleware import Middleware
from starlette.routing import BaseRoute

from agentdock_checkpoint import CheckpointAdapter
from agentdock_checkpoint.coordination import Agenda, RunQueue

from .admission import Admission
from .editor import Editor
from .engine.dispatch import Engine
from .engine.events import Events
from .engine.executor import NodeExecutor
from .engine.queue import LocalQueue
from .engine.services import Services
from .expiry import Expiry
from .graph import AgentGraph, Storage
from .records import SCHEDULED, R, Records
from .settings import Settings
from .upgrade import Upgrade, upgrade_thread


class Server(Services):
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
        super().__init__(graphs, checkpoint, auth, settings)
        self.checkpointer = checkpointer
        self.store = store
        self.started = False

        self.routes: list[BaseRoute] = []
        self.middleware: list[Middleware] = []
        self.services: list[Callable[[], AbstractAsyncContextManager[object]]] = []
        """Entered at the start, and left in reverse at the end."""
        self.flags: dict[str, bool] = {"assistants": True, "stream_lifecycle": True, "strict_resume": True}

        self.events = Events(self)
        self.engine = Engine(self, self.events, queue or LocalQueue(settings.concurrency))
        self.editor = Editor(self, self.engine)
        self.admission = Admission(self, self.editor, self.engine)
        self.upgrades: list[Upgrade[Any]] = [
            Upgrade(self.assistants),
            Upgrade(self.threads, partial(upgrade_thread, self.runs)),
        ]

        self._agendas: list[Agenda[Any]] = []
        self._jobs: list[tuple[float, Callable[[], Awaitable[object]]]] = [
            (settings.sweep_interval, self.engine.sweep),
            (settings.sweep_interval, self._upgrade),
            (settings.expiry_interval, self.admission.erase_strays),
            (settings.expiry_interval, Expiry(self, self.editor).sweep),
        ]

    def every(self, seconds: float, job: Callable[[], Awaitable[object]]) -> None:
        """Run the job at the start, and then with this pause between. Its errors are logged."""
        self._jobs.append((seconds, job))

    def agenda(
        self, records: Records[R], handle: Callable[[R], Awaitable[None]], *, retry_after: float
    ) -> Agenda[R]:
        """Have one process of many call `handle` with each scheduled record when it is due."""
        agenda = Agenda(records, self.tasks, handle, tag=SCHEDULED, retry_after=retry_after, clock=time.time)
        self._agendas.append(agenda)
        return agenda

    async def drain(self, grace: float) -> None:
        """Let runs finish for `grace` seconds, leave the rest to other processes, and end open streams."""
        await self.engine.drain(grace)
        self.events.close()
        for agenda in self._agendas:
            agenda.paused = True

    async def _upgrade(self) -> None:
        for upgrade in self.upgrades:
            await upgrade.run()

    async def __aenter__(self) -> Self:
        # LangGraph runs sync nodes in the default executor, which has only a few threads.
        threads = self.settings.concurrency + self.settings.max_foreground_runs
        asyncio.get_running_loop().set_default_executor(NodeExecutor(threads))
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.checkpoint)
            await self._upgrade()
            storage = Storage(
                checkpoint=self.checkpoint,
                checkpointer=self.checkpointer,
                store=self.store,
                graph_ids=self.graphs.ids,
                takes_work=getattr(self.engine.queue, "concurrency", None) != 0,
            )
            await self.graphs.open(storage, stack)
            await self.assistants.create_defaults()
            self.engine.draining = self.events.closing = False
            for service in self.services:
                await stack.enter_async_context(service())
            await stack.enter_async_context(self.engine.queue.serve(self.engine.work))
            stack.push_async_callback(self.tasks.cancel, timeout=5)
            for seconds, job in self._jobs:
                self.tasks.repeat(job, job, seconds=seconds)
            for agenda in self._agendas:
                agenda.paused = False
                agenda.keep_starting(interval=1)
            stack.push_async_callback(self.drain, self.settings.shutdown_grace)
            self._stack, self.started = stack.pop_all(), True
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._stack.aclose()
        finally:
            self.started = False

"""Builds a running server from a loaded project."""

from collections.abc import AsyncIterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
)
from typing import Any

from starlette.applications import Starlette
from starlette.routing import BaseRoute, Mount

from agentdock_checkpoint import CheckpointAdapter
from agentdock_checkpoint.coordination import RunQueue

from .. import health
from ..app import create_app
from ..guards import Guards
from ..memory.items import ItemStore
from ..server import Server
from ..settings import Settings, Ttl
from .config import Config, ConfigError, Http
from .custom import in_front_of
from .loading import Project, binding


@asynccontextmanager
async def running(
    project: Project,
    *,
    checkpoint: CheckpointAdapter,
    queue: RunQueue | None,
    settings: Settings,
    guards: Guards,
    worker: bool,
) -> AsyncIterator[Starlette]:
    """Gives the app, with its started `Server` in `app.state.server`. A worker's has only health routes."""
    config, http, ttl = project.config, project.config.http, project.config.store.ttl
    async with AsyncExitStack() as stack:
        # Workers enter the custom app's lifespan too, since graphs may use what it sets up.
        lifespan: Any = project.app.router.lifespan_context(project.app) if project.app else nullcontext()
        state: dict[str, Any] = await stack.enter_async_context(lifespan) or {}
        protocol = create_app(
            graphs=project.graphs,
            checkpoint=checkpoint,
            checkpointer=await _checkpointer(project, checkpoint, stack),
            store=ItemStore(
                checkpoint,
                index=project.index,
                default_ttl=ttl.default_ttl,
                refresh_on_read=ttl.refresh_on_read,
            ),
            queue=queue,
            auth=project.auth,
            settings=_settings(config, settings),
            webhooks=project.webhooks,
            guards=None,
        )
        protocol.router.routes[:] = health.ROUTES if worker else _enabled(protocol.routes, http)
        server: Server = await stack.enter_async_context(protocol.state.server)
        await _describe_graphs(server, config)
        authority = server.authority if http.enable_custom_route_auth else None
        inner = in_front_of(protocol, project.app, authority) if project.app and not worker else protocol
        app = Starlette(
            routes=[Mount(http.mount_prefix, inner)],
            middleware=guards.middleware(),
            lifespan=lambda _: nullcontext(state),
        )
        app.state.server = server
        yield app


async def _checkpointer(project: Project, checkpoint: CheckpointAdapter, stack: AsyncExitStack) -> Any:
    if serde := project.config.checkpointer.serde:
        return binding().langgraph_saver(checkpoint, **serde.model_dump(exclude_unset=True))
    saver = project.checkpointer
    if saver is None or hasattr(saver, "aget_tuple"):
        return saver
    saver = saver() if callable(saver) else saver
    if isinstance(saver, AbstractAsyncContextManager):
        saver = await stack.enter_async_context(saver)
    elif isinstance(saver, AbstractContextManager):
        saver = stack.enter_context(saver)
    if not hasattr(saver, "aget_tuple"):
        raise ConfigError("checkpointer.path: It must name a saver, or a context manager that yields one.")
    return saver


def _settings(config: Config, settings: Settings) -> Settings:
    threads, headers = config.checkpointer.ttl, config.http.configurable_headers
    # One sweep serves both threads and items.
    sweeps = [each.sweep_interval_minutes for each in (threads, config.store.ttl)]
    return settings.model_copy(
        update={
            "thread_ttl": threads.default_ttl and Ttl(ttl=threads.default_ttl, strategy=threads.strategy),
            "expiry_interval": min([60 * each for each in sweeps if each], default=settings.expiry_interval),
            "configurable_headers": headers,
        }
    )


def _enabled(routes: Sequence[BaseRoute], http: Http) -> list[BaseRoute]:
    def group(route: BaseRoute) -> str:
        parts: list[str] = getattr(route, "path", "/").split("/")
        return "runs" if {"runs", "commands", "stream"} & set(parts) else parts[1].replace("info", "meta")

    return [each for each in routes if not getattr(http, f"disable_{group(each)}", False)]


async def _describe_graphs(server: Server, config: Config) -> None:
    async def describe(graph_id: str, description: str) -> None:
        await server.assistants.update(
            server.assistants.id_of(graph_id), lambda assistant: assistant.but(description=description)
        )

    for graph_id, graph in config.graphs.items():
        if graph.description is not None:
            await describe(graph_id, graph.description)

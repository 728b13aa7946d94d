"""One serving process, from its config to its orderly end."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
import traceback
from argparse import Namespace
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from errno import EACCES, EADDRINUSE
from urllib.parse import quote

import uvicorn
from starlette.applications import Starlette

from agentdock_checkpoint import CheckpointAdapter, CheckpointError, open_checkpoint
from agentdock_checkpoint.coordination import RunQueue

from ..guards import Guards, is_loopback
from ..project.assembly import running
from ..project.config import Config, ConfigError
from ..project.loading import Project, load_project, read_project
from ..settings import Settings

_EXIT_SECONDS = 3


def run(options: Namespace) -> None:
    logging.basicConfig(
        level=options.log_level.upper(), format="%(asctime)s %(levelname)s %(name)s: %(message)s"
    )
    with reporting_faults():
        config = read_project(options.config)
        check_exposure(options, config)
        checkpoint, queue = _checkpoint(options), _queue(options)
        project = load_project(config, options.config.parent.resolve())
        listener = None if options.port is None else listen(options)
        with asyncio.Runner(loop_factory=uvicorn.Config("", log_config=None).get_loop_factory()) as runner:
            runner.run(_serve(options, project, checkpoint, queue, listener))
            # A sync node can't be cancelled. Its run is another process's now, so don't wait for its thread.
            deadline = threading.Timer(_EXIT_SECONDS, os._exit, [0])
            deadline.daemon = True
            deadline.start()


@contextmanager
def reporting_faults() -> Iterator[None]:
    """A fault that the user can mend gets one line, and a traceback only if their own code raised it."""
    try:
        yield
    except (ConfigError, CheckpointError) as error:
        if isinstance(error, ConfigError) and error.__cause__:
            traceback.print_exception(error.__cause__)
        sys.exit(f"agentdock-server: {error}")


def check_exposure(options: Namespace, config: Config) -> None:
    if options.command == "worker" or is_loopback(options.host):
        return
    if not (config.auth or options.allow_unauthenticated):
        raise ConfigError(
            f"With no auth, anyone who can reach {options.host!r} could run graphs and read every thread. "
            f"Set auth.path in {options.config.name}, or pass --allow-unauthenticated."
        )


def listen(options: Namespace) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family, backlog=2048)
    except OSError as error:
        reason = error.strerror.partition(" (while")[0] if error.strerror else error
        advice = "Choose another with --port" if error.errno in (EADDRINUSE, EACCES) else "Check --host"
        raise ConfigError(
            f"Can't listen on {options.host} port {options.port}: {reason}. {advice}."
        ) from None
    # Connections inherit it. Without it, each small event may wait for the last to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _checkpoint(options: Namespace) -> CheckpointAdapter:
    url = options.database or os.environ.get("AGENTDOCK_DATABASE_URL")
    if not url and options.command != "dev":
        raise ConfigError("Name a database with --database URL or AGENTDOCK_DATABASE_URL.")
    if not url:
        data = options.config.parent / ".agentdock"
        data.mkdir(exist_ok=True)
        (data / ".gitignore").write_text("*\n")
        url = f"sqlite:///{quote(str(data / 'server.sqlite'))}"
    try:
        return open_checkpoint(url)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"--database: {error}") from None


def _queue(options: Namespace) -> RunQueue | None:
    url = options.queue or os.environ.get("AGENTDOCK_QUEUE_URL")
    if not url:
        return None
    try:
        from ..procrastinate_queue import ProcrastinateQueue

        return ProcrastinateQueue(url, concurrency=0 if options.command == "start" else options.concurrency)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"--queue: {error}") from None


async def _serve(
    options: Namespace,
    project: Project,
    checkpoint: CheckpointAdapter,
    queue: RunQueue | None,
    listener: socket.socket | None,
) -> None:
    settings = Settings(
        concurrency=options.concurrency,
        max_foreground_runs=options.max_foreground_runs,
        lease_ttl=options.lease_ttl,
    )
    worker, guards = options.command == "worker", _guards(options, project.config)
    async with AsyncExitStack() as stack:
        app = await stack.enter_async_context(
            running(
                project, checkpoint=checkpoint, queue=queue, settings=settings, guards=guards, worker=worker
            )
        )
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
        if listener:
            await stack.enter_async_context(_answering(app, listener))
        # What is loaded by now stays for good, and the collector would walk through it again and again.
        gc.freeze()
        gc.set_threshold(20_000)
        print(_greeting(options, project.config, listener), flush=True)
        await stop.wait()
        # The port stays open meanwhile, so that /ready tells the load balancer and clients can rejoin.
        await app.state.server.drain(options.grace)


def _guards(options: Namespace, config: Config) -> Guards:
    # A public server with auth may well be reached through a proxy on its own machine, by any name.
    public = config.auth and not is_loopback(options.host)
    return Guards(
        max_body_bytes=options.max_body_bytes,
        cors=config.http.cors.model_dump(exclude_unset=True) if config.http.cors else None,
        allowed_hosts=options.allow_host or (["*"] if public else []),
    )


def _greeting(options: Namespace, config: Config, listener: socket.socket | None) -> str:
    doing = f"{'Working on' if options.command == 'worker' else 'Serving'} {', '.join(config.graphs)}"
    if listener is None:
        return doing
    host = f"[{options.host}]" if ":" in options.host else options.host
    return f"{doing} at http://{host}:{listener.getsockname()[1]}{config.http.mount_prefix.rstrip('/')}"


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Runs are drained before HTTP stops, so the signals aren't uvicorn's to handle."""
        yield


@asynccontextmanager
async def _answering(app: Starlette, listener: socket.socket) -> AsyncIterator[None]:
    # Longer than proxies and clients keep an idle connection, so that it is they who close it.
    http = _HttpServer(
        uvicorn.Config(app, log_config=None, timeout_keep_alive=75, timeout_graceful_shutdown=3)
    )
    serving = asyncio.create_task(http.serve([listener]))
    try:
        yield
    finally:
        http.should_exit = True
        await serving

"""Background runs across machines, through Procrastinate on PostgreSQL."""

import copy
import hashlib
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Self

from agentdock_checkpoint import CheckpointUnavailableError, take_url_option
from agentdock_checkpoint.coordination import Tasks, Work, in_thread

from .errors import logger

try:
    import procrastinate
    import psycopg
    from procrastinate.exceptions import AlreadyEnqueued
    from procrastinate.jobs import Status
    from psycopg import sql
    from psycopg.conninfo import conninfo_to_dict
except ImportError as error:
    raise ImportError(
        "The queue needs an extra. Install 'agentdock-server[queue]' from the same path, wheel folder or "
        "git URL as before."
    ) from error

_NAME = "agentdock_run"
_STALLED_SECONDS = 30


class ProcrastinateQueue:
    """A queue for servers and agents in the PostgreSQL database at `url`, which makes its own tables.

    This process does up to `concurrency` runs at once. With 0 it only submits them.
    """

    def __init__(self, url: str, *, concurrency: int = 100) -> None:
        url, _ = take_url_option(url, "durable", schemes=("postgresql", "postgres"))
        self._url, schema = take_url_option(url, "schema", schemes=("postgresql", "postgres"))
        if schema is not None and not re.fullmatch(r"[A-Za-z0-9_-]{1,57}", schema):
            raise ValueError(f"schema must be 1 to 57 letters, digits, _ or -, not {schema!r}.")
        if concurrency < 0:
            raise ValueError("concurrency can't be negative.")
        # Its own schema, so that it never meets an application's Procrastinate, and can be dropped.
        self.schema = f"{schema or 'agentdock'}_queue"
        self.concurrency = concurrency
        self._channel = _NAME
        try:
            given = conninfo_to_dict(self._url).get("options") or ""
        except psycopg.ProgrammingError as error:
            raise ValueError(f"The queue's URL must be one that libpq reads: {error}") from None
        self._options: dict[str, Any] = {
            "options": f'{given} -c search_path="{self.schema}"',
            "application_name": self.schema,
        }

    def channel(self, name: str, *, concurrency: int) -> Self:
        """A separate line of jobs in the same tables, done up to `concurrency` or this queue's at once."""
        if concurrency < 0:
            raise ValueError("concurrency can't be negative.")
        channel = copy.copy(self)
        channel._channel = _digest(self._channel, name)
        channel.concurrency = min(concurrency, self.concurrency)
        return channel

    async def submit(self, key: str) -> None:
        """Add a job for the key, unless one is waiting already."""
        # No `lock`: the database keeps the order, and a dead worker's lock would hold the thread up.
        job = self._job.configure(queueing_lock=_digest(self._channel, key))
        with suppress(AlreadyEnqueued):
            await job.defer_async(thread_id=key)

    @asynccontextmanager
    async def serve(self, work: Work) -> AsyncIterator[None]:
        """Make the tables if need be, and take jobs until the context is left."""

        async def job(thread_id: str) -> None:
            await work(thread_id)

        connector = procrastinate.PsycopgConnector(
            conninfo=self._url, kwargs=self._options, min_size=1, max_size=4, timeout=5
        )
        app, tasks = procrastinate.App(connector=connector), Tasks(logger)
        self._job = app.task(name=_NAME, queue=self._channel)(job)
        try:
            await self._create_tables(app)
        except psycopg.Error as error:
            raise CheckpointUnavailableError(f"The queue's database can't be used: {error}") from None
        async with app.open_async():
            if self.concurrency:
                # A worker ends when it loses the database.
                tasks.repeat("queue worker", partial(self._work, app), seconds=1)
                tasks.repeat("stalled jobs", partial(_drop_stalled_jobs, app), seconds=_STALLED_SECONDS)
            try:
                yield
            finally:
                await tasks.cancel(timeout=5)

    async def _work(self, app: procrastinate.App) -> None:
        await app.run_worker_async(
            queues=[self._channel],
            concurrency=self.concurrency,
            install_signal_handlers=False,
            delete_jobs="always",
            fetch_job_polling_interval=1,
            # The server drains its runs itself, and a run goes on when its job is cancelled.
            shutdown_graceful_timeout=0,
        )

    async def _create_tables(self, app: procrastinate.App) -> None:
        async with await psycopg.AsyncConnection.connect(self._url, **self._options) as connection:
            await connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [self.schema])
            found = await connection.execute(
                "SELECT 1 FROM pg_tables WHERE schemaname = %s AND tablename = 'procrastinate_jobs'",
                [self.schema],
            )
            if not await found.fetchone():
                name = sql.Identifier(self.schema)
                await connection.execute(sql.SQL("CREATE SCHEMA IF NOT EXISTS {}").format(name))
                await connection.execute((await in_thread(app.schema_manager.get_schema)).encode())


def _digest(channel: str, text: str) -> str:
    """A name for any text within a channel. It is short, because PostgreSQL's names for NOTIFY are."""
    return hashlib.sha256(f"{channel}/{text}".encode(errors="surrogatepass")).hexdigest()[:32]


async def _drop_stalled_jobs(app: procrastinate.App) -> None:
    """A dead worker's job needs no retry: once its run's lease lapses, a sweep submits the thread again."""
    for job in await app.job_manager.get_stalled_jobs(seconds_since_heartbeat=_STALLED_SECONDS):
        await app.job_manager.finish_job(job, Status.FAILED, delete_job=True)

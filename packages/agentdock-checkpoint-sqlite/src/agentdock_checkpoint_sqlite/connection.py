"""A connection that runs whole operations on its thread, and commits concurrent writes together."""

import asyncio
import sqlite3
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

import aiosqlite

_T = TypeVar("_T")


class Mode(Enum):
    """What an operation needs around it."""

    BARE = auto()
    """No transaction: it is one statement, or manages its own."""
    UNFLUSHED = auto()
    """A transaction that a power cut may undo, until a later one is flushed."""
    FLUSHED = auto()


@dataclass(slots=True)
class _Job:
    operation: Callable[[sqlite3.Connection], Any]
    mode: Mode
    future: asyncio.Future[Any]
    result: Any = None
    error: Exception | None = None


class Connection(aiosqlite.Connection):
    """aiosqlite's own methods cross to the thread for each statement, which costs more than most statements.

    This crosses at most once for each operation, and serves any number of event loops.
    """

    def __init__(self, connector: Callable[[], sqlite3.Connection]) -> None:
        super().__init__(connector, iter_chunk_size=1)
        self._thread.daemon = True
        self._jobs: deque[_Job] = deque()
        self._flushing: bool | None = None

    def run(self, mode: Mode, operation: Callable[[sqlite3.Connection], _T]) -> asyncio.Future[_T]:
        """Run `operation` wholly or, if the caller is cancelled in time, not at all."""
        if not self._running:
            raise sqlite3.ProgrammingError("The connection has been closed.")
        future: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._jobs.append(_Job(operation, mode, future))
        self._tx.put_nowait((None, self._drain))
        return future

    def _drain(self) -> None:
        reads: list[_Job] = []
        writes: list[_Job] = []
        for _ in range(len(self._jobs)):
            job = self._jobs.popleft()
            if not job.future.cancelled():
                (reads if job.mode is Mode.BARE else writes).append(job)
        for job in reads:
            try:
                job.result = job.operation(self._conn)
            except Exception as error:
                job.error = error
        _deliver(reads)
        if writes:
            self._commit(writes)
            _deliver(writes)

    def _commit(self, jobs: Sequence[_Job]) -> None:
        began = False
        try:
            with self._conn as db:
                flush = any(job.mode is Mode.FLUSHED for job in jobs)
                if flush is not self._flushing:
                    db.execute(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
                    self._flushing = flush
                db.execute("BEGIN IMMEDIATE")
                began = True
                for job in jobs:
                    job.result = job.operation(db)
        except Exception as error:
            # Failures are rare, so finding the culprit afterwards is cheaper than a savepoint for each job.
            for job in jobs:
                if began and len(jobs) > 1:
                    self._commit([job])
                else:
                    job.error = error


def _deliver(jobs: Sequence[_Job]) -> None:
    for loop in {job.future.get_loop() for job in jobs}:
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            loop.call_soon_threadsafe(_settle, [job for job in jobs if job.future.get_loop() is loop])


def _settle(jobs: Sequence[_Job]) -> None:
    for job in jobs:
        if job.future.cancelled():
            continue
        if job.error:
            job.future.set_exception(job.error)
        else:
            job.future.set_result(job.result)

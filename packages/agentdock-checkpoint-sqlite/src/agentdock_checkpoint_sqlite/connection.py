"""A connection that runs whole operations on its thread, and commits concurrent writes together."""

import asyncio
import os
import sqlite3
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar
from weakref import WeakSet

import aiosqlite

_T = TypeVar("_T")

_connections: WeakSet["Connection"] = WeakSet()
_forking = threading.Lock()
_paused = ExitStack()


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
        self._busy = threading.Lock()
        self._closed_for_fork = False
        with _forking:
            _connections.add(self)

    def run(self, mode: Mode, operation: Callable[[sqlite3.Connection], _T]) -> asyncio.Future[_T]:
        """Run `operation` wholly or, if the caller is cancelled in time, not at all."""
        if not self._running:
            raise sqlite3.ProgrammingError("The connection has been closed.")
        future: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._jobs.append(_Job(operation, mode, future))
        self._tx.put_nowait((None, self._drain))
        return future

    @property
    def _db(self) -> sqlite3.Connection:
        if self._closed_for_fork and self._connection:
            self._connection, self._flushing, self._closed_for_fork = self._connector(), None, False
        return self._conn

    def _drain(self) -> None:
        with self._busy:
            self._run_jobs()

    def _run_jobs(self) -> None:
        reads: list[_Job] = []
        writes: list[_Job] = []
        for _ in range(len(self._jobs)):
            job = self._jobs.popleft()
            if not job.future.cancelled():
                (reads if job.mode is Mode.BARE else writes).append(job)
        for job in reads:
            try:
                job.result = job.operation(self._db)
            except Exception as error:
                job.error = error
        _deliver(reads)
        if writes:
            self._commit(writes)
            _deliver(writes)

    def _commit(self, jobs: Sequence[_Job]) -> None:
        began = False
        try:
            with self._db as db:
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


def _close_for_fork() -> None:
    """No connection may be open during a fork. Each opens again for its next operation.

    The child would inherit SQLite's record of the file's locks, but not the locks. Its parent could then
    delete the write-ahead log while the child is writing to it.
    """
    _forking.acquire()
    for connection in _connections:
        _paused.enter_context(connection._busy)
        if db := connection._connection:
            db.close()
            connection._closed_for_fork = True


def _resume() -> None:
    _paused.close()
    _forking.release()


def _resume_in_child() -> None:
    for connection in _connections:
        connection._connection, connection._running = None, False
    _resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_for_fork, after_in_parent=_resume, after_in_child=_resume_in_child)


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

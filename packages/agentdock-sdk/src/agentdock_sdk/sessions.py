"""Sessions, and the connection that carries one process's sessions to the hub."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import contextmanager
from itertools import count
from multiprocessing.util import Finalize
from typing import Literal
from uuid import uuid4

from .api import Api, Json
from .errors import SessionStoppedError
from .outbox import FLUSH, Draft, Outbox
from .stops import Stops

SessionStatus = Literal["done", "failed", "terminated"]
"""How a session ended."""


class Connection:
    """The connections and threads of one process."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self.outbox = Outbox(api, self._stop)
        self.pid = os.getpid()
        self.lock = threading.RLock()
        self.closed = False
        self._open: dict[str, weakref.ref[Record]] = {}
        self._stops = Stops(api, self._running, self._stop)
        self._reviews: set[futures.Future[None]] = set()

    def start(self) -> None:
        self.outbox.start()
        self._stops.start()
        # Unlike `atexit`, this also runs in multiprocessing's children, and never in a fork of this process.
        self._at_exit = Finalize(None, self.close, exitpriority=0)

    def open(self, record: "Record") -> None:
        self._open[record.id] = weakref.ref(record)
        self._stops.wake()

    @contextmanager
    def reviewing(self) -> Iterator[None]:
        """Makes `close` wait for the block, so that it can withdraw its changes."""
        self._reviews.add(review := futures.Future[None]())
        try:
            yield
        finally:
            self._reviews.remove(review)
            review.set_result(None)

    def put(self, draft: Draft) -> None:
        # A fork inherits its parent's sessions and streams, which aren't its to report.
        if self.pid == os.getpid():
            self.outbox.put(draft)

    def end(
        self, session_id: str, sequence: Iterator[int], ending: Json, secrets: Sequence[str] = ()
    ) -> None:
        self._open.pop(session_id, None)
        self.put(Draft(session_id, sequence, lambda: [{"type": "session_ended", **ending}], secrets, True))

    def close(self) -> None:
        """Withdraw the waiting changes, end the open sessions, flush, and let the threads go."""
        self.closed = True
        futures.wait(self._reviews.copy(), FLUSH)
        for record in self._sessions():
            record.end("terminated")
        self.outbox.close()
        self._stops.close()
        self._at_exit.cancel()

    def release(self) -> None:
        """Close without waiting, for the garbage collector."""
        if self.pid == os.getpid() and not self.closed:
            threading.Thread(target=self.close, name="agentdock-close", daemon=True).start()

    def _sessions(self) -> list["Record"]:
        return [record for reference in self._open.copy().values() if (record := reference())]

    def _running(self) -> list[str]:
        return [record.id for record in self._sessions() if not record.stopped]

    def _stop(self, session_id: str) -> None:
        if (reference := self._open.get(session_id)) and (record := reference()):
            record.stopped = True


class Record:
    """One session as the hub knows it. If it is dropped without an end, it ends as terminated."""

    def __init__(self, connection: Connection, details: Mapping[str, str]) -> None:
        self.connection = connection
        self.id = uuid4().hex
        self.stopped = False
        self.secrets: Sequence[str] = ()
        self.before_end: set[Callable[[], None]] = set()
        self._details = details
        self._sequence = count(1)
        self._forks: dict[int, Record] = {}
        self._ending = weakref.finalize(
            self, connection.end, self.id, self._sequence, {"status": "terminated"}
        )
        self._ending.atexit = False
        connection.open(self)
        self.report(lambda: [{"type": "session_started", **details}], essential=True)

    @property
    def ended(self) -> bool:
        return not self._ending.alive

    def here(self, connection: Callable[[], Connection]) -> "Record":
        """In a fork, a session of the same name: two processes can't number the events of one."""
        pid = os.getpid()
        if pid == self.connection.pid or self.ended:
            return self
        with connection().lock:
            if pid not in self._forks:
                self._forks[pid] = Record(connection(), self._details)
                self._forks[pid].stopped = self.stopped
            return self._forks[pid]

    def check(self) -> None:
        if self.stopped:
            raise SessionStoppedError("The session was stopped in the hub.")

    def report(
        self, make: Callable[[], Iterable[Json]], secrets: Sequence[str] = (), *, essential: bool = False
    ) -> None:
        """`make` runs later, in another thread."""
        self.connection.put(Draft(self.id, self._sequence, make, secrets, essential))

    def end(self, status: SessionStatus, error: str | None = None) -> None:
        if self._ending.detach():
            for report in self.before_end.copy():
                report()
            detail = {} if error is None else {"error": error}
            self.connection.end(self.id, self._sequence, {"status": status, **detail}, self.secrets)

    def flush(self) -> None:
        if self.connection.pid == os.getpid():
            self.connection.outbox.flush(self.id)

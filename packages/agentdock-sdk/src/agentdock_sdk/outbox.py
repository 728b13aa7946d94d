"""The bounded queue of events, and the threads that send it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from queue import SimpleQueue
from typing import NamedTuple

from .api import Api, Json, RequestFailedError
from .events import packed

logger = logging.getLogger("agentdock_sdk")

MAX_EVENTS = 40_000
MAX_BYTES = 64_000_000
BATCH_EVENTS = 500
BATCH_BYTES = 4_000_000
SENDERS = 4
LINGER = 0.1
RETRY = 1.0
FLUSH = 3.0
_REFUSALS = (400, 401, 413, 422)
"""How the hub refuses a batch for good. Any other answer may be a proxy's, as during a deploy."""


def cannot_report(error: Exception) -> None:
    logger.warning("[AgentDock] Part of a call couldn't be reported (%s).", type(error).__name__)


class Draft(NamedTuple):
    """Events that are made and encoded later, so that a call doesn't wait for that."""

    session_id: str
    sequence: Iterator[int]
    make: Callable[[], Iterable[Json]]
    secrets: Sequence[str]
    essential: bool


class Outbox:
    """Sends each session's events in order. A batch stays queued until the hub has answered it."""

    def __init__(self, api: Api, on_stop: Callable[[str], None]) -> None:
        self._api = api
        self._on_stop = on_stop
        # Adding to these takes no lock: the garbage collector reports dropped streams and sessions.
        self._drafts: deque[tuple[Draft, float]] = deque()
        self._wakeups: SimpleQueue[bool] = SimpleQueue()
        self._packing = threading.RLock()
        self._changed = threading.Condition()
        self._due: SimpleQueue[tuple[float, str] | None] = SimpleQueue()
        self._queues: dict[str, deque[bytes]] = {}
        self._events = self._bytes = self._failures = self._flushes = 0
        self._woken = self._down = self._full = self._closed = False

    def start(self) -> None:
        for work in (self._keep_packing, *[self._keep_sending] * SENDERS):
            threading.Thread(target=work, name="agentdock-events", daemon=True).start()

    def put(self, draft: Draft) -> None:
        if not self._closed and self._has_room(draft, len(self._drafts), 0):
            self._drafts.append((draft, time.time()))
            if not self._woken:
                self._woken = True
                self._wakeups.put(True)

    def _has_room(self, draft: Draft, events: int, size: int) -> bool:
        """Half of the room is kept for essential events."""
        share = 1 if draft.essential else 0.5
        if events < MAX_EVENTS * share and size <= MAX_BYTES * share:
            return True
        if not self._full:
            self._full = True
            logger.warning("[AgentDock] The queue for the hub is full, so events are being dropped.")
        return False

    def _keep_packing(self) -> None:
        while self._wakeups.get():
            time.sleep(LINGER)
            self._woken = False
            self._pack()

    def _pack(self) -> None:
        with self._packing:
            while self._drafts:
                draft, at = self._drafts.popleft()
                try:
                    for event in draft.make():
                        self._queue(draft, packed(event, at, draft.secrets))
                except Exception as error:
                    cannot_report(error)

    def _queue(self, draft: Draft, event: bytes) -> None:
        session_id = draft.session_id
        with self._changed:
            if not self._has_room(draft, self._events, self._bytes + len(event)):
                return
            if session_id not in self._queues:
                self._queues[session_id] = deque()
                self._due.put((time.monotonic() + LINGER, session_id))
            event = b'{"sequence":%d,%b' % (next(draft.sequence), event[1:])
            self._queues[session_id].append(event)
            self._events += 1
            self._bytes += len(event)

    def flush(self, session_id: str | None = None) -> None:
        """Wait briefly until one session's events, or all, are sent, or an attempt fails."""
        self._pack()
        with self._changed:
            if session_id and self._down:
                return
            failures = self._failures

            def settled() -> bool:
                queued = session_id in self._queues if session_id else self._queues
                return not queued or self._closed or self._failures > failures

            self._flushes += 1
            self._changed.notify_all()
            try:
                self._changed.wait_for(settled, FLUSH)
            finally:
                self._flushes -= 1

    def close(self) -> None:
        """Flush, and give up on what is left."""
        self.flush()
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            if self._events:
                logger.warning("[AgentDock] %d events never reached the hub.", self._events)
        self._wakeups.put(False)
        for _ in range(SENDERS):
            self._due.put(None)

    def _keep_sending(self) -> None:
        while due := self._due.get():
            when, session_id = due
            self._wait(when - time.monotonic())
            if self._closed:
                return
            if not self._send(session_id):
                # The first part can't be cut short, or a flush would make the senders spin.
                time.sleep(0.05)
                self._wait(RETRY)

    def _wait(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._flushes or self._closed, seconds)

    def _send(self, session_id: str) -> bool:
        """Send one batch, and say whether the queue is rid of it."""
        queue, batch, size = self._queues[session_id], [], 0
        with self._changed:
            waiting = list(islice(queue, BATCH_EVENTS))
        for event in waiting:
            if (size := size + len(event)) > BATCH_BYTES:
                break
            batch.append(event)
        failure = None
        try:
            if self._api.report(session_id, batch):
                self._on_stop(session_id)
        except RequestFailedError as error:
            failure = error
        done = failure is None or failure.status in _REFUSALS
        with self._changed:
            if failure and not self._down:
                fate = "were dropped" if done else "are kept for later"
                logger.warning("[AgentDock] Calls go on, but their events %s: %s.", fate, failure)
            self._down = failure is not None
            self._failures += not done
            if done:
                self._events -= len(batch)
                self._bytes -= sum(len(queue.popleft()) for _ in batch)
                self._full = self._full and self._events > 0
            if queue:
                self._due.put((time.monotonic() + (LINGER if len(queue) < BATCH_EVENTS else 0), session_id))
            else:
                del self._queues[session_id]
            self._changed.notify_all()
        return done

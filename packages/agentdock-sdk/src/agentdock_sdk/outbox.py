"""The bounded queue of events, and the threads that send it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from queue import SimpleQueue

from .api import Api, RequestFailedError

logger = logging.getLogger("agentdock_sdk")

MAX_EVENTS = 40_000
MAX_BYTES = 64_000_000
BATCH_EVENTS = 500
BATCH_BYTES = 4_000_000
SENDERS = 4
LINGER = 0.25
RETRY = 1.0
FLUSH = 3.0


class Outbox:
    """Sends each session's events in order. A batch stays queued until the hub has answered it."""

    def __init__(self, api: Api, on_stop: Callable[[str], None]) -> None:
        self._api = api
        self._on_stop = on_stop
        # Both are reentrant, as they must be: the garbage collector reports dropped streams and sessions.
        self._changed = threading.Condition()
        self._due: SimpleQueue[tuple[float, str] | None] = SimpleQueue()
        self._queues: dict[str, deque[bytes]] = {}
        self._events = self._bytes = self._failures = self._flushes = 0
        self._down = self._full = self._closed = False
        self._senders = [
            threading.Thread(target=self._run, name="agentdock-events", daemon=True) for _ in range(SENDERS)
        ]

    def start(self) -> None:
        for sender in self._senders:
            sender.start()

    def put(self, session_id: str, sequence: Iterator[int], event: bytes, *, essential: bool) -> None:
        """Queue an event, or drop it. Half of the room is kept for essential ones."""
        share = 1 if essential else 0.5
        with self._changed:
            if self._events >= MAX_EVENTS * share or self._bytes + len(event) > MAX_BYTES * share:
                if not self._full:
                    self._full = True
                    logger.warning("[AgentDock] The queue for the hub is full, so events are being dropped.")
                return
            empty: deque[bytes] = deque()
            queue = self._queues.setdefault(session_id, empty)
            queue.append(event := b'{"sequence":%d,%b' % (next(sequence), event[1:]))
            self._events += 1
            self._bytes += len(event)
            if queue is empty:
                self._due.put((time.monotonic() + LINGER, session_id))

    def flush(self, session_id: str | None = None) -> None:
        """Wait briefly until one session's events, or all, are sent, or an attempt fails."""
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
        for _ in self._senders:
            self._due.put(None)

    def _run(self) -> None:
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
        done = failure is None or not failure.may_pass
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

"""Learning of stops ahead of the next call, so that no call has to ask."""

import threading
import time
from collections.abc import Callable, Sequence

from .api import Api, RequestFailedError

POLL = 1
"""Seconds that the hub holds a poll. It answers at once when there is news."""
SHORT_POLL = 0.2
AT_ONCE = 1000


class Stops:
    """One thread polls for all running sessions. Another covers those that began during its poll."""

    def __init__(self, api: Api, running: Callable[[], list[str]], on_stop: Callable[[str], None]) -> None:
        self._api = api
        self._running = running
        self._on_stop = on_stop
        self._covered: set[str] = set()
        self._changed = threading.Condition()
        self._closed = False
        self._uncovered_thread = _thread(self._watch, self._uncovered, SHORT_POLL)

    def start(self) -> None:
        self._uncovered_thread.start()
        _thread(self._run).start()

    def wake(self) -> None:
        """A session has begun."""
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        self._closed = True
        self.wake()

    def _run(self) -> None:
        self._watch(self._all, POLL)
        self._uncovered_thread.join()
        self._api.close()

    def _all(self) -> list[str]:
        self._covered = set(ids := self._running())
        return ids

    def _uncovered(self) -> list[str]:
        return [each for each in self._running() if each not in self._covered]

    def _watch(self, sessions: Callable[[], list[str]], wait: float) -> None:
        while True:
            with self._changed:
                while not (ids := sessions()) and not self._closed:
                    self._changed.wait()
            if self._closed:
                return
            due = time.monotonic() + wait
            try:
                if not self._poll(ids, wait):  # A hub that doesn't hold polls must not be flooded.
                    time.sleep(max(due - time.monotonic(), 0))
            except RequestFailedError:
                time.sleep(POLL)

    def _poll(self, ids: Sequence[str], wait: float) -> bool:
        """Says whether the poll that waited was cut short by a stop."""
        for start in reversed(range(0, len(ids), AT_ONCE)):
            stopped = self._api.stopped(ids[start : start + AT_ONCE], wait=0 if start else wait)
            for session_id in stopped:
                self._on_stop(session_id)
        return bool(stopped)


def _thread(target: Callable[..., None], *arguments: object) -> threading.Thread:
    return threading.Thread(target=target, args=arguments, name="agentdock-stops", daemon=True)

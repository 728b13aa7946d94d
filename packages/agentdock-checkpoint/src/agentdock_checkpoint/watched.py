"""Who in this process waits for which documents to change."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress

Name = tuple[str, str | None]
"""A collection and a key. A key of `None` stands for every document of the collection."""

_Watcher = tuple[asyncio.AbstractEventLoop, Callable[[], object]]

_SETTLE = 0.05
"""Seconds between two updates of an adapter's subscriptions, so that brief watches cost it nothing."""
_REPEAT = 5


class Watched:
    """The documents that are being watched. An adapter's `listen_for_changes` reports to it."""

    def __init__(self) -> None:
        # The tuples are replaced and never changed, so a writer in any thread reads them with no lock.
        self._watchers: dict[Name, tuple[_Watcher, ...]] = {}
        self._lock = threading.Lock()
        self._on_update: _Watcher | None = None

    @property
    def names(self) -> set[Name]:
        """Each watched collection and key. A key of `None` stands for the whole collection."""
        with self._lock:
            return set(self._watchers)

    async def updates(self) -> AsyncIterator[set[Name]]:
        """`names` now, whenever they have changed, and every few seconds, so a lost connection is noticed.

        Subscribe to them before asking for the next. New names are then woken, for what was missed meanwhile.
        """
        updated, known = asyncio.Event(), set[Name]()
        self._on_update = asyncio.get_running_loop(), updated.set
        while True:
            updated.clear()
            names = self.names
            yield names
            for name in names - known:
                self.wake(*name)
            known = names
            with suppress(TimeoutError):
                async with asyncio.timeout(_REPEAT):
                    await updated.wait()
            await asyncio.sleep(_SETTLE)

    def wake(self, collection: str, key: str | None) -> None:
        """Tell those who watch this document, or its collection, that it may have changed."""
        if self._watchers:
            for name in {(collection, key), (collection, None)}:
                for watcher in self._watchers.get(name, ()):
                    _call(watcher)

    @contextmanager
    def adding(self, name: Name, wake: Callable[[], object]) -> Iterator[None]:
        """Add a watcher on the running loop, for the length of the block."""
        watcher = asyncio.get_running_loop(), wake
        with self._lock:
            self._watchers[name] = (*self._watchers.get(name, ()), watcher)
        _call(self._on_update)
        try:
            yield
        finally:
            with self._lock:
                self._watchers[name] = tuple(each for each in self._watchers[name] if each is not watcher)
                if not self._watchers[name]:
                    del self._watchers[name]
            _call(self._on_update)


def _call(watcher: _Watcher | None) -> None:
    if watcher:
        loop, function = watcher
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            # Waking another thread's loop costs a system call.
            (loop.call_soon if loop is asyncio.get_running_loop() else loop.call_soon_threadsafe)(function)

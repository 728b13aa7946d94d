"""A time limit that doesn't run while the event loop is blocked."""

import asyncio
from typing import Self, cast

_STEPS = 10
_LONGEST_STEP = 1.0


class Timeout:
    """Like `asyncio.timeout`, in a plain `with`. It counts only the time in which the work could go on.

    The time is counted in steps, and a step that ends late counts no more than one that ends on time. So a
    blocked loop uses up at most a tenth of the limit, and at most a second.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._step = self._whole_step = min(seconds / _STEPS, _LONGEST_STEP) if seconds > 0 else 0
        self.paused = False
        """While it is set, the time doesn't run out. Call `restart` when it is cleared."""
        self._used = 0.0

    def __enter__(self) -> Self:
        self._task = task = cast("asyncio.Task[object]", asyncio.current_task())
        self._loop = loop = task.get_loop()
        self._cancelling, self._began = task.cancelling(), loop.time()
        self._timer: asyncio.TimerHandle | None = loop.call_at(self._began + self._step, self._count)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if self._timer:
            self._timer.cancel()
        elif self._task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
            raise TimeoutError from error

    def expired(self) -> bool:
        """Whether the time ran out."""
        return self._timer is None

    def used(self) -> float:
        """The seconds that have been counted."""
        return self._used + (min(self._loop.time() - self._began, self._step) if self._timer else 0)

    def restart(self) -> None:
        """Allow the whole time again, from now."""
        self._used -= self.used()

    def _count(self) -> None:
        self._used = 0 if self.paused else self._used + self._step
        if (left := self._seconds - self._used) < 1e-6 and not self.paused:
            self._timer = None
            self._task.cancel()
        else:
            self._began, self._step = self._loop.time(), min(self._whole_step, left)
            self._timer = self._loop.call_later(self._step, self._count)

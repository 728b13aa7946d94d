"""The threads in which a graph's sync nodes run."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")


class NodeExecutor(ThreadPoolExecutor):
    """Starts threads as they are needed, and turns what asyncio can't pass on into an ordinary error."""

    def submit(self, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        def run() -> _T:
            try:
                return function(*args, **kwargs)
            except (StopIteration, SystemExit) as error:
                # The first would leave its caller waiting for ever, and the second would end the event loop.
                raise RuntimeError(f"The function raised {type(error).__name__}.") from error

        return super().submit(run)

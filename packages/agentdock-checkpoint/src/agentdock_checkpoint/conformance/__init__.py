"""Checks that an adapter keeps the storage contract. They need no test framework.

    await run_conformance(MyCheckpoint(url), peer=MyCheckpoint(url))

Each check writes in a collection of its own and leaves data behind, so use a scratch database.
"""

from collections.abc import Awaitable, Callable, Mapping
from inspect import iscoroutinefunction
from types import MappingProxyType

from ..adapter import CheckpointAdapter
from . import documents, expiry, leases, logs, model, queries
from .trial import Trial

__all__ = ["CHECKS", "ConformanceError", "run_conformance"]

_CHECKS: Mapping[str, Callable[[Trial], Awaitable[None]]] = MappingProxyType(
    {
        name: check
        for module in (documents, queries, leases, logs, expiry, model)
        for name, check in vars(module).items()
        if iscoroutinefunction(check) and not name.startswith("_")
    }
)
CHECKS = tuple(_CHECKS)
"""The name of each check."""


class ConformanceError(AssertionError):
    """The adapter broke the contract. `failures` has the exception of each failed check, by its name."""

    def __init__(self, failures: Mapping[str, Exception]) -> None:
        super().__init__("\n".join(f"{name}: {error!r}" for name, error in failures.items()))
        self.failures = failures


async def run_conformance(
    adapter: CheckpointAdapter, *names: str, peer: CheckpointAdapter | None = None
) -> None:
    """Run the named checks, or all of them, and raise `ConformanceError` if any fails.

    `peer` is a second adapter on the same database, which stands for another process. Neither is closed.
    """
    failures: dict[str, Exception] = {}
    for name, check in [(name, _CHECKS[name]) for name in names or CHECKS]:
        try:
            await check(Trial(adapter, peer or adapter))
        except Exception as error:
            failures[name] = error
    if failures:
        raise ConformanceError(failures) from next(iter(failures.values()))

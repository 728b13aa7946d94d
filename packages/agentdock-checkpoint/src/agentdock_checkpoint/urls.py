"""Choosing an adapter by URL."""

from typing import Any

from .adapter import CheckpointAdapter
from .memory import MemoryCheckpoint

_PACKAGES = {
    "mongodb": "agentdock-checkpoint-mongodb",
    "mongodb+srv": "agentdock-checkpoint-mongodb",
    "postgres": "agentdock-checkpoint-postgres",
    "postgresql": "agentdock-checkpoint-postgres",
    "redis": "agentdock-checkpoint-redis",
    "redis+cluster": "agentdock-checkpoint-redis",
    "rediss": "agentdock-checkpoint-redis",
    "rediss+cluster": "agentdock-checkpoint-redis",
    "sqlite": "agentdock-checkpoint-sqlite",
}


def open_checkpoint(url: str, **options: Any) -> CheckpointAdapter:
    """The adapter for the URL's scheme, made with `options`. It connects at first use.

    A package adds a scheme through the entry point group `agentdock.checkpoints`.
    """
    # Imported here because it is slow to load, and most programs name their adapter's class.
    from importlib.metadata import entry_points

    scheme, separator, _ = url.lower().partition(":")
    if separator and scheme == "memory":
        return MemoryCheckpoint(**options)
    installed = entry_points(group="agentdock.checkpoints")
    if separator and scheme in installed.names:
        adapter: CheckpointAdapter = installed[scheme].load()(url, **options)
        return adapter
    if separator and scheme in _PACKAGES:
        raise ImportError(f"A {scheme}: URL needs the package {_PACKAGES[scheme]}, which isn't installed.")
    # The URL isn't quoted, as a malformed one may have its password anywhere.
    schemes = ", ".join(f"{name}:" for name in sorted({"memory", *installed.names, *_PACKAGES}))
    raise ValueError(f"A checkpoint URL must start with one of {schemes}")

"""Keeps a graph's config from the work that one of its nodes starts."""

from collections.abc import Iterator
from contextlib import contextmanager

from langchain_core.runnables.config import var_child_runnable_config


@contextmanager
def outside_any_graph() -> Iterator[None]:
    """A graph or a model that inherited it would use that graph's checkpoints, answers and stream."""
    token = var_child_runnable_config.set(None)
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)

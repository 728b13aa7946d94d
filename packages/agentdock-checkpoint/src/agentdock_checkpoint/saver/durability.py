"""Lets a graph with `durability="sync"` have a subgraph that was compiled with `checkpointer=False`.

The subgraph inherits the durability, and LangGraph then waits for a write that it never began, which raises
`AttributeError`. A node can call any graph, so this can't be put right on the graphs that are run.
"""

from collections.abc import Iterator


class _NoWrite:
    """A future that is done, for both the sync and the async loop."""

    def result(self) -> None:
        return None

    def __await__(self) -> Iterator[None]:
        return iter(())


def allow_unsaved_subgraphs(loop: type) -> None:
    """`loop` is LangGraph's `PregelLoop`, from a package on which this one doesn't depend."""
    if not hasattr(loop, "_put_checkpoint_fut"):
        loop._put_checkpoint_fut = _NoWrite()  # type: ignore[attr-defined]

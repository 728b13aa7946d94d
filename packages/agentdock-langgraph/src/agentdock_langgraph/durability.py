"""Lets a graph with `durability="sync"` have a subgraph that was compiled with `checkpointer=False`.

The subgraph inherits the durability, and LangGraph then waits for a write that it never began, which raises
`AttributeError`. A node can call any graph, so this can't be put right on the graphs that are served.
"""

from collections.abc import Iterator

from langgraph.pregel._loop import PregelLoop


class _NoWrite:
    """A future that is done, for both the sync and the async loop."""

    def result(self) -> None:
        return None

    def __await__(self) -> Iterator[None]:
        return iter(())


def allow_unsaved_subgraphs() -> None:
    if not hasattr(PregelLoop, "_put_checkpoint_fut"):
        PregelLoop._put_checkpoint_fut = _NoWrite()  # type: ignore[assignment]

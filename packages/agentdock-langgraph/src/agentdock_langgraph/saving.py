"""The saver that graphs get by default."""

from typing import Any

from agentdock_checkpoint import CheckpointAdapter
from agentdock_checkpoint.saver import CheckpointSaver, langgraph_serializer


def langgraph_saver(checkpoint: CheckpointAdapter, **serde: Any) -> CheckpointSaver:
    """The saver that graphs get by default. `serde` is passed to LangGraph's `JsonPlusSerializer`.

    Unless it is given a list of classes, it revives only data classes that the process has already imported.
    It shares its threads with `checkpoint.saver`.
    """
    return CheckpointSaver(checkpoint.store, serde=langgraph_serializer(**serde))

"""Copying a thread on any saver."""

from itertools import groupby
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, copy_checkpoint

Saver = BaseCheckpointSaver[Any]


def implements(saver: Saver, method: str) -> bool:
    """Whether the saver has one of the interface's optional methods."""
    return getattr(type(saver), method) is not getattr(BaseCheckpointSaver, method)


async def copy_thread(saver: Saver, source: str, target: str) -> None:
    """With the saver's own method, or else by storing a clone of each checkpoint and its writes."""
    if implements(saver, "acopy_thread"):
        await saver.acopy_thread(source, target)
        return
    history = [saved async for saved in saver.alist({"configurable": {"thread_id": source}})]
    for saved in sorted(history, key=lambda saved: saved.checkpoint["id"]):
        parent = saved.parent_config["configurable"]["checkpoint_id"] if saved.parent_config else None
        namespace = saved.config["configurable"].get("checkpoint_ns", "")
        place: RunnableConfig = {
            "configurable": {"thread_id": target, "checkpoint_ns": namespace, "checkpoint_id": parent}
        }
        clone = copy_checkpoint(saved.checkpoint)
        stored = await saver.aput(place, clone, saved.metadata, clone["channel_versions"])
        for task_id, writes in groupby(saved.pending_writes or (), key=lambda write: write[0]):
            await saver.aput_writes(stored, [(channel, value) for _, channel, value in writes], task_id)

"""LangGraph's task, as a node sees it. Every private name of LangGraph that the runtime uses is here.

`interrupt()` matches answers to questions by their order, and an old answer can reach a later question: after
a repeated resume, or after `invoke(None)`. An approval must reach only the request that was shown, so this
module raises the interrupt and finds its answer itself.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import (
    CONFIG_KEY_CHECKPOINT_MAP,
    CONFIG_KEY_CHECKPOINTER,
    CONFIG_KEY_RESUME_MAP,
    CONFIG_KEY_SCRATCHPAD,
    CONFIG_KEY_TASK_ID,
    INTERRUPT,
    NULL_TASK_ID,
    PUSH,
    RESUME,
)
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.errors import GraphInterrupt
from langgraph.pregel._loop import PregelLoop
from langgraph.types import Interrupt

from agentdock_checkpoint.coordination import call
from agentdock_checkpoint.saver.durability import allow_unsaved_subgraphs
from agentdock_contracts import InvalidArgumentError, Json


def prepare_sync_durability() -> None:
    allow_unsaved_subgraphs(PregelLoop)


class NodeTask:
    """One execution of a node."""

    def __init__(self, config: RunnableConfig, *, blocking: bool) -> None:
        self._values: Mapping[str, Any] = config.get("configurable", {})
        if CONFIG_KEY_TASK_ID not in self._values:
            raise InvalidArgumentError("as_node makes a node. Add it to a graph, and invoke the graph.")
        self._blocking = blocking
        self.config = config
        self.id: str = self._values[CONFIG_KEY_TASK_ID]
        self.saver: BaseCheckpointSaver[Any] | None = self._values.get(CONFIG_KEY_CHECKPOINTER) or None
        thread = self._values.get("thread_id")
        self.thread = None if thread is None else str(thread)
        levels = self._values["checkpoint_ns"].split("|")
        self.path = "/".join(level.partition(":")[0] for level in levels)
        """The node's name, after the names of the subgraphs that it is in."""
        self.nested = len(levels) > 1
        self._namespace = "|".join(levels[:-1])
        kind, *place = config["metadata"]["langgraph_path"]
        self.send = place if kind == PUSH else None
        """Which `Send` of its step it works for."""

    async def asked(self) -> str | None:
        """The id of the interrupt that this task raised last."""
        saved = await self._read(self._checkpoint(self._namespace))
        for task, channel, value in (saved and saved.pending_writes) or ():
            if (task, channel) == (self.id, INTERRUPT):
                return str(value[0].id)
        return None

    def take_answer(self, interrupt_id: str) -> object:
        """What `Command(resume=...)` says to the interrupt that was `asked`, or `None`."""
        bare = self._values[CONFIG_KEY_SCRATCHPAD].get_null_resume(True)
        by_id = self._values.get(CONFIG_KEY_RESUME_MAP)
        return bare if by_id is None else by_id.get(interrupt_id)

    async def interrupt(self, interrupt_id: str, value: Json) -> NoReturn:
        assert self.saver is not None
        # An answer without an id stays in the checkpoint after its use, where it would answer this too.
        write = self.saver.put_writes if self._blocking else self.saver.aput_writes
        await call(write, self._checkpoint(""), [(RESUME, None)], NULL_TASK_ID)
        raise GraphInterrupt((Interrupt(value=value, id=interrupt_id),))

    async def position(self) -> list[Json]:
        """Where in its thread the task is. Unlike its id, this stays the same in a replay."""
        config = self._checkpoint("")
        while (saved := await self._read(config)) and saved.metadata.get("source") == "fork":
            if saved.parent_config is None:
                break
            config = saved.parent_config
        step = self.config["metadata"]["langgraph_step"] if self.nested else None
        return [config["configurable"]["checkpoint_id"], step, self.send]

    def _checkpoint(self, namespace: str) -> RunnableConfig:
        checkpoints = self._values[CONFIG_KEY_CHECKPOINT_MAP]
        # A subgraph that keeps its own state is stored under names alone.
        if namespace not in checkpoints:
            namespace = next(reversed(checkpoints))
        address = {"checkpoint_ns": namespace, "checkpoint_id": checkpoints[namespace]}
        return {"configurable": {"thread_id": self.thread, **address}}

    async def _read(self, config: RunnableConfig) -> CheckpointTuple | None:
        if self.saver is None:
            return None
        # A saver may have only the methods for the way in which its graph is called.
        return await call(self.saver.get_tuple if self._blocking else self.saver.aget_tuple, config)

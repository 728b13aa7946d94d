"""The loop, as a LangGraph graph.

The journal decides what each step does, so the graph's state is only a position in it, and a step that runs
again does nothing twice. The graph is checkpointed only at a pause, and works as well if that is lost.
"""

import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Literal, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from langsmith import tracing_context

from ..errors import as_public
from .model_step import call_model, conclude
from .phase import Phase
from .ticket import HaltedError
from .tool_step import settle_calls

logger = logging.getLogger("agentdock")

_TURNS_PER_STEP = 4
"""A graph step adds a quarter to the CPU of a turn and stores nothing, so each takes several turns."""

_phase: ContextVar[Phase] = ContextVar("phase")


class _State(TypedDict):
    position: int


async def _advance(phase: Phase) -> None:
    run = phase.writer.run
    for _ in range(_TURNS_PER_STEP):
        if not run.unanswered and not run.answered:
            await call_model(phase)
        if run.unanswered:
            await settle_calls(phase)
        elif run.answered:
            conclude(phase)
        if phase.outcome or phase.ticket.halted is not None:
            return


async def _step(state: _State) -> Command[Literal["step", "pause"]] | None:
    phase = _phase.get()
    try:
        await phase.ticket.attempt(_advance(phase))
    except HaltedError as error:
        phase.ticket.halt(str(error))
        return None
    except Exception as error:
        # Past the node, LangGraph would store the exception's text.
        phase.fail(as_public(error))
    if phase.outcome is None:
        return Command(goto="step")
    if phase.outcome.kind == "paused":
        return Command(update=_State(position=phase.writer.state.position), goto="pause")
    return None


async def _pause(state: _State) -> Command[Literal["step"]] | None:
    interrupt(state["position"])
    return Command(goto="step") if _phase.get().outcome is None else None


class Graph:
    """One compiled graph for all of an agent's runs."""

    def __init__(self, saver: BaseCheckpointSaver[Any]) -> None:
        self._saver = saver
        builder = StateGraph(_State).add_node("step", _step).add_node("pause", _pause).add_edge(START, "step")
        self._graph = builder.compile(checkpointer=_PausesOnly(saver))

    async def drive(self, phase: Phase) -> None:
        """Step until the phase has an outcome or is halted. Run it in an empty context of its own."""
        _phase.set(phase)
        with tracing_context(enabled=False):
            try:
                if phase.resumed:
                    await self._enter(phase, Command(resume=True))
            except Exception as error:
                logger.warning("A graph checkpoint could not be used: %s", type(error).__name__)
            phase.resumed = False
            if phase.outcome is None and phase.ticket.halted is None:
                await self._enter(phase, _State(position=phase.writer.state.position))

    async def _enter(self, phase: Phase, start: _State | Command[Any]) -> None:
        config = RunnableConfig(
            configurable={"thread_id": _thread(phase.writer.state.incarnation)}, recursion_limit=sys.maxsize
        )
        # `ainvoke` would collect each step's updates and values, which nobody reads.
        async for _ in self._graph.astream(start, config, stream_mode=[], durability="exit"):
            pass

    async def forget(self, incarnation: str) -> None:
        """Remove a session's checkpoints."""
        await self._saver.adelete_thread(_thread(incarnation))


def _thread(incarnation: str) -> str:
    return f"agentdock:{incarnation}"


class _PausesOnly(BaseCheckpointSaver[Any]):
    """Reads only for a resume and writes only for a pause, so other runs make no round trip for the graph."""

    def __init__(self, saver: BaseCheckpointSaver[Any]) -> None:
        super().__init__(serde=saver.serde)
        self._saver = saver

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._saver.aget_tuple(config) if _phase.get().resumed else None

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        # If the database or the lease is gone, storing the pause itself will say so.
        with suppress(Exception):
            if await _is_pausing():
                return await self._saver.aput(config, checkpoint, metadata, checkpoint["channel_versions"])
        return config

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        with suppress(Exception):
            if await _is_pausing():
                await self._saver.aput_writes(config, writes, task_id, task_path)

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self._saver.get_next_version(current, channel)


async def _is_pausing() -> bool:
    phase = _phase.get()
    if phase.outcome is None or phase.outcome.kind != "paused":
        return False
    await phase.writer.held.hold.confirm()
    return True

"""The agent's loop, as a LangGraph graph with a `model` node and a `tools` node.

The journal is the graph's durable state, so there is no checkpointer. A pause ends the graph. A resume or a
recovery enters at the start, and is sent to the step that the journal says comes next.
"""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, Literal, TypeAlias, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import Command
from langsmith import tracing_context

from ..errors import as_public
from .model_step import take_model_step
from .run import Run, StoppedError
from .tool_step import take_tool_step

_Next: TypeAlias = Literal["model", "tools", "__end__"]


class _State(TypedDict):
    run: Run


def _next_step(run: Run) -> _Next:
    if (
        run.outcome
        or run.stop_reason is not None
        or (run.is_leaving and (run.state.unheard or not run.state.answered))
    ):
        return "__end__"
    return "tools" if run.state.unanswered else "model"


async def _first(state: _State) -> _Next:
    return _next_step(state["run"])


async def _model(state: _State) -> Command[_Next]:
    return await _take(take_model_step, state["run"])


async def _tools(state: _State) -> Command[_Next]:
    return await _take(take_tool_step, state["run"])


async def _take(step: Callable[[Run], Coroutine[Any, Any, None]], run: Run) -> Command[_Next]:
    try:
        await run.unless_stopped(step(run))
    except StoppedError as error:
        run.stop(str(error))
    except Exception as error:
        run.fail(as_public(error))
    # As an edge, a `Command` costs two thirds of what a conditional one does.
    return Command(goto=_next_step(run))


GRAPH = (
    StateGraph(_State)
    .add_node("model", _model)
    .add_node("tools", _tools)
    .add_conditional_edges(START, _first)
    .compile(checkpointer=False)
)


async def run_loop(run: Run) -> None:
    """Take steps until the run has an outcome or is stopped."""
    # With the caller's context variables, the graph would join the caller's own graph or trace.
    await asyncio.create_task(_walk(run), context=Context())


async def _walk(run: Run) -> None:
    with tracing_context(enabled=False):
        # `ainvoke` would collect each step's values, which nobody reads. The run has its own `max_steps`.
        async for _ in GRAPH.astream({"run": run}, {"recursion_limit": sys.maxsize}, stream_mode=[]):
            pass

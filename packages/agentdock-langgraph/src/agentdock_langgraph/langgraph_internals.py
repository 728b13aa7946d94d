"""Every private name of LangGraph that the binding uses. pyproject.toml caps its version for their sake."""

from langgraph._internal._constants import CONFIG_KEY_STRICT_RESUME, PULL, RESUME
from langgraph._internal._typing import MISSING
from langgraph.channels.binop import _get_overwrite as get_overwrite
from langgraph.pregel._loop import PregelLoop
from langgraph.types import Command
from langgraph_sdk.runtime import _ExecutionRuntime as ExecutionRuntime
from langgraph_sdk.runtime import _ReadRuntime as ReadRuntime

__all__ = [
    "CONFIG_KEY_STRICT_RESUME",
    "MISSING",
    "PULL",
    "RESUME",
    "ExecutionRuntime",
    "PregelLoop",
    "ReadRuntime",
    "get_overwrite",
    "update_pairs",
]

update_pairs = Command._update_as_tuples

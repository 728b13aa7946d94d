"""The saver that graphs get by default."""

import sys
from collections import deque
from dataclasses import is_dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from langgraph.checkpoint.serde._msgpack import STRICT_MSGPACK_ENABLED
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer, _create_msgpack_ext_hook
from langgraph.store.base import Item
from pydantic import BaseModel, Secret, SecretBytes, SecretStr, v1

from agentdock_checkpoint import CheckpointAdapter
from agentdock_checkpoint.saver import CheckpointSaver

_MODELS = (BaseModel, v1.BaseModel, Item, Secret, SecretBytes, SecretStr, v1.SecretStr)
_VALUES = (Enum, tuple, set, frozenset, deque, date, Decimal, UUID)


def langgraph_saver(checkpoint: CheckpointAdapter, **serde: Any) -> CheckpointSaver:
    """The saver that graphs get by default. `serde` is passed to LangGraph's `JsonPlusSerializer`.

    Left to itself, that imports and calls whatever stored data names. Unless it is given a list of its own,
    this one revives only data classes that the process has already imported.
    """
    if "allowed_msgpack_modules" not in serde and not STRICT_MSGPACK_ENABLED:
        allowed: Any = _LoadedDataClasses()
        serde["__unpack_ext_hook__"] = _create_msgpack_ext_hook(allowed)
    return CheckpointSaver(checkpoint.store, serde=JsonPlusSerializer(**serde))


class _LoadedDataClasses:
    """A list drawn from a graph's schemas would miss the classes in interrupts, sends and tasks' results."""

    def __contains__(self, key: tuple[str, str]) -> bool:
        module, name = key
        kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        return isinstance(kind, type) and (is_dataclass(kind) or issubclass(kind, _MODELS + _VALUES))

"""Which classes stored data may name, and how their instances are taken apart and put together."""

import dataclasses
import sys
from collections import deque
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from langchain_core import messages
from langgraph.store.base import Item
from pydantic import BaseModel, Secret, SecretBytes, SecretStr, v1

from ..errors import CheckpointError
from .langgraph_internals import DeltaSnapshot

Name = tuple[str, ...]
"""A class's module and name."""

SEND = ("langgraph.types", "Send")
BUILT_IN: list[Name] = [
    SEND,
    *[("langgraph.types", name) for name in ("Command", "Interrupt", "Overwrite", "TimeoutPolicy")],
    (DeltaSnapshot.__module__, DeltaSnapshot.__name__),
    ("langchain_core.documents.base", "Document"),
    *[
        (getattr(messages, name).__module__, name)
        for role in ("AI", "Base", "Chat", "Function", "Human", "System", "Tool")
        for name in (f"{role}Message", f"{role}MessageChunk")
    ],
    (messages.RemoveMessage.__module__, "RemoveMessage"),
]
_MODELS = (BaseModel, v1.BaseModel, Item, Secret, SecretBytes, SecretStr, v1.SecretStr)
_VALUES = (Enum, tuple, set, frozenset, deque, date, Decimal, UUID)


class LoadedDataClasses:
    """The names of the data classes that this process has already imported.

    A list drawn from a graph's schemas would miss the classes in interrupts, sends and tasks' results.
    """

    def __contains__(self, name: Any) -> bool:
        kind = getattr(sys.modules.get(name[0]), "__dict__", {}).get(name[1])
        return isinstance(kind, type) and (
            dataclasses.is_dataclass(kind) or issubclass(kind, _MODELS + _VALUES)
        )


def name_of(kind: type) -> Name:
    return kind.__module__, kind.__name__


def take_apart(value: Any) -> Any:
    if isinstance(value, BaseModel):
        fields = {name: item for name, item in vars(value).items() if name in type(value).model_fields}
        return [fields, value.model_extra, list(value.model_fields_set), value.__pydantic_private__]
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return getattr(value, "__dict__", {}) | fields
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if name_of(type(value)) == SEND:
        return {"node": value.node, "arg": value.arg, "timeout": value.timeout}
    raise CheckpointError(f"{type(value).__name__} isn't a pydantic model, dataclass, enum or named tuple.")


def put_together(kind: Any, state: Any) -> Any:
    """Validators and `__post_init__` don't run again, since they could change the value a second time."""
    if issubclass(kind, BaseModel):
        fields, extra, given, private = state
        for name in kind.model_fields.keys() - fields.keys():
            if kind.model_fields[name].is_required():
                raise _missing_field(kind, name)
            fields[name] = kind.model_fields[name].get_default(
                call_default_factory=True, validated_data=fields
            )
        model = kind.__new__(kind)
        model.__setstate__(
            {
                "__dict__": fields,
                "__pydantic_extra__": extra,
                "__pydantic_fields_set__": set(given),
                "__pydantic_private__": private,
            }
        )
        return model
    if issubclass(kind, Enum):
        return kind(state)
    if not dataclasses.is_dataclass(kind):
        return kind(**state)
    instance: Any = object.__new__(kind)  # type: ignore[arg-type]
    for field in dataclasses.fields(kind):
        if field.name not in state:
            if field.default is field.default_factory:  # Both are MISSING.
                raise _missing_field(kind, field.name)
            state[field.name] = field.default_factory() if callable(field.default_factory) else field.default
    for name, item in state.items():
        object.__setattr__(instance, name, item)
    return instance


def _missing_field(kind: Any, field: str) -> CheckpointError:
    return CheckpointError(f"A stored {kind.__name__} has no {field!r}. Give that field a default.")

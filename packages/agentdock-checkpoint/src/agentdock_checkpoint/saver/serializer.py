"""Turns a graph's values into bytes and back. A value comes back as the type it was, or is refused.

LangGraph's own serializer answers a class that it may not revive with that class's fields, and flattens what
a pydantic model holds, so it is used only for values that hold no others.
"""

import dataclasses
import ipaddress
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import ormsgpack
from langchain_core import messages
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel

from ..errors import CheckpointError

Name = tuple[str, ...]
"""A class's module and name."""

_T = TypeVar("_T")
_FORMAT = "agentdock"
_LEAF, _COLLECTION, _INTEGER, _INSTANCE = range(4)
_OPTIONS = (
    ormsgpack.OPT_REPLACE_SURROGATES
    | ormsgpack.OPT_PASSTHROUGH_BIG_INT
    | ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_LEAVES = {
    *(date, datetime, time, timedelta, timezone, ZoneInfo, Decimal, UUID, re.Pattern, type(Path())),
    *(ipaddress.IPv4Address, ipaddress.IPv4Interface, ipaddress.IPv4Network),
    *(ipaddress.IPv6Address, ipaddress.IPv6Interface, ipaddress.IPv6Network),
}
_COLLECTIONS: dict[str, type] = {
    kind.__name__: kind for kind in (dict, tuple, set, frozenset, deque, OrderedDict, Counter)
}
_SEND = ("langgraph.types", "Send")
_BUILT_IN: list[Name] = [
    _SEND,
    *[("langgraph.types", name) for name in ("Command", "Interrupt", "Overwrite", "TimeoutPolicy")],
    ("langgraph.checkpoint.serde.types", "_DeltaSnapshot"),
    ("langchain_core.documents.base", "Document"),
    *[
        (getattr(messages, name).__module__, name)
        for role in ("AI", "Base", "Chat", "Function", "Human", "System", "Tool")
        for name in (f"{role}Message", f"{role}MessageChunk")
    ],
    (messages.RemoveMessage.__module__, "RemoveMessage"),
]


class Serializer:
    """Stores plain data, and instances of the classes that it was told of. Data never chooses a class."""

    def __init__(self, allowed: Iterable[type | Name] = _BUILT_IN) -> None:
        self._allowed = {_name(entry) if isinstance(entry, type) else entry: entry for entry in allowed}
        self._leaves = JsonPlusSerializer(allowed_msgpack_modules=None)

    def allow(self, classes: Iterable[type | Name]) -> "Serializer":
        return Serializer([*self._allowed.values(), *classes])

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        try:
            return _FORMAT, self._pack(obj, walk=False)
        except CheckpointError:
            # A key that isn't text is rare, and finding one takes a walk in Python. Other faults recur.
            return _FORMAT, self._pack(obj, walk=True)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        if data[0] != _FORMAT:
            raise CheckpointError(f"A value was stored by another serializer, as {data[0]!r}.")
        return self._unpack(data[1])

    def _pack(self, value: Any, *, walk: bool) -> bytes:
        return _convert(
            lambda hook: ormsgpack.packb(_pair_up(value) if walk else value, default=hook, option=_OPTIONS),
            lambda item: self._extend(item, walk=walk),
            failure="A value can't be stored",
        )

    def _unpack(self, data: bytes) -> Any:
        return _convert(
            lambda hook: ormsgpack.unpackb(data, ext_hook=hook),
            lambda code, inner: self._revive(code, self._unpack(inner)),
            failure="A stored value can't be read",
        )

    def _extend(self, value: Any, *, walk: bool) -> Any:
        def tagged(code: int, state: Any) -> ormsgpack.Ext:
            return ormsgpack.Ext(code, self._pack(state, walk=walk))

        kind, name = type(value), _name(type(value))
        if name in self._allowed and self._find(name) is kind:
            return tagged(_INSTANCE, [*name, _take_apart(value)])
        if kind is _Pairs:
            return tagged(_COLLECTION, ["dict", list(value)])
        if _COLLECTIONS.get(kind.__name__) is kind:
            items = dict(value) if isinstance(value, dict) else list(value)
            return tagged(_COLLECTION, [kind.__name__, items, *([value.maxlen] if kind is deque else [])])
        if kind in _LEAVES or name == ("numpy", "ndarray"):
            return tagged(_LEAF, self._leaves.dumps_typed(value)[1])
        if kind is int:
            return tagged(_INTEGER, hex(value))
        if isinstance(value, BaseException):
            return repr(value)  # LangGraph records a failed task this way, and expects text back.
        if name[0].startswith(("langchain_core.", "langgraph.")):
            # The frameworks hand out their own subclasses, such as `message.text`, in place of plain data.
            if isinstance(value, str):
                return "".join([value, ""])
            if isinstance(value, dict):
                return _pair_up(dict(value)) if walk else dict(value)
            if name[1].startswith("_Transcript"):
                raise CheckpointError("This saver doesn't store a TranscriptChannel. Use a DeltaChannel.")
        raise _refusal(name)

    def _revive(self, code: int, state: Any) -> Any:
        if code == _INSTANCE:
            return _put_together(self._find((state[0], state[1])), state[2])
        if code == _COLLECTION:
            return _COLLECTIONS[state[0]](*state[1:])
        if code == _LEAF:
            return self._leaves.loads_typed(("msgpack", state))
        if code == _INTEGER:
            return int(state, 16)
        raise CheckpointError(f"A stored value has the unknown kind {code}.")

    def _find(self, name: Name) -> Any:
        entry = self._allowed.get(name)
        if entry is None:
            raise _refusal(name)
        return entry if isinstance(entry, type) else getattr(import_module(name[0]), name[1])


class _Pairs(list[list[Any]]):
    """A dict with a key that isn't text. ormsgpack would turn a UUID, date or enum there into a string."""


def _pair_up(value: Any) -> Any:
    if type(value) is list:
        return [_pair_up(item) for item in value]
    if type(value) is not dict:
        return value
    if all(type(key) is str for key in value):
        return {key: _pair_up(item) for key, item in value.items()}
    return _Pairs(map(list, value.items()))


def _convert(run: Callable[[Callable[..., Any]], _T], hook: Callable[..., Any], *, failure: str) -> _T:
    """Call ormsgpack with a hook, and raise the hook's own error, which ormsgpack would replace."""
    errors: list[Exception] = []

    def watched(*arguments: Any) -> Any:
        try:
            return hook(*arguments)
        except Exception as error:
            errors.append(error)
            raise

    try:
        return run(watched)
    except (ormsgpack.MsgpackEncodeError, ormsgpack.MsgpackDecodeError, RecursionError) as error:
        cause = errors[0] if errors else error
        if isinstance(cause, CheckpointError):
            raise cause from None
        raise CheckpointError(f"{failure}: {cause}") from cause


def _name(kind: type) -> Name:
    return kind.__module__, kind.__name__


def _refusal(name: Name) -> CheckpointError:
    return CheckpointError(
        f"The saver isn't allowed to store or revive {'.'.join(name)}. If it is a pydantic model, dataclass, "
        f"enum or named tuple, compile the graph with `saver.allow({name[1]})`. Otherwise use plain data."
    )


def _take_apart(value: Any) -> Any:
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
    if _name(type(value)) == _SEND:
        return {"node": value.node, "arg": value.arg, "timeout": value.timeout}
    raise CheckpointError(f"{type(value).__name__} isn't a pydantic model, dataclass, enum or named tuple.")


def _put_together(kind: Any, state: Any) -> Any:
    """Validators and `__post_init__` don't run again, since they could change the value a second time."""
    if issubclass(kind, BaseModel):
        fields, extra, given, private = state
        for name in kind.model_fields.keys() - fields.keys():
            if kind.model_fields[name].is_required():
                raise _outgrown(kind, name)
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
                raise _outgrown(kind, field.name)
            state[field.name] = field.default_factory() if callable(field.default_factory) else field.default
    for name, item in state.items():
        object.__setattr__(instance, name, item)
    return instance


def _outgrown(kind: Any, field: str) -> CheckpointError:
    return CheckpointError(f"A stored {kind.__name__} has no {field!r}. Give that field a default.")

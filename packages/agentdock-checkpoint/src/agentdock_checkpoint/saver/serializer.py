"""Turns a graph's values into bytes and back. A value comes back as the type it was, or is refused.

LangGraph's own serializer answers a class that it may not revive with that class's fields, and flattens what
a pydantic model holds, so it is used only for values that hold no others.
"""

import ipaddress
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from ..errors import CheckpointError
from .classes import BUILT_IN, LoadedDataClasses, Name, name_of, put_together, take_apart
from .langgraph_format import STRICT, revive_extension
from .langgraph_internals import TRANSCRIPT_TYPES, listed_classes

_T = TypeVar("_T")
_FORMAT = "agentdock"
_LEAF, _COLLECTION, _INTEGER, _INSTANCE, _TEXT, _BROKEN_PATH, _DATETIME = range(7)
_PATH = type(Path())
_SURROGATE = re.compile("[\ud800-\udfff]")
_OPTIONS = (
    ormsgpack.OPT_PASSTHROUGH_BIG_INT
    | ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_LEAVES = {
    *(date, datetime, time, timedelta, timezone, ZoneInfo, Decimal, UUID, re.Pattern, _PATH),
    *(ipaddress.IPv4Address, ipaddress.IPv4Interface, ipaddress.IPv4Network),
    *(ipaddress.IPv6Address, ipaddress.IPv6Interface, ipaddress.IPv6Network),
}
_COLLECTIONS: dict[str, type] = {
    kind.__name__: kind for kind in (dict, tuple, set, frozenset, deque, OrderedDict, Counter)
}


class Serializer:
    """Stores plain data, and instances of the classes that it was told of. Data never chooses a class."""

    def __init__(self, allowed: Iterable[type | Name] = BUILT_IN) -> None:
        self._allowed = {name_of(entry) if isinstance(entry, type) else entry: entry for entry in allowed}

    def allow(self, classes: Iterable[type | Name]) -> "Serializer":
        return Serializer([*self._allowed.values(), *classes])

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        try:
            return _FORMAT, self._pack(obj, walk=False)
        except CheckpointError:
            # What `_mark` finds is rare, and finding it takes a walk in Python. Other faults recur.
            return _FORMAT, self._pack(obj, walk=True)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        if data[0] == _FORMAT:
            return _unpack(
                data[1], lambda code, inner: self._revive(code, self.loads_typed((_FORMAT, inner)))
            )
        if data[0] == "msgpack":
            return self._read_langgraphs(data[1])
        return load(STRICT, *data)

    def _pack(self, value: Any, *, walk: bool) -> bytes:
        return _convert(
            lambda hook: ormsgpack.packb(_mark(value) if walk else value, default=hook, option=_OPTIONS),
            lambda item: self._extend(item, walk=walk),
            failure="A value can't be stored",
        )

    def _read_langgraphs(self, data: bytes) -> Any:
        return _unpack(
            data,
            lambda code, inner: revive_extension(code, inner, self._read_langgraphs, self._find),
            option=ormsgpack.OPT_NON_STR_KEYS,
        )

    def _extend(self, value: Any, *, walk: bool) -> Any:
        def tagged(code: int, state: Any) -> ormsgpack.Ext:
            return ormsgpack.Ext(code, self._pack(state, walk=walk))

        kind, name = type(value), name_of(type(value))
        if name in self._allowed and self._find(name) is kind:
            return tagged(_INSTANCE, [*name, take_apart(value)])
        if kind is _Pairs:
            return tagged(_COLLECTION, ["dict", list(value)])
        if _COLLECTIONS.get(kind.__name__) is kind:
            items = dict(value) if isinstance(value, dict) else list(value)
            return tagged(_COLLECTION, [kind.__name__, items, *([value.maxlen] if kind is deque else [])])
        if kind is _BrokenText:
            return tagged(_TEXT, value.encode(errors="surrogatepass"))
        if kind is _PATH and _SURROGATE.search(str(value)):
            return tagged(_BROKEN_PATH, _BrokenText(value))
        if kind is datetime and _needs_more_than_offset(value):
            return tagged(_DATETIME, [value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold])
        if name == ("numpy", "ndarray") and value.dtype.kind in "OV":
            raise CheckpointError(
                "The saver can't store a NumPy array of objects or records. Use `tolist()`."
            )
        if kind in _LEAVES or name == ("numpy", "ndarray"):
            return tagged(_LEAF, STRICT.dumps_typed(value)[1])
        if kind is int:
            return tagged(_INTEGER, hex(value))
        if isinstance(value, BaseException):
            return repr(value)  # LangGraph records a failed task this way, and expects text back.
        if isinstance(value, TRANSCRIPT_TYPES):
            raise CheckpointError("This saver doesn't store a TranscriptChannel. Use a DeltaChannel.")
        if name[0].startswith(("langchain_core.", "langgraph.")) and isinstance(value, str | dict):
            # The frameworks hand out their own subclasses, such as `message.text`, in place of plain data.
            plain = "".join([value, ""]) if isinstance(value, str) else dict(value)
            return _mark(plain) if walk else plain
        raise _refusal(name)

    def _revive(self, code: int, state: Any) -> Any:
        if code == _INSTANCE:
            return put_together(self._find((state[0], state[1])), state[2])
        if code == _COLLECTION:
            return _COLLECTIONS[state[0]](*state[1:])
        if code == _LEAF:
            return STRICT.loads_typed(("msgpack", state))
        if code == _INTEGER:
            return int(state, 16)
        if code == _TEXT:
            return state.decode(errors="surrogatepass")
        if code == _BROKEN_PATH:
            return Path(state)
        if code == _DATETIME:
            return datetime.fromisoformat(state[0]).replace(tzinfo=state[1], fold=state[2])
        raise CheckpointError(f"A stored value has the unknown kind {code}. Upgrade agentdock-checkpoint.")

    def _find(self, name: Name) -> Any:
        entry = self._allowed.get(name)
        if entry is None:
            raise _refusal(name)
        return entry if isinstance(entry, type) else getattr(import_module(name[0]), name[1])


class _WithLangGraphsRules(Serializer):
    """Reads our format for LangGraph's serializer: the classes on its list, or else loaded data classes."""

    def __init__(self, serde: JsonPlusSerializer) -> None:
        listed = listed_classes(serde)
        super().__init__([*BUILT_IN, *(listed or ())])
        self._also = LoadedDataClasses() if listed is None else ()

    def _find(self, name: Name) -> Any:
        if name not in self._allowed and name not in self._also:
            raise CheckpointError(
                f"The saver isn't allowed to revive {'.'.join(name)}. Import that class first. If the "
                "serializer has `allowed_msgpack_modules`, list it there."
            )
        return getattr(import_module(name[0]), name[1])


def load(serde: SerializerProtocol, kind: str, data: bytes) -> Any:
    """A stored value. A thread may hold values from our serializer and LangGraph's, so each reads both."""
    if kind == _FORMAT:
        inner = serde.serde if isinstance(serde, EncryptedSerializer) else serde
        serde = _WithLangGraphsRules(inner) if isinstance(inner, JsonPlusSerializer) else serde
    try:
        return serde.loads_typed((kind, data))
    except NotImplementedError:
        raise CheckpointError(
            f"A value was stored by another serializer, as {kind!r}. Read it with the `serde` that wrote it."
        ) from None


class _BrokenText(str):
    """Text with a lone surrogate, such as half of an emoji, which MessagePack's text can't hold."""


class _Pairs(list[list[Any]]):
    """A dict with a key that isn't text. ormsgpack would turn a UUID, date or enum there into a string."""


def _mark(value: Any) -> Any:
    """The value with `_BrokenText` and `_Pairs` in place of what ormsgpack can't take."""
    if type(value) is str:
        return _BrokenText(value) if _SURROGATE.search(value) else value
    if type(value) is list:
        return [_mark(item) for item in value]
    if type(value) is not dict:
        return value
    if all(type(key) is str and not _SURROGATE.search(key) for key in value):
        return {key: _mark(item) for key, item in value.items()}
    return _Pairs(map(list, value.items()))


def _needs_more_than_offset(moment: datetime) -> bool:
    """With only its offset, a time in a named zone would be an hour out after adding days across a change."""
    zone = moment.tzinfo
    return bool(moment.fold) if zone is None else type(zone) is ZoneInfo and zone.key is not None


def _unpack(data: bytes, revive: Callable[[int, bytes], Any], *, option: int | None = None) -> Any:
    return _convert(
        lambda hook: ormsgpack.unpackb(data, ext_hook=hook, option=option),
        revive,
        failure="A stored value can't be read",
    )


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


def _refusal(name: Name) -> CheckpointError:
    return CheckpointError(
        f"The saver isn't allowed to store or revive {'.'.join(name)}. If it is a pydantic model, dataclass, "
        f"enum or named tuple, compile the graph with `saver.allow({name[1]})`. Otherwise use plain data."
    )

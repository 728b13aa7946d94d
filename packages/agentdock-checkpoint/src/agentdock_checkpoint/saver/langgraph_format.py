"""Values in the format of LangGraph's own serializer, which the server's graphs use."""

from collections import deque
from collections.abc import Callable
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import ValidationError

from ..errors import CheckpointError
from .classes import SEND, LoadedDataClasses, Name, name_of
from .langgraph_internals import STANDARD_TYPES, DeltaSnapshot, limited_serializer

STRICT = JsonPlusSerializer(allowed_msgpack_modules=None)
"""It revives none of the application's classes, and unpickles nothing."""

_COLLECTIONS = {name_of(kind): kind for kind in (set, frozenset, deque)}


def langgraph_serializer(**options: Any) -> JsonPlusSerializer:
    """LangGraph's `JsonPlusSerializer` with these options, made safe.

    Left to itself, that imports and calls whatever stored data names. Unless it is given a list of its own,
    this one revives only data classes that the process has already imported.
    """
    return limited_serializer(LoadedDataClasses(), **options)


def revive_extension(
    code: int, data: bytes, unpack: Callable[[bytes], Any], find: Callable[[Name], Any]
) -> Any:
    """One of LangGraph's MessagePack extensions, as an instance of the class that `find` gives for its name.

    LangGraph's own reader would answer a class that it may not or can't build with that class's fields.
    """
    if code == jsonplus.EXT_DELTA_SNAPSHOT:
        return DeltaSnapshot(unpack(data))
    state = unpack(data)
    name: Name = () if code == jsonplus.EXT_NUMPY_ARRAY else (state[0], state[1])
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](state[2])
    if code == jsonplus.EXT_NUMPY_ARRAY or name in STANDARD_TYPES:
        return STRICT.loads_typed(("msgpack", ormsgpack.packb(ormsgpack.Ext(code, data))))
    kind, fields = find(name), state[2]
    match code:
        case jsonplus.EXT_CONSTRUCTOR_SINGLE_ARG:
            return kind(fields)
        case jsonplus.EXT_CONSTRUCTOR_POS_ARGS if name == SEND:
            return kind(**dict(zip(("node", "arg", "timeout"), fields, strict=False)))
        case jsonplus.EXT_CONSTRUCTOR_POS_ARGS:
            return kind(*fields)
        case jsonplus.EXT_CONSTRUCTOR_KW_ARGS | jsonplus.EXT_PYDANTIC_V1:
            return kind(**fields)
        case jsonplus.EXT_PYDANTIC_V2:
            try:
                return kind(**fields)
            except ValidationError:
                # As LangGraph does, so that both savers see the same value. An alias leads here.
                return kind.model_construct(**fields)
    raise CheckpointError(f"A stored {name[1]} has the unknown kind {code}.")

"""Every private name of LangGraph that the saver uses. pyproject.toml caps its version for their sake."""

from collections.abc import Container
from typing import Any, cast

from langgraph.checkpoint.serde._msgpack import SAFE_MSGPACK_TYPES, STRICT_MSGPACK_ENABLED
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer, _create_msgpack_ext_hook
from langgraph.checkpoint.serde.types import _DeltaSnapshot, _TranscriptRef, _TranscriptWrite

DeltaSnapshot = _DeltaSnapshot
TRANSCRIPT_TYPES = (_TranscriptRef, _TranscriptWrite)
STANDARD_TYPES = {name for name in SAFE_MSGPACK_TYPES if not name[0].startswith(("langchain", "langgraph"))}
"""The names from Python's standard library that LangGraph's serializer always revives."""


def listed_classes(serde: JsonPlusSerializer) -> set[tuple[str, ...]] | None:
    """The classes that it revives beyond LangGraph's own, or `None` if it isn't limited to a list."""
    allowed = serde._allowed_msgpack_modules
    return None if allowed is True else allowed or set()


def limited_serializer(allowed: Container[tuple[str, ...]], **options: Any) -> JsonPlusSerializer:
    """LangGraph's serializer, which revives only what is `allowed` unless it has a list of its own."""
    if "allowed_msgpack_modules" not in options and not STRICT_MSGPACK_ENABLED:
        options["__unpack_ext_hook__"] = _create_msgpack_ext_hook(cast(Any, allowed))
    return JsonPlusSerializer(**options)

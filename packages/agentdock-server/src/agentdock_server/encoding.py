"""JSON, as it is sent and stored."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from agentdock_contracts import clean_text

from .errors import ApiError
from .failures import public_error

Json = dict[str, Any]
"""A JSON object."""

MAX_DEPTH = 100
"""How deep a request's body may nest. It leaves room for the records that the body is stored in."""


def dumps(value: Any) -> bytes:
    """Any value as one line of JSON. NaN becomes null, bytes base64, and an unknown object its text."""
    try:
        return to_json(value, inf_nan_mode="null", bytes_mode="base64", fallback=_plain)
    except (PydanticSerializationError, UnicodeEncodeError):
        # Rare and slower: text with a lone surrogate, such as half of an emoji.
        text = json.dumps(value, ensure_ascii=False, default=_fields)
        return to_json(json.loads(clean_text(text)), inf_nan_mode="null")


def loads(body: bytes) -> Any:
    """A request's body, or 422."""
    try:
        value = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(422, f"The body isn't valid JSON: {error}.") from None
    if body.count(b"{") + body.count(b"[") > MAX_DEPTH and _depth(value) > MAX_DEPTH:
        raise ApiError(422, f"The body nests deeper than {MAX_DEPTH} levels.")
    return value


def now() -> datetime:
    return datetime.now(UTC)


def _plain(value: Any) -> Any:
    if hasattr(value, "identity"):
        # A user, as in a config that a graph streams. The other fields may be secrets.
        return {"identity": value.identity}
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "node") and hasattr(value, "arg"):
        return {"node": value.node, "input": value.arg}
    if hasattr(value, "tolist"):
        return value.tolist()
    return public_error(value) if isinstance(value, BaseException) else str(value)


def _fields(value: Any) -> Any:
    if names := getattr(type(value), "model_fields", None) or getattr(value, "__dataclass_fields__", None):
        return {name: getattr(value, name) for name in names}
    return from_json(to_json(value, inf_nan_mode="null", bytes_mode="base64", fallback=_plain))


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [child for each in level for child in (each.values() if isinstance(each, dict) else each)]
    return depth

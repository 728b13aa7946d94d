"""Makes what a provider sent safe to store: whole characters, and strictly parsed arguments."""

import json
import math
from typing import Any

from agentdock_contracts import Json, clean_text

MAX_DEPTH = 64


def plain(value: Any, depth: int = MAX_DEPTH) -> Json:
    """A clean copy of a JSON value. Raises `ValueError` if it is no JSON or is nested too deeply."""
    if isinstance(value, str):
        return clean_text(value)
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if depth == 0:
        raise ValueError(f"JSON is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, list | tuple):
        return [plain(item, depth - 1) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return _object([(clean_text(key), plain(item, depth - 1)) for key, item in value.items()])
    raise ValueError(f"this {type(value).__name__} has no form in JSON")


def parse_arguments(text: str) -> dict[str, Json] | None:
    """A call's arguments, or `None` unless they are one unambiguous JSON object. Nothing is repaired."""
    if text.strip() in ("", "null"):
        return {}
    try:
        value = plain(json.loads(text, object_pairs_hook=_object))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _object(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a JSON object has the same key twice")
    return members

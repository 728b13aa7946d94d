"""Makes what a provider sent safe to store: whole characters, and strictly parsed arguments."""

import json

from agentdock_contracts import Json, clean_json


def plain(value: object) -> Json:
    """A clean copy of what should be JSON already. Anything else raises a `ValueError`."""
    return clean_json(value, strict=True)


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


def as_count(value: object) -> int | None:
    """A number of tokens or a position, if that is what the provider sent."""
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**53 else None

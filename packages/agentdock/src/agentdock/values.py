"""The one rule by which values become plain JSON on their way in."""

import dataclasses
import math
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from uuid import UUID

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json, to_jsonable_python

from agentdock_contracts import Json, clean_text

MAX_VALUE_BYTES = 64 * 1024 * 1024
MAX_DEPTH = 64
_MAX_INTEGER = 10**4000


class InvalidValueError(ValueError):
    """A value has no JSON form, or is past a limit. The message never quotes the value."""


def normalize(value: object) -> Json:
    """A copy of `value` that every adapter and provider takes."""
    plain = _plain(value, MAX_DEPTH)
    if (size := len(to_json(plain))) > MAX_VALUE_BYTES:
        raise InvalidValueError(f"it has {size:,} bytes as JSON, and the limit is {MAX_VALUE_BYTES:,}")
    return plain


def as_text(value: Json) -> str:
    """Text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else to_json(value).decode()


def describe(error: ValidationError) -> str:
    """What is wrong with each field, without quoting any value."""
    problems = error.errors(include_url=False, include_input=False)[:10]
    return clean_text("; ".join(at_field(problem["loc"], problem["msg"]) for problem in problems))


def at_field(path: tuple[str | int, ...], problem: str) -> str:
    return f"{'.'.join(map(str, path))}: {problem}" if path else problem


def _plain(value: object, depth: int) -> Json:
    if type(value) is str:
        return clean_text(value)
    if value is None or type(value) is bool:
        return value
    if type(value) is int:
        if not -_MAX_INTEGER < value < _MAX_INTEGER:
            raise InvalidValueError("it holds an integer of more than 4,000 digits")
        return value
    if type(value) is float:
        return value if math.isfinite(value) else None
    if depth == 0:
        raise InvalidValueError(f"it is nested more than {MAX_DEPTH} levels deep, or refers to itself")
    if type(value) is dict:
        plain = {as_text(_plain(key, 1)): _plain(item, depth - 1) for key, item in value.items()}
        if len(plain) < len(value):
            raise InvalidValueError("two keys of one object have the same JSON form")
        return plain
    if type(value) is list:
        return [_plain(item, depth - 1) for item in value]
    return _plain(_builtin(value), depth)


def _builtin(value: object) -> object:
    """The same value as one of the types that JSON has."""
    match value:
        case Enum():
            return value.value
        case str():
            return "".join(value)
        case int():
            return int(value)
        case float():
            return float(value)
        case Mapping():
            return dict(value)
        case list() | tuple() | set() | frozenset():
            return list(value)
        case date() | time() | timedelta() | Decimal() | UUID() | PurePath():
            return to_jsonable_python(value)
        case BaseModel():
            try:
                return value.model_dump(mode="json")
            except (TypeError, ValueError) as error:
                raise InvalidValueError(f"its {type(value).__name__} can't be serialized") from error
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise InvalidValueError(f"it holds a value of type {type(value).__name__}, which has no JSON form")

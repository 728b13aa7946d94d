"""The one rule by which text and other values become fit for a contract."""

import dataclasses
import math
import re
from collections import deque
from collections.abc import Mapping, MappingView
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from uuid import UUID

from pydantic import AnyUrl, BaseModel, TypeAdapter

from .base import Json
from .data_frames import from_data_library

_MAX_DEPTH = 64
_MAX_INTEGER = 10**4000
_SURROGATE = re.compile("[\ud800-\udfff]")
_ANY: TypeAdapter[object] = TypeAdapter(Json)


class InvalidValueError(ValueError):
    """A value has no JSON form, or is past a limit. The message never quotes the value."""


def clean_text(text: str) -> str:
    """Join surrogate pairs, and replace lone surrogates with U+FFFD."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def clean_json(value: object, *, strict: bool = False) -> Json:
    """A copy of `value` as plain JSON with clean text, or an `InvalidValueError`.

    Dates, sets, dataclasses, models, numpy's and pandas' values and keys that aren't text are converted, and
    NaN becomes `None`. `strict` refuses them instead.
    """
    return _plain(value, _MAX_DEPTH, strict)


def _plain(value: object, depth: int, strict: bool) -> Json:
    if type(value) is str:
        return clean_text(value)
    if value is None or type(value) is bool:
        return value
    if type(value) is int:
        if not -_MAX_INTEGER < value < _MAX_INTEGER:
            raise InvalidValueError("it holds an integer of more than 4,000 digits")
        return value
    if type(value) is float:
        if strict and not math.isfinite(value):
            raise InvalidValueError("it holds NaN or an infinity")
        return value if math.isfinite(value) else None
    if depth == 0:
        raise InvalidValueError(f"it is nested more than {_MAX_DEPTH} levels deep, or refers to itself")
    if type(value) is dict:
        plain = {_key(key, strict): _plain(item, depth - 1, strict) for key, item in value.items()}
        if len(plain) < len(value):
            raise InvalidValueError("two keys of one object have the same JSON form")
        return plain
    if type(value) is list:
        return [_plain(item, depth - 1, strict) for item in value]
    if strict and not isinstance(value, str | int | float | list | tuple | dict):
        raise _no_form(value)
    return _plain(_builtin(value), depth, strict)


def _key(key: object, strict: bool) -> str:
    if type(key) is str:
        return clean_text(key)
    if strict and not isinstance(key, str):
        raise InvalidValueError("it holds a key that isn't text")
    plain = _plain(key, 1, strict)
    return plain if isinstance(plain, str) else _ANY.dump_json(plain).decode()


def _builtin(value: object) -> object:
    """The same value as one of the types that JSON has."""
    # First, because pandas' missing time passes for a `datetime`.
    if (converted := from_data_library(value)) is not NotImplemented:
        return converted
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
        case list() | tuple() | set() | frozenset() | deque() | MappingView():
            return list(value)  # type: ignore[arg-type]
        case AnyUrl() | IPv4Address() | IPv6Address() | IPv4Network() | IPv6Network():
            return str(value)
        case date() | time() | timedelta() | Decimal() | UUID() | PurePath():
            return _ANY.dump_python(value, mode="json")
        case BaseModel():
            try:
                return value.model_dump(mode="json", fallback=clean_json)
            except (TypeError, ValueError) as error:
                raise InvalidValueError(f"its {type(value).__name__} can't be serialized") from error
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise _no_form(value)


def _no_form(value: object) -> InvalidValueError:
    return InvalidValueError(f"it holds a value of type {type(value).__name__}, which has no JSON form")

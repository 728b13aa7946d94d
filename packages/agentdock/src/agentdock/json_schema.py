"""Makes a validator of a raw JSON Schema, and refuses at once a schema that would fail on some input."""

import json
import re
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any
from uuid import UUID

from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from jsonschema.protocols import Validator
from pydantic import TypeAdapter
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from agentdock_contracts import Json

_FORMATS = {"date": date, "date-time": datetime, "time": time, "duration": timedelta, "uuid": UUID}
_METASCHEMAS = ("http://json-schema.org/", "https://json-schema.org/")
"""jsonschema has its own copy of these."""


def validator_of(schema: dict[str, Json]) -> Validator:
    """Raises a `SchemaError` that says what is wrong with the schema."""
    if not isinstance(schema.get("$schema", ""), str):
        raise SchemaError("$schema must be a URL")
    return _validator_of(json.dumps(schema))


def type_checker_of(schema: dict[str, Json]) -> Validator:
    """For a schema that pydantic made. It leaves to pydantic the rules that are slow or stricter here."""
    return _type_checker()(schema, registry=Registry())


# Checking a schema takes milliseconds, and an MCP server's tools are defined again for each run.
@lru_cache(maxsize=2048)
def _validator_of(text: str) -> Validator:
    schema = json.loads(text)
    dialect = validators.validator_for(schema, default=Draft202012Validator)
    for part in _parts(schema, dialect):
        _check_patterns(part)
    # A `$ref` to a root that names its dialect would lead back to the dialect's own `pattern`.
    schema = {key: value for key, value in schema.items() if key != "$schema"}
    if "properties" in schema and not schema.keys() & {"additionalProperties", "unevaluatedProperties"}:
        # A field that the model invented is an error unless the schema asks for such fields.
        schema["unevaluatedProperties"] = False
    # An empty registry: a `$ref` is never fetched.
    return _extended(dialect)(schema, registry=Registry())


def _parts(schema: dict[str, Json], dialect: Any) -> Iterator[dict[str, Json]]:
    """Each schema inside this one or referred to by it, once it has been checked against the dialect."""
    specification = specification_with(dialect.ID_OF(dialect.META_SCHEMA))
    dialect.check_schema(schema, format_checker=None)
    inside = [(schema, Registry().resolver_with_root(specification.create_resource(schema)))]
    references: list[tuple[str, Any]] = []
    seen: set[int] = set()
    while inside or references:
        part, resolver = inside.pop() if inside else _follow(*references.pop(), dialect, seen)
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            for inner in specification.subresources_of(part):
                if isinstance(inner, dict):
                    inside.append((inner, resolver.in_subresource(specification.create_resource(inner))))
            if "$ref" in part and not str(part["$ref"]).startswith(_METASCHEMAS):
                references.append((str(part["$ref"]), resolver))


def _follow(reference: str, resolver: Any, dialect: Any, seen: set[int]) -> tuple[Json, Any]:
    try:
        target = resolver.lookup(reference)
    except (Unresolvable, TypeError, ValueError):
        raise SchemaError(
            f"the $ref {reference!r} leads nowhere. Put its target under $defs; a URL is never fetched."
        ) from None
    if id(target.contents) not in seen:  # It lies under a keyword that the dialect doesn't know.
        dialect.check_schema(target.contents, format_checker=None)
    return target.contents, target.resolver


def _check_patterns(part: dict[str, Json]) -> None:
    try:
        _compiled(pattern := part.get("pattern", ""))
        # jsonschema matches these with `re` in several keywords' code.
        for pattern in part.get("patternProperties", ()):
            re.compile(pattern)
    except Exception as error:
        raise SchemaError(f"the pattern {pattern!r} can't be read: {error}") from error


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error:
        # A schema's patterns are JavaScript's, with `\p{L}` and `(?<name>...)`. Few need this slow import.
        import regex  # type: ignore[import-untyped]

        compiled: re.Pattern[str] = regex.compile(pattern)
        return compiled


def _pattern(validator: Validator, pattern: str, value: Json, schema: Json) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _compiled(pattern).search(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Validator, step: float, value: Json, schema: Json) -> Iterator[ValidationError]:
    """By the digits that were written. In floating point, 19.99 is no multiple of 0.01."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _format(validator: Validator, name: str, value: Json, schema: Json) -> Iterator[ValidationError]:
    if isinstance(value, str) and name in _FORMATS:
        try:
            _adapter(name).validate_json(json.dumps(value), strict=True)
        except ValueError:
            yield ValidationError(f"{value!r} is not a {name}")


@cache
def _adapter(format: str) -> TypeAdapter[Any]:
    return TypeAdapter(_FORMATS[format])


@cache
def _type_checker() -> Callable[..., Validator]:
    left_out = dict.fromkeys(["pattern", "uniqueItems", "multipleOf"], lambda *_: ())
    return _extend(Draft202012Validator, {**left_out, "format": _format})


@cache
def _extended(dialect: type[Validator]) -> Callable[..., Validator]:
    return _extend(dialect, {"pattern": _pattern, "multipleOf": _multiple_of})


def _extend(dialect: object, keywords: dict[str, Any]) -> Callable[..., Validator]:
    extended: Callable[..., Validator] = validators.extend(dialect, keywords)  # type: ignore[no-untyped-call]
    return extended

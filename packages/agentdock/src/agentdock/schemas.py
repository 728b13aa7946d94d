"""Checks JSON from a model against a Python type or a JSON Schema."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from decimal import Decimal
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema, to_json

from agentdock_contracts import InvalidArgumentError, InvalidValueError, Json

from .values import at_field, describe, normalize

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

logger = logging.getLogger("agentdock")

_FROM_VALIDATORS = {"value_error", "assertion_error"}
_NOT_IN_JSON = {
    *("is_instance_of", "date_type", "datetime_type", "time_type", "time_delta_type", "bytes_type"),
    *("tuple_type", "set_type", "frozen_set_type", "dataclass_exact_type"),
}
"""Behind a "before" validator, strict pydantic wants Python's own types, and raises these for valid JSON."""
_COMPOSING = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}


class Shape(ABC):
    """What a tool's input or a run's output must look like."""

    schema: dict[str, Json]

    def parse(self, value: Json) -> Any:
        """The value as its user wants it. Raises an `InvalidValueError` that names the wrong fields."""
        try:
            return self._parse(value)
        except InvalidValueError:
            raise
        except Exception as error:
            logger.error("A validator failed.", exc_info=error)
            raise InvalidValueError(f"Checking it raised {type(error).__name__}.") from None

    @abstractmethod
    def _parse(self, value: Json) -> Any: ...

    def dump(self, parsed: Any, *, minimal: bool = False) -> Any:
        """A parsed value with its models as dicts; `minimal` leaves out what defaults supply."""
        return parsed

    def defaults_for(self, value: dict[str, Json]) -> dict[str, Json]:
        """What parsing fills in for the fields that `value` leaves out."""
        return {}


def shape_of(kind: object, *, subject: str) -> Shape:
    """The shape of a JSON Schema, or of any type that pydantic validates."""
    return _SchemaShape(kind, subject) if isinstance(kind, Mapping) else _TypeShape(kind, subject)


def with_rules_shown(schema: dict[str, Json]) -> dict[str, Json]:
    """A type's schema, saying of each model in it that a field which it doesn't name is an error."""
    definitions = {name: _closed(each) for name, each in schema.get("$defs", {}).items()}
    return {**_closed(schema), **({"$defs": definitions} if definitions else {})}


def _closed(schema: Json) -> Json:
    if isinstance(schema, dict) and "properties" in schema:
        decided = schema.keys() & {"additionalProperties", "unevaluatedProperties", *_COMPOSING}
        return schema if decided else {**schema, "additionalProperties": False}
    return schema


class _ForModels(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        """A title only repeats the field's name, at the cost of tokens in every request."""
        return False

    def dict_schema(self, schema: core_schema.DictSchema) -> dict[str, Json]:
        """pydantic doesn't show that keys are numbers."""
        shown = super().dict_schema(schema)
        if schema.get("keys_schema", {}).get("type") == "int":
            shown["propertyNames"] = {"pattern": "^-?[0-9]+$"}
        return shown


class _TypeShape(Shape):
    def __init__(self, kind: Any, subject: str) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
            self.schema = self._adapter.json_schema(schema_generator=_ForModels)
        except PydanticUserError as error:
            raise InvalidArgumentError(f"{subject} has no JSON Schema: {error.message}") from error
        if reference := self.schema.pop("$ref", None):
            # The root of a model that refers to itself is only a reference, which providers refuse.
            self.schema |= self.schema["$defs"][reference.rpartition("/")[2]]
        self.schema.pop("title", None)
        self.schema = with_rules_shown(self.schema)
        models = [self.schema, *self.schema.get("$defs", {}).values()]
        takes_extras = any("properties" in each and each.get("additionalProperties") for each in models)
        self._extra: Literal["forbid"] | None = None if takes_extras else "forbid"

    def _parse(self, value: Json) -> Any:
        # Strict, so that what a reviewer reads is what runs: `true` never becomes 1, nor "12" a number.
        try:
            return self._validate(value, strict=True)
        except ValidationError as error:
            if _kinds(error) <= _FROM_VALIDATORS:
                raise InvalidValueError(describe(error)) from None
        return self._parse_by_schema(_with_integers(value))

    def _parse_by_schema(self, value: Json) -> Any:
        """Strict pydantic refuses some of what its schema allows, so here the schema judges the types."""
        from .json_schema import type_checker_of

        try:
            return self._validate(value, strict=True)
        except ValidationError as error:
            refusal = error
        if problems := _problems(type_checker_of(self.schema), value):
            raise InvalidValueError(problems if _kinds(refusal) & _NOT_IN_JSON else describe(refusal))
        try:
            # By name too: a field with an `AliasPath` is shown under its name.
            return self._validate(value, strict=False, by_name=True)
        except ValidationError as error:
            raise InvalidValueError(describe(error)) from None

    def _validate(self, value: Json, *, strict: bool, by_name: bool | None = None) -> Any:
        return self._adapter.validate_json(to_json(value), strict=strict, extra=self._extra, by_name=by_name)

    def dump(self, parsed: Any, *, minimal: bool = False) -> Any:
        return self._adapter.dump_python(
            parsed, by_alias=True, exclude_unset=minimal, exclude_defaults=minimal, warnings=False
        )

    def defaults_for(self, value: dict[str, Json]) -> dict[str, Json]:
        fields = self.schema.get("properties", {}).items()
        return {name: field["default"] for name, field in fields if "default" in field and name not in value}


class _SchemaShape(Shape):
    def __init__(self, schema: Mapping[str, Json], subject: str) -> None:
        # Imported here because it takes as long as the rest of the package, and typed tools don't need it.
        from jsonschema import SchemaError

        from .json_schema import validator_of

        try:
            self.schema = _closed(normalize(schema))
            self._validator = validator_of(self.schema)
        except (InvalidValueError, SchemaError) as error:
            reason = getattr(error, "message", error)
            raise InvalidArgumentError(f"{subject} is not a valid JSON Schema: {reason}") from error

    def _parse(self, value: Json) -> Any:
        if problems := _problems(self._validator, value):
            raise InvalidValueError(problems)
        # A copy, so that a tool which changes its input can't change the session.
        return normalize(value)


def _kinds(error: ValidationError) -> set[str]:
    return {each["type"] for each in error.errors(include_url=False, include_input=False)}


def _with_integers(value: Json) -> Json:
    """To JSON Schema, `5000.0` is an integer."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    return int(Decimal(repr(value))) if isinstance(value, float) and value.is_integer() else value


def _problems(validator: "Validator", value: Json) -> str:
    errors = islice(validator.iter_errors(value), 10)
    return "; ".join(at_field(tuple(error.absolute_path), _brief(error.message)) for error in errors)


def _brief(message: str) -> str:
    """jsonschema quotes the whole value before it says what is wrong."""
    return message if len(message) <= 300 else f"{message[:100]} … {message[-200:]}"

"""Checks JSON from a model against a Python type or a JSON Schema."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import islice
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from agentdock_contracts import InvalidArgumentError, InvalidValueError, Json

from .values import at_field, describe, normalize

logger = logging.getLogger("agentdock")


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


class _WithoutTitles(GenerateJsonSchema):
    """A title only repeats the field's name, at the cost of tokens in every request."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class _TypeShape(Shape):
    def __init__(self, kind: Any, subject: str) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
            self.schema = self._adapter.json_schema(schema_generator=_WithoutTitles)
        except PydanticUserError as error:
            raise InvalidArgumentError(f"{subject} has no JSON Schema: {error.message}") from error
        if reference := self.schema.pop("$ref", None):
            # The root of a model that refers to itself is only a reference, which providers refuse.
            self.schema |= self.schema["$defs"][reference.rpartition("/")[2]]
        self.schema.pop("title", None)
        models = [self.schema, *self.schema.get("$defs", {}).values()]
        self._takes_extras = any("properties" in each and each.get("additionalProperties") for each in models)

    def _parse(self, value: Json) -> Any:
        # Strict, so that what a reviewer reads is what runs: `true` never becomes 1, nor "12" a number.
        try:
            extra = None if self._takes_extras else "forbid"
            return self._adapter.validate_json(to_json(value), strict=True, extra=extra)  # type: ignore[arg-type]
        except ValidationError as error:
            raise InvalidValueError(describe(error)) from None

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
            self.schema = normalize(schema)
            self._validator = validator_of(self.schema)
        except (InvalidValueError, SchemaError) as error:
            reason = getattr(error, "message", error)
            raise InvalidArgumentError(f"{subject} is not a valid JSON Schema: {reason}") from error

    def _parse(self, value: Json) -> Any:
        errors = islice(self._validator.iter_errors(value), 10)
        if problems := [at_field(tuple(error.absolute_path), _brief(error.message)) for error in errors]:
            raise InvalidValueError("; ".join(problems))
        # A copy, so that a tool which changes its input can't change the session.
        return normalize(value)


def _brief(message: str) -> str:
    """jsonschema quotes the whole value before it says what is wrong."""
    return message if len(message) <= 300 else f"{message[:100]} … {message[-200:]}"

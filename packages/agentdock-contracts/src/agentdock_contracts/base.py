"""What every contract type shares."""

from typing import Any, TypeAlias

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

Json: TypeAlias = Any
"""A plain JSON value. It is normalized once, where it enters the runtime, and not walked again here."""


class Contract(BaseModel):
    """The base of every type here: frozen data that is snake_case in Python and camelCase as JSON."""

    model_config = ConfigDict(
        frozen=True,
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        json_schema_serialization_defaults_required=True,
    )

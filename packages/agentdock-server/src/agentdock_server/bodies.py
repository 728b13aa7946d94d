"""Checking what clients send."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar
from uuid import UUID

from pydantic import AfterValidator, BaseModel, ValidationError, model_validator

from .errors import ApiError

Id = Annotated[str, AfterValidator(lambda text: str(UUID(text)))]
"""A UUID, in its one standard spelling."""


class Body(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """A request's fields. An unknown one is refused, and null means the same as leaving a field out."""

    nullable: ClassVar[tuple[str, ...]] = ()
    """The fields for which null is a value."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None or name in cls.nullable}


M = TypeVar("M", bound=BaseModel)


def parse(model: type[M], given: Any) -> M:
    """The model, or 422 with the names of the fields at fault."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False)[:5]
        raise ApiError(422, " ".join(map(_describe, faults))) from None


def _describe(fault: Mapping[str, Any]) -> str:
    # In a union's errors, pydantic puts the name of each type that it tried into the path.
    field = ".".join(str(part)[:80] for part in fault["loc"] if "[" not in str(part)) or "body"
    if fault["type"] == "extra_forbidden":
        return f"{field}: This server doesn't support this option."
    return f"{field}: {fault['msg'].removeprefix('Value error, ').rstrip('.')}."

"""Tokens and cost."""

from typing import TypeVar

from pydantic import ConfigDict, Field

from .base import Contract

_Number = TypeVar("_Number", int, float)


class Usage(Contract):
    """What model calls consumed. A figure that no call reported is `None`, never zero."""

    requests: int = 0
    unreported_requests: int = 0
    """Calls whose tokens the provider didn't report, and which the figures below leave out."""
    input_tokens: int | None = None
    """Includes `cached_input_tokens` and `cache_write_tokens`."""
    output_tokens: int | None = None
    """Includes `reasoning_tokens`."""
    total_tokens: int | None = None
    cached_input_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost: float | None = None
    """In US dollars."""
    unpriced_requests: int = 0
    """Calls whose cost is missing from `cost`, wholly or in part. If it isn't given, the rest tells."""

    def model_post_init(self, context: object) -> None:
        # Neither a user's own model nor what 0.5.0 stored states the field.
        if self.cost is None:
            self.__dict__["unpriced_requests"] = self.requests
        elif self.total_tokens is not None and "unpriced_requests" not in self.model_fields_set:
            self.__dict__["unpriced_requests"] = self.unreported_requests

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: _add(value, other.__dict__[name]) for name, value in self.__dict__.items()})


class UsageLimits(Contract):
    """Caps on a run and its child agents together, checked before each model call."""

    model_config = ConfigDict(extra="forbid")

    max_requests: int | None = Field(default=None, ge=0)
    max_input_tokens: int | None = Field(default=None, ge=0)
    max_output_tokens: int | None = Field(default=None, ge=0)
    max_total_tokens: int | None = Field(default=None, ge=0)
    max_cost: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """In US dollars."""


def _add(left: _Number | None, right: _Number | None) -> _Number | None:
    if left is None or right is None:
        return right if left is None else left
    return left + right

"""Durations, which every argument takes as seconds or as a `timedelta`."""

from datetime import timedelta
from typing import Annotated, TypeAlias

from pydantic import BeforeValidator, Field

from .errors import InvalidArgumentError

_MAX_SECONDS = 1e9
"""About 31 years, so that adding a duration to the present always gives a valid date."""


def _unwrap(duration: object) -> object:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


Seconds: TypeAlias = Annotated[float, Field(gt=0, le=_MAX_SECONDS, strict=True), BeforeValidator(_unwrap)]
"""A positive `Duration` as the field of a model, which holds it in seconds."""


def to_seconds(name: str, duration: object, *, zero: bool = False, most: float = _MAX_SECONDS) -> float:
    """The argument `name` in seconds, or an `InvalidArgumentError`. It may be 0 only with `zero`."""
    seconds = _unwrap(duration)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise InvalidArgumentError(
            f"{name} must be a number of seconds or a timedelta, not {duration!r:.80}."
        )
    if not 0 <= seconds <= most or not (seconds or zero):
        least = "zero or a positive" if zero else "a positive"
        raise InvalidArgumentError(
            f"{name} must be {least}, finite duration of at most {most:,.0f} seconds, not {duration!r:.80}."
        )
    return seconds

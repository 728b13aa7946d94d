"""Durations as people write them."""

import re
from datetime import timedelta
from itertools import pairwise
from typing import TypeAlias

import durationpy

from agentdock_contracts import InvalidArgumentError

DurationLike: TypeAlias = str | float | timedelta
"""Text such as `"1h30m"`, seconds, or a `timedelta`."""

_UNITS = {
    "d": timedelta(days=1),
    "h": timedelta(hours=1),
    "m": timedelta(minutes=1),
    "s": timedelta(seconds=1),
    "ms": timedelta(milliseconds=1),
    "us": timedelta(microseconds=1),
}


def parse_duration(value: DurationLike) -> timedelta:
    """Read `"2h"`, `"1h 30m"` or `"1.5d"`. A number is seconds. No duration is negative."""
    try:
        if isinstance(value, str):
            duration: timedelta = durationpy.from_str("".join(value.split()) if _is_plain(value) else "")
        else:
            duration = value if isinstance(value, timedelta) else timedelta(seconds=value)
        if duration >= timedelta() and not isinstance(value, bool):
            return duration
    except (ValueError, TypeError, OverflowError):
        pass
    raise InvalidArgumentError(
        f'{value!r:.80} is no duration. Write one like "30s" or "1h30m", in us, ms, s, m, h, d or w.'
    )


def format_duration(value: DurationLike) -> str:
    """Write a duration exactly, in the largest units up to days: `"2h"`, `"1d12h"`, `"1s500ms"`."""
    # durationpy writes through floats, which lose the last digits of a long duration.
    rest, written = parse_duration(value), []
    for unit, size in _UNITS.items():
        count, rest = divmod(rest, size)
        if count:
            written.append(f"{count}{unit}")
    return "".join(written) or "0s"


def positive_duration(name: str, value: DurationLike) -> timedelta:
    """A duration for a timeout or an interval, for which zero makes no sense."""
    if not (duration := parse_duration(value)):
        raise InvalidArgumentError(f"{name} must be longer than zero.")
    return duration


def _is_plain(text: str) -> bool:
    """Refuses what durationpy would misread: "1 5m" as 15 minutes, and the slip "5mm" as five months."""
    spaced = all(left[-1].isalpha() != right[0].isalpha() for left, right in pairwise(text.split()))
    return spaced and {*re.findall(r"[^\W\d]+", text)} <= {*_UNITS, "w"}

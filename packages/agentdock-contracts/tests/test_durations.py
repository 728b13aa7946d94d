from datetime import timedelta

import pytest
from pydantic import TypeAdapter, ValidationError

from agentdock_contracts import InvalidArgumentError, Seconds, to_seconds


@pytest.mark.parametrize("duration", [90, 90.0, timedelta(minutes=1.5)])
def test_a_duration_is_seconds_or_a_timedelta(duration):
    assert to_seconds("timeout", duration) == TypeAdapter(Seconds).validate_python(duration) == 90


@pytest.mark.parametrize("duration", [0, -1, True, "30", None, float("nan"), float("inf"), timedelta.max])
def test_anything_else_is_refused_by_name(duration):
    with pytest.raises(InvalidArgumentError, match="timeout must be"):
        to_seconds("timeout", duration)
    with pytest.raises(ValidationError):
        TypeAdapter(Seconds).validate_python(duration)


def test_zero_and_another_limit_can_be_allowed():
    assert to_seconds("delay", timedelta(), zero=True) == 0
    assert to_seconds("age", 1e12, most=1e12) == 1e12

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentdock import InvalidArgumentError
from agentdock_toolkit.advanced import format_duration, parse_duration


@pytest.mark.parametrize(
    ("given", "seconds", "written"),
    [
        ("2h", 7200, "2h"),
        (" 1h 30 m ", 5400, "1h30m"),
        ("1.5d", 129_600, "1d12h"),
        ("1w", 604_800, "7d"),
        ("1500ms", 1.5, "1s500ms"),
        ("0", 0, "0s"),
        (90, 90, "1m30s"),
        (timedelta(minutes=30), 1800, "30m"),
    ],
)
def test_a_duration_is_read_and_written(given, seconds, written):
    assert parse_duration(given) == timedelta(seconds=seconds)
    assert format_duration(given) == written


@pytest.mark.parametrize(
    "given",
    ["", "30", "soon", "-5m", "1 5m", "1m s", "5mm", "1.2.3s", "9" * 400 + "d", -1, float("nan"), True, None],
)
def test_what_is_no_duration_is_refused(given):
    with pytest.raises(InvalidArgumentError, match="is no duration"):
        parse_duration(given)


@given(st.timedeltas(min_value=timedelta(), max_value=timedelta(days=3650)))
def test_what_is_written_is_read_back(duration):
    assert parse_duration(format_duration(duration)) == duration

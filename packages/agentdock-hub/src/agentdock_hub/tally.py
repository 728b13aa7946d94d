"""Tokens and cost."""

from datetime import date

from agentdock_contracts import Contract, Usage


class Tally(Contract):
    """What some model calls consumed. The four kinds of tokens don't overlap."""

    calls: int = 0
    unpriced_calls: int = 0
    """Calls whose cost is missing from `cost`, wholly or in part."""
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost: float = 0
    """In US dollars."""

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: round(value + vars(other)[name], 10) for name, value in vars(self).items()})

    def __sub__(self, other: "Tally") -> "Tally":
        return self + Tally(**{name: -value for name, value in vars(other).items()})


class DailyUsage(Contract):
    """What one model consumed on one day, in UTC."""

    day: date
    model: str
    usage: Tally


def tally_of(usage: Usage) -> Tally:
    read, written = usage.cached_input_tokens or 0, usage.cache_write_tokens or 0
    return Tally(
        calls=usage.requests,
        unpriced_calls=usage.unpriced_requests,
        input_tokens=max((usage.input_tokens or 0) - read - written, 0),
        output_tokens=usage.output_tokens or 0,
        cache_read_tokens=read,
        cache_write_tokens=written,
        cost=usage.cost or 0,
    )

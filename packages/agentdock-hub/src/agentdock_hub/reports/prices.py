"""The cost of a wrapped client's call, by the list prices in genai-prices."""

from datetime import datetime

from genai_prices import Usage, calc_price

from ..tally import Tally
from .wire import CostRecorded, Counts

_STANDARD_TERMS = ("standard", "global", "not_available")


def priced(event: CostRecorded, at: datetime) -> Tally:
    """A call counts as unpriced if any part of its cost is missing. The known part is still added."""
    given = {"speed": event.speed, "service_tier": event.service_tier, "inference_geo": event.inference_geo}
    terms = {name: value for name, value in given.items() if value and value not in _STANDARD_TERMS}
    try:
        # Each iteration is priced alone, since a long context has rates of its own.
        parts = [_price(counts, event.model, terms, at) for counts in event.iterations or [event]]
    except (LookupError, ValueError):
        parts = [(0, False)]
    return Tally(
        calls=1,
        unpriced_calls=int(event.partial or not all(whole for _, whole in parts)),
        input_tokens=event.input_tokens,
        output_tokens=event.output_tokens,
        cache_read_tokens=event.cache_read_tokens,
        cache_write_tokens=event.cache_write_tokens,
        cost=sum(cost for cost, _ in parts),
    )


def _price(counts: Counts, model: str, terms: dict[str, str], at: datetime) -> tuple[float, bool]:
    """The cost, and whether the list has a price for all of it."""
    usage = Usage(
        input_tokens=counts.input_tokens + counts.cache_read_tokens + counts.cache_write_tokens,
        output_tokens=counts.output_tokens,
        cache_read_tokens=counts.cache_read_tokens,
        cache_write_tokens=counts.cache_write_tokens,
        cache_write_1h_tokens=counts.cache_write_hour_tokens,
        web_searches=counts.web_searches,
    )
    price = calc_price(usage, model, genai_request_timestamp=at, price_context=terms)
    # The library passes over a count or a term that it has no price for.
    extras = {
        "cache_write_1h_mtok": counts.cache_write_hour_tokens,
        "web_searches_kcount": counts.web_searches,
    }
    whole = all(getattr(price.model_price, rate, None) is not None for rate, used in extras.items() if used)
    standard = price.model.get_prices(at)
    whole &= all(price.model.get_prices(at, {name: value}) != standard for name, value in terms.items())
    return float(price.total_price), whole

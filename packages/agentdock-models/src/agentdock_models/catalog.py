"""Prices and context windows, from the data that genai-prices ships. Nothing here uses the network."""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, lru_cache, reduce
from operator import add
from typing import TYPE_CHECKING

from agentdock_contracts import Usage

from .metering import Meter, Tokens

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo, Provider

_STANDARD_TERMS = (None, "default", "auto", "standard", "on_demand", "global", "not_available")
_FEE_UNITS = ("web_searches", "storage_searches")
# These search the web in every call, for a fee that no reply mentions.
_ALWAYS_SEARCHES = re.compile("search-(preview|api)")
_RESERVES_OUTPUT = re.compile(r"\bgpt-([5-9]|daybreak)")


@dataclass(frozen=True, slots=True)
class CatalogEntry:
    """What is known of one model, found by its provider's id or address when it is first needed."""

    name: str
    provider_id: str | None = None
    url: str | None = None

    def context_window(self) -> int | None:
        vendor, _, name = self.name.partition("/")
        if (found := _find(self)) and found[1].context_window:
            return input_limit(self.name, found[1].context_window)
        if self.provider_id == "openrouter" and name:
            return CatalogEntry(name.partition(":")[0], vendor).context_window()
        return None

    async def usage(self, meter: Meter) -> Usage:
        """What was metered, with its cost. If any of it has no price, the calls count as unpriced."""
        passes = meter.tokens or [Tokens()]
        listed = (self.provider_id or self.url) and any(tokens.cost is None for tokens in passes)
        if listed and not _load.cache_info().currsize:
            await asyncio.to_thread(_load)  # It would hold up every other session.
        # The fees are priced with the first pass.
        usages = [self._usage(tokens, {} if at else meter.fees or {}) for at, tokens in enumerate(passes)]
        usage = reduce(add, usages)
        if len(passes) == meter.requests == 1:
            return usage
        unreported = min(usage.unreported_requests, meter.requests)
        unpriced = meter.requests if usage.cost is None else min(usage.unpriced_requests, meter.requests)
        counts = {
            "requests": meter.requests,
            "unreported_requests": unreported,
            "unpriced_requests": unpriced,
        }
        return usage.model_copy(update=counts)

    def _usage(self, tokens: Tokens, fees: Mapping[str, int]) -> Usage:
        if tokens.input is None and tokens.output is None:
            return Usage(requests=1, unreported_requests=1, cost=tokens.cost)
        if tokens.input is not None and tokens.total and tokens.total - tokens.input > (tokens.output or 0):
            # xAI and Gemini bill reasoning as output, but count it only in the total.
            tokens = replace(tokens, output=tokens.total - tokens.input)
        cost, whole = self._list_price(tokens, fees) if tokens.cost is None else (tokens.cost, True)
        return Usage(
            requests=1,
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            total_tokens=(tokens.input or 0) + (tokens.output or 0),
            cached_input_tokens=tokens.cached,
            cache_write_tokens=tokens.cache_write,
            reasoning_tokens=tokens.reasoning,
            cost=cost,
            unpriced_requests=0 if whole else 1,
        )

    def _list_price(self, tokens: Tokens, fees: Mapping[str, int]) -> tuple[float | None, bool]:
        """The price of what has one, and whether that is everything."""
        found = _find(replace(self, name=tokens.model) if tokens.model else self)
        if found is None or tokens.input is None or tokens.output is None:
            return None, False
        import genai_prices

        provider, model = found
        parts = {
            "cache_read_tokens": tokens.cached,
            "cache_write_tokens": tokens.cache_write,
            "cache_write_1h_tokens": tokens.cache_write_1h,
            "input_audio_tokens": tokens.audio,
            "output_audio_tokens": tokens.output_audio,
            **{unit: fees.get(unit) for unit in _FEE_UNITS},
        }
        terms = {key: value for key, value in tokens.terms.items() if value and value not in _STANDARD_TERMS}
        try:
            counts = {name: count for name, count in parts.items() if count}
            usage = genai_prices.Usage(input_tokens=tokens.input, output_tokens=tokens.output, **counts)
            price = model.calc_price(usage, provider, price_context=terms or None)
        except ValueError:  # The provider's figures contradict each other.
            return None, False
        needed = [f"{unit}_kcount" for unit in fees] + ["cache_write_1h_mtok"] * bool(tokens.cache_write_1h)
        whole = (
            all(getattr(price.model_price, key, None) is not None for key in needed)
            and all(_has_price_for(model, key, value) for key, value in terms.items())
            and not _ALWAYS_SEARCHES.search(self.name)
        )
        return float(price.total_price), whole


def input_limit(name: str, window: int) -> int:
    """How much of a window a request may fill. GPT-5 and later keep 128,000 tokens for the reply."""
    return window - 128_000 if window >= 400_000 and _RESERVES_OUTPUT.search(name) else window


def _has_price_for(model: "ModelInfo", term: str, value: str) -> bool:
    now = datetime.now(UTC)
    return model.get_prices(now, {term: value}) != model.get_prices(now)


@cache
def _load() -> "DataSnapshot":
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot()


@lru_cache(maxsize=1024)
def _find(entry: CatalogEntry) -> "tuple[Provider, ModelInfo] | None":
    """Models that are made for each run share the look-up."""
    if not (entry.provider_id or entry.url):
        return None
    try:
        return _load().find_provider_model(entry.name, None, entry.provider_id, entry.url)
    except LookupError:
        return None

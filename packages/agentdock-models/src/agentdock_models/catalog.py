"""Prices and context windows, from the data that genai-prices ships. Nothing here uses the network."""

import asyncio
from functools import cached_property
from typing import TYPE_CHECKING

from .assembler import Tokens

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider


class Listing:
    """What is known of one model, found by its provider's id or address when it is first needed."""

    def __init__(self, name: str, *, provider_id: str | None = None, url: str | None = None) -> None:
        self._name = name
        self._provider_id = provider_id
        self._url = url

    def context_window(self) -> int | None:
        vendor, _, name = self._name.partition("/")
        if self._found and self._found[1].context_window:
            return self._found[1].context_window
        if self._provider_id == "openrouter" and name:
            return Listing(name.partition(":")[0], provider_id=vendor).context_window()
        return None

    async def cost(self, tokens: Tokens) -> float | None:
        if not (self._provider_id or self._url) or tokens.input is None or tokens.output is None:
            return None
        # The first look-up loads all the data, which would hold up every other session.
        found = self._found if "_found" in vars(self) else await asyncio.to_thread(lambda: self._found)
        if found is None:
            return None
        from genai_prices import Usage

        provider, model = found
        parts = {
            "cache_read_tokens": tokens.cached,
            "cache_write_tokens": tokens.cache_write,
            "input_audio_tokens": tokens.audio,
        }
        context = {"service_tier": tokens.tier} if tokens.tier not in (None, "default") else None
        try:
            counts = {name: count for name, count in parts.items() if count}
            usage = Usage(input_tokens=tokens.input, output_tokens=tokens.output, **counts)
            return float(model.calc_price(usage, provider, price_context=context).total_price)
        except ValueError:  # The provider's figures contradict each other.
            return None

    @cached_property
    def _found(self) -> "tuple[Provider, ModelInfo] | None":
        if not (self._provider_id or self._url):
            return None
        from genai_prices.data_snapshot import get_snapshot

        try:
            return get_snapshot().find_provider_model(self._name, None, self._provider_id, self._url)
        except LookupError:
            return None

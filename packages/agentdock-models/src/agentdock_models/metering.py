"""What a provider bills for one reply: tokens, and the work of its own tools."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from agentdock_contracts import Json

from .values import as_count

# These cost only the tokens that they add. Any other tool is taken to have a fee.
_FREE_TOOLS = ("mcp", "tool_search", "web_fetch", "advisor", "function", "custom_tool", "apply_patch")
_FEES = {"web_search": "web_searches", "file_search": "storage_searches"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Tokens:
    """What a provider reported for one call, in the terms of `Usage`."""

    input: int | None = None
    output: int | None = None
    total: int | None = None
    audio: int | None = None
    """The part of `input` that is audio, which has a price of its own."""
    output_audio: int | None = None
    cached: int | None = None
    cache_write: int | None = None
    cache_write_1h: int | None = None
    """The part of `cache_write` that is kept for an hour, which costs more."""
    reasoning: int | None = None
    cost: float | None = None
    """What the provider says that it charged, in US dollars. It replaces the list price."""
    model: str | None = None
    """Set if these tokens are another model's, such as an advisor's."""
    terms: Mapping[str, str | None] = field(default_factory=dict)
    """What changes the price, such as `{"service_tier": "flex"}`."""


@dataclass(slots=True)
class Meter:
    """Everything that one reply consumed."""

    tokens: list[Tokens] = field(default_factory=list)
    """More than one if the provider worked in several passes, each of which is priced by itself."""
    requests: int = 1
    """More than one if the provider paused the reply, and was asked to go on."""
    fees: Counter[str] | None = None
    """Uses of the provider's own tools, by genai-prices' unit. Any other name has no price."""
    context_tokens: int | None = None
    """The size of the request, if the provider worked in several passes."""

    def charge(self, unit: str, uses: int = 1) -> None:
        """Count something that has a fee of its own."""
        self.fees = self.fees or Counter()
        self.fees[unit] += uses

    def charge_for(self, item: Mapping[str, Json]) -> None:
        """Count an item of a Responses reply or a block of Anthropic's, if it is a tool with a fee."""
        kind = str(item.get("type"))
        if kind == "server_tool_use":
            tool = str(item.get("name"))
        elif kind.endswith("_call"):
            tool = kind.removesuffix("_call")
        else:
            return
        reads_a_page = tool == "web_search" and (item.get("action") or {}).get("type", "search") != "search"
        if not (reads_a_page or tool.startswith(_FREE_TOOLS)):
            self.charge(_FEES.get(tool, tool))

    def read_anthropic(self, reports: list[tuple[dict[str, Json], dict[str, Json]]]) -> None:
        """Take Anthropic's first and last `usage` of each request, in place of what the blocks told.

        The last has the totals, and only the first has the lifetime of cache writes.
        """
        usages = [first | {k: v for k, v in last.items() if v is not None} for first, last in reports]
        self.tokens = [tokens for usage in usages for tokens in _anthropic_passes(usage)]
        used = [usage["server_tool_use"] for usage in usages if usage.get("server_tool_use")]
        if len(self.tokens) > 1 or used:
            # An advisor's pass and a compaction read other text than the next request will hold.
            passes = usages[-1].get("iterations") or ()
            own = [each for each in passes if str(each.get("type")).endswith("message")]
            self.context_tokens = _anthropic_input(own[-1] if own else reports[-1][0] or usages[-1])
        if used and self.fees:
            del self.fees["web_searches"]  # A search that failed has a block, and no fee.
        for name, uses in [pair for counts in used for pair in counts.items()]:
            tool = name.removesuffix("_requests")
            if as_count(uses) and not tool.startswith(_FREE_TOOLS):
                self.charge(_FEES.get(tool, tool), uses)


def _anthropic_passes(usage: dict[str, Json]) -> list[Tokens]:
    """The figures at the top leave out compaction and advisors, which only `iterations` has."""
    terms = {key: usage.get(key) for key in ("service_tier", "speed", "inference_geo")}
    passes = []
    hour_long = _hour_long(usage)
    for each in usage.get("iterations") or [usage]:
        written = as_count(each.get("cache_creation_input_tokens"))
        for_an_hour = _hour_long(each) if each.get("cache_creation") else min(hour_long, written or 0)
        hour_long = max(hour_long - for_an_hour, 0)
        passes.append(
            Tokens(
                input=_anthropic_input(each),
                output=as_count(each.get("output_tokens")),
                cached=as_count(each.get("cache_read_input_tokens")),
                cache_write=written,
                cache_write_1h=for_an_hour,
                model=each.get("model"),
                terms=terms,
            )
        )
    thinking = as_count((usage.get("output_tokens_details") or {}).get("thinking_tokens"))
    return [replace(passes[0], reasoning=thinking), *passes[1:]]


def _anthropic_input(usage: dict[str, Json]) -> int | None:
    fresh = as_count(usage.get("input_tokens"))
    cached = [as_count(usage.get(f"cache_{kind}_input_tokens")) or 0 for kind in ("read", "creation")]
    return None if fresh is None else fresh + sum(cached)


def _hour_long(usage: dict[str, Json]) -> int:
    return as_count((usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens")) or 0

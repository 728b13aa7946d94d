"""What the hub needs to price a call, from the `usage` that Anthropic sends."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from .api import Json

_TOKENS = {
    "inputTokens": "input_tokens",
    "outputTokens": "output_tokens",
    "cacheReadTokens": "cache_read_input_tokens",
    "cacheWriteTokens": "cache_creation_input_tokens",
}
_HOURLY = "cacheWriteHourTokens"
_TERMS = {"speed": "speed", "serviceTier": "service_tier", "inferenceGeo": "inference_geo"}
_KNOWN_REQUESTS = ("web_search_requests", "web_fetch_requests")
"""Searches are counted, and fetches are free."""


def costs_of(
    usage: Json, counted: Json, model: str, blocks: Iterable[Json], *, stopped: bool
) -> Iterator[Json]:
    """An event for each model, with what `usage` has beyond `counted`, an earlier state of it."""
    # The count of output tokens comes with the stop reason.
    partial = not stopped or _has_other_charges(usage, blocks)
    terms = {ours: str(usage[theirs]) for ours, theirs in _TERMS.items() if usage.get(theirs)}
    earlier = _iterations(counted, model)
    for name, iterations in _iterations(usage, model).items():
        fresh = _total(iterations) - _total(earlier[name])
        event = {"type": "cost_recorded", "model": name, **_figures(fresh), **terms, "partial": partial}
        if len(iterations) > 1 and not counted:
            event["iterations"] = list(map(_figures, iterations))
        if fresh:
            yield event


def unknown_cost(model: str) -> Json:
    """For a call that Anthropic accepted, and whose usage was never seen."""
    return {"type": "cost_recorded", "model": model, **_figures(Counter()), "partial": True}


def _has_other_charges(usage: Json, blocks: Iterable[Json]) -> bool:
    """Whether a tool ran at Anthropic whose charge isn't in the usage. Code execution is billed by time."""
    requests = usage.get("server_tool_use") or {}
    return any(count for name, count in requests.items() if name not in _KNOWN_REQUESTS) or any(
        block["type"] == "server_tool_use" and block["name"].endswith("code_execution") for block in blocks
    )


def _iterations(usage: Json, model: str) -> defaultdict[str, list[Counter[str]]]:
    """By model. Where iterations are listed, the totals leave out compaction and other models."""
    found: defaultdict[str, list[Counter[str]]] = defaultdict(list)
    hourly = _hourly(usage)
    for part in usage.get("iterations") or [usage]:
        counts = Counter({ours: part.get(theirs) or 0 for ours, theirs in _TOKENS.items()})
        if part.get("cache_creation"):
            counts[_HOURLY] = _hourly(part)
        elif part.get("type") == "message":  # Only the totals say how long these are cached.
            counts[_HOURLY] = min(hourly, counts["cacheWriteTokens"])
            hourly -= counts[_HOURLY]
        found[part.get("model") or model].append(counts)
    if searches := (usage.get("server_tool_use") or {}).get("web_search_requests"):
        (found.get(model) or next(iter(found.values())))[-1]["webSearches"] = searches
    return found


def _hourly(usage: Json) -> int:
    return (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0


def _total(iterations: list[Counter[str]]) -> Counter[str]:
    return sum(iterations, Counter())


def _figures(counts: Counter[str]) -> Json:
    return dict.fromkeys(_TOKENS, 0) | +counts

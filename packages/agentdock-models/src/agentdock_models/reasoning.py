"""Translates `reasoning_effort` for each family of models."""

import re
from collections.abc import Sequence
from typing import get_args

from agentdock_contracts import InvalidArgumentError, Json

from .options import Effort

_ORDER: tuple[str, ...] = get_args(Effort)
_BUDGETS = {"minimal": 1_024, "low": 2_048, "medium": 8_192, "high": 16_384, "xhigh": 24_576, "max": 24_576}
_MIN_BUDGET = 1_024

# The first pattern that matches tells a model's levels. Newer models have them all but `minimal`.
_OPENAI_LEVELS = {
    r"^(o\d|codex-mini)": ("low", "medium", "high"),
    r"^gpt-5(-|$)": ("minimal", "low", "medium", "high"),
    r"^gpt-5\.1(-|$)": ("none", "low", "medium", "high"),
    r"^gpt-5\.[2-5](-|$)": ("none", "low", "medium", "high", "xhigh"),
    r"^gpt-6.*-astra|^gpt-6\.\d+-sol": ("low", "medium", "high", "xhigh", "max"),
    r"^gpt-([5-9]|daybreak)": ("none", "low", "medium", "high", "xhigh", "max"),
}
# Claude up to 4.5 takes a budget of tokens. So do other makers' servers that speak its protocol.
_CLAUDE_ADAPTS = re.compile(r"claude-[a-z]+-(4[-.][6-9]|[5-9])(?!\d)")
_CLAUDE_ALWAYS_THINKS = re.compile(r"claude-(fable|mythos|(opus|sonnet)-(5[-.][6-9]|[6-9]))")


def nearest(effort: Effort, levels: Sequence[str]) -> str:
    """The level that is closest to `effort`. Of two it is the higher, so that some never becomes none."""
    wanted = _ORDER.index(effort)
    known = [level for level in reversed(_ORDER) if level in levels]
    return min(known, key=lambda level: abs(_ORDER.index(level) - wanted), default=effort)


def openai_effort(name: str, effort: Effort) -> str:
    """OpenAI refuses a level that the model doesn't have."""
    return nearest(effort, next((v for pattern, v in _OPENAI_LEVELS.items() if re.match(pattern, name)), ()))


def claude_thinking(name: str, effort: Effort, max_tokens: int) -> dict[str, Json]:
    """The fields of a request to Claude."""
    if effort == "none" and not _CLAUDE_ALWAYS_THINKS.search(name):
        return {"thinking": {"type": "disabled"}}
    if _CLAUDE_ADAPTS.search(name):
        levels = ["low", "medium", "high", "max", *([] if re.search("4[-.]6", name) else ["xhigh"])]
        # The newer models show none of their reasoning unless they are asked to.
        thinking = {"type": "adaptive", "display": "summarized"}
        return {"thinking": thinking, "output_config": {"effort": nearest(effort, levels)}}
    if max_tokens <= _MIN_BUDGET:
        raise InvalidArgumentError(f"With reasoning_effort, {name} needs max_tokens above {_MIN_BUDGET:,}.")
    # Reasoning counts towards `max_tokens`, so a quarter is left for the answer.
    budget = max(min(_BUDGETS.get(effort, 0), max_tokens * 3 // 4), _MIN_BUDGET)
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def gemini_thinking(name: str, effort: Effort, levels: Sequence[str]) -> dict[str, Json]:
    """The arguments of a call to `ChatGoogleGenerativeAI`. `levels` are those of the model, if known."""
    shown = {} if effort == "none" else {"include_thoughts": True}
    if "gemini-2" in name:
        least = 128 if "pro" in name else 0
        return {"thinking_budget": _BUDGETS.get(effort, least), **shown}
    return {"thinking_level": nearest(effort, levels or ("low", "high")), **shown}

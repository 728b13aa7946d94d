"""From a tier and a provider to a model."""

from typing import get_args

from agentdock_contracts import InvalidArgumentError
from agentdock_models import AgentDockModel

from .config import chosen_provider, load_config, variable
from .settings import BUILT_IN_PROVIDERS, Config, Tier

_DEFAULTS: dict[str, dict[Tier, str]] = {
    "openrouter": {
        "fast": "google/gemini-3.1-flash-lite",
        "standard": "google/gemini-3-flash-preview",
        "reasoning": "deepseek/deepseek-v4-pro-0813",
        "powerful": "z-ai/glm-4.7",
    },
    "openai": {
        "fast": "gpt-6-luna",
        "standard": "gpt-5.4-mini",
        "reasoning": "gpt-5.4",
        "powerful": "gpt-5.4",
    },
    "ollama": {"fast": "qwen3:4b", "standard": "qwen3:8b", "reasoning": "qwen3:14b", "powerful": "qwen3:32b"},
}
_OLLAMA_WINDOW = 32_768
"""The window that Ollama serves unasked can be smaller than the tools' descriptions."""


def resolve_model(
    tier: Tier = "standard", *, provider: str | None = None, config: Config | None = None
) -> AgentDockModel:
    """The model of a tier, by `config` or else by `load_config()`."""
    if tier not in get_args(Tier):
        raise InvalidArgumentError(f"There is no tier {tier!r}. Use {', '.join(get_args(Tier))}.")
    config = config or load_config()
    try:
        return _resolve(tier, provider or chosen_provider(config.models), config)
    except InvalidArgumentError as error:
        if config.held_back is None:
            raise
        raise InvalidArgumentError(f"{error} {config.held_back}") from None


def _resolve(tier: Tier, provider: str | None, config: Config) -> AgentDockModel:
    models = config.models
    if provider is None:
        raise InvalidArgumentError(
            "No model is set up. Set OPENROUTER_API_KEY or OPENAI_API_KEY, or OLLAMA_ENABLED=true for a "
            "local model, or configure models.defaultProvider."
        )
    if provider not in (known := [*BUILT_IN_PROVIDERS, *models.custom_providers]):
        raise InvalidArgumentError(
            f"There is no provider {provider!r}. Use one of {known}, or add it to models.customProviders."
        )
    name = getattr(models.tiers, tier) or _DEFAULTS.get(provider, {}).get(tier)
    if name is None:
        raise InvalidArgumentError(
            f"Provider {provider!r} has no {tier} model. Set models.tiers.{tier} or "
            f"AGENT_SDK_MODEL_{tier.upper()}."
        )
    window = models.context_window or (_OLLAMA_WINDOW if provider == "ollama" else None)
    if (custom := models.custom_providers.get(provider)) is None:
        # A model that the user named may be one that can't reason.
        effort = "high" if tier == "reasoning" and not models.tiers.reasoning else None
        return AgentDockModel.create(f"{provider}:{name}", context_window=window, reasoning_effort=effort)
    if not (key := variable(custom.api_key_env)) and custom.api_key_env:
        raise InvalidArgumentError(f"Provider {provider!r} needs an API key. Set {custom.api_key_env}.")
    return AgentDockModel.openai_compatible(
        name, base_url=custom.base_url, api_key=key or None, context_window=window
    )

"""The default models, against the catalogs that are installed."""

import pytest
from langchain_openai.data._profiles import _PROFILES as OPENAI_MODELS

from agentdock_toolkit import load_config, resolve_model
from support.provider.asking import ask


@pytest.fixture
def resolve(provider, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for variable, value in (provider.env | {"AGENT_SDK_HOME": str(tmp_path)}).items():
        monkeypatch.setenv(variable, value)
    provider.script = lambda _: "Hi"
    return lambda tier, name, **tiers: resolve_model(
        tier, provider=name, config=load_config(overrides={"models": {"tiers": tiers}})
    )


@pytest.mark.parametrize("name", ["openrouter", "openai"])
@pytest.mark.parametrize("tier", ["fast", "standard", "reasoning", "powerful"])
async def test_each_default_has_a_price_and_is_not_being_retired(resolve, name, tier):
    model = resolve(tier, name)
    assert (await ask(model)).usage.cost > 0
    assert name != "openai" or OPENAI_MODELS[model.name].get("status") is None


@pytest.mark.parametrize("name", ["openrouter", "openai"])
async def test_the_reasoning_tier_reasons_unless_the_user_named_its_model(provider, resolve, name):
    for model in (
        resolve("reasoning", name),
        resolve("powerful", name),
        resolve("reasoning", name, reasoning="mine"),
    ):
        await ask(model)
    assert [body.get("reasoning") for body in provider.requests] == [{"effort": "high"}, None, None]

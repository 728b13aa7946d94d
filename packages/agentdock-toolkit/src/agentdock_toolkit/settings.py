"""The keys of the configuration, each in camelCase or snake_case."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import (
    AliasChoices,
    AliasGenerator,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StringConstraints,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel

from .trust import HeldBack

Tier: TypeAlias = Literal["fast", "standard", "reasoning", "powerful"]
BUILT_IN_PROVIDERS = ("openrouter", "openai", "ollama")

_Text: TypeAlias = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[^\x00]+$")]
_Count: TypeAlias = Annotated[int, Field(ge=1, le=10**9, strict=True)]


class _Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=AliasGenerator(validation_alias=lambda name: AliasChoices(to_camel(name), name)),
    )

    @model_validator(mode="before")
    @classmethod
    def _skip_blanks(cls, data: Any) -> Any:
        """In YAML, a section whose lines are all commented out is null."""
        if not isinstance(data, dict):
            return data
        for name in cls.model_fields:
            if "_" in name and name in data and to_camel(name) in data:
                raise ValueError(f"the key {name!r} is given twice, also as {to_camel(name)!r}")
        known = {spelling for name in cls.model_fields for spelling in (name, to_camel(name))}
        return {key: value for key, value in data.items() if value is not None or key not in known}


class CustomProvider(_Section):
    """A server that speaks Chat Completions."""

    base_url: Annotated[_Text, Field(pattern=r"^https?://\S+$")] = Field(
        validation_alias=AliasChoices("baseURL", "baseUrl", "base_url")
    )
    api_key_env: Annotated[_Text, Field(pattern=r"^[A-Za-z_]\w*$")] | None = None


class Tiers(_Section):
    """The model's name for each tier, in place of the provider's default."""

    fast: _Text | None = None
    standard: _Text | None = None
    reasoning: _Text | None = None
    powerful: _Text | None = None


class Models(_Section):
    """Which provider and models are used."""

    default_provider: _Text | None = None
    tiers: Tiers = Tiers()
    custom_providers: dict[str, CustomProvider] = Field(default_factory=dict)
    context_window: Annotated[int, Field(ge=4096, le=10**9, strict=True)] | None = None
    """A tiny one would have each summary made a few characters at a time, with a model call for each."""

    @field_validator("custom_providers")
    @classmethod
    def _keep_built_in_names(cls, providers: dict[str, CustomProvider]) -> dict[str, CustomProvider]:
        if taken := providers.keys() & BUILT_IN_PROVIDERS:
            raise ValueError(f"{min(taken)} is a built-in provider, so choose another name")
        return providers


class ShellSettings(_Section):
    """Of `shell` and `background`."""

    timeout: _Count = 120_000
    """In milliseconds."""
    sandbox: StrictBool = True
    network: StrictBool = False
    env: tuple[_Text, ...] = ()
    readable: tuple[_Text, ...] = ()


class GlobSettings(_Section):
    """Of `glob`."""

    max_files: _Count = 100


class BrowserSettings(_Section):
    """Of `browser`."""

    executable: _Text | None = None
    allowed_origins: tuple[_Text, ...] = ()
    timeout: _Count = 30_000
    """In milliseconds."""
    chromium_sandbox: StrictBool = True


class Tools(_Section):
    """The built-in tools' settings."""

    shell: ShellSettings = ShellSettings()
    glob: GlobSettings = GlobSettings()
    browser: BrowserSettings = BrowserSettings()


class WorkspaceSettings(_Section):
    """More files to guard. Every layer of the configuration adds to these lists."""

    secrets: tuple[_Text, ...] = ()
    protected: tuple[_Text, ...] = ()


class Layer(_Section):
    """What one source of configuration may say."""

    models: Models = Models()
    tools: Tools = Tools()
    workspace: WorkspaceSettings = WorkspaceSettings()
    max_steps: _Count = 25


class Config(Layer):
    """The settings in force."""

    file: Path | None = None
    """The configuration file that was read."""
    held_back: HeldBack | None = None
    """What that file sets in vain until it is trusted."""

"""The configuration cascade: the environment, then a file, then `configure`, then the defaults."""

import os
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any, TypeAlias

from .documents import DocumentError, find_file, parse_json, parse_yaml, read_document, validated
from .settings import Config, Layer, Models
from .trust import screen
from .workspace.protection import CONFIG_FILES

_Values: TypeAlias = dict[str, Any]

_configured: _Values = {}
"""The toolkit's only process-wide state."""


def configure(settings: Mapping[str, Any] | Config | None) -> None:
    """Add settings for the whole process, below the file and the environment. `None` removes them all."""
    global _configured
    _configured = {} if settings is None else _merge(_configured, _checked("configure()", settings))


def load_config(
    path: str | os.PathLike[str] | None = None,
    *,
    workspace_root: str | os.PathLike[str] = ".",
    overrides: Mapping[str, Any] | None = None,
) -> Config:
    """The settings in force. `overrides` beat every other source.

    The file is `path`, or what `AGENT_SDK_CONFIG` names, or the first that `workspace_root` has. Only the
    last kind needs trust: `held_back` of the result has what doesn't apply until then.
    """
    above = _merge(_environment(), _checked("config", overrides or {}))
    named = path or os.environ.get("AGENT_SDK_CONFIG")
    file = Path(named).expanduser().absolute() if named else _discover(workspace_root)
    given: _Values = {}
    held_back = None
    if file:
        text, given = _read(file)
        if not named:
            given, held_back = screen(file, text, given, _without_file(above))
    values = reduce(_merge, [_configured, given, above])
    return Config.model_validate({**values, "file": file, "held_back": held_back})


def chosen_provider(models: Models) -> str | None:
    """The default provider, or else the first for which the environment is set up."""
    ready = {
        "openrouter": variable("OPENROUTER_API_KEY"),
        "openai": variable("OPENAI_API_KEY"),
        "ollama": variable("OLLAMA_ENABLED").lower() in ("1", "true", "yes", "on"),
        **{name: variable(each.api_key_env) for name, each in models.custom_providers.items()},
    }
    return models.default_provider or next((name for name in ready if ready[name]), None)


def variable(name: str | None) -> str:
    return os.environ.get(name, "").strip() if name else ""


def _without_file(above: _Values) -> _Values:
    """Every setting as it would be with no file."""
    layer = Layer.model_validate(_merge(_configured, above))
    return _merge(layer.model_dump(), {"models": {"default_provider": chosen_provider(layer.models)}})


def _discover(workspace_root: str | os.PathLike[str]) -> Path | None:
    return find_file(Path(workspace_root).expanduser().resolve(), *CONFIG_FILES)


def _read(file: Path) -> tuple[str, _Values]:
    if not os.path.exists(file):
        raise DocumentError(file, "there is no such file.")
    text = read_document(file).text
    parse = parse_json if file.suffix.lower() == ".json" else parse_yaml
    return text, _checked(file, parse(file, text))


def _environment() -> _Values:
    values: _Values = {}
    for name in os.environ:
        if not name.startswith("AGENT_SDK_") or not (value := variable(name)):
            continue
        if name == "AGENT_SDK_DEFAULT_PROVIDER":
            given: _Values = {"models": {"default_provider": value}}
        elif name == "AGENT_SDK_MAX_STEPS":
            given = {"max_steps": int(value) if value.isdecimal() else value}
        elif name.startswith("AGENT_SDK_MODEL_"):
            given = {"models": {"tiers": {name.removeprefix("AGENT_SDK_MODEL_").lower(): value}}}
        else:
            continue
        values = _merge(values, _checked(name, given))
    return values


def _checked(source: Path | str, settings: object) -> _Values:
    """The keys that one source sets, in snake_case."""
    return validated(Layer, source, settings).model_dump(include={*Layer.model_fields}, exclude_unset=True)


def _merge(lower: _Values, higher: _Values, section: str = "") -> _Values:
    merged = {**lower, **higher}
    for key in lower.keys() & higher.keys():
        if section == "workspace":
            merged[key] = (*lower[key], *higher[key])
        # A provider is replaced whole, or one layer's key would go to another layer's address.
        elif isinstance(higher[key], dict) and section != "custom_providers":
            merged[key] = _merge(lower[key], higher[key], key)
    return merged

"""A file that came with a workspace can't redirect a key or loosen a rule until the user trusts it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic.alias_generators import to_camel

from .documents import file_errors, printable
from .home import digest, home_folder, make_private

# Any other setting is held back, so a new key is safe before anyone has thought about it.
_HARMLESS = {
    "max_steps",
    "models.context_window",
    "models.tiers",
    "tools.browser.timeout",
    "tools.glob",
    "tools.shell.timeout",
    "workspace",
}
# The sandbox is not here: with it, commands run that would otherwise need approval.
_STRICTER: list[tuple[str, object]] = [
    ("tools.browser.allowed_origins", ()),
    ("tools.browser.chromium_sandbox", True),
    ("tools.shell.env", ()),
    ("tools.shell.network", False),
    ("tools.shell.readable", ()),
]
_SECTIONS = {"models", "tools", "tools.shell", "tools.browser"}


@dataclass(frozen=True, kw_only=True)
class HeldBack:
    """The settings of a workspace's file that don't apply yet. As text, it tells the user what to do."""

    file: Path
    settings: dict[str, Any]
    """The values, by keys such as `tools.shell.network`."""
    digest: str
    """Of the file's path and of the content that had these settings."""

    def __str__(self) -> str:
        return printable(
            f"{self.file} isn't trusted, so these settings don't apply: {', '.join(self.settings)}. "
            "Read the file. If you agree with it, run `agentdock-agent trust` in its folder."
        )


def trust_config(held_back: HeldBack) -> None:
    """Trust a file as it was when `load_config` reported `held_back`. An edited file isn't trusted."""
    record = _record(held_back.digest)
    with file_errors(record):
        make_private(record.parent)
        record.write_bytes(bytes(held_back.file) + b"\n")


def screen(
    file: Path, text: str, given: dict[str, Any], in_force: dict[str, Any]
) -> tuple[dict[str, Any], HeldBack | None]:
    """The settings that may apply, and the rest. `in_force` has each one's value without this file."""
    fingerprint = digest(f"{file}\0{text}")
    if _record(fingerprint).is_file():
        return given, None
    # Model names that are meant for one provider would fail at another.
    provider = in_force["models"]["default_provider"]
    foreign = provider is not None and given.get("models", {}).get("default_provider", provider) != provider
    harmless = _HARMLESS - {"models.tiers", "models.context_window"} if foreign else _HARMLESS
    held: dict[str, Any] = {}

    def keep(section: dict[str, Any], current: dict[str, Any], prefix: str) -> dict[str, Any]:
        kept = {}
        for name, value in section.items():
            if (key := prefix + name) in _SECTIONS:
                kept[name] = keep(value, current[name], f"{key}.")
            elif key in harmless or value == current[name] or (key, value) in _STRICTER:
                kept[name] = value
            else:
                held[prefix + to_camel(name)] = value
        return kept

    kept = keep(given, in_force, "")
    return kept, HeldBack(file=file, settings=held, digest=fingerprint) if held else None


def _record(fingerprint: str) -> Path:
    return home_folder() / "trusted" / fingerprint

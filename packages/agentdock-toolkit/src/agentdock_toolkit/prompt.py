"""Puts the system prompt together. Its wording is in `prompts.yaml`."""

from collections.abc import Sequence
from importlib.resources import files
from itertools import accumulate
from typing import Any

import yaml

from agentdock_contracts import clean_text

from .memory import Memory, excerpt
from .skills import Skill, discover_skills
from .workspace import Workspace

WORDING: dict[str, Any] = yaml.safe_load(files("agentdock_toolkit").joinpath("prompts.yaml").read_bytes())

_SKILL_CHARS = 300
_SKILL_LIST_CHARS = 8_000


def system_prompt(
    name: str, instructions: str | None, workspace: Workspace, memory: Memory
) -> tuple[str, list[str]]:
    """The prompt, from the files as they are now, and why any of them was left out."""
    remembered, unreadable = memory.read()
    skills, broken = discover_skills(workspace)
    sections = [WORDING["agent"].format(name=name, root=workspace.root), WORDING["conduct"]]
    if instructions:
        sections += [WORDING["instructions"], instructions]
    if remembered:
        sections.append(WORDING["memory"])
        sections += [
            f"<{file}>\n{excerpt(kind, text)}\n</{file}>" for kind, (file, text) in remembered.items()
        ]
    if skills:
        sections += [WORDING["skills"], _listed(skills)]
    return clean_text("\n\n".join(sections)), [f"Skipped {problem}" for problem in unreadable + broken]


def _listed(skills: Sequence[Skill]) -> str:
    lines = [f"- {skill.name}: {skill.description}" for skill in skills]
    lines = [line if len(line) <= _SKILL_CHARS else f"{line[:_SKILL_CHARS]}…" for line in lines]
    fit = sum(total <= _SKILL_LIST_CHARS for total in accumulate(len(line) + 1 for line in lines))
    more = [WORDING["more_skills"].format(count=len(lines) - fit)] if fit < len(lines) else []
    return "\n".join(lines[:fit] + more)

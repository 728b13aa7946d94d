"""Skills: instructions in `SKILL.md` files, listed in the prompt and read when they are needed."""

import json
import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from frontmatter.default_handlers import YAMLHandler
from pydantic import AliasChoices, AliasGenerator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel

from agentdock import Tool, tool
from agentdock.ranking import rank

from .documents import DocumentError, find_file, parse_yaml, validated
from .editing import Words, as_document_error, read_inside
from .workspace import Workspace
from .workspace.paths import SKILL_FOLDERS
from .workspace.text import cut

_MAX_DEPTH = 3
_MAX_FOLDERS = 1_000
_MAX_BODY = 32_000
_MAX_FIELD = 1_024
_PROSE = re.compile(
    r"^(description|when[-_]?to[-_]?use) *:(?=\s)(.*(?:\n+[ \t].*)*)", re.MULTILINE | re.IGNORECASE
)


def _as_list(value: object) -> object:
    return [each.strip() for each in value.split(",") if each.strip()] if isinstance(value, str) else value


def _as_words(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _as_line(value: object) -> object:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        value = "; ".join(value)
    return " ".join(value.split()) if isinstance(value, str) else value


_Names: TypeAlias = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
_Words: TypeAlias = Annotated[tuple[str, ...], BeforeValidator(_as_words)]
_Line: TypeAlias = Annotated[str, BeforeValidator(_as_line)]


class _Frontmatter(BaseModel):
    """Other programs have keys of their own in these files, so an unknown one is no error."""

    model_config = ConfigDict(
        coerce_numbers_to_str=True,
        alias_generator=AliasGenerator(
            validation_alias=lambda name: AliasChoices(name.replace("_", "-"), name, to_camel(name))
        ),
    )

    name: _Line = Field(default="", max_length=100)
    description: _Line = ""
    when_to_use: _Line = ""
    tags: _Names = ()
    requires_binaries: _Words = ()
    requires_env: _Words = ()
    disable_model_invocation: bool = False


@dataclass(frozen=True, kw_only=True)
class Skill:
    """A skill whose programs and environment variables are all present."""

    name: str
    description: str
    when_to_use: str
    tags: tuple[str, ...]
    path: str
    """Of its file, from the workspace's root."""
    body: str


def discover_skills(workspace: Workspace) -> tuple[list[Skill], list[str]]:
    """The workspace's eligible skills, and why each broken one was skipped."""
    skills: dict[str, Skill] = {}
    problems: list[str] = []
    for file in _files(workspace, problems.append):
        try:
            skill = _read(workspace, file)
            if skill and (first := skills.setdefault(skill.name.casefold(), skill)).body != skill.body:
                raise DocumentError(file, f"{first.path} already has the name {skill.name!r}.")
        except DocumentError as error:
            problems.append(str(error))
    return list(skills.values()), problems


def skill_tools(workspace: Workspace) -> list[Tool]:
    """`search_skills`."""

    @tool(idempotent=True)
    def search_skills(
        query: Annotated[Words, Field(max_length=_MAX_FIELD)],
        limit: Annotated[int, Field(ge=1, le=50)] = 5,
    ) -> list[dict[str, Any]] | str:
        """Find skills, which are instructions for particular tasks, or read one.

        Args:
            query: Keywords. A skill's exact name gives its instructions.
            limit: The most results to give.
        """
        skills, _ = discover_skills(workspace)
        for skill in skills:
            if skill.name.casefold() == query.strip().casefold():
                body = cut(skill.body, _MAX_BODY, f"Read the rest in {skill.path}.")
                return [{**_summary(skill), "instructions": body}]
        return [_summary(skill) for skill in _ranked(query, skills)[:limit]] or "No skill matches."

    return [search_skills]


def _ranked(query: str, skills: Sequence[Skill]) -> list[Skill]:
    rows = [(each.name, " ".join(each.tags), each.description, each.when_to_use) for each in skills]
    return [skills[index] for index in rank(query, rows, weights=(8, 4, 2, 2))]


def _summary(skill: Skill) -> dict[str, str]:
    about = {"description": skill.description, "when_to_use": skill.when_to_use}
    shown = {key: cut(text, _MAX_FIELD, "The rest is in its file.") for key, text in about.items() if text}
    return {"name": skill.name, **shown, "path": skill.path}


def _files(workspace: Workspace, report: Callable[[str], None]) -> Iterator[Path]:
    seen: set[Path] = set()
    for top in SKILL_FOLDERS:
        queue = deque([(workspace.root / top, 0)] if os.path.isdir(workspace.root / top) else [])
        while queue:
            folder, depth = queue.popleft()
            try:
                with as_document_error(folder):
                    real = workspace.resolve(folder.relative_to(workspace.root))
            except DocumentError as error:
                report(str(error))
                continue
            if real in seen:
                continue
            seen.add(real)
            if len(seen) > _MAX_FOLDERS:
                report(str(DocumentError(folder, f"only {_MAX_FOLDERS:,} folders are searched for skills.")))
                return
            if file := find_file(folder, "SKILL.md"):
                yield file
            if depth == 0 or (depth < _MAX_DEPTH and not file):
                _, names, _ = next(os.walk(folder), ("", [], []))
                queue += [(folder / name, depth + 1) for name in sorted(names) if not name.startswith(".")]


def _read(workspace: Workspace, file: Path) -> Skill | None:
    head, body = _split(file, read_inside(workspace, file).text)
    if isinstance(data := parse_yaml(file, _PROSE.sub(lambda field: _quoted(file, field), head)), dict):
        data = {key: value for key, value in data.items() if value is not None}
    about = validated(_Frontmatter, file, data)
    if not (body or about.description):
        raise DocumentError(file, "it has no description and no instructions.")
    present = all(map(shutil.which, about.requires_binaries)) and all(map(os.environ.get, about.requires_env))
    if about.disable_model_invocation or not present:
        return None
    return Skill(
        name=about.name or file.parent.name,
        description=about.description or body.partition("\n")[0].lstrip("# \t").rstrip(),
        when_to_use=about.when_to_use,
        tags=about.tags,
        path=str(file.relative_to(workspace.root)),
        body=body,
    )


def _quoted(file: Path, field: re.Match[str]) -> str:
    """People write these fields as sentences, which YAML would end at ` #` and refuse for a `: `."""
    if (value := field[2].strip())[:1] in "\"'|>[-":
        with suppress(DocumentError):
            parse_yaml(file, field[0])
            return field[0]
    # The empty lines keep the line numbers of errors right.
    return f"{field[1]}: {json.dumps(value, ensure_ascii=False)}" + "\n" * field[0].count("\n")


def _split(file: Path, text: str) -> tuple[str, str]:
    handler = YAMLHandler()
    try:
        head, body = handler.split(text) if handler.detect(text := text.lstrip()) else ("", text)
    except ValueError:
        raise DocumentError(file, "its frontmatter has no closing --- line.") from None
    return head, body.strip()

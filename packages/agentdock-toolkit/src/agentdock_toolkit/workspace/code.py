"""The tools that search and rewrite code by its syntax tree."""

import asyncio
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from agentdock import Tool, ToolCall, ToolContext, ToolError, tool

from ..encoding import UNDECODED, Encoding
from . import disk, ripgrep
from .globs import Globs
from .pages import MAX_CHARS
from .paths import Workspace, check_positive
from .rewriting import check_rewrite, rewritten
from .text import Change, cut, decode

if TYPE_CHECKING:
    from ast_grep_py import SgNode

MAX_PARSED_BYTES = 1_000_000
MAX_REWRITTEN_FILES = 500
_MAX_MATCH_CHARS = 1000
_MAX_SCANNED_CHARS = 10**8
"""ast-grep scans a match's line to tell where it is, which takes quadratic time in a minified file."""
EXTENSIONS = {
    "bash": "sh bash zsh",
    "c": "c h",
    "cpp": "cpp cc cxx hpp hh hxx h",
    "csharp": "cs",
    "css": "css",
    "dart": "dart",
    "elixir": "ex exs",
    "go": "go",
    "haskell": "hs",
    "hcl": "hcl tf",
    "html": "html htm",
    "java": "java",
    "javascript": "js jsx mjs cjs",
    "json": "json",
    "kotlin": "kt kts",
    "lua": "lua",
    "nix": "nix",
    "php": "php",
    "python": "py pyi",
    "ruby": "rb",
    "rust": "rs",
    "scala": "scala sc",
    "solidity": "sol",
    "swift": "swift",
    "tsx": "tsx",
    "typescript": "ts mts cts",
    "yaml": "yaml yml",
}
_ALIASES = {"c++": "cpp", "c#": "csharp", "golang": "go"} | {
    extension: language for language, extensions in EXTENSIONS.items() for extension in extensions.split()
}
_MISSING = (
    "This tool needs ast-grep. Install agentdock-toolkit with its `ast` extra, or `pip install ast-grep-py`."
)

Source = Annotated[str, Field(max_length=10_000)]
Paths = Annotated[list[str], Field(max_length=100)]


def code_tools(workspace: Workspace, *, max_matches: int = 200) -> list[Tool]:
    """`ast_grep_search`, which shows up to `max_matches` matches, and `ast_grep_replace`."""
    check_positive(max_matches=max_matches)

    def writes_protected(call: ToolCall, _: object) -> bool:
        paths = call.input["paths"]
        named = isinstance(paths, list) and any(workspace.needs_approval(str(path)) for path in paths)
        return named and not call.input["dry_run"]

    @tool(idempotent=True)
    def ast_grep_search(pattern: Source, lang: str, ctx: ToolContext, paths: Paths | None = None) -> str:
        """Find code by its structure.

        Args:
            pattern: One complete piece of code, in which `$A` stands for a node and `$$$ARGS` for any number
                of them, such as `print($$$ARGS)`.
            lang: Such as python, javascript, typescript, tsx, go or rust.
            paths: Files and folders. The whole workspace by default.
        """
        search = Search(workspace=workspace, pattern=pattern, lang=lang, signal=ctx.signal)
        lines: list[str] = []
        size = 0
        for file in search.files(paths):
            for node in file.matches:
                if len(lines) == max_matches or size > MAX_CHARS:
                    return search.report([*lines, "[Cut here. Narrow the pattern or paths to see the rest.]"])
                code = cut(node.text(), _MAX_MATCH_CHARS, "file_read shows the rest.")
                lines.append(f"{file.name}:{node.range().start.line + 1}:{code}")
                size += len(lines[-1])
        return search.report(lines)

    @tool(requires_approval=writes_protected)
    def ast_grep_replace(
        pattern: Source,
        rewrite: Source,
        lang: str,
        ctx: ToolContext,
        paths: Paths | None = None,
        dry_run: bool = True,
    ) -> str:
        """Rewrite code by its structure, and show the diff.

        Args:
            pattern: As for ast_grep_search, such as `print($$$ARGS)`.
            rewrite: What each match becomes, with the pattern's variables, such as `log.info($$$ARGS)`.
            lang: Such as python, javascript, typescript, tsx, go or rust.
            paths: Files and folders. The whole workspace by default.
            dry_run: Only show the diff. Pass false to write it.
        """
        search = Search(workspace=workspace, pattern=pattern, lang=lang, signal=ctx.signal)
        with workspace.writing:
            changes = search.changes(paths, rewrite)
            if not dry_run:
                _apply(workspace, changes)
        if not changes:
            return search.report([])
        files = f"{len(changes)} file{'s' * (len(changes) > 1)}"
        summary = f"Would change {files}. Pass dry_run=false to write." if dry_run else f"Changed {files}."
        advice = "Narrow the paths to see the rest." if dry_run else "file_read shows the result."
        return search.report([summary, cut("".join(change.diff() for change in changes), MAX_CHARS, advice)])

    return [ast_grep_search, ast_grep_replace]


@dataclass(frozen=True, kw_only=True)
class _Parsed:
    target: Path
    name: str
    text: str
    encoding: Encoding
    matches: "list[SgNode]"

    def changed_to(self, after: str) -> Change:
        return Change(
            target=self.target, name=self.name, before=self.text, after=after, encoding=self.encoding
        )


@dataclass(frozen=True, kw_only=True)
class Search:
    """One pattern, looked for in files."""

    workspace: Workspace
    pattern: str
    lang: str
    signal: asyncio.Event = field(default_factory=asyncio.Event)
    skipped: list[str] = field(default_factory=list)

    def files(self, paths: Sequence[str] | None) -> Iterator[_Parsed]:
        """The files that have matches."""
        self._find("")  # A bad pattern or language is an error even where there are no files.
        for target in self._targets(paths or ["."]):
            if self.signal.is_set():
                raise ToolError("The search was stopped.")
            name = self.workspace.name(target)
            try:
                text, encoding = decode(disk.read(self.workspace, target, MAX_PARSED_BYTES), name)
            except ToolError as error:
                self.skipped.append(str(error))
                continue
            if matches := self._find(text):
                yield _Parsed(target=target, name=name, text=text, encoding=encoding, matches=matches)

    def changes(self, paths: Sequence[str] | None, rewrite: str) -> list[Change]:
        check_rewrite(self.pattern, rewrite)
        workspace, changes = self.workspace, list[Change]()
        named = [workspace.resolve_for_writing(path) for path in paths or ()]
        approved = [path for path in named if workspace.is_protected(path)]
        for file in self.files(paths):
            if workspace.is_protected(file.target) and not any(map(file.target.is_relative_to, approved)):
                self.skipped.append(f"{file.name} is protected. Name it in paths to ask for approval.")
            elif len(file.matches) * max(map(len, file.text.split("\n"))) > _MAX_SCANNED_CHARS:
                self.skipped.append(f"{file.name} has too many matches for the length of its lines.")
            elif (after := rewritten(file.text, file.matches, rewrite)) != file.text:
                try:
                    changes.append(file.changed_to(after))
                except ToolError as error:
                    self.skipped.append(str(error))
            if len(changes) > MAX_REWRITTEN_FILES:
                raise ToolError(f"That would change over {MAX_REWRITTEN_FILES} files. Give fewer paths.")
        return changes

    def report(self, lines: list[str]) -> str:
        notes = [f"[Skipped: {reason}]" for reason in self.skipped[:10]]
        if len(self.skipped) > len(notes):
            notes.append(f"[Skipped {len(self.skipped) - len(notes)} more files.]")
        return "\n".join((lines or ["No matches."]) + notes)

    @property
    def _language(self) -> str:
        name = self.lang.lower()
        if name not in EXTENSIONS and name not in _ALIASES:
            raise ToolError(f"Unknown language {self.lang[:50]!r}. Use one of: {', '.join(EXTENSIONS)}.")
        return name if name in EXTENSIONS else _ALIASES[name]

    def _targets(self, paths: Sequence[str]) -> list[Path]:
        workspace, targets = self.workspace, set[Path]()
        globs = Globs(f"*.{extension}" for extension in EXTENSIONS[self._language].split())
        for start in {ripgrep.locate(workspace, path) for path in paths}:
            if os.path.isdir(start):
                for names in ripgrep.list_files(workspace, start, globs, ["--hidden"], self.signal):
                    targets.update(start / name for name in names if globs.match(name))
            else:
                targets.add(start)
        return sorted(target for target in targets if not workspace.is_secret(workspace.name(target)))

    def _find(self, text: str) -> "list[SgNode]":
        try:
            from ast_grep_py import SgRoot
        except ImportError:
            raise ToolError(_MISSING) from None
        try:
            # One character for each invalid byte keeps the offsets right.
            return SgRoot(UNDECODED.sub("\ufffd", text), self._language).root().find_all(pattern=self.pattern)
        except RuntimeError as error:
            cause = re.split(r"\n +\d+: ", str(error).partition("Stack backtrace")[0])[-1].strip()
            raise ToolError(f"The pattern isn't one piece of {self._language} code. {cause}") from None


def _apply(workspace: Workspace, changes: list[Change]) -> None:
    for index, change in enumerate(changes):
        try:
            disk.write(workspace, change.target, change.new_bytes, replacing=change.old_bytes)
        except ToolError as error:
            done = ", ".join(change.name for change in changes[:index]) or "none"
            raise ToolError(f"{error} Files changed before it: {done}.", outcome_unknown=index > 0) from None

"""The tools that find files by name and by content."""

import asyncio
import os
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Annotated

from pydantic import Field

from agentdock import Tool, ToolContext, ToolError, tool

from ..encoding import SNIFFED_BYTES, Encoding
from . import disk, ripgrep
from .files import Positive
from .globs import Globs
from .pages import MAX_CHARS
from .paths import Workspace, check_positive

MAX_COLUMNS = 500
_FILES_AT_ONCE = 64
_LONG_LINE = re.compile(r" \[\.\.\. (?:omitted end of long line|\d+ more match(?:es)?)\]$")

Glob = Annotated[str, Field(min_length=1, max_length=1000)]


def search_tools(workspace: Workspace, *, max_files: int = 100, max_matches: int = 200) -> list[Tool]:
    """`glob`, which lists up to `max_files` paths, and `grep`, which shows up to `max_matches` lines."""
    check_positive(max_files=max_files, max_matches=max_matches)

    @tool(idempotent=True)
    def glob(
        pattern: Glob,
        ctx: ToolContext,
        path: str = ".",
        max_depth: Annotated[Positive, Field(le=1000)] | None = None,
        hidden: bool = False,
    ) -> str:
        """Find files by name, newest first. Files that git ignores are left out.

        Args:
            pattern: Such as `*.py`, which matches at any depth, or `src/**/*.{ts,tsx}`.
            path: The folder to look in.
            max_depth: 1 for the folder's own files alone.
            hidden: Include names that start with a dot, even if the pattern has none.
        """
        folder = ripgrep.locate(workspace, path)
        if not folder.is_dir():
            raise ToolError(f"{path} is a file. Give a folder as the path.")
        names = _find(workspace, folder, _globs(pattern), max_depth, hidden, ctx.signal)
        found = list(islice(names, max_files + 1))
        if len(found) > max_files:
            found[-1] = f"[Cut after the newest {max_files}. Narrow the pattern or the path to see the rest.]"
        return "\n".join(found) or "No files match."

    @tool(idempotent=True)
    def grep(
        pattern: Annotated[str, Field(min_length=1, max_length=10_000)],
        ctx: ToolContext,
        path: str = ".",
        include: Glob | None = None,
        context: Annotated[int, Field(ge=0, le=50)] = 0,
        case_sensitive: bool = True,
        whole_word: bool = False,
    ) -> str:
        """Find lines that match a regular expression. Binary files and those that git ignores are left out.

        Args:
            pattern: In ripgrep's syntax.
            path: The file or folder to search.
            include: Only files that match this glob from the path, such as `*.py` or `src/**/*.{ts,tsx}`.
            context: Lines to show before and after each match.
        """
        start = ripgrep.locate(workspace, path)
        if start.is_file():
            with disk.reading(workspace, start) as file:
                if Encoding.of(file.read(SNIFFED_BYTES)) is None:
                    raise ToolError(f"{path} is a binary file.")
        folder, what = (start, "./") if start.is_dir() else (start.parent, f"./{start.name}")
        globs, prefix = _globs(include or "*"), _prefix(workspace, folder)
        matching = [
            *("--crlf", "--case-sensitive" if case_sensitive else "--ignore-case"),
            *(["--word-regexp"] if whole_word else []),
            *("--regexp", pattern),
        ]
        finding = [*matching, "--files-with-matches", "--hidden", *ripgrep.name_filter(globs), "--", what]
        showing = [
            *matching,
            *("--line-number", "--with-filename", "--no-heading", "--no-context-separator", "--no-mmap"),
            *(f"--max-columns={MAX_COLUMNS}", "--max-columns-preview", f"--context={context}"),
            f"--max-count={max_matches + 1}",
        ]
        with closing(ripgrep.run(workspace, folder, finding, ctx.signal)) as output:
            found = (name.removeprefix("./") for batch in ripgrep.names(output) for name in batch)
            names = (prefix + name for name in found if globs.match(name))
            with closing(_lines_in(workspace, names, showing, ctx.signal)) as hits:
                return _report(hits, max_matches)

    return [glob, grep]


def _globs(pattern: str) -> Globs:
    if pattern.startswith(("/", "!")) or ".." in pattern.split("/"):
        raise ToolError("A glob can't start with / or !, or hold `..`. Give the folder as the path.")
    try:
        return Globs([pattern])
    except ValueError as error:
        raise ToolError(str(error)) from None


def _prefix(workspace: Workspace, folder: Path) -> str:
    return "" if folder == workspace.root else f"{workspace.name(folder)}/"


def _find(
    workspace: Workspace,
    folder: Path,
    globs: Globs,
    max_depth: int | None,
    hidden: bool,
    signal: asyncio.Event,
) -> Iterator[str]:
    hidden = hidden or any(name.startswith(".") for names in globs.alternatives for name in names)
    options = ["--hidden" if hidden else "--glob=!.*", *([f"--max-depth={max_depth}"] if max_depth else [])]
    # ripgrep has gone by the names alone. If the pattern asks no more, only the newest need a second look.
    by_name = all(set(each[:-1]) == {"**"} for each in globs.alternatives)
    times: dict[str, int] = {}
    for names in ripgrep.list_files(workspace, folder, globs, options, signal):
        times.update(_modified(folder, names if by_name else filter(globs.match, names)))
    prefix = _prefix(workspace, folder)
    for _, tied in groupby(sorted(times, key=times.__getitem__, reverse=True), times.__getitem__):
        for name in sorted(tied):
            if globs.match(name) and _may_be_listed(workspace, prefix + name):
                yield prefix + name


def _may_be_listed(workspace: Workspace, name: str) -> bool:
    # A running command may have swapped a folder for a link while ripgrep was on its way through.
    return not workspace.is_secret(name) and disk.is_file(workspace, workspace.root / name)


def _modified(folder: Path, names: Iterable[str]) -> Iterator[tuple[str, int]]:
    # From an open folder, the kernel has fewer names to look up.
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in names:
            try:
                yield name, os.lstat(name, dir_fd=descriptor).st_mtime_ns
            except OSError:
                continue  # It has been removed since.
    finally:
        os.close(descriptor)


def _lines_in(
    workspace: Workspace, names: Iterator[str], options: Sequence[str], signal: asyncio.Event
) -> Generator[tuple[str, str], None, None]:
    """Each file's name with one of its lines.

    ripgrep gets the files open: given names, it would follow a link that a command has just swapped in.
    """
    while batch := list(islice(names, _FILES_AT_ONCE)):
        with ExitStack() as stack:
            files = {}
            for name in batch:
                target = workspace.root / name
                if not (workspace.is_secret(name) or workspace.holds_credentials(target)):
                    with suppress(ToolError):
                        files[stack.enter_context(disk.reading(workspace, target)).fileno()] = name
            if files:
                arguments = [*options, "--", *(f"/dev/fd/{number}" for number in files)]
                output = ripgrep.run(workspace, workspace.root, arguments, signal, [*files])
                yield from _hits(stack.enter_context(closing(output)), files)


def _hits(output: Iterable[bytes], files: dict[int, str]) -> Iterator[tuple[str, str]]:
    """From records of the form `/dev/fd/number NUL line LF`."""
    rest = b""
    for chunk in output:
        rest, start = rest + chunk, 0
        while (middle := rest.find(b"\0", start)) >= 0 and (end := rest.find(b"\n", middle)) >= 0:
            # A notice about a binary file has no NUL, so it ends up in front of the next name.
            name = files[int(rest[start:middle].rpartition(b"/")[2])]
            yield name, rest[middle + 1 : end].decode(errors="replace").removesuffix("\r")
            start = end + 1
        rest = rest[start:]


def _report(hits: Iterable[tuple[str, str]], max_matches: int) -> str:
    files: dict[str, list[str]] = {}
    matches = size = 0
    notes = []
    for name, line in hits:
        separator = line.lstrip("0123456789")[:1]
        matches += separator == ":"
        if matches > max_matches or size > MAX_CHARS:
            notes.append("[Cut here. Narrow the pattern, the path or include to see the rest.]")
            break
        if line.endswith("]"):
            line = _LONG_LINE.sub(" [Cut. file_read shows the rest.]", line)
        files.setdefault(name, []).append(shown := f"{name}{separator}{line}")
        size += len(shown) + 1
    return "\n".join([line for name in sorted(files) for line in files[name]] + notes) or "No matches."

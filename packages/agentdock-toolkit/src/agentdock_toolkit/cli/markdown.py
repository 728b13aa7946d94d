"""Markdown that arrives in pieces. Each block is rendered once, so a long answer takes linear time."""

import re
from collections.abc import Iterator
from typing import Any

from rich import markdown
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.padding import Padding
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from .text import harmless

_FENCE = re.compile(r"\s*(?:[-*+]\s+|\d{1,9}[.)]\s+)?(`{3,}+(?!.*`)|~{3,})")
_DEFINITION = re.compile(r" {0,3}\[[^\]]+\]:")
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_PREVIEW_CHARS = 2_000
_PREVIEW_LINES = 40
_MAX_BLOCK_CHARS = 20_000
"""A longer block is shown as plain text: parsers and highlighters slow down on odd input."""


class Blocks:
    """Cuts a stream of Markdown at the blank lines that end a block."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._pieces: list[str] = []
        self._fence: str | None = None
        self._opening = ""

    def feed(self, text: str) -> Iterator[str]:
        """The blocks that this text finishes."""
        *ended, rest = text.split("\n")
        for piece in ended:
            line, self._pieces = "".join([*self._pieces, piece]).removesuffix("\r"), []
            yield from self._add(line)
        if rest:
            self._pieces.append(rest)

    def finish(self) -> Iterator[str]:
        yield from self.feed("\n")
        self._fence = None
        yield from self._cut()

    def preview(self) -> str:
        """The end of the unfinished block, of a bounded size."""
        line = "".join(self._pieces[-_PREVIEW_CHARS:])
        text = "\n".join([*[each[-_PREVIEW_CHARS:] for each in self._lines[-_PREVIEW_LINES:]], line])
        if len(text) <= _PREVIEW_CHARS and len(self._lines) <= _PREVIEW_LINES:
            return text
        return f"{self._opening if self._fence else ''}\n{text[-_PREVIEW_CHARS:]}"

    def _add(self, line: str) -> Iterator[str]:
        if self._fence:
            if line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0]):
                self._fence = None
        else:
            # An indented line after a blank one goes on with a list's item.
            if self._lines and not self._lines[-1].strip() and line[:1].strip():
                yield from self._cut()
            if fence := _FENCE.match(line):
                self._fence, self._opening = fence[1], line[fence.start(1) :][:100]
            elif _DEFINITION.match(line):
                # Its link is in a block that has been printed, so the address is shown where it stands.
                line = line.replace("[", "\\[", 1)
        self._lines.append(line)

    def _cut(self) -> Iterator[str]:
        block, self._lines = "\n".join(self._lines).strip("\n"), []
        if block.strip():
            yield block


class _Code(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True, tab_size=4)
        yield Padding(code, (0, 0, 0, 2))


class _Heading(markdown.Heading):
    LEVEL_ALIGN = {}  # noqa: RUF012 (rich centres the first level)


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            for column in table.columns:
                column.overflow = "fold"
            yield table


class _Markdown(markdown.Markdown):
    elements = markdown.Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "table_open": _Table,
    }


def rendered(block: str, width: int) -> RenderableType:
    """A block for the console. A link's address is written out, and is never a terminal's hyperlink."""
    text = harmless(block)
    if len(text) > _MAX_BLOCK_CHARS:
        return Text(text)
    document = _Markdown(text, hyperlinks=False)
    document.parsed = [each for token in document.parsed for each in _disarmed(token)]
    return document if _fits(document.parsed, text.split("\n"), width) else Text(text)


def _fits(tokens: list[Any], lines: list[str], width: int) -> bool:
    """rich drops what nesting or columns leave no room for, and the parser a row's surplus cells."""
    columns = 0
    for token in tokens:
        columns = 0 if token.type == "table_close" else columns + (token.type == "th_open")
        row = lines[token.map[0]].strip("> \t").strip("|") if columns and token.type == "tr_open" else ""
        if 4 * token.level + 5 * (columns or 1) > width or (row and len(_CELL_BORDER.split(row)) > columns):
            return False
    return True


def _disarmed(token: Any) -> list[Any]:
    """Parsing decodes entities and addresses, which can make control characters again."""
    token.content = harmless(token.content)
    token.attrs = {
        key: harmless(value) if isinstance(value, str) else value for key, value in token.attrs.items()
    }
    token.children = token.children and [each for child in token.children for each in _disarmed(child)]
    # rich would drop HTML, and with it such text as List<String>, and would move an image out of its place.
    if token.type == "html_block":
        return [token.copy(type="code_block")]
    if token.type == "image":
        return [
            token.copy(type="text", tag="", children=None, content=f"{token.content} ({token.attrs['src']})")
        ]
    return [token.copy(type="text") if token.type == "html_inline" else token]

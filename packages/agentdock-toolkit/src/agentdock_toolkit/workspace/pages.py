"""A page of numbered lines from a file of any size."""

import asyncio
import io
import os
from dataclasses import dataclass
from typing import BinaryIO, TextIO

from agentdock import ToolError

from ..encoding import SNIFFED_BYTES, UNDECODED, Encoding
from .text import not_valid
from .versions import END

MAX_LINES = 2000
MAX_CHARS = 50_000
MAX_LINE_CHARS = 2000
_CHUNK = 1 << 16
_MAX_SKIPPED = 1 << 22
"""How much of its long lines a page passes over in search of more lines."""


@dataclass(frozen=True)
class Page:
    text: str
    stop: int
    """The number of the first line that it doesn't show, or `END`."""


def read_page(file: BinaryIO, *, first: int, last: int | None, column: int, signal: asyncio.Event) -> Page:
    if (encoding := Encoding.of(file.read(SNIFFED_BYTES))) is None:
        return Page(f"[A binary file of {os.fstat(file.fileno()).st_size:,} bytes.]", first)
    file.seek(len(encoding.mark))
    invalid = not_valid("The file", encoding)
    with io.TextIOWrapper(file, encoding.codec, errors=encoding.errors, newline="\n") as text:
        try:
            _skip_to(text, first, column, signal)
            lines, stop = _page(text, first, last, column)
        except UnicodeDecodeError:
            raise ToolError(invalid) from None
    if lines:
        shown, undecoded = UNDECODED.subn("\ufffd", "\n".join(lines))
        warning = f"\n[{invalid} Each \ufffd stands for a byte that can't be shown. Don't copy it.]"
        return Page(shown + warning if undecoded else shown, stop)
    if (first, column) == (1, 1):
        return Page("[An empty file.]", END)
    raise ToolError(f"The file ends before line {first}" + (f", column {column}." if column > 1 else "."))


def _skip_to(text: TextIO, line: int, column: int, signal: asyncio.Event) -> None:
    number, piece = 1, "\n"
    while number < line and not signal.is_set():
        previous, piece = piece, text.readline(_CHUNK)
        if not piece:
            raise ToolError(f"The file ends at line {number - previous.endswith(chr(10))}.")
        number += piece.endswith("\n")
    while column > 1 and not signal.is_set():
        piece = text.readline(min(column - 1, _CHUNK))
        if not piece or piece.endswith("\n"):
            raise ToolError(f"Line {line} ends before that column.")
        column -= len(piece)


def _page(text: TextIO, number: int, last: int | None, column: int) -> tuple[list[str], int]:
    lines: list[str] = []
    size = skipped = 0
    width = MAX_CHARS if column > 1 else MAX_LINE_CHARS
    while (last is None or number <= last) and (piece := text.readline(width + 2)):
        if len(lines) == MAX_LINES or size >= MAX_CHARS or skipped >= _MAX_SKIPPED:
            return [*lines, f"[Cut here. Continue with start_line={number}.]"], number
        line = piece.removesuffix("\n").removesuffix("\r")
        if len(line) > width:
            line = f"{line[:width]} [Cut. Continue with start_line={number}, start_column={column + width}.]"
        lines.append(f"{number:>6}\t{line}")
        size += len(lines[-1]) + 1
        while piece and not piece.endswith("\n"):
            if skipped >= _MAX_SKIPPED:
                number += 1
                return [*lines, f"[Cut here. Any further lines follow from start_line={number}.]"], number
            skipped += len(piece := text.readline(_CHUNK))
        number, column, width = number + 1, 1, MAX_LINE_CHARS
    return lines, number if text.read(1) else END

"""A page of numbered lines from a file of any size."""

import asyncio
import io
import os
from typing import BinaryIO, TextIO

from agentdock import ToolError

from .text import SNIFFED_BYTES, Encoding

MAX_LINES = 2000
MAX_CHARS = 50_000
MAX_LINE_CHARS = 2000
_CHUNK = 1 << 16
_MAX_SKIPPED = 1 << 22
"""How much of its long lines a page passes over in search of more lines."""


def read_page(file: BinaryIO, *, first: int, last: int | None, column: int, signal: asyncio.Event) -> str:
    if (encoding := Encoding.of(file.read(SNIFFED_BYTES))) is None:
        return f"[A binary file of {os.fstat(file.fileno()).st_size:,} bytes.]"
    file.seek(len(encoding.mark))
    with io.TextIOWrapper(file, encoding.codec, errors="replace", newline="\n") as text:
        _skip_to(text, first, column, signal)
        if lines := _page(text, first, last, column):
            return "\n".join(lines)
    if (first, column) == (1, 1):
        return "[An empty file.]"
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


def _page(text: TextIO, number: int, last: int | None, column: int) -> list[str]:
    lines: list[str] = []
    size = skipped = 0
    width = MAX_CHARS if column > 1 else MAX_LINE_CHARS
    while (last is None or number <= last) and (piece := text.readline(width + 2)):
        if len(lines) == MAX_LINES or size >= MAX_CHARS or skipped >= _MAX_SKIPPED:
            return [*lines, f"[Cut here. Continue with start_line={number}.]"]
        line = piece.removesuffix("\n").removesuffix("\r")
        if len(line) > width:
            line = f"{line[:width]} [Cut. Continue with start_line={number}, start_column={column + width}.]"
        lines.append(f"{number:>6}\t{line}")
        size += len(lines[-1]) + 1
        while piece and not piece.endswith("\n"):
            if skipped >= _MAX_SKIPPED:
                return [*lines, f"[Cut here. Any further lines follow from start_line={number + 1}.]"]
            skipped += len(piece := text.readline(_CHUNK))
        number, column, width = number + 1, 1, MAX_LINE_CHARS
    return lines

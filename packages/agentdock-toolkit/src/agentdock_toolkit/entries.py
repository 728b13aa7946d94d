"""The entries of a Markdown file: its list items and paragraphs."""

import re
from dataclasses import dataclass
from textwrap import dedent

_ITEM = re.compile(r"( {0,3})(?:[-*+]|\d{1,9}[.)])[ \t]+")
_HEADING = re.compile(r" {0,3}#{1,6}(?:[ \t]|$)")
_FENCE = re.compile(r"(```|~~~)[^`]*$")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """An item with all that is indented under it, or a paragraph."""

    text: str
    heading: str
    lines: range


def as_item(text: str) -> str:
    """One list item, whatever the text holds."""
    first, *rest = text.strip().split("\n")
    return "\n".join([f"- {first}", *(f"  {line}" if line.strip() else "" for line in rest), ""])


def read_entries(text: str) -> list[Entry]:
    lines = text.split("\n")
    entries, heading, start = [], "", 0
    while start < len(lines):
        line, stop = lines[start], start + 1
        if _HEADING.match(line):
            heading = line.strip("# \t")
        elif line.strip():
            item = _ITEM.match(line)
            stop = _item_end(lines, start, len(item[1])) if item else _paragraph_end(lines, start)
            first, rest = line[item.end() if item else 0 :], dedent("\n".join(lines[start + 1 : stop]))
            entries.append(Entry(text=f"{first}\n{rest}".strip(), heading=heading, lines=range(start, stop)))
        start = stop
    return entries


def without(text: str, entries: list[Entry]) -> str:
    """The text less those entries' lines. Every other line stays as it is."""
    gone = {number for entry in entries for number in entry.lines}
    return "\n".join(line for number, line in enumerate(text.split("\n")) if number not in gone)


def _item_end(lines: list[str], start: int, margin: int) -> int:
    stop = start + 1
    for number in range(stop, len(lines)):
        if lines[number].strip():
            if not lines[number].expandtabs(4).startswith(" " * (margin + 2)):
                break
            stop = number + 1
    return stop


def _paragraph_end(lines: list[str], start: int) -> int:
    fence, fenced_from = None, len(lines)
    for number in range(start, len(lines)):
        line = lines[number]
        if fence:
            if line.startswith(fence):
                fence, fenced_from = None, len(lines)
        elif opened := _FENCE.match(line):
            fence, fenced_from = opened[1], number
        elif not line.strip() or _ITEM.match(line) or _HEADING.match(line):
            return number
    # A fence that is never closed must not swallow the items that were added after it.
    return next((n for n in range(fenced_from, len(lines)) if _ITEM.match(lines[n])), len(lines))

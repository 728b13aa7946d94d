"""Files as text that turns back into the same bytes, and changes to them."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from agentdock import ToolError

from ..encoding import UNDECODED, Encoding

_COMPARED_LINES = 1000
_MAX_WINDOWS = 20
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
# In Shift JIS, GBK and Big5, the second byte of a character can look like ASCII.
_NOT_ASCII = re.compile(r"[^\0-\x7f][@-~]?")


@dataclass(frozen=True, kw_only=True)
class Change:
    """What a tool is about to do to a file."""

    target: Path
    name: str
    before: str | None
    after: str
    encoding: Encoding = field(default_factory=Encoding)

    def __post_init__(self) -> None:
        if self.before is None or not UNDECODED.search(self.before):
            return
        if not {*_NOT_ASCII.findall(self.after)} <= {*_NOT_ASCII.findall(self.before)}:
            raise ToolError(f"{not_valid(self.name, self.encoding)} Only ASCII text can be changed in it.")

    @property
    def old_bytes(self) -> bytes | None:
        return None if self.before is None else self.encoding.encode(self.before)

    @property
    def new_bytes(self) -> bytes:
        return self.encoding.encode(self.after)

    def diff(self) -> str:
        old, new = _lines(self.before or ""), _lines(self.after)
        header = f"--- {'/dev/null' if self.before is None else f'a/{self.name}'}\n+++ b/{self.name}\n"
        text = header + "".join(_hunk(old, new, group) for group in _Matcher(old, new).get_grouped_opcodes())
        return text.encode(errors="replace").decode()


def decode(data: bytes, name: str) -> tuple[str, Encoding]:
    if (encoding := Encoding.of(data)) is None:
        raise ToolError(f"{name} is a binary file.")
    try:
        return encoding.decode(data), encoding
    except UnicodeDecodeError:
        raise ToolError(not_valid(name, encoding)) from None


def not_valid(name: str, encoding: Encoding) -> str:
    return f"{name} isn't valid {encoding.codec.upper()}, so it has another encoding or is damaged."


def replace_once(text: str, old: str, new: str) -> str:
    """Replace the one occurrence of `old`. LF and CRLF match each other, and new lines end like the rest."""
    plain, old, new = (each.replace("\r\n", "\n") for each in (text, old, new))
    start = plain.find(old)
    if start < 0:
        raise ToolError(
            "old_text has 0 matches. Read the file again, and copy the text without line numbers."
        )
    if plain.find(old, start + 1) >= 0:
        count = max(plain.count(old), 2)  # `count` misses matches that overlap.
        raise ToolError(f"old_text has {count} matches. Add the lines around it, so that it has one.")
    # What both texts begin and end with stays as it is, whatever its line endings.
    head = _shared(old, new)
    tail = _shared(old[head:][::-1], new[head:][::-1])
    first, last = (_offset_in(text, plain, offset) for offset in (start + head, start + len(old) - tail))
    return text[:first] + new[head : len(new) - tail].replace("\n", line_ending(text, first)) + text[last:]


def line_ending(text: str, offset: int) -> str:
    """How the line at an offset ends, or else the line before it."""
    end = text.find("\n", offset)
    end = text.rfind("\n") if end < 0 else end
    if end < 0:
        return "\r" if "\r" in text else "\n"
    return "\r\n" if end > 0 and text[end - 1] == "\r" else "\n"


def with_line_ends(before: str, after: str) -> str:
    """`after`, with the line ends of `before`. If those are mixed, each line that stays keeps its own."""
    if "\n" not in before and "\r" not in before:
        return after
    plain = after.replace("\r\n", "\n")
    if before.count("\r\n") in (0, before.count("\n")):
        return plain.replace("\n", line_ending(before, 0))
    old, new, lines = _LINE.findall(before), _LINE.findall(plain), list[str]()
    for kind, i, j, k, m in _Matcher([line.replace("\r\n", "\n") for line in old], new).get_opcodes():
        ending = line_ending("".join(old[max(i - 1, 0) : i + 1]), len(old[i - 1]) if i else 0)
        lines += old[i:j] if kind == "equal" else [line.replace("\n", ending) for line in new[k:m]]
    return "".join(lines)


def cut(text: str, limit: int, advice: str) -> str:
    return text if len(text) <= limit else f"{text[:limit]}\n[Cut after {limit:,} characters. {advice}]"


def _offset_in(text: str, plain: str, offset: int) -> int:
    line_start = len(text) - len(text.split("\n", plain.count("\n", 0, offset))[-1])
    return line_start + offset - (plain.rfind("\n", 0, offset) + 1)


def _lines(text: str) -> list[str]:
    *lines, last = text.split("\n")
    return [f"{line}\n" for line in lines] + ([f"{last}\n\\ No newline at end of file\n"] if last else [])


class _Matcher(difflib.SequenceMatcher[str]):
    """difflib can take quadratic time, so it gets a window of lines at a time, from where they differ.

    What is left after the last window shows as replaced.
    """

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__()
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        head = _shared(self._old, self._new)
        tail = _shared(self._old[head:][::-1], self._new[head:][::-1])
        old, new = self._old[: len(self._old) - tail], self._new[: len(self._new) - tail]
        blocks = [difflib.Match(0, 0, head)]
        i = j = head
        windows = 0
        while i < len(old) and j < len(new) and windows < _MAX_WINDOWS:
            a, b = old[i : i + _COMPARED_LINES], new[j : j + _COMPARED_LINES]
            if same := _shared(a, b):
                found = [difflib.Match(0, 0, same)]
            else:
                found = difflib.SequenceMatcher(None, a, b).get_matching_blocks()[:-1]
                windows += 1
            for x, y, size in found:
                _extend(blocks, difflib.Match(i + x, j + y, size))
            x, y, size = found[-1] if found else (len(a), len(b), 0)
            i, j = i + x + size, j + y + size
        _extend(blocks, difflib.Match(len(old), len(new), tail))
        return blocks


def _extend(blocks: list[difflib.Match], block: difflib.Match) -> None:
    a, b, size = blocks[-1]
    if (a + size, b + size) == block[:2]:
        blocks[-1] = difflib.Match(a, b, size + block.size)
    else:
        blocks.append(block)


def _shared(a: Sequence[str], b: Sequence[str]) -> int:
    return next(
        (index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def _hunk(old: list[str], new: list[str], steps: Sequence[tuple[str, int, int, int, int]]) -> str:
    (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = steps[0], steps[-1]
    lines = [f"@@ -{_span(old_start, old_end)} +{_span(new_start, new_end)} @@\n"]
    for kind, i, j, k, m in steps:
        if kind == "equal":
            lines += [f" {line}" for line in old[i:j]]
        else:
            lines += [f"-{line}" for line in old[i:j]] + [f"+{line}" for line in new[k:m]]
    return "".join(lines)


def _span(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"

"""Files as text that turns back into the same bytes, and changes to them."""

import codecs
import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from agentdock import ToolError

SNIFFED_BYTES = 8192
MAX_COMPARED_LINES = 2000
_CONTEXT = 3
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


@dataclass(frozen=True, kw_only=True)
class Encoding:
    mark: bytes = b""
    codec: str = "utf-8"

    @classmethod
    def of(cls, data: bytes) -> Self | None:
        """The encoding of a file that starts with these bytes, or `None` if it is binary."""
        for mark, codec in _MARKS.items():
            if data.startswith(mark):
                return cls(mark=mark, codec=codec)
        return None if b"\0" in data[:SNIFFED_BYTES] else cls()

    def decode(self, data: bytes) -> str:
        return data[len(self.mark) :].decode(self.codec, self._errors)

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.codec, self._errors)

    @property
    def _errors(self) -> str:
        return "surrogateescape" if self.codec == "utf-8" else "surrogatepass"


@dataclass(frozen=True, kw_only=True)
class Change:
    """What a tool is about to do to a file."""

    target: Path
    name: str
    before: str | None
    after: str
    encoding: Encoding = Encoding()

    def diff(self) -> str:
        old, new = _lines(self.before or ""), _lines(self.after)
        header = f"--- {'/dev/null' if self.before is None else f'a/{self.name}'}\n+++ b/{self.name}\n"
        text = header + "".join(_hunk(old, new, group) for group in _groups(old, new))
        return text.encode(errors="replace").decode()


def decode(data: bytes, name: str) -> tuple[str, Encoding]:
    if (encoding := Encoding.of(data)) is None:
        raise ToolError(f"{name} is a binary file.")
    try:
        return encoding.decode(data), encoding
    except UnicodeDecodeError:
        raise ToolError(f"{name} is not valid {encoding.codec}.") from None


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
    return "\r\n" if end > 0 and text[end - 1] == "\r" else "\n"


def cut(text: str, limit: int, advice: str) -> str:
    return text if len(text) <= limit else f"{text[:limit]}\n[Cut after {limit:,} characters. {advice}]"


def _offset_in(text: str, plain: str, offset: int) -> int:
    line_start = len(text) - len(text.split("\n", plain.count("\n", 0, offset))[-1])
    return line_start + offset - (plain.rfind("\n", 0, offset) + 1)


def _lines(text: str) -> list[str]:
    *lines, last = text.split("\n")
    return [f"{line}\n" for line in lines] + ([f"{last}\n\\ No newline at end of file\n"] if last else [])


_Step = tuple[str, int, int, int, int]


def _groups(old: list[str], new: list[str]) -> list[list[_Step]]:
    # difflib can take quadratic time, so it gets only the stretch that differs, and only if that is short.
    head = _shared(old, new)
    tail = _shared(old[head:][::-1], new[head:][::-1])
    start, old_end, new_end = head, len(old) - tail, len(new) - tail
    head, tail = max(head - _CONTEXT, 0), max(tail - _CONTEXT, 0)
    a, b = old[head : len(old) - tail], new[head : len(new) - tail]
    if min(len(a), len(b)) > MAX_COMPARED_LINES:
        before = ("equal", head, start, head, start)
        after = ("equal", old_end, len(old) - tail, new_end, len(new) - tail)
        return [[before, ("replace", start, old_end, start, new_end), after]]
    return [
        [(kind, head + i, head + j, head + k, head + m) for kind, i, j, k, m in group]
        for group in difflib.SequenceMatcher(None, a, b).get_grouped_opcodes(_CONTEXT)
    ]


def _shared(a: Sequence[str], b: Sequence[str]) -> int:
    return next(
        (index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def _hunk(old: list[str], new: list[str], steps: list[_Step]) -> str:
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

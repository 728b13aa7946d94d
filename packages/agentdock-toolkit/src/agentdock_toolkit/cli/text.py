"""Makes text from a model, a tool or a file harmless to a terminal.

Each character is judged alone, so a sequence that is split between two pieces is no special case.
"""

import json
import re
import sys
from itertools import groupby

from rich.text import Text

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
"""Python calls these printable, but they show as nothing."""
_PLAIN_MARKS = dict(zip("╭╰│▌↪✓✗○•·…─━╸╺⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏", "++||>+xo*-~----**********", strict=True))


def harmless(text: str) -> str:
    """Prose, with escapes for controls but the line break and the tab, and for what the locale lacks."""
    return _encodable(_CONTROLS.sub(lambda match: _escape(match[0]), text.replace("\r\n", "\n")))


def harmless_json(line: str) -> str:
    """The same JSON value in ASCII. JSON escapes ESC by itself, but not the controls above it."""
    return re.sub("[^ -~]+", lambda match: json.dumps(match[0])[1:-1], line)


def one_line(text: str, style: str = "") -> Text:
    """The start of a text, on one line that the console cuts to its width."""
    return Text(harmless(" ".join(text[:1000].split())), style, no_wrap=True, overflow="ellipsis")


def revealed(line: str, style: str = "") -> Text:
    """A line for a reviewer. What wouldn't show is written as its escape, and marked as not literal."""
    text = Text(style=style)
    for shows, characters in groupby(line, _shows):
        piece = "".join(characters)
        text.append(piece if shows else _escape(piece), None if shows else "reverse")
    text.expand_tabs(4)
    return text


def replace_unencodable(error: UnicodeError) -> tuple[str, int]:
    """A codec's stand-ins for the client's own marks. They are as wide, or live lines would wrap."""
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    return _PLAIN_MARKS.get(character) or _escape(character), error.start + 1


def _shows(character: str) -> bool:
    visible = character == "\t" or (character.isprintable() and not _BLANK.match(character))
    return visible and _encodable(character) == character


def _encodable(text: str) -> str:
    encoding = getattr(sys.__stdout__, "encoding", "utf-8")
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _escape(text: str) -> str:
    return text.encode("unicode_escape").decode()

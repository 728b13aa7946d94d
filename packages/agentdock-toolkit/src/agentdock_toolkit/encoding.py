"""How a text file is saved: its byte order mark and its codec."""

import codecs
import re
from dataclasses import dataclass
from typing import Self

SNIFFED_BYTES = 8192
UNDECODED = re.compile("[\ud800-\udfff]")
"""What `Encoding.decode` makes of a byte that isn't valid, so that `encode` can restore it."""
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """Turns bytes into text, and that text back into the same bytes."""

    mark: bytes = b""
    codec: str = "utf-8"

    @classmethod
    def of(cls, data: bytes) -> Self | None:
        """The encoding of a file that starts with these bytes, or `None` if it is binary."""
        for mark, codec in _MARKS.items():
            if data.startswith(mark):
                return cls(mark=mark, codec=codec)
        return None if b"\0" in data[:SNIFFED_BYTES] else cls()

    def decode(self, data: bytes, errors: str | None = None) -> str:
        return data[len(self.mark) :].decode(self.codec, errors or self.errors)

    def encode(self, text: str, errors: str | None = None) -> bytes:
        return self.mark + text.encode(self.codec, errors or self.errors)

    @property
    def errors(self) -> str:
        return "surrogateescape" if self.codec == "utf-8" else "surrogatepass"

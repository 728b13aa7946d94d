"""Splits a docstring into what describes the tool and what describes each parameter."""

import re

import docstring_parser

_TITLES = "Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments|Returns|Yields|Raises"
_FIELDS = "param|parameter|arg|argument|key|keyword|type|returns?|rtype|raises?"
_INDENTED = r"(?:\n*[ \t]+\S.*\n)"
# docstring_parser drops what follows a section, or takes it for part of it, so it gets one section at a time.
_SECTION = re.compile(
    rf"""
    ^(?:{_TITLES.replace(" ", "[ ]")})[ ]*
    (?: :[ ]*\n {_INDENTED}+  # Google
      | \n-{{3,}}[ ]*\n (?:\S.*\n | {_INDENTED} | \n+(?=\w[\w, ]*[ ]:|\w+\n[ \t]))+  # NumPy
    )
    | ^[:@](?:{_FIELDS})\b.*\n {_INDENTED}*  # Sphinx
    """,
    re.MULTILINE | re.VERBOSE,
)
_KEYWORD_TITLE = re.compile(r"\AKeyword \w+")


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """All of its prose, wherever that stands, and the description of each parameter."""
    parameters: dict[str, str] = {}

    def take(section: re.Match[str]) -> str:
        parsed = docstring_parser.parse(f"Summary.\n\n{_KEYWORD_TITLE.sub('Args', section[0])}")
        parameters.update({each.arg_name: each.description for each in parsed.params if each.description})
        return "" if parsed.meta or section[0].startswith((":", "@")) else section[0]

    prose = _SECTION.sub(take, f"{text}\n")
    return re.sub(r"\n{3,}", "\n\n", prose).strip(), parameters

"""Filling a rewrite's variables in from each match. ast-grep's Python binding leaves that to its caller."""

import re
from typing import TYPE_CHECKING

from agentdock import ToolError

from .text import line_ending

if TYPE_CHECKING:
    from ast_grep_py import SgNode

_VARIABLE = re.compile(r"(\$\$\$|\$\$?)([A-Z][A-Z0-9_]*)")
_INDENT = re.compile(r"[ \t]*")
_MAX_LOOK_BACK = 10_000


def check_rewrite(pattern: str, rewrite: str) -> None:
    bound = {name for _, name in _VARIABLE.findall(pattern)}
    for dollars, name in _VARIABLE.findall(rewrite):
        if name not in bound:
            raise ToolError(f"The rewrite uses {dollars}{name}, which the pattern doesn't have.")
    if "$$$" in _VARIABLE.sub("", rewrite):
        raise ToolError("Give $$$ a name in the pattern and in the rewrite, such as $$$ARGS.")


def rewritten(text: str, matches: "list[SgNode]", rewrite: str) -> str:
    """The text with each match replaced. Of two that nest, only the outer one is."""
    pieces, done = [], 0
    ending = line_ending(text, 0)
    lines = rewrite.replace("\r\n", "\n").split("\n")
    for node in matches:
        start, end = _span(text, [node])
        if start >= done:
            indent = _indent_at(text, start)
            filled = (_fill(line, indent + _indent_at(line, len(line)), text, node) for line in lines)
            first, *others = filled
            pieces += [text[done:start], first, *(ending + (line and indent + line) for line in others)]
            done = end
    return "".join([*pieces, text[done:]])


def _fill(line: str, indent: str, text: str, node: "SgNode") -> str:
    def captured(variable: re.Match[str]) -> str:
        single = node.get_match(variable[2])
        if not (nodes := [single] if single else node.get_multiple_matches(variable[2])):
            return ""
        start, end = _span(text, nodes)
        # Code of several lines moves as a block, by as much as its first line does.
        return re.sub(rf"\n{_indent_at(text, start)}(?![\r\n])", f"\n{indent}", text[start:end])

    return _VARIABLE.sub(captured, line)


def _span(text: str, nodes: "list[SgNode]") -> tuple[int, int]:
    start, end = nodes[0].range().start.index, nodes[-1].range().end.index
    # A comment's node takes the CR of its line's ending with it.
    return start, end - (end > start and text[end - 1 : end + 1] == "\r\n")


def _indent_at(text: str, offset: int) -> str:
    earliest = max(offset - _MAX_LOOK_BACK, 0)
    indent = _INDENT.match(text, max(text.rfind("\n", earliest, offset) + 1, earliest), offset)
    return indent[0] if indent else ""

"""Which tool calls are writes."""

from collections.abc import Collection

from .api import Json

_LOOKING = ("screenshot", "zoom", "cursor_position", "wait", "scroll")
_READING_PAGES = ("list_tabs", "read_page", "get_page_text", "read_console", "read_network", "find")
_READS: dict[str, tuple[str, tuple[str, ...]]] = {
    "str_replace_based_edit_tool": ("command", ("view",)),
    "str_replace_editor": ("command", ("view",)),
    "memory": ("command", ("view",)),
    "computer": ("action", _LOOKING),
    "browser": ("action", (*_LOOKING, *_READING_PAGES, "scroll_to")),
}
"""Anthropic's tools that both read and write: the argument that says which, and its values that only read."""

WRITE_TOOLS = frozenset({"Write", "Edit", "MultiEdit", "Bash", "bash", *_READS})
"""The tools whose calls are writes, unless `write_tools` says otherwise."""


def may_write(block: Json, write_tools: Collection[str]) -> bool:
    """Judges without the input, which in a stream comes later and replaces what the block opens with."""
    # Tools that run at Anthropic have other block types. They have run already, so they can't be held.
    return block["type"] in ("tool_use", "incomplete_tool_use") and (
        block["name"] in write_tools or block.get("toolset_name") in write_tools
    )


def is_write(block: Json, write_tools: Collection[str]) -> bool:
    """For a call whose input is whole."""
    if not may_write(block, write_tools):
        return False
    toolset = block.get("toolset_name")
    argument, reads = _READS.get(toolset or block["name"], ("", ()))
    return (block["name"] if toolset else block["input"].get(argument)) not in reads

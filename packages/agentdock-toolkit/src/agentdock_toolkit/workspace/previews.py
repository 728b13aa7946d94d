"""What a call that waits for approval would change."""

from collections.abc import Mapping

from agentdock import ToolError

from .code import Search
from .files import plan_edit, plan_write
from .paths import Workspace
from .text import Change


def preview(workspace: Workspace, tool_name: str, input: Mapping[str, object]) -> str | None:
    """The unified diff of a pending `file_write`, `file_create`, `file_edit` or `ast_grep_replace`.

    It is `None` for any other tool, for a call that would fail, and for a binary file. This reads files, so
    call it in a thread.
    """
    try:
        return "".join(change.diff() for change in _changes(workspace, tool_name, input)) or None
    except ToolError:
        return None


def _changes(workspace: Workspace, tool_name: str, input: Mapping[str, object]) -> list[Change]:
    match tool_name, input:
        case "file_write" | "file_create", {"path": str(path), "content": str(content)}:
            return [plan_write(workspace, path, content, new=tool_name == "file_create")]
        case "file_edit", {"path": str(path), "old_text": str(old), "new_text": str(new)}:
            return [plan_edit(workspace, path, old, new)]
        case "ast_grep_replace", {"pattern": str(pattern), "rewrite": str(rewrite), "lang": str(lang)}:
            paths = [str(path) for path in given] if isinstance(given := input.get("paths"), list) else None
            return Search(workspace=workspace, pattern=pattern, lang=lang).changes(paths, rewrite)
    return []

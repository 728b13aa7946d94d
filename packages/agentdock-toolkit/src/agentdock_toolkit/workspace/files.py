"""The tools that read and write one file."""

import os
from typing import Annotated

from pydantic import Field

from agentdock import Tool, ToolCall, ToolContext, ToolError, tool

from . import disk
from .pages import read_page
from .paths import Workspace
from .text import Change, cut, decode, replace_once

MAX_EDITED_BYTES = 20_000_000
_MAX_DIFF_CHARS = 4000

Positive = Annotated[int, Field(ge=1)]


def file_tools(workspace: Workspace) -> list[Tool]:
    """`file_read`, `file_write`, `file_create` and `file_edit`."""

    def is_protected(call: ToolCall, _: object) -> bool:
        return workspace.needs_approval(str(call.input["path"]))

    @tool(idempotent=True)
    def file_read(
        path: str,
        ctx: ToolContext,
        start_line: Positive = 1,
        end_line: Positive | None = None,
        start_column: Positive = 1,
    ) -> str:
        """Read a text file as numbered lines, up to 2,000 at a time.

        Args:
            path: From the workspace's root.
            start_line: The first line, counted from 1.
            end_line: The last line.
            start_column: Where to start in the first line, to continue a long one that was cut.
        """
        if end_line is not None and end_line < start_line:
            raise ToolError("end_line is before start_line.")
        with disk.reading(workspace, workspace.resolve(path)) as file:
            return read_page(file, first=start_line, last=end_line, column=start_column, signal=ctx.signal)

    @tool(requires_approval=is_protected)
    def file_write(path: str, content: str) -> str:
        """Write a whole file, in place of any that is there. Missing folders are made.

        Args:
            path: From the workspace's root.
        """
        return _write(workspace, path, content, new=False)

    @tool(requires_approval=is_protected)
    def file_create(path: str, content: str) -> str:
        """Create a file, and fail if it exists. Missing folders are made.

        Args:
            path: From the workspace's root.
        """
        return _write(workspace, path, content, new=True)

    @tool(requires_approval=is_protected)
    def file_edit(path: str, old_text: Annotated[str, Field(min_length=1)], new_text: str) -> str:
        """Replace one passage of a file.

        Args:
            path: From the workspace's root.
            old_text: The exact text, without line numbers. It must occur once in the file.
            new_text: What takes its place.
        """
        with workspace.writing:
            change = plan_edit(workspace, path, old_text, new_text)
            disk.write(workspace, change.target, change.encoding.encode(change.after))
        return f"Edited {change.name}.\n{cut(change.diff(), _MAX_DIFF_CHARS, 'file_read shows the result.')}"

    return [file_read, file_write, file_create, file_edit]


def plan_edit(workspace: Workspace, path: str, old_text: str, new_text: str) -> Change:
    target = workspace.resolve_for_writing(path)
    name = workspace.name(target)
    before, encoding = decode(disk.read(workspace, target, MAX_EDITED_BYTES), name)
    if (after := replace_once(before, old_text, new_text)) == before:
        raise ToolError("new_text is the same as old_text.")
    return Change(target=target, name=name, before=before, after=after, encoding=encoding)


def plan_write(workspace: Workspace, path: str, content: str, *, new: bool) -> Change:
    target = workspace.resolve_for_writing(path)
    name, before = workspace.name(target), None
    if os.path.lexists(target):
        if new:
            raise ToolError(f"{name} exists.")
        before, _ = decode(disk.read(workspace, target, MAX_EDITED_BYTES), name)
    return Change(target=target, name=name, before=before, after=content)


def _write(workspace: Workspace, path: str, content: str, *, new: bool) -> str:
    data = content.encode()
    with workspace.writing:
        target = workspace.resolve_for_writing(path)
        if path.endswith("/"):
            raise ToolError(f"{path} names a folder. Give a file in it, and the folder is made too.")
        disk.write(workspace, target, data, new=new)
    return f"Wrote {len(data):,} bytes to {workspace.name(target)}."

"""The tools that read and write one file."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field

from agentdock import Tool, ToolCall, ToolContext, ToolError, tool
from agentdock_checkpoint.coordination import in_thread

from ..encoding import UNDECODED
from ..results import once_shown
from . import disk
from .pages import Page, read_page
from .paths import Workspace
from .text import Change, cut, decode, not_valid, replace_once, with_line_ends
from .versions import Seen, note_edit, note_read, seen, version_of

MAX_EDITED_BYTES = 20_000_000
_MAX_DIFF_CHARS = 4000

Positive = Annotated[int, Field(ge=1)]


def file_tools(workspace: Workspace) -> list[Tool]:
    """`file_read`, `file_write`, `file_create` and `file_edit`."""

    def is_protected(call: ToolCall, _: object) -> bool:
        return workspace.needs_approval(str(call.input["path"]))

    @tool(idempotent=True)
    async def file_read(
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

        def read() -> tuple[Path, str | None, Page]:
            with disk.reading(workspace, target := workspace.resolve(path)) as file:
                small = os.fstat(file.fileno()).st_size <= MAX_EDITED_BYTES
                version = version_of(file.read()) if small else None
                file.seek(0)
                page = read_page(
                    file, first=start_line, last=end_line, column=start_column, signal=ctx.signal
                )
            return target, version, page

        target, version, page = await in_thread(read)
        if version:
            # Written back, a text that middleware has redacted would destroy what was taken out.
            await once_shown(ctx, page.text, partial(note_read, ctx, target, version, start_line, page.stop))
        return page.text

    @tool(requires_approval=is_protected)
    async def file_write(path: str, content: str, ctx: ToolContext) -> str:
        """Write a whole file. To replace one, first read all of it. Missing folders are made.

        Args:
            path: From the workspace's root.
        """
        return await _write(workspace, ctx, path, content, new=False)

    @tool(requires_approval=is_protected)
    async def file_create(path: str, content: str, ctx: ToolContext) -> str:
        """Create a file, and fail if it exists. Missing folders are made.

        Args:
            path: From the workspace's root.
        """
        return await _write(workspace, ctx, path, content, new=True)

    @tool(requires_approval=is_protected)
    async def file_edit(
        path: str, old_text: Annotated[str, Field(min_length=1)], new_text: str, ctx: ToolContext
    ) -> str:
        """Replace one passage of a file.

        Args:
            path: From the workspace's root.
            old_text: The exact text, without line numbers. It must occur once in the file.
            new_text: What takes its place.
        """

        def edit() -> tuple[Change, str]:
            with workspace.writing:
                change = plan_edit(workspace, path, old_text, new_text)
                disk.write(workspace, change.target, change.new_bytes, replacing=change.old_bytes)
            return change, cut(change.diff(), _MAX_DIFF_CHARS, "file_read shows the result.")

        change, diff = await in_thread(edit)
        await note_edit(ctx, change.target, version_of(change.old_bytes or b""), version_of(change.new_bytes))
        return f"Edited {change.name}.\n{diff}"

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
    name = workspace.name(target)
    if path.endswith("/"):
        raise ToolError(f"{path} names a folder. Give a file in it, and the folder is made too.")
    if not os.path.lexists(target):
        return Change(target=target, name=name, before=None, after=content)
    if new:
        raise ToolError(f"{name} exists. Use file_edit or file_write to change it.")
    before, encoding = decode(disk.read(workspace, target, MAX_EDITED_BYTES), name)
    if UNDECODED.search(before):
        raise ToolError(f"{not_valid(name, encoding)} Writing it whole would lose letters. Use file_edit.")
    after = with_line_ends(before, content.removeprefix("\ufeff") if encoding.mark else content)
    return Change(target=target, name=name, before=before, after=after, encoding=encoding)


async def _write(workspace: Workspace, ctx: ToolContext, path: str, content: str, *, new: bool) -> str:
    change = await in_thread(plan_write, workspace, path, content, new=new)
    old, data = change.old_bytes, change.new_bytes
    if old and change.before and old != data:
        _check_seen(change.name, version_of(old), await seen(ctx, change.target))

    def write() -> None:
        with workspace.writing:
            disk.write(workspace, change.target, data, replacing=old)

    await in_thread(write)
    await note_read(ctx, change.target, version_of(data))
    return f"Wrote {len(data):,} bytes to {change.name}."


def _check_seen(name: str, version: str, known: Seen) -> None:
    if known.version and known.version != version:
        raise ToolError(f"{name} has changed since it was read. Read it again, and keep those changes.")
    if known.unread:
        raise ToolError(
            f"{name} has text that you haven't read. Read it with file_read from start_line="
            f"{known.unread[0][0]} before you replace it, or change a part with file_edit."
        )

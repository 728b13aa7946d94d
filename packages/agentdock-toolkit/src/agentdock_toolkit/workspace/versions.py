"""What a conversation has seen of each file, so that it never replaces text that it hasn't read.

It is stored with the session. So it outlasts the process, and a sub-agent has its own.
"""

from collections.abc import Callable
from hashlib import sha256
from os import fsencode
from pathlib import Path

from pydantic import BaseModel

from agentdock import ToolContext
from agentdock_contracts import Json

END = 2**53
"""Stands for the number of the line after a file's last."""


class Seen(BaseModel):
    """A version of a file, and the lines of it that are still unread, as ranges without their end."""

    version: str = ""
    unread: list[tuple[int, int]] = [(1, END)]


def version_of(data: bytes) -> str:
    return sha256(data).hexdigest()


async def seen(ctx: ToolContext, file: Path) -> Seen:
    return await _update(ctx, file, None)


async def note_read(ctx: ToolContext, file: Path, version: str, first: int = 1, stop: int = END) -> None:
    """The model has been shown these lines, or has written them."""

    def change(old: Seen) -> Seen:
        unread = old.unread if old.version == version else [(1, END)]
        pieces = [piece for a, b in unread for piece in ((a, min(b, first)), (max(a, stop), b))]
        return Seen(version=version, unread=[(a, b) for a, b in pieces if a < b])

    await _update(ctx, file, change)


async def note_edit(ctx: ToolContext, file: Path, before: str, after: str) -> None:
    """A model that knew all of the file still does. Its edit tells it nothing of anyone else's."""
    known = Seen(version=before, unread=[])
    await _update(ctx, file, lambda old: Seen(version=after, unread=[]) if old == known else old)


async def _update(ctx: ToolContext, file: Path, change: Callable[[Seen], Seen] | None) -> Seen:
    def apply(kept: Json) -> Json:
        return change(Seen.model_validate(kept or {})).model_dump(mode="json") if change else kept

    return Seen.model_validate(await ctx.keep(f"file:{version_of(fsencode(file))}", apply) or {})

"""What the tools that keep a file share: memory, skills, plans and progress."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TypeAlias

from pydantic import AfterValidator

from agentdock import ToolError

from .documents import MAX_BYTES, Document, DocumentError, file_errors, read_document
from .home import lock_for, make_private
from .workspace import Workspace, disk, write_atomically
from .workspace.text import with_line_ends


def _check_words(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("it can't be blank or hold NUL")
    return text


Words: TypeAlias = Annotated[str, AfterValidator(_check_words)]
"""A tool's text parameter. It has no `pattern`, which not every provider's schemas allow."""


def read_inside(workspace: Workspace, file: Path) -> Document:
    """A file of the workspace. It can't be a link to the outside or to a secret, nor become one meanwhile."""
    with as_document_error(file):
        target = workspace.resolve(file.relative_to(workspace.root))
        if data := disk.read(workspace, target, MAX_BYTES) if os.path.lexists(file) else b"":
            workspace.check_approved(file)
        return Document.of(file, data)


def edit(file: Path, change: Callable[[str], str], *, home: Path, workspace: Workspace | None = None) -> str:
    """Replace the file's text, under its lock, and return the new text. Its encoding and line ends stay.

    A file in a `workspace` is never written through a link.
    """
    with file_errors(file), lock_for(file, home):
        document = read_inside(workspace, file) if workspace else read_document(file)
        if (text := change(document.text)) == document.text:
            return text
        # Only JSON can bring a lone surrogate here, and it reads this escape back as one.
        data = document.encoding.encode(with_line_ends(document.saved, text), "backslashreplace")
        if len(data) > MAX_BYTES:
            raise DocumentError(file, f"it would have more than {MAX_BYTES:,} bytes. Remove some of it.")
        if workspace:
            old = document.encoding.encode(document.saved) if os.path.lexists(file) else None
            disk.write(workspace, file, data, replacing=old)
        else:
            write_atomically(make_private(file.parent) / file.name, data)
        return text


@contextmanager
def as_document_error(path: Path) -> Iterator[None]:
    """Turns the workspace's refusal into a problem with that path."""
    try:
        yield
    except ToolError as error:
        raise DocumentError(path, str(error)) from None


@contextmanager
def as_tool_error() -> Iterator[None]:
    try:
        yield
    except DocumentError as error:
        raise ToolError(str(error)) from None

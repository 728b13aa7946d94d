"""What the tools that keep a file share: memory, plans and progress."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from agentdock import ToolError

from .documents import MAX_BYTES, DocumentError, file_errors, read_document
from .home import lock_for, make_private
from .workspace import Workspace, write_atomically


def edit(file: Path, change: Callable[[str], str]) -> str:
    """Replace the file's text, under its lock, and return the new text. Its encoding and line ends stay."""
    with file_errors(file), lock_for(file):
        document = read_document(file)
        text = change(document.text)
        if text != document.text:
            if len(data := document.encode(text)) > MAX_BYTES:
                raise DocumentError(file, f"it would have more than {MAX_BYTES:,} bytes. Remove some of it.")
            make_private(file.parent)
            write_atomically(file, data)
        return text


def inside(workspace: Workspace, path: Path) -> Path:
    """Where a path of the workspace really is. A link to the outside or to a secret is refused."""
    try:
        return workspace.resolve(path.relative_to(workspace.root))
    except ToolError as error:
        raise DocumentError(path, str(error)) from None


@contextmanager
def told_to_model() -> Iterator[None]:
    try:
        yield
    except DocumentError as error:
        raise ToolError(str(error)) from None

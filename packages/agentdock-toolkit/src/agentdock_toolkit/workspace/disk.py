"""Reading and replacing files. A resolved path is opened a name at a time, and no link is followed."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

from agentdock import ToolError

from .paths import StrPath, Workspace, real

_FOLDER = os.O_RDONLY | os.O_DIRECTORY


def write_atomically(path: StrPath, data: bytes) -> None:
    """Replace a file, or the one that it links to, in one step. Keeps its mode and makes its parents."""
    target = real(Path(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(target.parent, _FOLDER)
    try:
        _put(folder, target.name, data, _status(folder, target.name))
    finally:
        os.close(folder)


@contextmanager
def reading(workspace: Workspace, target: Path) -> Iterator[BinaryIO]:
    with _parent(workspace, target) as (folder, name):
        # Opening a device can have effects, so look first. Look again, in case it was swapped.
        _check_regular(workspace, target, os.stat(name, dir_fd=folder, follow_symlinks=False))
        with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
            _check_regular(workspace, target, os.fstat(file.fileno()))
            yield file


def is_file(workspace: Workspace, target: Path) -> bool:
    with suppress(ToolError), _parent(workspace, target) as (folder, name):
        return stat.S_ISREG(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode)
    return False


def read(workspace: Workspace, target: Path, limit: int) -> bytes:
    with reading(workspace, target) as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise ToolError(f"{workspace.name(target)} is over this tool's limit of {limit:,} bytes.")
        return file.read()


def write(workspace: Workspace, target: Path, data: bytes, *, replacing: bytes | None = None) -> None:
    """Replace the file if it still holds `replacing`. With `None`, create it."""

    def check_unchanged() -> None:
        with reading(workspace, target) as file:
            if file.read(len(replacing or b"") + 1) != replacing:
                raise ToolError(f"{workspace.name(target)} has changed since it was read. Read it again.")

    workspace.check_writable(target)
    with _parent(workspace, target, make=True) as (folder, name):
        if old := _status(folder, name):
            _check_regular(workspace, target, old)
            if replacing is None:
                raise ToolError(f"{workspace.name(target)} exists. Use file_edit or file_write to change it.")
            if not old.st_mode & 0o222:
                raise ToolError(f"{workspace.name(target)} is read-only.")
        if replacing is None:
            _put(folder, name, data, old, new=True)
        else:
            _put(folder, name, data, old, check=check_unchanged)


@contextmanager
def _parent(workspace: Workspace, target: Path, *, make: bool = False) -> Iterator[tuple[int, str]]:
    *parents, name = workspace.name(target).split("/")
    try:
        folder = os.open(workspace.root, _FOLDER)
        try:
            for parent in parents:
                if make:
                    with suppress(FileExistsError):
                        os.mkdir(parent, dir_fd=folder)
                folder, above = os.open(parent, _FOLDER | os.O_NOFOLLOW, dir_fd=folder), folder
                os.close(above)
            yield folder, name
        finally:
            os.close(folder)
    except OSError as error:
        raise ToolError(f"{workspace.name(target)}: {error.strerror}.") from None


def _status(folder: int, name: str) -> os.stat_result | None:
    with suppress(FileNotFoundError):
        return os.stat(name, dir_fd=folder, follow_symlinks=False)
    return None


def _check_regular(workspace: Workspace, target: Path, status: os.stat_result) -> None:
    name = workspace.name(target)
    if stat.S_ISLNK(status.st_mode):
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    if stat.S_ISDIR(status.st_mode):
        raise ToolError(f"{name} is a folder. Use glob to list it.")
    if not stat.S_ISREG(status.st_mode):
        raise ToolError(f"{name} is a pipe, a socket or a device, not a file.")


def _put(
    folder: int,
    name: str,
    data: bytes,
    old: os.stat_result | None,
    *,
    new: bool = False,
    check: Callable[[], None] = lambda: None,
) -> None:
    draft = f".{token_hex(8)}.tmp"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666, dir_fd=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            if old:
                with suppress(PermissionError):
                    os.fchown(descriptor, old.st_uid, old.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
            os.fsync(descriptor)
        # An editor takes no lock, so the check comes after the slow part.
        check()
        # Unlike a rename, a link fails if someone else has just made the file.
        (os.link if new else os.replace)(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)

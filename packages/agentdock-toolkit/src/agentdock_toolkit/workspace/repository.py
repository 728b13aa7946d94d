"""What git needs in order to work in the sandbox."""

import hashlib
import os
import struct
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from .paths import Workspace, pointed_to, real

_INDEX_VERSIONS = (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3")
_ENTRY = struct.Struct(">8xI48xH")
"""An entry's modification time and flags. Its name follows."""
_ASSUME_UNCHANGED, _EXTENDED = 0x8000, 0x4000


def in_repository(folder: Path) -> bool:
    return any(
        os.path.isfile(f"{each}/.git/HEAD") or os.path.isfile(f"{each}/.git")
        for each in (folder, *folder.parents)
    )


def linked_worktree(workspace: Workspace) -> Path | None:
    """The workspace's folder in another repository's `worktrees`, if that repository names it too."""
    pointer = workspace.root / ".git"
    folder = pointed_to(pointer)
    if folder and folder.parent.name == "worktrees" and not workspace.holds(folder):
        return folder if pointed_to(folder / "gitdir") == pointer else None
    return None


def index_without(index: Path, masked: Collection[str]) -> bytes:
    """A copy of git's index that takes these files and folders as unchanged, if it tracks any of them.

    git can't open them in the sandbox, so `git diff` would fail, or else show them as deleted.
    """
    names = tuple(os.fsencode(name) + end for name in masked for end in (b"\0", b"/"))
    with suppress(OSError, ValueError, struct.error):
        if not (names and index.is_file() and real(index) == index):
            return b""
        written, data = index.stat().st_mtime, index.read_bytes()
        body = bytearray(data[:-20])
        if data.startswith(_INDEX_VERSIONS) and any(name in body for name in names) and _signed(body) == data:
            _mark(body, names, int(written))
            return _signed(body)
    return b""


def _mark(index: bytearray, names: tuple[bytes, ...], written: int) -> None:
    entry = 12
    for _ in range(int.from_bytes(index[8:12])):
        modified, flags = _ENTRY.unpack_from(index, entry)
        name = entry + _ENTRY.size + (2 if flags & _EXTENDED else 0)
        if index.startswith(names, name):
            struct.pack_into(">H", index, entry + 60, flags | _ASSUME_UNCHANGED)
        elif modified >= written:
            # git rereads a file that is as new as the index. The copy is newer, so a size of 0 says that.
            struct.pack_into(">I", index, entry + 36, 0)
        entry += (index.index(0, name) - entry + 8) & ~7


def _signed(body: bytearray) -> bytes:
    return bytes(body) + hashlib.sha1(body, usedforsecurity=False).digest()

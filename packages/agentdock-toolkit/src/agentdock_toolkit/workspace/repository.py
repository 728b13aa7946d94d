"""What git needs in order to work in the sandbox."""

import hashlib
import os
import re
import shlex
import struct
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from agentdock import ToolError

from .gitconfig import run_git
from .paths import Workspace, pointed_to, real

_INDEX_VERSIONS = (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3")
_ENTRY = struct.Struct(">8xI48xH")
"""An entry's modification time and flags. Its name follows."""
_ASSUME_UNCHANGED, _EXTENDED = 0x8000, 0x4000


def linked_worktree(workspace: Workspace) -> Path | None:
    """The workspace's folder in another repository's `worktrees`, if that repository names it too."""
    pointer = workspace.root / ".git"
    folder = pointed_to(pointer)
    if folder and folder.parent.name == "worktrees" and not workspace.holds(folder):
        with suppress(ToolError):
            workspace.check_approved(pointer)
            return folder if pointed_to(folder / "gitdir") == pointer else None
    return None


def passing_over(workspace: Workspace, masked: Collection[str]) -> tuple[list[str], list[str]]:
    """For a command that may write the index: words to put before it, and a program to run after it.

    In between, git takes the files that it can't open as unchanged. It would fail, or commit their deletion.
    """
    listing = ("--literal-pathspecs", "ls-files", "-v", "-z", "--", *masked)
    entries = run_git(workspace.find_program("git"), workspace.root, *listing) if masked else []
    # Those that the user has marked in this way have another letter, and keep their mark.
    if not (names := shlex.join(entry[2:] for entry in entries if entry.startswith("H "))):
        return [], []
    update = shlex.join(["git", "-C", str(workspace.root), "update-index"])
    before = f'{update} --assume-unchanged -- {names} && exec "$@"'
    after = f'for name in {names}; do {update} --no-assume-unchanged -- "$name"; done 2>/dev/null'
    return ["/bin/sh", "-c", before, "sh"], ["/bin/sh", "-c", after]


def ignoring(masked: Collection[str]) -> bytes:
    """Lines of an ignore file. `git add .` would fail on a file that it can't open."""
    return os.fsencode("".join("\n/" + re.escape(name.replace("\n", "?")) for name in masked))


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

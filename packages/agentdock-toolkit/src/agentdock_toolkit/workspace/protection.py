"""Finding the files that instruct or configure an agent, or that git, a shell or an editor runs unasked.

The sandbox makes those that exist read-only, and the supervisor renames those that appear. The supervisor
starts once for each command, so this module imports nothing but quick parts of the standard library.
"""

import fcntl
import os
import struct
import sys
import time
from collections.abc import Callable, Iterable, Sequence

CONFIG_FILES = (
    "agent-sdk.config.yaml",
    "agent-sdk.config.yml",
    "agent-sdk.config.json",
    ".agent-sdk.yaml",
    ".agent-sdk.json",
)
PROTECTED_NAMES = frozenset(
    {
        *CONFIG_FILES,
        *("agents.md", "agents.override.md", "claude.md", "claude.local.md", "gemini.md", "skill.md"),
        *(".agents", ".claude", ".codex", ".cursor", ".gemini", ".windsurf", ".mcp.json", "opencode.json"),
        *(".aider.conf.yml", ".clinerules", ".cursorrules", ".windsurfrules", "copilot-instructions.md"),
        *(".envrc", ".direnv", "mise.toml", ".mise.toml", ".vscode", ".zed"),
        *(".git", ".husky", ".pre-commit-config.yaml", "lefthook.yml", ".lefthook.yml", "lefthook-local.yml"),
    }
)
"""At any depth, and in any letter case."""
GIT_SETTINGS = frozenset({"config", "config.worktree", "commondir", "gitdir", "hooks"})
"""The entries of a repository's folder that decide what git runs."""
GIT_SEQUENCES = frozenset({"rebase-merge", "sequencer"})
"""Where git keeps the remaining steps of a rebase or a cherry-pick. A step can be a command."""
SET_ASIDE = ".unapproved-"

_PACKAGES = frozenset({"node_modules", "site-packages"})
"""Installed packages often come with instructions for their own developers, which nothing here reads."""
_SETTLED_NS = 2 * 10**9
"""A folder that changed more recently could change again within one tick of a coarse clock."""
_PLAIN_CONFIG_LINE = r"""(?ix)
    | \[ (core|user|extensions|(remote|branch)\ "[\w./-]+") \]
    | ( repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|objectformat|refstorage
      | name|email|url|fetch|tagopt|remote|merge|vscode-merge-base ) \s* = (?!.*::) [^\\]*"""
_COMMAND_STEP = r"(?im)^[^\S\n]*((x|exec)\b|strategy\s*=)"
_FILE_LOCK = struct.Struct("hhqqi4x")
_CLOCK_OF_FILES = 5
"""Linux's CLOCK_REALTIME_COARSE."""

Listing = tuple[list[str], list[str], list[str], list[str]]
"""Of one folder: the fields of `Found`, and then its subfolders."""
Listings = dict[str, tuple[tuple[int, int], Listing]]


class Found:
    """Absolute paths."""

    def __init__(self) -> None:
        self.secret: list[str] = []
        self.protected: list[str] = []
        self.git: list[str] = []
        """Each `.git`, and each repository's settings and sequences."""
        self.unreadable: list[str] = []


class Scan:
    """Looks through folders again and again, and lists only those that have changed since the last time."""

    def __init__(self, listings: Listings, secrets: Callable[[str, list[os.DirEntry[str]]], set[str]]):
        self.listings = listings
        self._secrets = secrets

    def run(self, tops: Sequence[str]) -> Found:
        """`tops` is the workspace, and then the repository of a linked worktree if that is wanted too."""
        found, listings, settled = Found(), {}, time.time_ns() - _SETTLED_NS
        for top in tops:
            folders = [top]
            for folder in folders:
                try:
                    status = os.lstat(folder)
                    if status.st_mode & 0o500 != 0o500:
                        raise PermissionError
                    version, earlier = (status.st_ino, status.st_ctime_ns), self.listings.get(folder)
                    listing = (
                        earlier[1] if earlier and earlier[0] == version else self._list(tops[0], top, folder)
                    )
                except (FileNotFoundError, NotADirectoryError):
                    continue
                except OSError:
                    found.unreadable.append(folder)
                    continue
                if status.st_ctime_ns < settled:
                    listings[folder] = version, listing
                found.secret += listing[0]
                found.protected += listing[1]
                found.git += listing[2]
                folders += listing[3]
        self.listings = listings
        return found

    def _list(self, workspace: str, top: str, folder: str) -> Listing:
        with os.scandir(folder) as opened:
            entries = list(opened)
        names, parts = [entry.name.casefold() for entry in entries], folder[len(top) :].casefold().split("/")
        in_git, in_skills = ".git" in parts or top != workspace, parts[1:2] == ["skills"]
        in_protected = not PROTECTED_NAMES.isdisjoint(parts)
        is_package = not in_skills and not _PACKAGES.isdisjoint(parts)
        # git takes a folder for a repository by what it holds, whatever it is called.
        is_repository = parts[-1] == ".git" or (
            "head" in names and ("commondir" in names or ("objects" in names and "refs" in names))
        )
        # git would write through a link in its folder, and skills and settings are read through one.
        links_are_followed = in_git or is_repository or in_skills or (in_protected and not is_package)
        secret, protected, git, folders = self._secrets(folder, entries), [], [], []
        for name, entry in zip(names, entries, strict=True):
            is_followed = entry.is_symlink() and (links_are_followed or entry.path == f"{top}/skills")
            if name == ".git" or (is_repository and (name in GIT_SETTINGS or name in GIT_SEQUENCES)):
                git.append(entry.path)
            elif is_followed or (name in PROTECTED_NAMES and not is_package and not in_git):
                protected.append(entry.path)
            if entry.is_dir(follow_symlinks=False) and entry.path not in secret:
                folders.append(entry.path)
        return list(secret), protected, git, folders


def existing(places: Iterable[str]) -> set[str]:
    """Those of the places that exist. For one behind a link, that link."""
    found = set()
    for place in places:
        path = ""
        for name in place.split("/")[1:]:
            if os.path.islink(path := f"{path}/{name}"):
                break
        if os.path.lexists(path):
            found.add(path)
    return found


def link_target(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def runs_nothing(path: str) -> bool:
    """Whether an entry of `Found.git` is as `git init`, `git clone` or a plain rebase leaves it."""
    import re

    name = os.path.basename(path).casefold()
    try:
        if os.path.islink(path):
            return False
        if name == "config":
            return all(re.fullmatch(_PLAIN_CONFIG_LINE, line.strip()) for line in _text(path).split("\n"))
        entries = [entry.casefold() for entry in os.listdir(path)]
        if name in GIT_SEQUENCES:
            steps = [_text(f"{path}/{file}") for file in ("git-rebase-todo", "opts") if file in entries]
            return "strategy" not in entries and not re.search(_COMMAND_STEP, "\n".join(steps))
        return name == ".git" or (name == "hooks" and all(entry.endswith(".sample") for entry in entries))
    except FileNotFoundError:
        return True
    except (OSError, ValueError):
        return False


def _text(path: str) -> str:
    limit = 10**6
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        if not os.path.isfile(file.fileno()) or len(data := file.read(limit)) == limit:
            raise ValueError(path)
        return data.decode(errors="replace")


def announce_command(root: str) -> None:
    """Tell `command_ran_at`, in any process, that a sandboxed command runs from now until this process ends.

    It locks the range of the folder whose offsets are those times, so nothing is written or left behind.
    """
    assert sys.platform == "linux"
    lock = _FILE_LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, time.clock_gettime_ns(_CLOCK_OF_FILES), 0, 0)
    fcntl.fcntl(os.open(root, os.O_RDONLY), fcntl.F_OFD_SETLK, lock)


def command_ran_at(root: str, time_ns: int) -> bool:
    """Whether a sandboxed command is running in the workspace, and already was at that time."""
    if sys.platform != "linux":
        return False
    folder = os.open(root, os.O_RDONLY)
    try:
        answer = fcntl.fcntl(folder, fcntl.F_OFD_GETLK, _FILE_LOCK.pack(fcntl.F_WRLCK, 0, time_ns, 1, 0))
        return bool(_FILE_LOCK.unpack(answer)[0] != fcntl.F_UNLCK)
    finally:
        os.close(folder)

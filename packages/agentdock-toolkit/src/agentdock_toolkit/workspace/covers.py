"""What a sandboxed command can't read or change in the workspace, and the mounts that see to it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .gitconfig import CONFIG_NAMES, without_credentials
from .paths import Workspace, real, route
from .protection import GIT_SEQUENCES, Found, existing, link_target, runs_nothing

Mount = tuple[str | bytes, ...]
"""An option of bubblewrap, with its values."""


@dataclass(frozen=True, kw_only=True)
class Covers:
    """What a command is kept from, in the folders that it may write."""

    masked: list[Path]
    read_only: list[Path]
    copies: dict[Path, bytes]
    """Files that it sees with another content."""
    known: dict[str, str]
    """Each protected path that exists, with its target if it is a link."""
    places: list[str]
    """The paths that are protected whatever their names, whether or not they exist."""


def secrets_in(workspace: Workspace, folder: str, entries: list[os.DirEntry[str]]) -> set[str]:
    """The paths among a folder's entries that a command mustn't open."""
    if not f"{folder}/".startswith(root := f"{workspace.root}/"):
        return set()
    is_secret_place = workspace.secret_places.names_in(folder[len(root) :]).match
    return {
        entry.path
        for entry in entries
        # A socket or a pipe would lead to a process outside.
        if not entry.is_symlink()
        and (
            is_secret_place(entry.name)
            or not (entry.is_dir() or (entry.is_file() and not workspace.is_secret_file(entry.name)))
        )
    }


def covers_for(workspace: Workspace, found: Found, *, git: bool) -> Covers:
    """With `git`, a repository is writable except for its settings and hooks."""
    checkouts = [Path(path).parent for path in found.git if os.path.basename(path) == ".git"]
    places = workspace.protected_places(checkouts) | set(filter(workspace.holds, workspace.hidden))
    links = [Path(path) for path in (*found.protected, *found.git) if os.path.islink(path)]
    places |= {each for link in links for each in route(link) if workspace.root in each.parents}
    repositories = {os.path.dirname(path) for path in found.git if os.path.basename(path) == "config"}
    if git:
        places -= set(map(Path, repositories))
    paths = {*found.protected, *existing(map(str, places))}
    paths |= {path for path in found.git if not (git and _is_written_by_git(path))}
    # A command could make a folder readable, and it may hold anything.
    hidden = (path for path in workspace.hidden if workspace.holds(path) and os.path.exists(path))
    masked = outermost([*hidden, *map(Path, (*found.secret, *found.unreadable))])
    configs = {Path(path) for path in found.git if os.path.basename(path) in CONFIG_NAMES}
    configs |= {file for file in workspace.git_config().files if workspace.holds(file)}
    return Covers(
        masked=masked,
        read_only=outermost(Path(path) for path in paths if not os.path.islink(path)),
        copies=clean_copies(file for file in configs if real(file) == file),
        known={path: link_target(path) for path in (*paths, *found.unreadable)},
        places=[str(place) for place in places],
    )


def workspace_mounts(writable: Sequence[Path], covers: Covers) -> Iterator[Mount]:
    # A folder that is a mount point anywhere in the sandbox can't be renamed, so what it holds stays where
    # the rules expect it. These mounts lie under the writable one, where they don't split the file system.
    covered = (*covers.masked, *covers.read_only, *map(Path, covers.known), *covers.copies)
    parents = {folder for path in covered for folder in path.parents}
    fixed = {*covers.masked, *covers.read_only}
    for top in writable:
        pinned = [each for each in parents if top in each.parents and fixed.isdisjoint((each, *each.parents))]
        if pinned:
            yield "--ro-bind", str(top), str(top)
            yield from (("--tmpfs", str(folder)) for folder in sorted(pinned, reverse=True))
        yield "--bind", str(top), str(top)
    masked = set(covers.masked)
    for path in covers.read_only:
        if masked.isdisjoint((path, *path.parents)):
            yield "--ro-bind-fd", str(path), str(path)
    yield from (("--ro-bind-data", data, str(file)) for file, data in covers.copies.items())
    yield from map(mask, covers.masked)


def _is_written_by_git(path: str) -> bool:
    return os.path.basename(path) in {".git", *GIT_SEQUENCES} and runs_nothing(path)


def clean_copies(files: Iterable[Path]) -> dict[Path, bytes]:
    return {file: data for file in files if (data := without_credentials(file)) is not None}


def mask(path: Path) -> Mount:
    if os.path.isdir(path):
        return "--tmpfs", str(path), "--remount-ro", str(path)
    # Mounted this way a device can't be opened, so a write fails rather than vanishes.
    return "--ro-bind", os.devnull, str(path)


def outermost(paths: Iterable[Path]) -> list[Path]:
    unique = set(paths)
    return sorted(path for path in unique if unique.isdisjoint(path.parents))

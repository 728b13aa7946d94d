"""Finding what the sandbox must cover in the workspace. Only folders that have changed are listed again."""

import os
import time
from dataclasses import dataclass, field

from .paths import PROTECTED_AT_ROOT, PROTECTED_NAMES, Workspace

_SETTLED_NS = 2 * 10**9
"""A folder that changed more recently could change again within one tick of a coarse clock."""


@dataclass(frozen=True, kw_only=True)
class Findings:
    """Paths from the workspace's root."""

    masked: list[str] = field(default_factory=list)
    protected: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)


class Survey:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._known: dict[str, tuple[tuple[int, int], Findings]] = {}

    def take(self) -> Findings:
        whole, known = Findings(folders=[""]), {}
        root, settled = f"{self._workspace.root}/", time.time_ns() - _SETTLED_NS
        for folder in whole.folders:
            try:
                status = os.lstat(root + folder)
                version, earlier = (status.st_ino, status.st_ctime_ns), self._known.get(folder)
                found = earlier[1] if earlier and earlier[0] == version else self._list(root, folder)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:
                whole.masked.append(folder)  # A command could make it readable, and it may hold anything.
                continue
            if status.st_ctime_ns < settled:
                known[folder] = version, found
            whole.masked.extend(found.masked)
            whole.protected.extend(found.protected)
            whole.folders.extend(found.folders)
        self._known = known
        return whole

    def _list(self, root: str, folder: str) -> Findings:
        found, prefix = Findings(), folder and f"{folder}/"
        is_secret_place = self._workspace.secret_places.names_in(folder).match
        is_secret_file = self._workspace.is_secret_file
        with os.scandir(root + folder) as entries:
            for entry in entries:
                if entry.is_symlink():
                    continue
                name, is_folder = entry.name, entry.is_dir()
                # A socket or a pipe would lead to a process outside.
                if is_secret_place(name) or not (is_folder or (entry.is_file() and not is_secret_file(name))):
                    found.masked.append(prefix + name)
                    continue
                if name.casefold() in (PROTECTED_NAMES if folder else PROTECTED_AT_ROOT):
                    found.protected.append(prefix + name)
                if is_folder:
                    found.folders.append(prefix + name)
        return found

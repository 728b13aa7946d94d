"""The bubblewrap sandbox. It starts empty, and is given the system, the toolchains and the workspace."""

import glob
import os
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from agentdock import ToolError

from . import keeper
from .paths import CONFIG_FILES, Workspace, real
from .repository import in_repository, index_without, linked_worktree
from .survey import Findings, Survey
from .toolchains import SYSTEM, toolchains

MAX_MOUNTS = 1000
ENVIRONMENT = (
    *("PATH", "HOME", "USER", "LOGNAME", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "CI"),
    *("VIRTUAL_ENV", "CONDA_PREFIX", "PYENV_ROOT", "PYENV_VERSION", "PYTHONPATH", "JAVA_HOME", "GOROOT"),
)
_ETC = (
    *("alternatives", "ld.so.*", "passwd", "group", "nsswitch.conf", "hosts", "resolv.conf", "services"),
    *("protocols", "localtime", "timezone", "os-release", "mime.types", "terminfo", "fonts", "locale.alias"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "pki/ca-trust", "pki/tls/certs"),
    *("crypto-policies", "java*", "python3*", "perl", "R"),
)
_ISOLATION = ("--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session")


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How to start a command."""

    arguments: Sequence[str]
    environment: dict[str, str]
    reserved: Sequence[str] = ()
    """Paths that need a placeholder to mount on while it runs."""
    watched: Sequence[str] = ()
    """A folder, then the names in it that are set aside afterwards if they have come to exist."""
    data: bytes = b""
    """The content of the file that `--ro-bind-data` mounts."""


class Sandbox:
    """Its methods block."""

    def __init__(
        self, workspace: Workspace, *, network: bool, env: Sequence[str], readable: Sequence[Path]
    ) -> None:
        self._workspace = workspace
        self._network = network
        self._names = (*ENVIRONMENT, *env)
        self._readable = readable
        self._survey = Survey(workspace)

    @cached_property
    def obstacle(self) -> str | None:
        """Why there can be no sandbox on this machine, if there can't."""
        if self._base is None:
            return "bubblewrap is not installed. On Linux, install it with `apt install bubblewrap`."
        command = keeper.command([*self._base, "--ro-bind-fd", "/usr", "/usr", "/bin/sh", "-c", ":"])
        idle, held = os.pipe()
        try:
            trial = subprocess.run(command, stdin=idle, capture_output=True, timeout=20)
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"bubblewrap doesn't start here ({type(error).__name__})."
        finally:
            os.close(idle)
            os.close(held)
        cause = trial.stderr.decode(errors="replace").strip()[:300]
        return f"bubblewrap doesn't work here: {cause}" if trial.returncode else None

    def launch(self, command: Sequence[str], cwd: Path) -> Launch:
        assert self._base
        root, worktree = self._workspace.root, linked_worktree(self._workspace)
        found, reserved = self._survey.take(), self._reserved()
        # ripgrep, ruff and others would take a placeholder for a repository, and drop the ignore rules above.
        if in_repository(root.parent):
            reserved.discard(root / ".git")
        mounts = self._shown([*self._readable, *([worktree.parent.parent] if worktree else [])])
        mounts += self._covers(found, reserved)
        index = (worktree or root / ".git") / "index"
        if data := index_without(index, found.masked):
            mounts.append(("--ro-bind-data", str(len(data)), str(index)))
        if len(mounts) > MAX_MOUNTS:
            raise ToolError(
                f"The workspace has over {MAX_MOUNTS:,} secret or protected places, which is more than the "
                "sandbox can cover. Pass outside_sandbox=true to ask for approval."
            )
        words = [word for mount in mounts for word in mount]
        return Launch(
            arguments=[*self._base, *words, "--chdir", str(cwd), "--", *command],
            environment={name: os.environ[name] for name in self._names if name in os.environ},
            reserved=[str(path) for path in reserved],
            watched=[str(root), ".git", *CONFIG_FILES],
            data=data,
        )

    def _shown(self, readable: Sequence[Path]) -> list[tuple[str, ...]]:
        workspace, home = self._workspace, Path.home()
        shown = toolchains(workspace, home) | {path: real(path) for path in readable}
        outside = [("--ro-bind-try", str(shown[place]), str(place)) for place in _outermost(shown)]
        masks = [
            _mask(place / hidden.relative_to(source))
            for hidden in workspace.hidden
            for place, source in shown.items()
            if not workspace.holds(hidden) and hidden.is_relative_to(source) and hidden.exists()
        ]
        # `readable` may hold the workspace, and the workspace may hold the home folder.
        return [("--dir", str(home)), *outside, ("--bind", str(workspace.root), str(workspace.root)), *masks]

    @cached_property
    def _base(self) -> list[str] | None:
        if (program := self._workspace.find_program("bwrap")) is None:
            return None
        words = [program, *_ISOLATION, *(["--share-net"] if self._network else [])]
        # The workspace is a mount, at whose edge git would stop looking for a repository in `readable`.
        words += ["--setenv", "GIT_DISCOVERY_ACROSS_FILESYSTEM", "1"]
        for path in (*SYSTEM, *(Path(found) for name in _ETC for found in glob.glob(f"/etc/{name}"))):
            is_alias = path in SYSTEM and path.is_symlink()
            words += ["--symlink", os.readlink(path)] if is_alias else ["--ro-bind-try", str(path)]
            words.append(str(path))
        return [*words, "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--dir", "/var/tmp"]

    def _reserved(self) -> set[Path]:
        """For each place that must not come to exist, the first folder or file on the way that doesn't."""
        workspace, reserved = self._workspace, set()
        for place in filter(workspace.holds, map(real, (*workspace.reserved, *workspace.hidden))):
            if missing := [path for path in (place, *self._folders_above(place)) if _is_vacant(path)]:
                reserved.add(missing[-1])
        return reserved

    def _covers(self, found: Findings, reserved: set[Path]) -> Iterator[tuple[str, ...]]:
        workspace = self._workspace
        hidden = [path for path in workspace.hidden if workspace.holds(path) and os.path.exists(path)]
        masked = _outermost([*hidden, *(workspace.root / name for name in found.masked)])
        fixed = [path for path in workspace.protected_places() if real(path) == path and os.path.exists(path)]
        read_only = _outermost([*fixed, *reserved, *(workspace.root / name for name in found.protected)])
        # A mount point can't be renamed. Otherwise a place could be moved away from the rule that names it.
        named_by_place = [*fixed, *reserved, *(p for p in masked if not workspace.is_secret(p.name))]
        pinned = {folder for path in named_by_place for folder in self._folders_above(path)}
        yield from (("--bind-fd", str(path), str(path)) for path in sorted(pinned) if not _is_vacant(path))
        yield from (("--ro-bind-fd", str(path), str(path)) for path in read_only)
        yield from map(_mask, masked)

    def _folders_above(self, path: Path) -> Sequence[Path]:
        return path.parents[: max(len(path.parts) - len(self._workspace.root.parts) - 1, 0)]


def _is_vacant(path: Path) -> bool:
    try:
        return keeper.is_placeholder(os.lstat(path)) and not os.listdir(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def _mask(path: Path) -> tuple[str, ...]:
    if os.path.isdir(path):
        return "--tmpfs", str(path), "--remount-ro", str(path)
    # Mounted this way a device can't be opened, so a write fails rather than vanishes.
    return "--ro-bind", os.devnull, str(path)


def _outermost(paths: Iterable[Path]) -> list[Path]:
    unique = set(paths)
    return sorted(path for path in unique if unique.isdisjoint(path.parents))

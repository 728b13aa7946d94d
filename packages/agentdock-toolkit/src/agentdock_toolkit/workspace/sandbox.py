"""The bubblewrap sandbox. It starts empty, and is given the system, the toolchains and the workspace."""

import glob
import os
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from agentdock import ToolError

from . import supervisor
from .gitconfig import CONFIG_NAMES, content, without_credentials
from .paths import Workspace, real, route
from .protection import GIT_SEQUENCES, Found, Scan, existing, link_target, runs_nothing
from .repository import ignoring, index_without, linked_worktree, passing_over
from .toolchains import SYSTEM, toolchains

MAX_MOUNTS = 1000
ENVIRONMENT = (
    *("PATH", "HOME", "USER", "LOGNAME", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "CI"),
    *("VIRTUAL_ENV", "CONDA_PREFIX", "PYENV_ROOT", "PYENV_VERSION", "PYTHONPATH", "JAVA_HOME", "GOROOT"),
)
_FOR_NETWORK = (
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy", "GOPROXY"),
    *("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "NPM_CONFIG_REGISTRY", "npm_config_registry"),
)
_ETC = (
    *("alternatives", "ld.so.*", "passwd", "group", "nsswitch.conf", "hosts", "resolv.conf", "services"),
    *("protocols", "localtime", "timezone", "os-release", "mime.types", "terminfo", "fonts", "locale.alias"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "pki/ca-trust", "pki/tls/certs"),
    *("crypto-policies", "java*", "python3*", "perl", "R"),
)
# With a user namespace of its own, a command could drop the mounts that keep folders from being moved.
_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--disable-userns"),
    *("--cap-drop", "ALL", "--die-with-parent", "--new-session"),
)
_Mount = tuple[str | bytes, ...]


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How to start a command."""

    instructions: bytes
    """For its supervisor."""
    environment: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class _Covers:
    """What a command is kept from, in the folders that it may write."""

    masked: list[Path]
    read_only: list[Path]
    copies: dict[Path, bytes]
    """Files that it sees with another content."""
    known: dict[str, str]
    """Each protected path that exists, with its target if it is a link."""
    places: list[str]


class Sandbox:
    """Its methods block."""

    def __init__(self, workspace: Workspace, *, env: Sequence[str], readable: Sequence[Path]) -> None:
        self._workspace = workspace
        self._names = (*ENVIRONMENT, *env)
        self._readable = readable
        self._scan = Scan({}, self._secrets_in)

    @cached_property
    def obstacle(self) -> str | None:
        """Why there can be no sandbox on this machine, if there can't."""
        if self._base is None:
            return "bubblewrap is not installed. On Linux, install it with `apt install bubblewrap`."
        program = [*self._base, "--ro-bind-fd", "/usr", "/usr", "/bin/sh", "-c", ":"]
        reader, writer = os.pipe()
        try:
            os.write(writer, supervisor.instructions(program))
            trial = subprocess.run(supervisor.COMMAND, stdin=reader, capture_output=True, timeout=20)
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"bubblewrap doesn't start here ({type(error).__name__})."
        finally:
            os.close(reader)
            os.close(writer)
        cause = trial.stderr.decode(errors="replace").strip()[:300]
        return f"bubblewrap doesn't work here: {cause}" if trial.returncode else None

    def launch(self, command: Sequence[str], cwd: Path, *, network: bool, git: bool) -> Launch:
        assert self._base
        workspace, worktree = self._workspace, linked_worktree(self._workspace)
        repository = [worktree.parent.parent] if worktree else []
        writable = [workspace.root, *(repository if git else [])]
        covers = self._covers(self._scan.run([str(top) for top in writable]), git)
        secrets = [workspace.name(path) for path in covers.masked if workspace.holds(path)]
        mounts = [*self._shown([*self._readable, *repository]), *_workspace_mounts(writable, covers)]
        mounts += self._git_mounts(secrets, None if git else (worktree or workspace.root / ".git") / "index")
        if len(mounts) > MAX_MOUNTS:
            raise ToolError(
                f"The workspace has over {MAX_MOUNTS:,} secret or protected places, which is more than the "
                "sandbox can cover. Pass outside_sandbox=true to ask for approval."
            )
        start = [*self._base, *(["--share-net"] if network else []), *(word for m in mounts for word in m)]
        before, after = passing_over(workspace, secrets if git else [])
        watch: dict[str, object] = {
            "tops": [str(top) for top in writable],
            "listings": self._scan.listings,
            "places": covers.places,
            "known": covers.known,
            "covered": [str(path) for path in (*covers.masked, *covers.read_only, *covers.copies)],
        }
        instructions = supervisor.instructions(
            [*start, "--chdir", str(cwd), "--", *before, *command],
            [*start, "--", *after] if after else [],
            watch,
        )
        # An address with `@` in it holds a password.
        names = [*self._names, *(n for n in _FOR_NETWORK if network and "@" not in os.environ.get(n, ""))]
        return Launch(
            instructions=instructions, environment={n: os.environ[n] for n in names if n in os.environ}
        )

    def _secrets_in(self, folder: str, entries: list[os.DirEntry[str]]) -> set[str]:
        workspace = self._workspace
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

    def _covers(self, found: Found, git: bool) -> _Covers:
        workspace = self._workspace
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
        masked = _outermost([*hidden, *map(Path, (*found.secret, *found.unreadable))])
        configs = {Path(path) for path in found.git if os.path.basename(path) in CONFIG_NAMES}
        configs |= {file for file in workspace.git_config().files if workspace.holds(file)}
        return _Covers(
            masked=masked,
            read_only=_outermost(Path(path) for path in paths if not os.path.islink(path)),
            copies=_without_credentials(file for file in configs if real(file) == file),
            known={path: link_target(path) for path in (*paths, *found.unreadable)},
            places=[str(place) for place in places],
        )

    def _git_mounts(self, secrets: list[str], index: Path | None) -> Iterator[_Mount]:
        config = self._workspace.git_config()
        settings = f"{config.personal()}[core]\nexcludesFile = /etc/gitignore\n"
        yield "--ro-bind-data", os.fsencode(settings), "/etc/gitconfig"
        ignored = content(file) if self._workspace.is_beyond_reach(file := config.ignore_file()) else b""
        yield "--ro-bind-data", ignored + ignoring(secrets), "/etc/gitignore"
        if index and (data := index_without(index, secrets)):
            yield "--ro-bind-data", data, str(index)

    def _shown(self, readable: Sequence[Path]) -> Iterator[_Mount]:
        workspace, home = self._workspace, Path.home()
        readable = [path for path in readable if workspace.is_beyond_reach(path)]
        shown = toolchains(workspace, home) | {path: real(path) for path in readable}
        yield "--dir", str(home)
        yield from (("--ro-bind-try", str(shown[place]), str(place)) for place in _outermost(shown))
        configs = {real(file) for file in workspace.git_config().files}
        for path in map(real, readable):
            patterns = ("config", "modules/*/config") if (path / "HEAD").exists() else (".git/config",)
            configs.update(file for pattern in patterns for file in path.glob(pattern))
        copies = _without_credentials(configs)
        for path in (*copies, *workspace.hidden):
            for place, source in shown.items():
                if not workspace.holds(path) and path.is_relative_to(source) and path.exists():
                    inside = place / path.relative_to(source)
                    yield ("--ro-bind-data", copies[path], str(inside)) if path in copies else _mask(inside)

    @cached_property
    def _base(self) -> list[str] | None:
        if (program := self._workspace.find_program("bwrap")) is None:
            return None
        words = [program, *_ISOLATION, "--setenv", "GIT_CONFIG_SYSTEM", "/etc/gitconfig"]
        # The workspace is a mount, at whose edge git would stop looking for a repository in `readable`.
        words += ["--setenv", "GIT_DISCOVERY_ACROSS_FILESYSTEM", "1"]
        for path in (*SYSTEM, *(Path(found) for name in _ETC for found in glob.glob(f"/etc/{name}"))):
            is_alias = path in SYSTEM and path.is_symlink()
            words += ["--symlink", os.readlink(path)] if is_alias else ["--ro-bind-try", str(path)]
            words.append(str(path))
        return [*words, "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--dir", "/var/tmp"]


def _workspace_mounts(writable: Sequence[Path], covers: _Covers) -> Iterator[_Mount]:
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
    yield from map(_mask, covers.masked)


def _is_written_by_git(path: str) -> bool:
    return os.path.basename(path) in {".git", *GIT_SEQUENCES} and runs_nothing(path)


def _without_credentials(files: Iterable[Path]) -> dict[Path, bytes]:
    return {file: data for file in files if (data := without_credentials(file)) is not None}


def _mask(path: Path) -> tuple[str, ...]:
    if os.path.isdir(path):
        return "--tmpfs", str(path), "--remount-ro", str(path)
    # Mounted this way a device can't be opened, so a write fails rather than vanishes.
    return "--ro-bind", os.devnull, str(path)


def _outermost(paths: Iterable[Path]) -> list[Path]:
    unique = set(paths)
    return sorted(path for path in unique if unique.isdisjoint(path.parents))

"""The bubblewrap sandbox. It starts empty, and is given the system, the toolchains and the workspace."""

import glob
import os
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from agentdock import ToolError

from . import supervisor
from .covers import Mount, clean_copies, covers_for, mask, outermost, secrets_in, workspace_mounts
from .gitconfig import content
from .paths import Workspace, real
from .protection import Scan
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


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How to start a command."""

    instructions: bytes
    """For its supervisor."""
    environment: dict[str, str]


class Sandbox:
    """Its methods block."""

    def __init__(self, workspace: Workspace, *, env: Sequence[str], readable: Sequence[Path]) -> None:
        self._workspace = workspace
        self._names = (*ENVIRONMENT, *env)
        self._readable = readable
        self._scan = Scan({}, partial(secrets_in, workspace))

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
        covers = covers_for(workspace, self._scan.run([str(top) for top in writable]), git=git)
        secrets = [workspace.name(path) for path in covers.masked if workspace.holds(path)]
        mounts = [*self._shown([*self._readable, *repository]), *workspace_mounts(writable, covers)]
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

    def _git_mounts(self, secrets: list[str], index: Path | None) -> Iterator[Mount]:
        config = self._workspace.git_config()
        settings = f"{config.personal()}[core]\nexcludesFile = /etc/gitignore\n"
        yield "--ro-bind-data", os.fsencode(settings), "/etc/gitconfig"
        ignored = content(file) if self._workspace.is_beyond_reach(file := config.ignore_file()) else b""
        yield "--ro-bind-data", ignored + ignoring(secrets), "/etc/gitignore"
        if index and (data := index_without(index, secrets)):
            yield "--ro-bind-data", data, str(index)

    def _shown(self, readable: Sequence[Path]) -> Iterator[Mount]:
        workspace, home = self._workspace, Path.home()
        readable = [path for path in readable if workspace.is_beyond_reach(path)]
        shown = toolchains(workspace, home) | {path: real(path) for path in readable}
        yield "--dir", str(home)
        yield from (("--ro-bind-try", str(shown[place]), str(place)) for place in outermost(shown))
        configs = {real(file) for file in workspace.git_config().files}
        for path in map(real, readable):
            patterns = ("config", "modules/*/config") if (path / "HEAD").exists() else (".git/config",)
            configs.update(file for pattern in patterns for file in path.glob(pattern))
        copies = clean_copies(configs)
        for path in (*copies, *workspace.hidden):
            for place, source in shown.items():
                if not workspace.holds(path) and path.is_relative_to(source) and path.exists():
                    inside = place / path.relative_to(source)
                    is_hidden = path in workspace.hidden
                    yield mask(inside) if is_hidden else ("--ro-bind-data", copies[path], str(inside))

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

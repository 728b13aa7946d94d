"""What git's configuration says: which files git runs, and which values are credentials."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CONFIG_NAMES = ("config", "config.worktree")
_MAX_BYTES = 10**6
_IN_URL = re.compile(rb"(?i)(?<=://)[^/\s:]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]+@")
_IN_VALUE = re.compile(
    rb"(?im)^([ \t]*(?:\[.*\][ \t]*)?)"
    rb"(?:extraheader|[\w-]*(?:pass|password|token|secret|key)(?<!signingkey)(?<!askpass)"
    rb"|helper(?=.*password))[ \t]*=(?:.*\\\r?\n)*.*"
)
_INCLUDE = re.compile(r"include(if\..*)?\.path")
_COMMAND = re.compile(
    r".*\.(fsmonitor|editor|pager|askpass|\w*command|clean|smudge|process|textconv|external|driver|helper|program)"
)
_PERSONAL = re.compile(
    r"user\.(name|email)|core\.(autocrlf|eol)|init\.defaultbranch|pull\.\w+|filter\.lfs\.\w+"
)


class GitConfig:
    """The configuration that applies in a folder, as the user's own git reads it."""

    def __init__(self, git: str | None, folder: Path) -> None:
        self._top = repository_top(folder) or folder
        self._entries: list[tuple[Path, str, str]] = []
        # These enter the sandbox, so none may come from a repository, which a command could have just made.
        self._own: dict[str, str] = {}
        words = iter(run_git(git, self._top, "config", "--list", "--show-scope", "--show-origin", "-z"))
        for scope, origin, entry in zip(words, words, words, strict=False):
            key, _, value = entry.partition("\n")
            self._entries.append((self._top / origin.removeprefix("file:"), key, value))
            if scope in ("system", "global"):
                self._own[key] = value
        self.files = {file for file, _, _ in self._entries if file.is_file()} | {
            file.parent / os.path.expanduser(value)
            for file, key, value in self._entries
            if _INCLUDE.match(key)
        }
        """Those that it comes from or includes."""
        self._sources = [
            *self.files,
            Path.home() / ".gitconfig",
            *(folder / ".git" / n for n in CONFIG_NAMES),
        ]
        self._version = self._current_version()

    @property
    def is_current(self) -> bool:
        return self._version == self._current_version()

    def _current_version(self) -> list[tuple[int, int, int]]:
        version = []
        for file in self._sources:
            with suppress(OSError):
                status = file.stat()
                version.append((status.st_ino, status.st_ctime_ns, status.st_size))
        return version

    def hook_folders(self) -> list[Path]:
        named = [value for _, key, value in self._entries if key == "core.hookspath"]
        return [self._top / os.path.expanduser(folder) for folder in (".git/hooks", *named)]

    def programs(self) -> Iterator[Path]:
        """The files that its commands name, such as a filter's script."""
        for _, key, value in self._entries:
            for word in re.findall(r"""[^\s"'!;|&<>=]+""", value) if _COMMAND.fullmatch(key) else ():
                if os.path.isfile(path := self._top / os.path.expanduser(word)) or word.startswith("./"):
                    yield path

    def personal(self) -> str:
        """A configuration file with the user's settings that shape a commit."""
        lines = []
        for key, value in self._own.items():
            if _PERSONAL.fullmatch(key):
                section, _, name = key.rpartition(".")
                quoted = re.sub(r'["\\]', r"\\\g<0>", value).replace("\n", " ")
                lines.append(f'[{section}]\n{name} = "{quoted}"\n')
        return "".join(lines)

    def ignore_file(self) -> Path:
        """Where the patterns are that the user ignores in every repository."""
        default = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/ignore")
        return Path(os.path.expanduser(self._own.get("core.excludesfile", default)))


def run_git(git: str | None, folder: Path, *arguments: str) -> list[str]:
    """The NUL-separated output of a git command that only reads. It is empty if that fails."""
    if git is None:
        return []
    command = [git, "-c", "safe.directory=*", "-c", "core.fsmonitor=false", *arguments]
    # Even a listing may fetch a missing object, with a program that the repository names.
    offline = {**os.environ, "GIT_ALLOW_PROTOCOL": "none"}
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(command, cwd=folder, env=offline, input=b"", capture_output=True, timeout=10)
        return os.fsdecode(done.stdout).split("\0")[:-1]
    return []


def repository_top(folder: Path) -> Path | None:
    """The nearest folder, from this one up, that has a `.git`."""
    for each in (folder, *folder.parents):
        if os.path.isfile(f"{each}/.git/HEAD") or os.path.isfile(f"{each}/.git"):
            return each
    return None


def without_credentials(file: Path) -> bytes | None:
    """A configuration file's content without its passwords and tokens, or `None` if it has none."""
    data = content(file)
    clean = _IN_VALUE.sub(rb"\1", _IN_URL.sub(b"", data))
    return None if clean == data else clean


def content(file: Path) -> bytes:
    """Of one of git's small files. It is empty if the file can't be read."""
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return stream.read(_MAX_BYTES)
    return b""

"""Which paths the tools may touch."""

import os
import pwd
import shutil
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from agentdock import InvalidArgumentError, ToolError

from .gitconfig import CONFIG_NAMES, GitConfig, without_credentials
from .globs import Globs
from .protection import GIT_SEQUENCES, GIT_SETTINGS, PROTECTED_NAMES, SET_ASIDE, command_ran_at, link_target

StrPath: TypeAlias = str | os.PathLike[str]

MAX_PATH = 4096
SECRET_FILES = (
    "{.env,.env.*,*.env,.envrc,.dev.vars}",
    "*.{pem,key,p12,pfx,p8,ppk,jks,keystore,kdbx,tfstate,tfstate.backup}",
    "id_{rsa,dsa,ecdsa,ed25519,ecdsa_sk,ed25519_sk}",
    "{.netrc,.npmrc,.pypirc,.pgpass,.htpasswd,.git-credentials,.vault-token}",
    "{credentials.json,credentials.toml,secrets.json,secrets.toml,secrets.yaml,secrets.yml}",
)
NOT_SECRET = (".env.{example,sample,template,dist}", "cacert.pem")
SECRET_FOLDERS = (".ssh", ".gnupg", ".aws", ".azure", ".kube", ".envs", "**/.docker/config.json")
SKILL_FOLDERS = (".claude/skills", ".cursor/skills", ".agents/skills", "skills")
_REPOSITORY_PARTS = GIT_SETTINGS | GIT_SEQUENCES | {"objects", "refs"}
_MAX_LINKS = 40


class Workspace:
    """A folder that tools work in, and the places in it that they must leave alone.

    Args:
        root: An existing folder, but not the home folder or one above it.
        secrets: More glob patterns of files and folders that are never read, searched or written.
        protected: More paths whose writing needs approval, and which are read-only in the sandbox.
        hidden: Paths that are kept from every tool, and from the sandbox.
    """

    def __init__(
        self,
        root: StrPath,
        *,
        secrets: Iterable[str] = (),
        protected: Iterable[StrPath] = (),
        hidden: Iterable[StrPath] = (),
    ) -> None:
        check_lists(secrets=secrets, protected=protected, hidden=hidden)
        self._given_root = Path(os.path.abspath(os.path.expanduser(root)))
        self.root = real(self._given_root)
        if not self.root.is_dir():
            raise InvalidArgumentError(f"The workspace {os.fspath(root)!r} is not a folder.")
        _check_root(self.root)
        self.hidden = tuple(
            place
            for path in hidden
            if (place := real(self._absolute(os.path.expanduser(path)))) not in self.root.parents
        )
        if self.root in self.hidden:
            raise InvalidArgumentError(f"The workspace {self.root} can't itself be hidden.")
        self._protected = [self._absolute(os.path.expanduser(path)) for path in protected]
        self._git_configs: dict[Path, GitConfig] = {}
        self.writing = threading.Lock()
        """Held from reading a file to replacing it, so that concurrent edits all land."""
        try:
            patterns = [pattern.rstrip("/") for pattern in secrets]
            self.secret_places = Globs([*SECRET_FOLDERS, *patterns], ignore_case=True)
        except ValueError as error:
            raise InvalidArgumentError(f"secrets: {error}") from None
        self._secret_files = Globs(SECRET_FILES, ignore_case=True).names_in("")
        self._not_secret = Globs(NOT_SECRET, ignore_case=True).names_in("")
        links = [link for link in _links(self.root) if self.is_secret_file(link.name) and link.is_file()]
        self.hidden += tuple(filter(self.holds, map(real, links)))
        self._hidden = [self.name(place).casefold() for place in self.hidden if self.holds(place)]

    def resolve(self, path: StrPath) -> Path:
        """The absolute path without links. Raises `ToolError` if it is outside the workspace or secret."""
        named = self._named(path)
        target = real(named)
        if not self.holds(target):
            raise ToolError(f"{os.fspath(path)} is outside the workspace, {self.root}.")
        if self.holds_credentials(target):
            raise ToolError(
                f"{os.fspath(path)} holds credentials, so it is kept from the tools. "
                "A sandboxed command sees it without them."
            )
        is_folder = os.path.isdir(target)
        if any(self.holds(each) and self.is_secret(self.name(each), is_folder) for each in (named, target)):
            raise ToolError(f"{os.fspath(path)} may hold secrets, so it is kept from the tools.")
        return target

    def resolve_for_writing(self, path: StrPath) -> Path:
        """Like `resolve`, but a protected place must be given by its own name.

        Approval goes by the name alone, so a link that changes after the decision gains nothing.
        """
        target = self.resolve(path)
        if target != self._named(path) and self.is_protected(target):
            raise ToolError(
                f"{os.fspath(path)} is a link to {self.name(target)}, which is protected. "
                "Write to it by that name, which asks for approval."
            )
        return target

    def needs_approval(self, path: StrPath) -> bool:
        """Whether the path, as it is written, names a protected place."""
        try:
            return self.is_protected(self._named(path))
        except ToolError:
            return False  # The tool will refuse it, and say why.

    def holds(self, path: Path) -> bool:
        """Whether an absolute path is in the workspace, going by its name."""
        return path.is_relative_to(self.root)

    def name(self, path: Path) -> str:
        """An absolute path in the workspace, from its root."""
        return path.relative_to(self.root).as_posix()

    def is_secret(self, name: str, is_folder: bool = False) -> bool:
        """Whether a path from the root is secret or hidden, or lies in a folder that is."""
        # A folder named .env is usually a virtual environment.
        if not is_folder and self.is_secret_file(name.rpartition("/")[2]):
            return True
        while name not in ("", "."):
            if self.secret_places.match(name) or name.casefold() in self._hidden:
                return True
            name = name.rpartition("/")[0]
        return False

    def is_secret_file(self, name: str) -> bool:
        """Whether a file of this name is secret in any folder."""
        name = name.partition(SET_ASIDE)[0]
        return bool(self._secret_files.match(name)) and not self._not_secret.match(name)

    def holds_credentials(self, path: Path) -> bool:
        """Whether this is a configuration file of git with a password or a token in it."""
        is_config = path.name.casefold() in CONFIG_NAMES and os.path.lexists(path.parent / "HEAD")
        is_config = is_config or path.name.casefold() == ".gitconfig" or path in self.git_config().files
        return is_config and without_credentials(path) is not None

    def is_protected(self, path: Path) -> bool:
        """Whether writing to this absolute path needs approval."""
        if not self.holds(path):
            return False
        names = [name.casefold() for name in path.relative_to(self.root).parts]
        folders = [*reversed(path.parents[: len(names)])]
        # A folder with a HEAD is a repository, or is a few writes away from being one.
        if not PROTECTED_NAMES.isdisjoint(names) or names[-1:] == ["head"]:
            return True
        for folder, name in zip(folders, names, strict=True):
            if name in _REPOSITORY_PARTS and os.path.lexists(folder / "HEAD"):
                return True
        places = self.protected_places(folder for folder in folders if os.path.lexists(folder / ".git"))
        return any(Path(str(path).casefold()).is_relative_to(str(place).casefold()) for place in places)

    def protected_places(self, checkouts: Iterable[Path]) -> set[Path]:
        """What is protected for where it is, and not for its name. `checkouts` are folders with a `.git`."""
        places = [*self._protected]
        for entry in _entries(self.root):
            if entry.name.casefold() in PROTECTED_NAMES:
                places += [Path(entry.path)] if entry.is_symlink() else _links(Path(entry.path))
        for skills in (self.root / name for name in SKILL_FOLDERS):
            places += filter(os.path.islink, (skills, *skills.glob("*"), *skills.glob("*/SKILL.md")))
        # Code that is planted in the agent's own environment would run outside the sandbox.
        places += [Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[1]]
        for checkout in {self.root, *checkouts}:
            config = self.git_config(checkout)
            places += [*config.files, *config.programs(), *filter(None, [pointed_to(checkout / ".git")])]
            for hooks in config.hook_folders():
                places += [*_links(hooks), *([] if hooks.parent.name == ".git" else [hooks])]
        return {each for place in places for each in route(place) if self.holds(each)} - {self.root}

    def git_config(self, checkout: Path | None = None) -> GitConfig:
        folder = checkout or self.root
        if (config := self._git_configs.get(folder)) is None or not config.is_current:
            config = self._git_configs[folder] = GitConfig(self.find_program("git"), folder)
        return config

    def check_writable(self, target: Path) -> None:
        """Refuse a protected file while a command runs, whose sandbox wouldn't cover the new file."""
        if command_ran_at(str(self.root), time.time_ns()) and self.is_protected(target):
            raise ToolError(
                f"{self.name(target)} is protected, and can't be written while a sandboxed command runs. "
                "Wait for the command or stop it, and then try again."
            )

    def check_approved(self, path: Path) -> None:
        """Refuse a protected file, after reading it, if a command that still runs may have put it there."""
        steps = {step for each in route(path) for step in (each, *each.parents) if self.root in step.parents}
        try:
            changed = max(os.lstat(step).st_ctime_ns for step in steps)
        except OSError:
            raise ToolError("it has just been moved.") from None
        if command_ran_at(str(self.root), changed) and self.is_protected(path):
            raise ToolError("it may have been written by a sandboxed command that is still running.")

    def is_beyond_reach(self, path: Path) -> bool:
        """Whether nothing that is written in the workspace can change where this path leads."""
        return path.is_absolute() and not any(map(self.holds, route(path)))

    def search_path(self, variable: str = "PATH") -> str:
        """The variable's folders, without those where a command could have put a program."""
        folders = os.get_exec_path() if variable == "PATH" else os.environ[variable].split(os.pathsep)
        # To a shell, an empty PATH means the current folder.
        return os.pathsep.join(each for each in folders if self.is_beyond_reach(Path(each))) or os.devnull

    def find_program(self, name: str) -> str | None:
        """A program on PATH, but never one in the workspace, where a command could have put it."""
        for folder in os.get_exec_path():
            if (found := shutil.which(name, path=folder)) and self.is_beyond_reach(Path(found)):
                return found
        return None

    def _named(self, path: StrPath) -> Path:
        text = os.fspath(path)
        if "\0" in text or len(text) > MAX_PATH:
            raise ToolError(f"A path can't hold NUL, or more than {MAX_PATH} characters.")
        if text.partition("/")[0] == "~":
            raise ToolError(f"{text} is outside the workspace, {self.root}.")
        return self._absolute(text)

    def _absolute(self, path: StrPath) -> Path:
        named = Path(os.path.normpath(self.root / path))
        if not self.holds(named) and named.is_relative_to(self._given_root):
            return self.root / named.relative_to(self._given_root)
        return named


def real(path: Path) -> Path:
    """The path without links. Unlike `Path.resolve`, it doesn't raise on a loop."""
    return Path(os.path.realpath(path))


def route(path: Path) -> list[Path]:
    """Each link on the way to an absolute path, and then the path without links."""
    links, reached, rest = list[Path](), "/", list(path.parts)
    while rest:
        step = os.path.normpath(os.path.join(reached, rest.pop(0)))
        if len(links) < _MAX_LINKS and (target := link_target(step)):
            links.append(Path(step))
            rest[:0] = Path(target).parts
        else:
            reached = step
    return [*links, Path(reached)]


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def _links(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_symlink()]


def _check_root(root: Path) -> None:
    homes = {Path.home()}
    with suppress(KeyError):
        homes.add(Path(pwd.getpwuid(os.getuid()).pw_dir))
    private = [
        real(home) / name for home in homes for name in (".config", ".local", ".local/share", *SECRET_FOLDERS)
    ]
    if root in private or any(real(home).is_relative_to(root) for home in homes):
        raise InvalidArgumentError(
            f"{root} can't be a workspace: the home folder's settings and credentials lie in it, and the "
            "agent could read and change them unasked. Start in a project's folder."
        )


def pointed_to(pointer: Path) -> Path | None:
    """The place that one of git's one-line files names, such as the `.git` of a worktree."""
    with suppress(OSError, ValueError):
        if pointer.is_file():
            with pointer.open() as file:
                return real(pointer.parent / file.readline(MAX_PATH).removeprefix("gitdir:").strip())
    return None


def check_lists(**options: object) -> None:
    for name, value in options.items():
        if isinstance(value, str | os.PathLike):
            raise InvalidArgumentError(f"{name} is a list, such as [{os.fspath(value)!r}].")


def check_positive(**options: float) -> None:
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
            raise InvalidArgumentError(f"{name} must be a number above 0, not {value!r}.")

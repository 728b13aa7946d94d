"""Which paths the tools may touch."""

import os
import shutil
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from agentdock import InvalidArgumentError, ToolError

from .globs import Globs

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
CONFIG_FILES = (
    "agent-sdk.config.yaml",
    "agent-sdk.config.yml",
    "agent-sdk.config.json",
    ".agent-sdk.yaml",
    ".agent-sdk.json",
)
INSTRUCTIONS = ("CLAUDE.md", "AGENTS.md", ".claude", ".cursor", ".agents")
PROTECTED_NAMES = frozenset({".git", "skill.md"})
"""Protected at any depth."""
PROTECTED_AT_ROOT = PROTECTED_NAMES | {name.casefold() for name in (*CONFIG_FILES, *INSTRUCTIONS)}


class Workspace:
    """A folder that tools work in, and the places in it that they must leave alone.

    Args:
        root: An existing folder.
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
        self.hidden = tuple(
            place
            for path in hidden
            if (place := real(self._absolute(os.path.expanduser(path)))) not in self.root.parents
        )
        if self.root in self.hidden:
            raise InvalidArgumentError(f"The workspace {self.root} can't itself be hidden.")
        self.reserved = tuple(
            self._absolute(os.path.expanduser(path)) for path in (".git", *CONFIG_FILES, *protected)
        )
        """Protected paths that a sandboxed command can't create either."""
        self.writing = threading.Lock()
        """Held from reading a file to replacing it, so that concurrent edits all land."""
        try:
            patterns = [pattern.rstrip("/") for pattern in secrets]
            self.secret_places = Globs([*SECRET_FOLDERS, *patterns], ignore_case=True)
        except ValueError as error:
            raise InvalidArgumentError(f"secrets: {error}") from None
        self._secret_files = Globs(SECRET_FILES, ignore_case=True).names_in("")
        self._not_secret = Globs(NOT_SECRET, ignore_case=True).names_in("")
        self._hidden = [self.name(place).casefold() for place in self.hidden if self.holds(place)]

    def resolve(self, path: StrPath) -> Path:
        """The absolute path without links. Raises `ToolError` if it is outside the workspace or secret."""
        named = self._named(path)
        target = real(named)
        if not self.holds(target):
            raise ToolError(f"{os.fspath(path)} is outside the workspace, {self.root}.")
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
        return bool(self._secret_files.match(name)) and not self._not_secret.match(name)

    def is_protected(self, path: Path) -> bool:
        """Whether writing to this absolute path needs approval."""
        if not self.holds(path):
            return False
        folded = Path(str(path).casefold())
        return not PROTECTED_NAMES.isdisjoint(folded.parts[len(self.root.parts) :]) or any(
            folded.is_relative_to(str(place).casefold()) for place in self.protected_places()
        )

    def protected_places(self) -> set[Path]:
        """The protected paths in the workspace, with what they now link to."""
        places = {*self.reserved, *(self.root / name for name in INSTRUCTIONS)}
        # Code that is planted in the agent's own environment would run outside the sandbox.
        places |= {real(Path(prefix)) for prefix in (sys.prefix, sys.base_prefix)} - {self.root}
        places.add(pointed_to(self.root / ".git") or self.root / ".git")
        return {each for place in places for each in (place, real(place)) if self.holds(each)}

    def find_program(self, name: str) -> str | None:
        """A program on PATH, but never one in the workspace, where a command could have put it."""
        for folder in filter(os.path.isabs, os.get_exec_path()):
            found = shutil.which(name, path=folder)
            if found and not any(map(self.holds, (self._absolute(found), real(Path(found))))):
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

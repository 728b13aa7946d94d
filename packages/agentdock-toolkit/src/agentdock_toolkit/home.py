"""Where agents keep their files."""

import os
import re
from hashlib import sha256
from pathlib import Path

from filelock import FileLock

from agentdock_contracts import InvalidArgumentError

_LOCK_TIMEOUT = 30


def home_folder(given: str | os.PathLike[str] | None = None) -> Path:
    """The given folder, or what `AGENT_SDK_HOME` names, or `~/.agntk`."""
    if given is not None and not (isinstance(given, str | os.PathLike) and os.fspath(given)):
        raise InvalidArgumentError(f"home must be a folder's path, not {given!r}.")
    return Path(given or os.environ.get("AGENT_SDK_HOME") or "~/.agntk").expanduser().resolve()


def project_key(name: str, workspace_root: Path) -> str:
    """Two folder names that stand for one agent in one workspace, whatever the name holds."""
    if not isinstance(name, str) or not name.strip():
        raise InvalidArgumentError("An agent's name must be text, such as 'deploy-bot'.")
    # The digest keeps names apart that look alike as a folder, also where letter case doesn't count.
    agent = name if _slug(name) == name else f"{_slug(name)}.{digest(name)[:12]}"
    return f"{agent}/{_slug(workspace_root.name)}.{digest(str(workspace_root))[:12]}"


def digest(text: str) -> str:
    return sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


def make_private(folder: Path) -> Path:
    """Make the folder and its parents. New ones are closed to other users, as they hold conversations."""
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            each.mkdir(mode=0o700, exist_ok=True)
    return folder


def lock_for(file: Path, home: Path) -> FileLock:
    """A lock across threads and processes. It is kept in the home folder, so it litters no workspace."""
    locks = make_private(home / "locks")
    return FileLock(locks / digest(os.path.realpath(file))[:32], timeout=_LOCK_TIMEOUT)


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9_]+", "-", text.lower())[:64].strip("-") or "unnamed"

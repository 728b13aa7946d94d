"""Choosing an adapter by URL, and reading a server's URL."""

import re
from typing import Any
from urllib.parse import unquote

from .adapter import CheckpointAdapter
from .memory import MemoryCheckpoint

_PACKAGES = {
    "mongodb": "agentdock-checkpoint-mongodb",
    "mongodb+srv": "agentdock-checkpoint-mongodb",
    "postgres": "agentdock-checkpoint-postgres",
    "postgresql": "agentdock-checkpoint-postgres",
    "redis": "agentdock-checkpoint-redis",
    "redis+cluster": "agentdock-checkpoint-redis",
    "rediss": "agentdock-checkpoint-redis",
    "rediss+cluster": "agentdock-checkpoint-redis",
    "sqlite": "agentdock-checkpoint-sqlite",
}

_HOST = r"(\[[^]@]*\]|[^][:@/?#,]*)(:[0-9]{1,5})?"
_SERVER_URL = re.compile(
    rf"(?P<place>(?P<scheme>[^:]*)://([^@/?#]*@)?{_HOST}(,{_HOST})*(/[^@?#]*)?)"
    r"(\?(?P<query>([^@=&#]+=[^&#]*(&|$))*))?"
)


def open_checkpoint(url: str, **options: Any) -> CheckpointAdapter:
    """The adapter for the URL's scheme, made with `options`. It connects at first use.

    A package adds a scheme through the entry point group `agentdock.checkpoints`.
    """
    # Imported here because it is slow to load, and most programs name their adapter's class.
    from importlib.metadata import entry_points

    scheme, separator, _ = str(url).lower().partition(":")
    if separator and scheme == "memory":
        return MemoryCheckpoint(**options)
    installed = entry_points(group="agentdock.checkpoints")
    if separator and scheme in installed.names:
        adapter: CheckpointAdapter = installed[scheme].load()(url, **options)
        return adapter
    if separator and scheme in _PACKAGES:
        raise ImportError(
            f"A {scheme}: URL needs the package {_PACKAGES[scheme]}. Install it from the same path, wheel "
            "folder or git URL as agentdock-checkpoint."
        )
    # The URL isn't quoted, as a malformed one may have its password anywhere.
    schemes = ", ".join(f"{name}:" for name in sorted({"memory", *installed.names, *_PACKAGES}))
    raise ValueError(f"A checkpoint URL must start with one of {schemes}")


def take_url_option(url: str, name: str, *, schemes: tuple[str, ...]) -> tuple[str, str | None]:
    """A server's URL without the adapter's own query option `name`, and that option's value.

    A malformed URL is refused here, because a driver's complaint may quote a piece of the password.
    """
    match = _SERVER_URL.fullmatch(url)
    if match is None or match["scheme"] not in schemes:
        raise ValueError(
            f"The URL must look like {schemes[0]}://user:password@host:port, with a number for the port, "
            "and with any @, /, ? or # in the password percent-encoded."
        )
    kept, value = [], None
    for option in filter(None, (match["query"] or "").split("&")):
        if option.startswith(f"{name}="):
            value = unquote(option.partition("=")[2])
        else:
            kept.append(option)
    return match["place"] + (f"?{'&'.join(kept)}" if kept else ""), value


def take_url_flag(url: str, name: str, *, schemes: tuple[str, ...]) -> tuple[str, bool | None]:
    """Like `take_url_option`, for an option that is `true` or `false`."""
    url, value = take_url_option(url, name, schemes=schemes)
    if value is not None and value.lower() not in ("true", "false"):
        raise ValueError(f"The URL's option {name} must be true or false.")
    return url, None if value is None else value.lower() == "true"

"""The server's timings and limits."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from .bodies import Body

MAX_TTL = 100 * 365 * 24 * 60
"""A century, in minutes."""

_CREDENTIALS = {"authorization", "cookie", "proxy-authorization", "x-api-key", "x-service-key"}


class Ttl(Body, frozen=True):
    """What becomes of a thread that has been idle for `ttl` minutes."""

    ttl: float = Field(gt=0, le=MAX_TTL)
    strategy: Literal["delete", "keep_latest"] = "delete"


class ConfigurableHeaders(Body, frozen=True):
    """Patterns for the request headers that a run finds in `configurable`, and stores."""

    includes: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()

    def pick(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Those of a request's headers that the patterns ask for."""

        def among(name: str, patterns: tuple[str, ...]) -> bool:
            return any(fnmatchcase(name, pattern.lower()) for pattern in patterns)

        # Credentials must be named exactly, so that a pattern such as x-* doesn't store them.
        named = {pattern.lower() for pattern in self.includes}
        return {
            name: value
            for name, value in headers.items()
            if (name in named if name in _CREDENTIALS else among(name, self.includes))
            and not among(name, self.excludes)
        }


class Settings(BaseModel, frozen=True, extra="forbid"):
    """A server's timings and limits. Times are in seconds."""

    lease_ttl: PositiveFloat = 15
    """How long after its process dies a run can be continued by another."""
    poll_interval: PositiveFloat = 0.1
    """How often other processes' events and cancels are looked for. Local ones arrive at once."""
    sweep_interval: PositiveFloat = 2
    """How often runs that no process holds are looked for."""
    event_ttl: PositiveFloat = 120
    """How long after a run ends its stream can be replayed."""
    event_bytes: PositiveInt = 64 * 1024 * 1024
    """How much of one run's events is stored, after compression."""
    run_timeout: PositiveFloat = 24 * 3600
    """How long one attempt at a run may take."""
    max_attempts: PositiveInt = 4
    """A run fails once this many processes have died during it."""
    concurrency: PositiveInt = 100
    """How many background runs a process does at once, where there is no queue."""
    max_foreground_runs: PositiveInt = 2000
    """How many runs made with `stream` or `wait` a process does at once. Past it, they get 429."""
    thread_ttl: Ttl | None = None
    """For threads that are created without one."""
    configurable_headers: ConfigurableHeaders = ConfigurableHeaders()
    """The request headers that runs are given. By default there are none."""
    expiry_interval: PositiveFloat = 60
    """How often expired threads, items and events are removed."""
    shutdown_grace: float = Field(default=5, ge=0)
    """How long runs may go on at shutdown, before they are left for another process."""

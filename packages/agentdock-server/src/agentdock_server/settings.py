"""The server's timings and limits."""

from typing import Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from .bodies import Body


class Ttl(Body, frozen=True):
    """What becomes of a thread that has been idle for `ttl` minutes."""

    ttl: float = Field(gt=0, le=100 * 365 * 24 * 60)
    strategy: Literal["delete", "keep_latest"] = "delete"


class Settings(BaseModel, frozen=True, extra="forbid"):
    """Times are in seconds."""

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
    max_attempts: PositiveInt = 4
    """A run fails once this many processes have died during it."""
    concurrency: PositiveInt = 100
    """How many background runs a process does at once, where there is no queue."""
    thread_ttl: Ttl | None = None
    """For threads that are created without one."""
    expiry_interval: PositiveFloat = 60
    shutdown_grace: float = Field(default=5, ge=0)
    """How long runs may go on at shutdown, before they are left for another process."""

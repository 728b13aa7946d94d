"""What the command line says of the agent, and what the process tells its caller."""

from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..settings import Tier


@dataclass(frozen=True, kw_only=True)
class Options:
    workspace: Path = Path()
    name: str = "agent"
    instructions: str | None = None
    tier: "Tier" = "standard"
    model: str | None = None
    max_steps: int | None = None


class Exit(IntEnum):
    """The exit codes. Those for a run have the names of its statuses."""

    completed = 0
    failed = 1
    mistake = 2
    waiting_for_approval = 3
    cancelled = 130

"""A phase: one stream, resume or recovery of a run, in this process."""

from dataclasses import dataclass
from typing import Any

from agentdock_contracts import AgentDockError, RunResult, clean_text

from ..journal.entries import Ended, Paused
from ..options import Settings
from ..output import OutputType
from .ticket import Order, Ticket
from .writer import Writer


@dataclass(kw_only=True, eq=False)
class Phase:
    """What the steps of a run share."""

    ticket: Ticket
    writer: Writer
    settings: Settings
    output: OutputType | None
    resumed: bool = False
    """The graph has a pause to return from."""
    calls_in_flight: int = 0
    """Model calls of this run and its children."""
    summary_failed: bool = False
    outcome: Paused | Ended | None = None
    """The entry that will end the phase, once a step has decided it."""
    answer: Any = None
    """The final answer as an instance of the output type."""
    error: AgentDockError | None = None
    result: RunResult | None = None

    @property
    def order(self) -> Order:
        return self.ticket.order

    def lineage(self) -> list["Phase"]:
        """This phase, then its parent's, and so on up."""
        parent = self.order.parent
        return [self, *parent[0].lineage()] if parent else [self]

    def fail(self, error: AgentDockError) -> None:
        self.error = error
        self.outcome = Ended(status="failed", code=error.code, message=clean_text(str(error)))

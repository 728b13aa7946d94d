"""The three points at which a run can be watched. This base class does nothing at them."""

from collections.abc import Awaitable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from agentdock_models import AgentDockModel, ModelReply, ModelRequest, OnDelta

from .journal.run_state import CallState

if TYPE_CHECKING:
    from .runs.phase import Phase

_NOTHING = nullcontext()


class Observer:
    """`agentdock.tracing.Tracing` is the one that does something."""

    def around_phase(self, phase: "Phase") -> AbstractContextManager[None]:
        """Surrounds one stream, resume or recovery of a run."""
        return _NOTHING

    def around_call(self, phase: "Phase", state: CallState) -> AbstractContextManager[None]:
        """Surrounds one execution of a tool."""
        return _NOTHING

    def generate(
        self, phase: "Phase", model: AgentDockModel, request: ModelRequest, on_delta: OnDelta
    ) -> Awaitable[ModelReply]:
        """Makes one model call."""
        return model.generate(request, on_delta)

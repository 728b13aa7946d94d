"""A run's limits. Every model call of it, of its summaries and of its children passes through here."""

from agentdock_contracts import AgentDockError, UsageLimits
from agentdock_models import ModelReply

from ..middleware import CallModel, Middleware, ModelCall, RunContext
from .run import Run

_FIGURES = {
    "max_requests": "requests",
    "max_input_tokens": "input_tokens",
    "max_output_tokens": "output_tokens",
    "max_total_tokens": "total_tokens",
    "max_cost": "cost",
}


class UsageLimitError(AgentDockError):
    code = "agent_usage_limit"


class Limits(Middleware):
    """Calls on only if the limits of the run, and of each run above it, allow one more model call."""

    def __init__(self, run: Run) -> None:
        self._runs = [run, *run.ancestors]

    async def wrap_model(self, request: ModelCall, run: RunContext, call_next: CallModel) -> ModelReply:
        if self._runs[0].shares_limits:
            check_steps(self._runs[0])
        for each in self._runs:
            if each.settings.usage_limits:
                _check_usage(each, each.settings.usage_limits)
        for each in self._runs:
            each.calls_in_flight += 1
        try:
            return await call_next(request)
        finally:
            for each in self._runs:
                each.calls_in_flight -= 1


def check_steps(run: Run) -> None:
    """Refuse a call past `max_steps`. A child that shares limits leaves each run above it one, to answer."""
    for waiting, member in enumerate([run, *run.ancestors]):
        state, limit = member.state, member.settings.max_steps
        used = state.steps + (waiting + member.calls_in_flight if waiting else 0)
        if state.child_calls and any(tool.share_limits for tool in member.tools.get_tools()):
            used += state.child_calls
        if used >= limit:
            message = f"The model gave no final answer in {state.steps} calls, which is max_steps."
            if used != state.steps:
                message = f"The run and its child agents have used up max_steps, which is {limit}."
            raise AgentDockError(message, code="agent_step_limit")
        if not member.shares_limits:
            return


def _check_usage(run: Run, limits: UsageLimits) -> None:
    for name, figure in _FIGURES.items():
        limit, used = getattr(limits, name), getattr(run.state.usage, figure)
        if limit is None:
            continue
        if figure in run.state.unmeasured:
            raise UsageLimitError(f"{name} can't be enforced, because a model's {figure} is unknown.")
        used = (used or 0) + (run.calls_in_flight if figure == "requests" else 0)
        if used >= limit:
            raise UsageLimitError(
                f"The run has reached its limit: {name} is {limit:,}, and it used {used:,}."
            )

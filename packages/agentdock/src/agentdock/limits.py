"""A run's limits: every model call of it, of its summaries and of its children passes through here."""

from typing import TYPE_CHECKING

from agentdock_contracts import AgentDockError, UsageLimits
from agentdock_models import AgentDockModel, ModelReply, ModelRequest, OnDelta

if TYPE_CHECKING:
    from .runs.phase import Phase

_FIGURES = {
    "max_requests": "requests",
    "max_input_tokens": "input_tokens",
    "max_output_tokens": "output_tokens",
    "max_total_tokens": "total_tokens",
    "max_cost": "cost",
}


class UsageLimitError(AgentDockError):
    code = "agent_usage_limit"


async def generate(
    phase: "Phase", model: AgentDockModel, request: ModelRequest, on_delta: OnDelta
) -> ModelReply:
    """Call the model, if the limits of the run and of each run above it allow one more call."""
    lineage = phase.lineage()
    if phase.order.shares_limits:
        check_steps(phase)
    for member in lineage:
        if member.settings.usage_limits:
            _check(member, member.settings.usage_limits)
    for member in lineage:
        member.calls_in_flight += 1
    try:
        return await phase.order.blueprint.observer.generate(phase, model, request, on_delta)
    finally:
        for member in lineage:
            member.calls_in_flight -= 1


def check_steps(phase: "Phase") -> None:
    """Refuse a call past `max_steps`. A child that shares limits leaves each run above it one, to answer."""
    for waiting, member in enumerate(phase.lineage()):
        run, limit = member.writer.run, member.settings.max_steps
        used = run.steps + (waiting + member.calls_in_flight if waiting else 0)
        if run.child_calls and any(tool.share_limits for tool in member.order.blueprint.registry.get_tools()):
            used += run.child_calls
        if used >= limit:
            message = f"The model gave no final answer in {run.steps} calls, which is max_steps."
            if used != run.steps:
                message = f"The run and its child agents have used up max_steps, which is {limit}."
            raise AgentDockError(message, code="agent_step_limit")
        if not member.order.shares_limits:
            return


def _check(phase: "Phase", limits: UsageLimits) -> None:
    run = phase.writer.run
    for name, figure in _FIGURES.items():
        limit, used = getattr(limits, name), getattr(run.usage, figure)
        if limit is None:
            continue
        if figure in run.unmeasured:
            raise UsageLimitError(f"{name} can't be enforced, because a model's {figure} is unknown.")
        used = (used or 0) + (phase.calls_in_flight if figure == "requests" else 0)
        if used >= limit:
            raise UsageLimitError(
                f"The run has reached its limit: {name} is {limit:,}, and it used {used:,}."
            )

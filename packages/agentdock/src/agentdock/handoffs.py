"""A tool that passes the conversation to another agent."""

from dataclasses import replace
from typing import Unpack

from .definition import AgentDefinition
from .journal.entries import Switched
from .runs.run import Run
from .tools.context import ToolContext, ToolError
from .tools.definition import Tool, ToolOptions, tool


def handoff_tool(
    target: AgentDefinition, name: str, description: str, **options: Unpack[ToolOptions]
) -> Tool:
    async def hand_off(ctx: ToolContext) -> str:
        run = ctx._run
        if not isinstance(run, Run):
            raise ToolError("A conversation can be handed off only inside a run.")
        # The way is stored as the tools' names, by which any process finds the agent again.
        route = (*run.route, name)
        if known := [index for index, agent in enumerate(run.agents) if agent is target]:
            route = route[: known[0]]
        if run.writer.session.route not in (run.route, route):
            raise ToolError("The conversation has just been handed to another agent.")
        agent = target.name or (name if route else None)
        run.writer.add(Switched(route=route, agent=agent))
        return "The conversation was handed over. You are the agent that has it now, so go on with it."

    options.setdefault("read_only", True)
    return replace(tool(hand_off, name=name, description=description, **options), hands_to=target)

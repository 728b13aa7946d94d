"""Deferred tools, which the model is offered only once it has searched for them."""

import re
from collections.abc import Sequence

from agentdock_checkpoint.coordination import in_thread
from agentdock_contracts import Json

from ..journal.entries import Found
from ..ranking import rank
from ..tools.context import ToolContext
from ..tools.definition import Tool, tool
from ..tools.registry import ToolRegistry
from .run import Run

_MAX_FOUND = 5
_MAX_SHOWN = 200


@tool(read_only=True)
async def search_tools(query: str, ctx: ToolContext) -> Json:
    """Find more tools. You have others besides those listed, and can call one once you have found it.

    Args:
        query: A few words for what you need to do, or a tool's name.
    """
    run = ctx._run
    assert isinstance(run, Run)
    found = await in_thread(_best, query, [each for each in run.tools.get_tools() if each.deferred])
    if new := [each.name for each in found if each.name not in run.writer.session.found]:
        run.writer.add(Found(names=new))
    listed = [{"name": each.name, "description": each.description[:_MAX_SHOWN]} for each in found]
    return listed or "No tool matches. Try other words."


def with_search(tools: ToolRegistry) -> ToolRegistry:
    return tools._with(search_tools) if tools.has_deferred else tools


def offered_tools(run: Run) -> tuple[Tool, ...]:
    """Those that were found come last, in that order, so that the rest of the request stays cached."""
    tools = run.tools
    if not tools.has_deferred:
        return tuple(tools.get_tools())
    found = [each for name in run.writer.session.found if (each := tools.get_tool(name)) and each.deferred]
    return (*[each for each in tools.get_tools() if not each.deferred], *found)


def _best(query: str, tools: Sequence[Tool]) -> list[Tool]:
    rows = [(_words(each.name), each.description) for each in tools]
    ranked = [tools[index] for index in rank(_words(query), rows, weights=(3, 1))]
    named = [each for each in tools if each.name == query.strip()]
    return list(dict.fromkeys([*named, *ranked]))[:_MAX_FOUND]


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)

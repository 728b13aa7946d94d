"""`spawn_agent`: a task for a child agent with a conversation of its own."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack

from agentdock import (
    AgentDock,
    ContextManagement,
    InvalidArgumentError,
    Middleware,
    Screen,
    Tool,
    ToolContext,
    tool,
)
from agentdock_checkpoint.coordination import in_thread
from agentdock_contracts import Json
from agentdock_models import Model

from .editing import Words
from .prompt import WORDING

if TYPE_CHECKING:
    from agentdock.tracing import Tracing

_MAX_DEPTH = 2


class InheritedOptions(TypedDict, total=False):
    """The arguments of `AgentDock` that a child should have too."""

    context_management: ContextManagement | None
    middleware: Sequence[Middleware]
    screen: Screen | None
    tracing: "Tracing | None"


def subagent_tools(
    model: Model,
    tools: Iterable[Tool],
    *,
    system_prompt: str | Callable[[], str] = "",
    **options: Unpack[InheritedOptions],
) -> list[Tool]:
    """`spawn_agent`, whose children have this model and these tools, and the limits of the calling run.

    A function as `system_prompt` is called in a thread for each child.
    """
    if unknown := options.keys() - InheritedOptions.__optional_keys__:
        raise InvalidArgumentError(f"{min(unknown)!r} is not an option of subagent_tools.")
    shared = list(tools)

    def spawner(depth: int) -> Tool:
        # Entering it again is safe: it joins the child's run, whose own journal guards the child's tools.
        @tool(idempotent=True, share_limits=True)
        async def spawn_agent(
            task: Words,
            ctx: ToolContext,
            role: Literal["coder", "researcher", "analyst", "generic"] = "generic",
            context: str = "",
        ) -> Json:
            """Hand a self-contained task to a sub-agent with your tools, and get its final answer.

            Use it for long searches or for independent parts of a job. Its steps count against your limits.

            Args:
                task: What to do, and what to report.
                role: The kind of work.
                context: What it needs to know. It doesn't see this conversation.
            """
            base = system_prompt if isinstance(system_prompt, str) else await in_thread(system_prompt)
            child = AgentDock(
                model,
                tools=[*shared, *([spawner(depth + 1)] if depth < _MAX_DEPTH else [])],
                defaults={
                    "system_prompt": f"{base}\n\n{WORDING['subagent']} {WORDING['roles'][role]}".strip()
                },
                **options,
            )
            # The child runs on its parent's storage, so it has nothing of its own to close.
            delegate = child.as_tool(name=role, description="")
            return await delegate(f"{task}\n\nContext:\n{context}" if context.strip() else task, ctx)

        return spawn_agent

    return [spawner(1)]

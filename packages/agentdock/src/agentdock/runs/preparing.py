"""What the application decides before a run begins: its prompt, model, tools and system prompt."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from agentdock_checkpoint.coordination import Timeout, call
from agentdock_contracts import (
    AgentDockError,
    InvalidArgumentError,
    Part,
    RefusedError,
    TextPart,
    Usage,
    clean_text,
)
from agentdock_models import Model

from ..definition import AgentDefinition
from ..journal.entries import Switched
from ..middleware import RunContext
from ..options import prompt_parts
from ..tools.registry import ToolRegistry
from .run import Run
from .searching import with_search
from .supervision import MiddlewareError, MiddlewareTimeout, raised

logger = logging.getLogger("agentdock")

_WITHHELD = "[This message was withheld.]"


class _SetupError(AgentDockError):
    code = "agent_setup_failed"


async def checked_prompt(run: Run, prompt: list[Part]) -> tuple[list[Part], RefusedError | None]:
    """What is stored as the prompt, and what its run fails with."""
    await _fetch_context(run)
    view = run.new_view(run.settings.metadata)
    async with MiddlewareTimeout(run.settings.middleware_timeout) as timeout:
        for middleware in run.agent.hooks.prompt:
            timeout.hand_to(middleware)
            try:
                checked: Any = await middleware.check_prompt(list(prompt), view)
            except RefusedError as refusal:
                return [TextPart(text=_WITHHELD)], refusal
            except (Exception, SystemExit) as error:
                raise raised(middleware, error)  # noqa: B904 (it has its cause)
            try:
                prompt = prompt_parts(checked)
            except InvalidArgumentError as error:
                raise MiddlewareError(middleware, f"gave no valid prompt: {error}".rstrip(".")) from None
    return prompt, None


async def prepare(run: Run, route: tuple[str, ...], usage: Usage | None = None) -> None:
    """Give the run its context, model, tools and system prompt. Nothing is stored yet, so a fault raises."""
    agent = run.agent
    if agent.context_for and run.context is None:
        await run.unless_stopped(_fetch_context(run))
    work = _choose(run, route, run.new_view(run.settings.metadata, usage))
    waits = (
        route or agent.tools_for or callable(run.settings.system_prompt) or not isinstance(agent.model, Model)
    )
    await (run.unless_stopped(work) if waits else work)


async def switch_agent(run: Run) -> None:
    """Go on as the agent that the conversation was handed to."""
    route = run.writer.session.route
    await _choose(run, route, replace(run.view, model=None))
    if run.route != route:  # A hand-off on the way is no longer among the tools.
        run.writer.add(
            Switched(route=run.route, agent=run.agents[-1].name or next(reversed(run.route), None))
        )


async def _fetch_context(run: Run) -> None:
    # A child has its parent's.
    if run.context is None and not run.parent and (context_for := run.agent.context_for):
        run.context = await _ask(
            run, "context", object, context_for, run.settings.principal, run.address.namespace
        )


async def _choose(run: Run, route: tuple[str, ...], view: RunContext) -> None:
    """Follow the route from the run's own agent, as far as the tools that the run is given allow."""
    await _become(run, run.agent, run.settings.system_prompt, view)
    run.agents, run.hooks, run.own_prompt = [run.agent], run.agent.hooks, run.system_prompt
    for name in route:
        agent = tool.hands_to if (tool := run.tools.get_tool(name)) else None
        if not isinstance(agent, AgentDefinition):
            break
        await _become(run, agent, agent.defaults.get("system_prompt"), view)
        run.agents.append(agent)
        run.hooks = run.agent.hooks.around(agent.own_hooks)
    run.route = route[: len(run.agents) - 1]


async def _become(run: Run, agent: AgentDefinition, prompt: Any, view: RunContext) -> None:
    if isinstance(agent.model, Model):
        run.model = agent.model
    else:
        run.model = await _ask(run, "model", Model, agent.model, view)
        agent.models[id(run.model)] = run.model
    run.view = view = replace(view, model=run.model)
    tools = agent.registry
    if agent.tools_for:
        chosen = await _ask(run, "tools", Iterable, agent.tools_for, view)
        try:
            tools = ToolRegistry(agent.registry.get_tools())
            tools.register_tools(chosen)
        except InvalidArgumentError as error:
            raise _SetupError(f"The function for the run's tools gave a wrong list. {error}") from None
    run.tools = with_search(tools)
    text = await _ask(run, "system prompt", str | None, prompt, view) if callable(prompt) else prompt
    run.system_prompt = text and clean_text(text)


async def _ask(run: Run, what: str, kind: Any, function: Callable[..., Any], *arguments: object) -> Any:
    subject, seconds = f"The function for the run's {what}", run.settings.middleware_timeout
    try:
        with Timeout(seconds) as timeout:
            value = await call(function, *arguments)
    except AgentDockError:
        raise
    except Exception as error:
        if timeout.expired():
            raise _SetupError(f"{subject} took more than {seconds:g} s.") from None
        logger.error("%s failed.", subject, exc_info=error)
        raise _SetupError(f"{subject} raised {type(error).__name__}. The log has the traceback.") from error
    if not isinstance(value, kind):
        raise _SetupError(f"{subject} returned a {type(value).__name__}.")
    return value

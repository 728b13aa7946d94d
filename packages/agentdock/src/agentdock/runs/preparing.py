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

from ..middleware import RunContext
from ..options import prompt_parts
from ..tools.registry import ToolRegistry
from .run import Run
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


async def prepare(run: Run, usage: Usage | None = None) -> None:
    """Give the run its context, model, tools and system prompt. Nothing is stored yet, so a fault raises."""
    agent, prompt = run.agent, run.settings.system_prompt
    if agent.context_for and run.context is None:
        await run.unless_stopped(_fetch_context(run))
    view = run.new_view(run.settings.metadata, usage)
    if isinstance(agent.model, Model) and not (agent.tools_for or callable(prompt)):
        run.model, run.tools, run.system_prompt = agent.model, agent.registry, prompt
        run.view = replace(view, model=run.model)
    else:
        await run.unless_stopped(_choose(run, view))


async def _fetch_context(run: Run) -> None:
    # A child has its parent's.
    if run.context is None and not run.parent and (context_for := run.agent.context_for):
        run.context = await _ask(
            run, "context", object, context_for, run.settings.principal, run.address.namespace
        )


async def _choose(run: Run, view: RunContext) -> None:
    agent, prompt = run.agent, run.settings.system_prompt
    model = agent.model
    run.model = model if isinstance(model, Model) else await _ask(run, "model", Model, model, view)
    agent.models[id(run.model)] = run.model
    run.view = view = replace(view, model=run.model)
    run.tools = agent.registry
    if agent.tools_for:
        chosen = await _ask(run, "tools", Iterable, agent.tools_for, view)
        try:
            run.tools = ToolRegistry(agent.registry.get_tools())
            run.tools.register_tools(chosen)
        except InvalidArgumentError as error:
            raise _SetupError(f"The function for the run's tools gave a wrong list. {error}") from None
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

"""What makes one agent differ from another. A child agent's definition runs on its parent's storage."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeGuard, TypeVar
from weakref import WeakValueDictionary

from agentdock_contracts import InvalidArgumentError
from agentdock_models import Model

from .middleware import Middleware, RunContext
from .output import OutputTypes
from .screening import AskAgain, PromptScreen, ReplyScreen, Screen
from .tools.definition import Tool
from .tools.registry import ToolRegistry
from .tools.signature import signature_of

_T = TypeVar("_T")

ForRun: TypeAlias = Callable[[RunContext], _T | Awaitable[_T]]
"""A function of the run, sync or async."""
ContextFor: TypeAlias = Callable[[Any, Any], Any]
"""Gives the present context of a principal in a namespace, either of which may be `None`. It may be async."""


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """For each method of `Middleware`, those that override it, from the outermost in."""

    prompt: Sequence[Middleware]
    run: Sequence[Middleware]
    model: Sequence[Middleware]
    provider: Sequence[Middleware]
    """More of `wrap_model`, for the calls that the run's limits have let through."""
    tool: Sequence[Middleware]

    def around(self, inner: "Hooks") -> "Hooks":
        """These hooks, with the model and tool hooks of another agent inside them."""

        def both(outer: Sequence[Middleware], more: Sequence[Middleware]) -> list[Middleware]:
            return [*outer, *[each for each in more if not any(each is known for known in outer)]]

        return replace(
            self,
            model=both(self.model, inner.model),
            provider=both(self.provider, inner.provider),
            tool=both(self.tool, inner.tool),
        )


def is_function_of_run(value: object) -> TypeGuard[Callable[[RunContext], Any]]:
    """Not every callable is: `tools=refund`, with its brackets forgotten, must never be called."""
    if isinstance(value, type | Tool) or not callable(value):
        return False
    try:
        signature = signature_of(value)
        (name,) = signature.bind(None).arguments
    except (TypeError, ValueError):
        return False
    kind = signature.parameters[name].annotation
    return kind is inspect.Parameter.empty or bool(re.search(r"RunContext|\b(Any|object)\b", str(kind)))


def hooks_of(
    middleware: Iterable[Middleware],
    *,
    summarizer: Middleware | None,
    screen: Screen,
    tracing: Middleware | None,
) -> Hooks:
    """The application's middleware with ours around it. A trace gets what is really sent and stored."""
    own = _checked(middleware)
    replies = screen.reply
    return Hooks(
        prompt=_overriding("check_prompt", tracing, *own, screen.prompt and PromptScreen(screen.prompt)),
        run=_overriding("wrap_run", tracing, *own),
        model=_overriding("wrap_model", summarizer, *own, replies and AskAgain(screen.max_retries)),
        provider=_overriding("wrap_model", tracing, replies and ReplyScreen(replies)),
        tool=_overriding("wrap_tool", tracing, *own),
    )


def _checked(middleware: Iterable[Middleware]) -> list[Middleware]:
    listed = list(middleware) if isinstance(middleware, Iterable) else None
    if listed is None or not all(isinstance(each, Middleware) for each in listed):
        raise InvalidArgumentError("middleware is a list of Middleware instances, such as [Redact()].")
    for each in listed:
        for method in ("check_prompt", "wrap_run", "wrap_model", "wrap_tool"):
            if not inspect.iscoroutinefunction(getattr(each, method)):
                raise InvalidArgumentError(f"{type(each).__name__}.{method} must be an `async def`.")
    return listed


def _overriding(method: str, *middleware: Middleware | None) -> list[Middleware]:
    """So that a call passes through nothing that has no work to do."""
    plain = getattr(Middleware, method)
    given = [each for each in middleware if each is not None]
    return [each for each in given if getattr(getattr(each, method), "__func__", None) is not plain]


@dataclass(frozen=True, kw_only=True)
class AgentDefinition:
    model: Model | ForRun[Model]
    registry: ToolRegistry
    tools_for: ForRun[Iterable[Tool]] | None
    defaults: Mapping[str, object]
    hooks: Hooks
    own_hooks: Hooks
    """Without summarization and tracing, which stay those of a session's first agent after a hand-off."""
    name: str | None = None
    context_for: ContextFor | None = None
    outputs: OutputTypes = field(default_factory=OutputTypes)
    models: WeakValueDictionary[int, Model] = field(default_factory=WeakValueDictionary)
    """By `id`, the models to close with the agent. One that was made for a run goes with that run."""

"""Guards for an agent's prompts, replies and tool results."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from agentdock import CallTool, InvalidArgumentError, Middleware, RunContext, Screen, ToolCall, ToolError

from ..results import ConfirmShown, withholding_output
from .durations import DurationLike, positive_duration
from .guards import Guard
from .screening import Checker


class _AgentOptions(TypedDict):
    screen: Screen
    middleware: list[Middleware]


@dataclass(frozen=True, kw_only=True)
class Guardrails:
    """The guards for users' prompts, the model's replies and tools' results, in the order that they apply."""

    input: Sequence[Guard] = ()
    output: Sequence[Guard] = ()
    """With any of these, a reply doesn't stream: it is held back until all of it has passed."""
    tool_results: Sequence[Guard] = ()
    """For a tool's result or its failure's message. With any of these, a command's output doesn't stream."""
    max_retries: int = 2
    """How often the model is asked again for one reply, before that is blocked."""
    timeout: DurationLike = 30
    """For one check. A guard that takes longer blocks the text."""
    _screen: Screen = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for side in ("input", "output", "tool_results"):
            guards = getattr(self, side)
            if not isinstance(guards, list | tuple) or not all(isinstance(each, Guard) for each in guards):
                raise InvalidArgumentError(f"{side} must be a list of guards, such as [content_guard()].")
            if side != "output" and any(guard.action == "retry" for guard in guards):
                raise InvalidArgumentError(
                    f'Only a reply can be retried. Give {side} guards "block" or "filter".'
                )
        positive_duration("timeout", self.timeout)
        screen = Screen(
            prompt=self._checker("input", self.input).prompt if self.input else None,
            reply=self._checker("output", self.output).reply if self.output else None,
            max_retries=self.max_retries,
        )
        object.__setattr__(self, "_screen", screen)

    @property
    def screen(self) -> Screen:
        """The input and output guards, for `AgentDock(model, screen=guardrails.screen)`."""
        if self.tool_results:
            raise InvalidArgumentError(
                "A screen doesn't check tool results. Write AgentDock(model, **guardrails.options())."
            )
        return self._screen

    def options(self, *, middleware: Iterable[Middleware] = ()) -> _AgentOptions:
        """All the guards, for `AgentDock(model, **guardrails.options())`. They surround `middleware`."""
        if not isinstance(middleware, Iterable):
            raise InvalidArgumentError("middleware is a list of Middleware instances, such as [Redact()].")
        guards = [_CheckResults(self._checker("result", self.tool_results))] if self.tool_results else []
        chain = [*guards, *middleware]
        return {"screen": self._screen, "middleware": [ConfirmShown(), *chain] if chain else []}

    def _checker(self, side: str, guards: Sequence[Guard]) -> Checker:
        return Checker(side, tuple(guards), positive_duration("timeout", self.timeout).total_seconds())


@dataclass(frozen=True)
class _CheckResults(Middleware):
    checker: Checker

    async def wrap_tool(self, call: ToolCall, run: RunContext, call_next: CallTool) -> Any:
        try:
            with withholding_output():
                result = await call_next()
        except ToolError as error:
            failure = error
        else:
            return await self.checker.result(result)
        # Outside the `except`, so that no traceback of a new error has the old one's text.
        if (message := await self.checker.text(str(failure))) == str(failure):
            raise failure
        raise ToolError(message, outcome_unknown=failure.outcome_unknown)

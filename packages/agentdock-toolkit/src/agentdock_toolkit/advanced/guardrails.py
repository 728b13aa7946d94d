"""Guards for an agent's prompts and replies."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from agentdock import InvalidArgumentError, Screen

from .durations import DurationLike, positive_duration
from .guards import Guard
from .screening import Checker


@dataclass(frozen=True, kw_only=True)
class Guardrails:
    """The guards for users' prompts and for the model's replies, each in the order that they apply."""

    input: Sequence[Guard] = ()
    output: Sequence[Guard] = ()
    """With any of these, a reply doesn't stream: it is held back until all of it has passed."""
    max_retries: int = 2
    """How often the model is asked again for one reply, before that is blocked."""
    timeout: DurationLike = 30
    """For one check. A guard that takes longer blocks the text."""
    screen: Screen = field(init=False, repr=False, compare=False)
    """For a plain agent: `AgentDock(model, screen=guardrails.screen)`."""

    def __post_init__(self) -> None:
        for side, guards in (("input", self.input), ("output", self.output)):
            if not isinstance(guards, list | tuple) or not all(isinstance(each, Guard) for each in guards):
                raise InvalidArgumentError(f"{side} must be a list of guards, such as [content_guard()].")
        if any(guard.action == "retry" for guard in self.input):
            raise InvalidArgumentError('A prompt can\'t be retried. Give input guards "block" or "filter".')
        seconds = positive_duration("timeout", self.timeout).total_seconds()
        screen = Screen(
            prompt=Checker("input", tuple(self.input), seconds).prompt if self.input else None,
            reply=Checker("output", tuple(self.output), seconds).reply if self.output else None,
            max_retries=self.max_retries,
        )
        object.__setattr__(self, "screen", screen)

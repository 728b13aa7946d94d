"""What models that wrap another model share."""

from functools import cached_property

from agentdock_contracts import InvalidArgumentError, Message, TextPart
from agentdock_models import AgentDockModel


class ModelWrapper(AgentDockModel):
    """Stands for another model. A subclass overrides `generate`."""

    def __init__(self, model: AgentDockModel) -> None:
        if not isinstance(model, AgentDockModel):
            raise InvalidArgumentError(f"model must be an AgentDockModel, not a {type(model).__name__}.")
        self._model = model
        self.name = model.name
        self.provider = model.provider

    @cached_property
    def context_window(self) -> int | None:
        return self._model.context_window

    async def close(self) -> None:
        await self._model.close()


def note(text: str) -> Message:
    """A word to the model that is no user's prompt. Every driver sends it in the user's turn."""
    return Message(role="system", content=[TextPart(text=text)])

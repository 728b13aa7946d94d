"""Messages."""

from datetime import datetime
from typing import Literal, TypeAlias

from .base import Contract
from .parts import Part, text_of

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]
"""Who a message is from."""


class Message(Contract):
    """One message of a conversation."""

    message_id: str = ""
    role: Role
    content: list[Part]
    status: Literal["streaming", "complete", "incomplete"] = "complete"
    """`incomplete` marks text that a stop or a fault cut short. Only the reducer shows `streaming`."""
    created_at: datetime | None = None
    run_id: str | None = None
    """The run that added it to its session."""

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return text_of(self.content)

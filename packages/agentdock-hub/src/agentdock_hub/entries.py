"""What a timeline is made of."""

from datetime import datetime
from typing import Any, Literal

from agentdock_contracts import Contract

from .outcomes import Outcome
from .previews import Preview, clip, clipped, preview_of
from .tally import Tally

MAX_TEXT = 100_000


class Entry(Contract):
    """One step of a session. An entry with the id of an earlier one replaces it."""

    id: str
    kind: Literal[
        "prompt", "text", "reasoning", "tool", "result", "approval", "usage", "error", "note", "retraction"
    ]
    """A `retraction` removes every draft."""
    at: datetime
    text: str = ""
    draft: bool = False
    """The text is still being written, and is added to that of the entry with the same id."""
    tool: str | None = None
    tool_call_id: str | None = None
    preview: Preview | None = None
    failed: bool = False
    outcome: Outcome | None = None
    """Of an `approval`, whose `id` is its change's `ref`."""
    usage: Tally | None = None


def fitted(text: str) -> str:
    return clip(text, MAX_TEXT)


def call_entry(id: str, at: datetime, *, tool: str, tool_call_id: str, input: Any) -> Entry:
    preview = clipped(preview_of(input), MAX_TEXT)
    return Entry(id=id, kind="tool", at=at, tool=tool, tool_call_id=tool_call_id, preview=preview)

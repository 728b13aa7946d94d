"""From the protocol's commands to LangGraph's."""

import re
from collections.abc import Sequence
from typing import Any

from langgraph.types import Command, Send

from agentdock_server import Json

_INTERRUPT_ID = re.compile("[0-9a-f]{32}")


def is_by_id(resume: Any) -> bool:
    """Whether LangGraph reads it as answers by interrupt id, and not as one answer."""
    return isinstance(resume, dict) and all(map(_INTERRUPT_ID.fullmatch, resume))


def to_command(command: Json, pending: Sequence[str] = ()) -> Command[Any]:
    """`pending` has the ids of the interrupts that waited when the run first started."""
    resume, update = command.get("resume"), command.get("update")
    if resume is not None and not is_by_id(resume) and len(pending) == 1:
        # A bare answer goes to whichever question is open, which after a crash may be the next one.
        resume = {pending[0]: resume}
    return Command(
        resume=resume,
        update=[tuple(pair) for pair in update] if isinstance(update, list) else update,
        goto=[
            to if isinstance(to, str) else Send(to["node"], to.get("input")) for to in command.get("goto", ())
        ],
    )

"""The messages that middleware is given, and a check of those that it passes on."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NoReturn

from agentdock_contracts import AgentDockError, Message, Part

from ..journal.run_state import detached


class _ReadOnlyParts(list[Part]):
    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise AgentDockError(
            "A middleware changed a message in place. Give request.replace(messages=...) a changed copy.",
            code="middleware_failed",
        )

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> Any:
        """A copy is a plain list."""
        return list, (list(self),)


def read_only(message: Message) -> Message:
    """A change in place would reach later requests of this process, and neither the store nor other ones."""
    return message.model_copy(update={"content": _ReadOnlyParts(detached(message.content))})


def parts_a_call_from_its_result(messages: Sequence[Message]) -> bool:
    """Whether a cut has left results without the reply before them, or the reverse. Providers refuse both."""
    for before, after in pairwise([None, *messages, None]):
        if after is not None and after.role == "tool":
            if before is None or before.role not in ("assistant", "tool"):
                return True
        elif before is not None and before.role == "assistant" and _has_calls(before):
            return True
    return False


def _has_calls(message: Message) -> bool:
    return any(part.type == "tool-call" for part in message.content)

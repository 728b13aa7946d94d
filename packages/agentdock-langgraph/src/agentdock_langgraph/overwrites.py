"""An overwrite passes a channel's reducer by, so it can leave a value that fails every later update."""

import copy
from collections.abc import Mapping
from typing import Any

from langgraph.channels import BaseChannel

from agentdock_server import ApiError, Json

from .factories import Compiled
from .langgraph_internals import MISSING, get_overwrite


def check_overwrites(graph: Compiled, field: str, update: Any) -> None:
    """422 if the update overwrites a channel with a value that its reducer can't build on."""
    if "__root__" in graph.channels:
        update = {"__root__": update}
    for name, value in update.items() if isinstance(update, Mapping) else ():
        channel = graph.channels.get(name)
        if (
            get_overwrite(value)[0]
            and isinstance(channel, BaseChannel)
            and _takes_empty_update(channel)
            and not _takes_empty_update(channel, copy.deepcopy(value))
        ):
            raise ApiError(
                422, f"{field}: The reducer of {name!r} can't add to the value that overwrites it."
            )


def check_command(graph: Compiled, field: str, command: Json | None) -> None:
    """The same for a command, whose update may be a list of pairs."""
    update = command.get("update") if command else None
    for each in [{name: value} for name, value in update] if isinstance(update, list) else [update]:
        check_overwrites(graph, field, each)


def _takes_empty_update(channel: BaseChannel[Any, Any, Any], *earlier: Any) -> bool:
    """Whether a blank copy of the channel takes its own blank value, such as `[]`, after those updates."""
    try:
        trial = channel.from_checkpoint(MISSING)
        for update in (*earlier, copy.copy(trial.get())):
            trial.update([update])
    except Exception:
        return False
    return True

"""The newer protocol of `@langchain/react`: commands, and one stream of events for a thread."""

from typing import TYPE_CHECKING

from ..calls import route
from .commands import command
from .subscriptions import subscribe

if TYPE_CHECKING:
    from ..server import Server


def install(server: "Server") -> None:
    server.routes += [
        route("POST", "/threads/{thread_id}/commands", command),
        route("POST", "/threads/{thread_id}/stream/events", subscribe),
    ]

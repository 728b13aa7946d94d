"""The newer protocol of `@langchain/react`: commands, and one stream of events for a thread."""

from ..calls import route
from ..server import Server
from .commands import command
from .subscriptions import subscribe


def install(server: Server) -> None:
    server.routes += [
        route("POST", "/threads/{thread_id}/commands", command),
        route("POST", "/threads/{thread_id}/stream/events", subscribe),
    ]

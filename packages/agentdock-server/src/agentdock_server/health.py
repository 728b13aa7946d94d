"""What a supervisor and a load balancer ask. Neither needs credentials."""

import asyncio

from agentdock_checkpoint import CheckpointError

from .calls import Call, route
from .encoding import Json
from .errors import ApiError

_DATABASE_SECONDS = 3


async def alive(_: Call) -> Json:
    """It asks nothing of the database, since restarting this process wouldn't cure an outage."""
    return {"ok": True}


async def ready(call: Call) -> Json:
    if call.server.engine.draining:
        raise ApiError(503, "The server is shutting down.")
    try:
        await asyncio.wait_for(call.server.checkpoint.store.check_writable(), _DATABASE_SECONDS)
    except (CheckpointError, TimeoutError):
        raise ApiError(503, "The database is out of reach or takes no writes.") from None
    return {"ok": True}


ROUTES = [route("GET", "/ok", alive, public=True), route("GET", "/ready", ready, public=True)]

"""What a client may ask without credentials."""

from importlib.metadata import version

from ..calls import Call, route
from ..encoding import Json

_VERSION = version("agentdock-server")


async def info(call: Call) -> Json:
    return {"version": _VERSION, "flags": call.server.flags, "host": {"kind": "self-hosted"}}


ROUTES = [route("GET", "/info", info, public=True)]

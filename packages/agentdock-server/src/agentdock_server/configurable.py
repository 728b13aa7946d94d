"""Which of the settings that a graph is given a client may choose."""

from .auth import User
from .encoding import Json
from .errors import ApiError

CHECKPOINT_KEYS = ("checkpoint_id", "checkpoint_ns", "checkpoint_map")
_IDS = ("thread_id", "run_id", "graph_id", "assistant_id", "cron_id")
_SET_USER_ID = "set_user_id"


def clients_part(configurable: Json) -> Json:
    """Without what the server sets. `RemoteGraph` passes its caller's along, so they can't be refused."""
    return {
        name: value
        for name, value in configurable.items()
        if not name.startswith("__pregel") and name not in (*CHECKPOINT_KEYS, *_IDS)
    }


def vetted(settings: Json, user: User | None) -> Json:
    """Without claims about who is calling, by which graphs choose whose memories to read."""
    named = settings.get("user_id")
    if user and named not in (None, user.identity) and _SET_USER_ID not in user.permissions:
        raise ApiError(403, f"user_id: Naming another user takes the permission {_SET_USER_ID!r}.")
    return {name: value for name, value in settings.items() if not name.startswith("langgraph_auth_")}

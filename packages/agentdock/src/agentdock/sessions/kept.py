"""Small values that tools keep with a session, and that are deleted with it."""

import json
from collections.abc import Callable

from agentdock_checkpoint import Content, Store, make_key
from agentdock_contracts import InvalidArgumentError, Json

from ..values import normalize
from .catalog import owner_tag
from .held import HeldSession

KEPT = "kept"
_MAX_BYTES = 1024 * 1024


async def keep(store: Store, held: HeldSession, name: str, change: Callable[[Json], Json]) -> Json:
    incarnation = held.state.incarnation
    key, tags = make_key(incarnation, name), (owner_tag(held.address.owner or incarnation),)
    while True:
        document = await store.get(KEPT, key)
        before = document.body if document else b"null"
        value = normalize(change(json.loads(before)))
        if (body := json.dumps(value).encode()) == before:
            return value
        if len(body) > _MAX_BYTES:
            raise InvalidArgumentError(f"A kept value has at most {_MAX_BYTES:,} bytes of JSON.")
        await held.hold.confirm()
        expected = document.version if document else None
        if await store.put(KEPT, key, Content(body=body, tags=tags), expected=expected):
            return value

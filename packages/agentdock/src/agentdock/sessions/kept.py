"""Small values that tools keep with a session, and that are deleted with it."""

import json
from collections.abc import Callable

from agentdock_checkpoint import Content, Document, Store, make_key
from agentdock_checkpoint.coordination import Codec, Records
from agentdock_contracts import InvalidArgumentError, Json

from ..values import normalize
from .catalog import belongs_tag
from .lease import SessionLease

KEPT = "kept"
_MAX_BYTES = 1024 * 1024


class _Bodies(Codec[bytes]):
    """Values are compared as JSON, since `1 == True` in Python."""

    def __init__(self, tag: str) -> None:
        self._tag = tag

    def encode(self, record: bytes) -> Content:
        return Content(body=record, tags=(self._tag,))

    def decode(self, document: Document) -> bytes:
        return document.body


async def keep(store: Store, lease: SessionLease, name: str, change: Callable[[Json], Json]) -> Json:
    async def edit(before: bytes) -> bytes | None:
        if (body := json.dumps(normalize(change(json.loads(before)))).encode()) == before:
            return None
        if len(body) > _MAX_BYTES:
            raise InvalidArgumentError(f"A kept value has at most {_MAX_BYTES:,} bytes of JSON.")
        await lease.held.confirm()
        return body

    incarnation = lease.state.incarnation
    values = Records(store, KEPT, _Bodies(belongs_tag(lease.address.owner or incarnation)))
    return json.loads(await values.update(make_key(incarnation, name), edit, default=b"null"))

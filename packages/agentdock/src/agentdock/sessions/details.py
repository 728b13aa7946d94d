"""A session's title and metadata. They have a record of their own, so that they can change during a run."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

from pydantic import TypeAdapter

from agentdock_checkpoint import Content, Document, Store
from agentdock_checkpoint.coordination import Codec, Records
from agentdock_contracts import Json, SessionInfo, SessionNotFoundError

from ..journal.codec import decode_body, encode_body
from .catalog import SESSIONS, Address, belongs_tag, check_owner, head_of, with_owner

DETAILS = "session_details"


@dataclass(frozen=True, kw_only=True)
class Details:
    incarnation: str
    title: str | None = None
    metadata: dict[str, Json] | None = None


class _DetailsCodec(Codec[Details]):
    _KIND = TypeAdapter(Details)

    def encode(self, record: Details) -> Content:
        return Content(body=encode_body(self._KIND, record), tags=(belongs_tag(record.incarnation),))

    def decode(self, document: Document) -> Details:
        return decode_body(self._KIND, document)

    def same(self, stored: Details, edited: Details) -> bool:
        return False  # In Python `1 == True`, and in JSON it isn't.


def details_in(store: Store) -> Records[Details]:
    """By the session's incarnation."""
    return Records(store, DETAILS, _DetailsCodec())


async def describe(store: Store, sessions: list[Document]) -> list[SessionInfo | None]:
    details = await details_in(store).get_many([session.incarnation for session in sessions])
    return [await _info(store, session, details.get(session.incarnation)) for session in sessions]


async def update_details(
    store: Store, address: Address, principal: str | None, title: str | None, metadata: dict[str, Json] | None
) -> SessionInfo:
    def edit(details: Details) -> Details:
        details = details if title is None else replace(details, title=title)
        return details if metadata is None else replace(details, metadata=metadata)

    session = await store.get(SESSIONS, address.key)
    if principal:
        await check_owner(store, session, principal)
    if session and session.length:
        key = session.incarnation
        details = await details_in(store).update(key, edit, default=Details(incarnation=key))
        now = await store.get(SESSIONS, address.key)
        if now and now.incarnation == key and (info := await _info(store, now, details)):
            return info
        await store.delete(DETAILS, key)  # The session was deleted meanwhile.
    raise SessionNotFoundError(f"There is no session {address.session_id!r}.")


async def _info(store: Store, session: Document, details: Details | None) -> SessionInfo | None:
    if (head := head_of(session)) is None:
        return None
    head = await with_owner(store, session, head)
    return SessionInfo(
        session_id=head.address.session_id,
        session_namespace=head.address.namespace,
        status="orphaned" if head.status == "running" and not session.leased else head.status,
        owner=head.principal or None,
        title=(details.title if details else None) or head.title or "",
        metadata=(details.metadata if details else None) or {},
        created_at=datetime.fromtimestamp(head.created_at, UTC),
        updated_at=datetime.fromtimestamp(head.updated_at, UTC),
    )

"""Where sessions and runs are stored, and the small records by which they are listed.

A session's head is written atomically with its journal, so it is the truth about the session's open run.
A run's listing is a separate document. It is written before the run starts and before it ends, and is
believed only as far as the head agrees.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from pydantic import TypeAdapter

from agentdock_checkpoint import Content, Document, Store, make_key, time_key
from agentdock_contracts import ResultStatus, RunStatus, Usage

from ..journal.codec import decode_body, encode_body

SESSIONS = "sessions"
RUNS = "runs"

SessionStatus: TypeAlias = Literal["idle", "running", "waiting_for_approval"]


@dataclass(frozen=True, kw_only=True)
class Address:
    """Names a session."""

    namespace: str | None = None
    session_id: str
    owner: str | None = None
    """For a child agent's session, the incarnation of the top-level session that it is deleted with."""

    @cached_property
    def key(self) -> str:
        return self.key_of(self.session_id)

    def key_of(self, name: str) -> str:
        """A child's keys have one more part, so that no id which a caller gives can reach them."""
        return make_key(self.namespace or "", name, *([self.owner] if self.owner else []))


@dataclass(frozen=True, slots=True, kw_only=True)
class Listing:
    """A run, as lists show it and as its id is looked up."""

    run_id: str
    address: Address
    incarnation: str
    position: int
    prompt_digest: str
    principal: str | None = None
    model: str | None = None
    status: Literal[ResultStatus, "running"] = "running"
    created_at: float
    updated_at: float
    usage: Usage | None = None
    error_code: str | None = None
    phase_id: str | None = None
    pause_position: int | None = None

    def content(self) -> Content:
        namespace, owner = self.address.namespace, self.address.owner
        tags = [owner_tag(owner or self.incarnation)]
        if not owner:
            tags.append(list_tag(namespace))
            if self.status != "running":
                tags.append(list_tag(namespace, self.status))
        return Content(body=encode_body(_LISTING, self), tags=tuple(tags), sort=time_key(self.created_at))


@dataclass(frozen=True, slots=True, kw_only=True)
class Head:
    """A session's summary."""

    address: Address
    created_at: float
    updated_at: float
    base: int = 0
    """Where a run begins to read the journal."""
    run: Listing | None = None
    """The run that has not ended."""

    @property
    def status(self) -> SessionStatus:
        if self.run is None:
            return "idle"
        return "running" if self.run.status == "running" else "waiting_for_approval"

    def content(self, ttl: float | None) -> Content:
        namespace, owner, status = self.address.namespace, self.address.owner, self.status
        tags = [owner_tag(owner)] if owner else [list_tag(namespace), list_tag(namespace, status)]
        idle = status == "idle" and not owner
        return Content(
            body=encode_body(_HEAD, self),
            tags=(*tags, ALL_IDLE) if idle else tuple(tags),
            sort=time_key(self.updated_at),
            ttl=ttl if idle else None,
        )


class FoundRun(NamedTuple):
    """A run, with its session's document as it was when the two were compared."""

    listing: Listing
    session: Document

    @property
    def status(self) -> RunStatus:
        orphaned = self.listing.status == "running" and not self.session.leased
        return "orphaned" if orphaned else self.listing.status


ALL_IDLE = "idle"
_HEAD = TypeAdapter(Head)
_LISTING = TypeAdapter(Listing)


def list_tag(namespace: str | None, status: str = "") -> str:
    return make_key(status[:4], namespace or "")


def owner_tag(incarnation: str) -> str:
    return f"@{incarnation}"


def head_of(document: Document | None) -> Head | None:
    """`None` for a session that has no journal yet."""
    return decode_body(_HEAD, document) if document and document.length else None


def open_run_of(session: Document) -> FoundRun | None:
    head = head_of(session)
    return FoundRun(head.run, session) if head and head.run else None


def listing_of(document: Document) -> Listing:
    return decode_body(_LISTING, document)


def is_of(session: Document | None, listing: Listing) -> bool:
    return session is not None and session.incarnation == listing.incarnation


async def verify(store: Store, document: Document, session: Document | None) -> FoundRun | None:
    """The run that a listing stands for, given its session as read afterwards. `None` if there is none."""
    listing = listing_of(document)
    head = head_of(session) if is_of(session, listing) else None
    if head is None or session is None:
        return None
    if head.run and head.run.run_id == listing.run_id:
        return FoundRun(head.run, session)
    if listing.status != "running":
        return FoundRun(listing, session)
    # It never started, or it ended between the two reads.
    again = await store.get(RUNS, document.key)
    if again is None or again.version == document.version:
        return None
    return await verify(store, again, await store.get(SESSIONS, listing_of(again).address.key))


async def look_up(store: Store, run_key: str) -> tuple[Document | None, FoundRun | None]:
    """A run id's listing, and the run if it really exists."""
    document = await store.get(RUNS, run_key)
    if document is None:
        return None, None
    session = await store.get(SESSIONS, listing_of(document).address.key)
    return document, await verify(store, document, session)


def ended(listing: Listing, status: ResultStatus, usage: Usage, code: str | None, now: float) -> Listing:
    closed = replace(listing, phase_id=None, pause_position=None)
    return replace(closed, status=status, usage=usage, error_code=code, updated_at=now)

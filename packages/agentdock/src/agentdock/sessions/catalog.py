"""Where sessions and runs are stored, and the small records by which they are listed.

A session's head is written atomically with its journal, so it is the truth about the session's open run.
A run's record is a separate document. It is written before the run starts and before it ends, and is
believed only as far as the head agrees.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from pydantic import TypeAdapter

from agentdock_checkpoint import Content, Document, Store, make_key, time_key
from agentdock_contracts import Json, ResultStatus, RunStatus, SessionNotFoundError, Usage

from ..journal.codec import damaged, decode_body, encode_body, read_commits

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
class RunRecord:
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
    metadata: dict[str, Json] | None = None
    has_paused: bool | None = None

    def content(self) -> Content:
        namespace, owner = self.address.namespace, self.address.owner
        tags = [belongs_tag(owner or self.incarnation)]
        if not owner:
            tags += [list_tag(namespace), *principal_tags("by", namespace, self.principal)]
            if self.status != "running":
                tags.append(list_tag(namespace, self.status))
        return Content(body=encode_body(_RECORD, self), tags=tuple(tags), sort=time_key(self.created_at))


@dataclass(frozen=True, slots=True, kw_only=True)
class Head:
    """A session's summary."""

    address: Address
    created_at: float
    updated_at: float
    base: int = 0
    """Where a run begins to read the journal."""
    run: RunRecord | None = None
    """The run that has not ended."""
    principal: str | None = None
    """Its owner, who is the principal of its first run, or `""` for nobody. Format 1 may lack it."""

    @property
    def status(self) -> SessionStatus:
        if self.run is None:
            return "idle"
        return "running" if self.run.status == "running" else "waiting_for_approval"

    def content(self, ttl: float | None) -> Content:
        namespace, owner, status = self.address.namespace, self.address.owner, self.status
        tags = [belongs_tag(owner)] if owner else [list_tag(namespace), list_tag(namespace, status)]
        if not owner:
            tags += principal_tags("owner", namespace, self.principal)
            tags += principal_tags("by", namespace, self.run.principal if self.run else None)
        idle = status == "idle" and not owner
        return Content(
            body=encode_body(_HEAD, self),
            tags=(*tags, ALL_IDLE) if idle else tuple(tags),
            sort=time_key(self.updated_at),
            ttl=ttl if idle else None,
        )


class FoundRun(NamedTuple):
    """A run, with its session's document as it was when the two were compared."""

    record: RunRecord
    session: Document

    @property
    def status(self) -> RunStatus:
        orphaned = self.record.status == "running" and not self.session.leased
        return "orphaned" if orphaned else self.record.status


ALL_IDLE = "idle"
_HEAD = TypeAdapter(Head)
_RECORD = TypeAdapter(RunRecord)


def list_tag(namespace: str | None, status: str = "") -> str:
    return make_key(status[:4], namespace or "")


def principal_tags(role: Literal["owner", "by"], namespace: str | None, principal: str | None) -> list[str]:
    """Lists a session under its `owner`, and a run (or its session, while it is open) `by` its principal."""
    return [make_key(role, namespace or "", principal)] if principal else []


def belongs_tag(incarnation: str) -> str:
    """Lists what is deleted with a session."""
    return f"@{incarnation}"


def head_of(document: Document | None) -> Head | None:
    """`None` for a session that has no journal yet."""
    return decode_body(_HEAD, document) if document and document.length else None


async def with_owner(store: Store, session: Document, head: Head) -> Head:
    """The head with its `principal`, which for a session of 0.5.0 is found through its first run."""
    if head.principal is not None:
        return head
    opened = (await anext(read_commits(store, session, 0))).entries[0]
    if opened.kind != "run":
        raise damaged(session, "it doesn't begin with a run")
    first = await store.get(RUNS, head.address.key_of(opened.run_id))
    return replace(head, principal=(record_of(first).principal if first else None) or "")


async def check_owner(store: Store, session: Document | None, principal: str | None) -> None:
    """Refuse a session that exists and is someone else's."""
    if session and (head := head_of(session)):
        owner = (await with_owner(store, session, head)).principal
        if owner != (principal or ""):
            raise SessionNotFoundError(f"There is no session {head.address.session_id!r}.")


def open_run_of(session: Document) -> FoundRun | None:
    head = head_of(session)
    return FoundRun(head.run, session) if head and head.run else None


def record_of(document: Document) -> RunRecord:
    return decode_body(_RECORD, document)


def is_of(session: Document | None, record: RunRecord) -> bool:
    return session is not None and session.incarnation == record.incarnation


async def verify(store: Store, document: Document, session: Document | None) -> FoundRun | None:
    """The run that a record stands for, given its session as read afterwards. `None` if there is none."""
    record = record_of(document)
    head = head_of(session) if is_of(session, record) else None
    if head is None or session is None:
        return None
    if head.run and head.run.run_id == record.run_id:
        return FoundRun(head.run, session)
    if record.status != "running":
        return FoundRun(record, session)
    # It never started, or it ended between the two reads.
    again = await store.get(RUNS, document.key)
    if again is None or again.version == document.version:
        return None
    return await verify(store, again, await store.get(SESSIONS, record_of(again).address.key))


async def look_up(store: Store, run_key: str) -> tuple[Document | None, FoundRun | None]:
    """A run id's record, and the run if it really exists."""
    document = await store.get(RUNS, run_key)
    if document is None:
        return None, None
    session = await store.get(SESSIONS, record_of(document).address.key)
    return document, await verify(store, document, session)


def ended(record: RunRecord, status: ResultStatus, usage: Usage, code: str | None, now: float) -> RunRecord:
    closed = replace(record, phase_id=None, pause_position=None)
    return replace(closed, status=status, usage=usage, error_code=code, updated_at=now)

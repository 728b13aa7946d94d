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
from agentdock_contracts import Json, Part, ResultStatus, RunStatus, SessionNotFoundError, Usage, text_of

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
    """Of its session. It is empty for a submitted run that hasn't begun."""
    position: int
    prompt_digest: str
    principal: str | None = None
    model: str | None = None
    status: Literal[ResultStatus, "queued", "running"] = "running"
    created_at: float
    updated_at: float
    usage: Usage | None = None
    error_code: str | None = None
    phase_id: str | None = None
    pause_position: int | None = None
    metadata: dict[str, Json] | None = None
    has_paused: bool | None = None
    agent: str | None = None
    unattended: bool | None = None
    """Its agent continues it, with no caller."""
    submitted: bool | None = None
    follow_up: bool | None = None
    """It goes on with a call that was in the background."""
    joins: str | None = None
    """It is no run of its own, but a prompt for the run with this id."""
    message: str | None = None
    """Why it ended without having begun."""

    def content(self) -> Content:
        namespace, owner = self.address.namespace, self.address.owner
        tags = [belongs_tag(owner or self.incarnation) if self.incarnation else line_tag(self.address)]
        if not (owner or self.joins):
            tags += [list_tag(namespace), *principal_tags("by", namespace, self.principal)]
            tags += dict.fromkeys([all_runs_tag(), all_runs_tag(self.status)])
            if self.status != "running":
                tags.append(list_tag(namespace, self.status))
        # Its session may never exist, and so never be deleted.
        ttl = None if self.incarnation or self.status == "queued" else _UNSTARTED_KEPT_FOR
        return Content(
            body=encode_body(_RECORD, self), tags=tuple(tags), sort=time_key(self.created_at), ttl=ttl
        )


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
    title: str | None = None
    """The start of its first prompt. Format 1 lacks it."""
    has_background: bool | None = None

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
            tags += [ALL_OPEN] if self.run else []
            if self.run and self.run.agent and status == "running":
                tags.append(running_tag(self.run.agent))
        idle = status == "idle" and not owner and not self.has_background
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
    """For a queued run it is the document of the session's line, and for one that never began, its own."""

    @property
    def status(self) -> RunStatus:
        orphaned = self.record.status == "running" and not self.session.leased
        return "orphaned" if orphaned else self.record.status


ALL_IDLE = "idle"
ALL_OPEN = "open"
_TITLE_CHARS = 80
_UNSTARTED_KEPT_FOR = 30 * 24 * 3600
_HEAD = TypeAdapter(Head)
_RECORD = TypeAdapter(RunRecord)


def list_tag(namespace: str | None, status: str = "") -> str:
    return make_key(status[:4], namespace or "")


def all_runs_tag(status: str = "") -> str:
    """Lists the runs of every namespace. Most have completed, so only the rarer ends have their own list."""
    return f"all-{status}" if status in ("queued", "failed", "cancelled") else "all"


def principal_tags(role: Literal["owner", "by"], namespace: str | None, principal: str | None) -> list[str]:
    """Lists a session under its `owner`, and a run (or its session, while it is open) `by` its principal."""
    return [make_key(role, namespace or "", principal)] if principal else []


def running_tag(agent: str) -> str:
    return make_key("running", "agent", agent)


def line_tag(session: Address | str) -> str:
    """Lists what is stored for the line of the session with that address or key."""
    return f"+{session if isinstance(session, str) else session.key}"


def belongs_tag(incarnation: str) -> str:
    """Lists what is deleted with a session."""
    return f"@{incarnation}"


def head_of(document: Document | None) -> Head | None:
    """`None` for a session that has no journal yet."""
    return decode_body(_HEAD, document) if document and document.length else None


async def with_owner(store: Store, session: Document, head: Head) -> Head:
    """The head with its `principal` and `title`, which a session of 0.5.0 has only in its first run."""
    if head.principal is not None:
        return head
    opened = (await anext(read_commits(store, session, 0))).entries[0]
    if opened.kind != "run":
        raise damaged(session, "it doesn't begin with a run")
    first = await store.get(RUNS, head.address.key_of(opened.run_id))
    return replace(
        head, principal=(record_of(first).principal if first else None) or "", title=title_of(opened.prompt)
    )


def title_of(prompt: list[Part]) -> str:
    text = " ".join(text_of(prompt)[: _TITLE_CHARS * 20].split())
    return text if len(text) <= _TITLE_CHARS else f"{text[: _TITLE_CHARS - 1].rstrip()}…"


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


def ended(record: RunRecord, status: ResultStatus, usage: Usage, code: str | None, now: float) -> RunRecord:
    closed = replace(record, phase_id=None, pause_position=None)
    return replace(closed, status=status, usage=usage, error_code=code, updated_at=now)

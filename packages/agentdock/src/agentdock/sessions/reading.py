"""Transcripts, history and lists."""

import logging
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime
from re import fullmatch
from typing import TypeVar

from agentdock_checkpoint import Cursor, Document, Store
from agentdock_contracts import (
    ApprovalRequest,
    InvalidArgumentError,
    Message,
    Page,
    RunInfo,
    RunStatus,
    Session,
    SessionCheckpoint,
    SessionHistory,
    SessionInfo,
    StorageError,
    Usage,
)

from ..concurrency import each
from ..journal.codec import read_commits
from ..journal.entries import Ended, Entry, Paused
from ..journal.run_state import RunState
from .catalog import (
    RUNS,
    SESSIONS,
    Address,
    FoundRun,
    Head,
    head_of,
    list_tag,
    listing_of,
    open_run_of,
    verify,
)

logger = logging.getLogger("agentdock")

_T = TypeVar("_T")
_U = TypeVar("_U")

_MAX_SCAN = 5000
"""Index entries that one call looks at. Past it, a page comes back short, with a cursor."""


async def read_session(store: Store, address: Address) -> Session | None:
    messages: list[Message] = []
    open_run = None
    try:
        async for _, run, _ in _entries(store, address):
            open_run = None if run.ended else run
            if run.ended:
                messages += run.messages()
    except StorageError as error:
        if error.code != "session_deleted":
            raise
        return None
    if not (messages or open_run):
        return None
    return Session(
        session_id=address.session_id,
        messages=messages + open_run.messages() if open_run else messages,
        pending_approvals=open_run.approval_requests if open_run else [],
        open_run_id=open_run.opened.run_id if open_run else None,
    )


async def read_history(store: Store, address: Address, limit: int, cursor: str | None) -> SessionHistory:
    if cursor is not None and not fullmatch(r"[0-9]{1,18}", str(cursor)):
        raise _bad_cursor()
    earlier: list[Message] = []
    marks: list[tuple[int, Paused | Ended, str, int, list[Message]]] = []
    async for position, run, entry in _entries(store, address):
        if cursor is not None and position >= int(cursor):
            break
        if entry.kind == "paused" or entry.kind == "ended":
            own = run.messages()
            marks.append((position, entry, run.opened.run_id, len(earlier), own))
            earlier += own if entry.kind == "ended" else []
    checkpoints = [
        # Not validated, which would walk the whole transcript again for each checkpoint.
        SessionCheckpoint.model_construct(
            checkpoint_id=str(position),
            timestamp=_time(entry.at / 1000),
            run_id=run_id,
            status=entry.status if entry.kind == "ended" else "waiting_for_approval",
            messages=earlier[:count] + own,
        )
        for position, entry, run_id, count, own in reversed(marks[-limit:])
    ]
    next_cursor = checkpoints[-1].checkpoint_id if len(marks) > limit else None
    return SessionHistory(session_id=address.session_id, checkpoints=checkpoints, next_cursor=next_cursor)


async def _entries(store: Store, address: Address) -> AsyncIterator[tuple[int, RunState, Entry]]:
    """The journal's entries, each with its position and with its run as it stands after that entry."""
    document = await store.get(SESSIONS, address.key)
    if document is None or head_of(document) is None:
        return
    run: RunState
    async for commit in read_commits(store, document, 0):
        for entry in commit.entries:
            if entry.kind == "run":
                run = RunState(entry, commit.start)
            run.apply(entry)
            yield commit.start, run, entry


async def list_sessions(
    store: Store, namespace: str | None, limit: int, cursor: str | None
) -> Page[SessionInfo]:
    async def heads(documents: list[Document]) -> list[tuple[Head, bool] | None]:
        return [(head, document.leased) if (head := head_of(document)) else None for document in documents]

    found, next_cursor = await _page(store, SESSIONS, list_tag(namespace), limit, cursor, heads)
    sessions = [
        SessionInfo(
            session_id=head.address.session_id,
            session_namespace=namespace,
            status="orphaned" if head.status == "running" and not leased else head.status,
            created_at=_time(head.created_at),
            updated_at=_time(head.updated_at),
        )
        for head, leased in found
    ]
    return Page(items=sessions, next_cursor=next_cursor)


async def list_runs(
    store: Store, namespace: str | None, status: RunStatus | None, limit: int, cursor: str | None
) -> Page[RunInfo]:
    def wanted(run: FoundRun | None) -> FoundRun | None:
        return run if run and status in (None, run.status) else None

    async def from_heads(documents: list[Document]) -> list[FoundRun | None]:
        return [wanted(open_run_of(document)) for document in documents]

    async def from_listings(documents: list[Document]) -> list[FoundRun | None]:
        keys = [listing_of(document).address.key for document in documents]
        sessions = await store.get_many(SESSIONS, list(set(keys)))
        pairs = zip(documents, keys, strict=True)
        return [wanted(await verify(store, document, sessions.get(key))) for document, key in pairs]

    async def describe(runs: list[FoundRun]) -> list[RunInfo | None]:
        return await each([run_info(store, run) for run in runs])

    if status in ("running", "orphaned", "waiting_for_approval"):
        tag = list_tag(namespace, "running" if status == "orphaned" else status)
        runs, next_cursor = await _page(store, SESSIONS, tag, limit, cursor, from_heads)
    else:
        tag = list_tag(namespace, status or "")
        runs, next_cursor = await _page(store, RUNS, tag, limit, cursor, from_listings)
    return Page(items=[info for info in await _readable(describe, runs) if info], next_cursor=next_cursor)


async def run_info(store: Store, run: FoundRun) -> RunInfo:
    listing = run.listing
    return RunInfo(
        run_id=listing.run_id,
        session_id=listing.address.session_id,
        session_namespace=listing.address.namespace,
        status=run.status,
        principal=listing.principal,
        model=listing.model,
        created_at=_time(listing.created_at),
        updated_at=_time(listing.updated_at),
        usage=listing.usage or Usage(),
        error_code=listing.error_code,
        approval_requests=await _requests(store, run),
    )


async def _requests(store: Store, run: FoundRun) -> list[ApprovalRequest]:
    if run.listing.pause_position is None:
        return []
    commits = read_commits(store, run.session, run.listing.pause_position)
    entries = [entry async for commit in commits for entry in commit.entries]
    return [request for entry in entries if entry.kind == "paused" for request in entry.interrupt.actions]


async def _page(
    store: Store,
    collection: str,
    tag: str,
    limit: int,
    cursor: str | None,
    select: Callable[[list[Document]], Awaitable[list[_T | None]]],
) -> tuple[list[_T], str | None]:
    """Newest first. `select` gives an item or `None` for each document, and this reads on to fill a page."""
    after = _decode_cursor(cursor)
    items: list[_T] = []
    size, scanned = limit + 1, 0
    while scanned < _MAX_SCAN:
        documents = await store.query(collection, tag, after=after, limit=size, descending=True)
        for document, item in zip(documents, await _readable(select, documents), strict=True):
            if len(items) == limit:
                return items, _encode_cursor(after)
            items += [] if item is None else [item]
            after = Cursor(document.sort, document.key)
        if len(documents) < size:
            return items, None
        size, scanned = min(size * 4, 1000), scanned + size
    return items, _encode_cursor(after)


async def _readable(
    read: Callable[[list[_U]], Awaitable[list[_T | None]]], sources: list[_U]
) -> list[_T | None]:
    """One session that is damaged, or was just deleted, must not take a whole list with it."""
    try:
        return await read(sources)
    except StorageError as error:
        if len(sources) > 1:
            return [item for source in sources for item in await _readable(read, [source])]
        logger.warning("A list leaves out what it can't read: %s", error)
        return [None]


def _encode_cursor(after: Cursor | None) -> str | None:
    return urlsafe_b64encode(" ".join(after).encode()).decode() if after else None


def _decode_cursor(cursor: str | None) -> Cursor | None:
    if cursor is None:
        return None
    try:
        match = fullmatch(r"([0-9a-f]{14}) ([!-z~]{1,200})", urlsafe_b64decode(str(cursor)).decode())
    except ValueError:
        match = None
    if match is None:
        raise _bad_cursor()
    return Cursor(*match.groups())


def _bad_cursor() -> InvalidArgumentError:
    return InvalidArgumentError("Invalid cursor. Pass the `next_cursor` of the page before.")


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)

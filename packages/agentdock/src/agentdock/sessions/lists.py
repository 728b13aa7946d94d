"""Pages of sessions and of runs."""

import logging
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from re import fullmatch
from typing import TypeVar

from pydantic_core import to_json

from agentdock_checkpoint import Content, Cursor, Document, Store
from agentdock_checkpoint.coordination import run_all
from agentdock_contracts import (
    ApprovalRequest,
    InvalidArgumentError,
    Page,
    RunInfo,
    RunStatus,
    SessionInfo,
    StorageError,
    Usage,
)

from ..journal.codec import read_commits
from . import details
from .catalog import (
    ALL_OPEN,
    RUNS,
    SESSIONS,
    FoundRun,
    all_runs_tag,
    head_of,
    list_tag,
    open_run_of,
    principal_tags,
    record_of,
    with_owner,
)
from .finding import verify
from .storage import SessionStorage

logger = logging.getLogger("agentdock")

_T = TypeVar("_T")
_U = TypeVar("_U")

PAGE_BYTES = 8 * 1024 * 1024
"""A page ends once it is about this large."""
_MAX_SCAN = 5000
"""Index entries that one call looks at. Past it, a page comes back short, with a cursor."""
_READ_AT_ONCE = 16


async def list_sessions(
    storage: SessionStorage, namespace: str | None, principal: str | None, limit: int, cursor: str | None
) -> Page[SessionInfo]:
    if principal:
        await index_old_sessions(storage, namespace)
    tags = principal_tags("owner", namespace, principal) or [list_tag(namespace)]
    found, end = await _page(
        storage.store, SESSIONS, tags, limit, cursor, partial(details.describe, storage.store)
    )
    return Page(items=[session for session, _ in found], next_cursor=_encode_cursor(end))


async def list_runs(
    storage: SessionStorage,
    namespace: str | None,
    principal: str | None,
    status: RunStatus | None,
    limit: int,
    cursor: str | None,
    *,
    everywhere: bool,
) -> Page[RunInfo]:
    store = storage.store

    def wanted(run: FoundRun | None) -> FoundRun | None:
        if run and (principal not in (None, run.record.principal)):
            return None
        return run if run and status in (None, run.status) else None

    async def from_heads(documents: list[Document]) -> list[FoundRun | None]:
        return [wanted(open_run_of(document)) for document in documents]

    async def from_records(documents: list[Document]) -> list[FoundRun | None]:
        keys = [record_of(document).address.key for document in documents]
        sessions = await store.get_many(SESSIONS, list(set(keys)))
        pairs = zip(documents, keys, strict=True)
        return [wanted(await verify(store, document, sessions.get(key))) for document, key in pairs]

    if principal or everywhere:
        await index_old_sessions(storage, namespace)
    state = "running" if status == "orphaned" else status or ""
    tags = [*principal_tags("by", namespace, principal), list_tag(namespace, state)]
    if state in ("running", "waiting_for_approval"):
        found, end = await _page(
            store, SESSIONS, [ALL_OPEN] if everywhere else tags, limit, cursor, from_heads
        )
    else:
        tags = [all_runs_tag(state)] if everywhere else tags
        found, end = await _page(store, RUNS, tags, limit, cursor, from_records)
    return await _described(store, found, end)


async def run_info(store: Store, run: FoundRun) -> RunInfo:
    record, head, requests = run.record, head_of(run.session), await requests_of(store, run)
    return RunInfo(
        run_id=record.run_id,
        session_id=record.address.session_id,
        session_namespace=record.address.namespace,
        status=run.status,
        principal=record.principal,
        session_owner=(head and (await with_owner(store, run.session, head)).principal) or None,
        model=record.model,
        created_at=_time(record.created_at),
        updated_at=_time(record.updated_at),
        usage=record.usage or Usage(),
        error_code=record.error_code,
        approval_requests=requests,
        agent=record.agent,
        has_paused=record.has_paused or any(each.kind == "approval" for each in requests),
        has_begun=bool(record.incarnation),
        metadata=record.metadata or {},
    )


async def _described(store: Store, found: list[tuple[FoundRun, Cursor]], end: Cursor | None) -> Page[RunInfo]:
    """A run's approval requests may be large, so the page may end before the last of these."""

    async def describe(runs: list[FoundRun]) -> list[RunInfo | None]:
        if any(run.record.pause_position is not None for run in runs):
            return await run_all([run_info(store, run) for run in runs])
        return [await run_info(store, run) for run in runs]

    items: list[RunInfo] = []
    size = 0
    for start in range(0, len(found), _READ_AT_ONCE):
        some = found[start : start + _READ_AT_ONCE]
        for info, (_, place) in zip(await _readable(describe, [run for run, _ in some]), some, strict=True):
            if info:
                items.append(info)
                size += len(to_json([info.approval_requests, info.metadata]))
            if size > PAGE_BYTES:
                return Page(items=items, next_cursor=_encode_cursor(place))
    return Page(items=items, next_cursor=_encode_cursor(end))


async def requests_of(store: Store, run: FoundRun) -> list[ApprovalRequest]:
    if run.record.pause_position is None:
        return []
    commits = read_commits(store, run.session, run.record.pause_position)
    entries = [entry async for commit in commits for entry in commit.entries]
    return [request for entry in entries if entry.kind == "paused" for request in entry.interrupt.actions]


async def index_old_sessions(storage: SessionStorage, namespace: str | None) -> None:
    """Give what 0.5.0 stored the tags of today. Our adapters do all namespaces in one pass."""
    store = storage.store

    async def sessions(documents: list[Document]) -> list[Content | None]:
        if (head := head_of(documents[0])) is None:
            return [None]
        return [(await with_owner(store, documents[0], head)).content(storage.session_ttl)]

    async def runs(documents: list[Document]) -> list[Content | None]:
        return [record_of(documents[0]).content()]

    async def index(document: Document) -> Content | None:
        return (await _readable(sessions if document.collection == SESSIONS else runs, [document]))[0]

    if namespace not in storage.indexed:
        for collection in (RUNS, SESSIONS):
            await store.reindex(collection, index, version=2, listed_under=[list_tag(namespace)])
        storage.indexed.add(namespace)


async def _page(
    store: Store,
    collection: str,
    tags: list[str],
    limit: int,
    cursor: str | None,
    select: Callable[[list[Document]], Awaitable[list[_T | None]]],
) -> tuple[list[tuple[_T, Cursor]], Cursor | None]:
    """Items with their places, newest first, and where the next page begins.

    `select` gives an item or `None` for each document, and this reads on to fill the page.
    """
    after = _decode_cursor(cursor)
    items: list[tuple[_T, Cursor]] = []
    size, scanned = limit + 1, 0
    while scanned < _MAX_SCAN:
        documents = await store.query(collection, tags, after=after, limit=size, descending=True)
        for document, item in zip(documents, await _readable(select, documents), strict=True):
            if len(items) == limit:
                return items, after
            after = document.cursor
            items += [] if item is None else [(item, after)]
        if len(documents) < size:
            return items, None
        size, scanned = min(size * 4, 1000), scanned + size
    return items, after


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
        raise bad_cursor()
    return Cursor(*match.groups())


def bad_cursor() -> InvalidArgumentError:
    return InvalidArgumentError("Invalid cursor. Pass the `next_cursor` of the page before.")


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)

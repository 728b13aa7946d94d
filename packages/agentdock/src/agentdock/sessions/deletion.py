"""Deleting a session with all that belongs to it: its runs' records, its children and its kept values.

The session itself goes in one step. A reminder, written first, lets a later sweep remove the rest after a
crash, or after the database expired the session on its own.
"""

import asyncio
import json
import logging
import math
import time
from contextlib import suppress

from agentdock_checkpoint import CheckpointError, Content, Document, make_key, time_key
from agentdock_checkpoint.coordination import HeldLease, due
from agentdock_contracts import SessionBusyError, SessionNotFoundError, StorageError

from .catalog import (
    ALL_IDLE,
    ALL_OPEN,
    RUNS,
    SESSIONS,
    Address,
    belongs_tag,
    check_owner,
    head_of,
    line_tag,
    list_tag,
    open_run_of,
    record_of,
)
from .clearing import clear_leftovers, clear_queued
from .details import DETAILS
from .kept import KEPT
from .lease import ADMISSION_PATIENCE, RETRY_INTERVAL, release
from .lists import index_old_sessions, requests_of
from .storage import SessionStorage

logger = logging.getLogger("agentdock")

GRAPH_THREADS = "graph_threads"
"""Names the threads of the graphs that a session has run as tools."""
_REMINDERS = "reminders"


async def delete_session(storage: SessionStorage, address: Address, principal: str | None) -> bool:
    deadline = time.monotonic() + ADMISSION_PATIENCE
    while isinstance(held := await storage.leases.acquire(SESSIONS, address.key), Document):
        if principal:
            await check_owner(storage.store, held, principal)
        run = open_run_of(held)
        if (run and run.status == "running") or time.monotonic() > deadline:
            raise SessionBusyError(f"Session {address.session_id!r} has a run in progress. Stop it first.")
        await asyncio.sleep(RETRY_INTERVAL)
    try:
        if principal:
            await check_owner(storage.store, held.document, principal)
            await _check_owner_of_queued(storage, address, held.document, principal)
        had_work = await clear_queued(storage.lines, address)
    except BaseException:
        await release(storage.store, held)
        raise
    if await _delete(storage, held, wanted=held.document.length > 0):
        return True
    await clear_leftovers(storage.lines, address.key)
    return had_work


async def _check_owner_of_queued(
    storage: SessionStorage, address: Address, session: Document, principal: str
) -> None:
    """A session that has only queued runs will belong to the principal of one of them."""
    if not session.length:
        async for document in storage.store.scan(RUNS, line_tag(address)):
            if record_of(document).principal != principal:
                raise SessionNotFoundError(f"There is no session {address.session_id!r}.")


async def delete_idle_sessions(
    storage: SessionStorage, idle_for: float, namespace: str | None, *, everywhere: bool
) -> int:
    cutoff = max(await storage.store.now() - idle_for, 0)
    await index_old_sessions(storage, namespace)
    deleted = 0
    states = ("idle", "running", "waiting_for_approval")
    for tag in (ALL_IDLE, ALL_OPEN) if everywhere else [list_tag(namespace, state) for state in states]:
        async for session in due(storage.store, SESSIONS, tag, cutoff):
            if await _is_over(storage, session, cutoff):
                deleted += await _delete_if_unchanged(storage, session)
    await _sweep(storage)
    return deleted


async def _is_over(storage: SessionStorage, session: Document, cutoff: float) -> bool:
    """Whether nothing has been going to happen in it since `cutoff`."""
    with suppress(StorageError):  # A damaged session is deleted only by name.
        head, found = head_of(session), open_run_of(session)
        if session.leased or head is None or head.has_background or (found and found.record.unattended):
            return False
        requests = await requests_of(storage.store, found) if found else []
        return all(each.expires_at and each.expires_at.timestamp() <= cutoff for each in requests)
    return False


async def _delete_if_unchanged(storage: SessionStorage, seen: Document) -> bool:
    held = await storage.leases.acquire(SESSIONS, seen.key)
    if not isinstance(held, HeldLease):
        return False
    line = await storage.lines.get(seen.key)
    wanted = held.document.version == seen.version and not (
        line and any(item.kind == "run" for item in line.items)
    )
    return await _delete(storage, held, wanted=wanted)


async def remind(
    storage: SessionStorage, session: Document, at: float, *, expected: str | None = None
) -> None:
    """Have a sweep look at the session after the time `at`."""
    content = Content(body=session.key.encode(), tags=(_REMINDERS,), sort=time_key(at))
    await storage.store.put(_REMINDERS, session.incarnation, content, expected=expected)


def sweep_if_due(storage: SessionStorage) -> None:
    """For a database that expires sessions on its own, start a sweep in the background now and then."""

    async def sweep(interval: float) -> None:
        began = time.monotonic()
        try:
            await _sweep(storage)
        except CheckpointError as error:
            logger.warning("Expired sessions could not be swept: %s", error)
        finally:
            # A sweep of a large store takes seconds, so it gets a fiftieth of the time at most.
            storage.next_sweep = began + max(interval, (time.monotonic() - began) * 50)

    if storage.session_ttl and time.monotonic() > storage.next_sweep:
        storage.next_sweep = math.inf
        storage.tasks.spawn(sweep(min(storage.session_ttl, 60)))


async def _sweep(storage: SessionStorage) -> None:
    """Remove what sessions that are gone have left behind."""
    store = storage.store
    now = await store.now()
    async for reminder in due(store, _REMINDERS, _REMINDERS, now):
        session = await store.get(SESSIONS, reminder.body.decode())
        if session is None or session.incarnation != reminder.key:
            await _remove_belongings(storage, reminder.body.decode(), reminder.key)
        elif not session.leased:  # Its holder may be about to delete it.
            await remind(storage, session, now + (storage.session_ttl or 3600), expected=reminder.version)
    await store.purge()


async def _delete(storage: SessionStorage, held: HeldLease, *, wanted: bool) -> bool:
    store, session, deleted = storage.store, held.document, False
    try:
        if wanted:
            earlier = await store.get(_REMINDERS, session.incarnation)
            await remind(storage, session, held.now(), expected=earlier.version if earlier else None)
            deleted = await store.delete(SESSIONS, session.key, lease=held.lease)
    finally:
        if deleted:
            held.forget()
        else:
            await release(store, held)
    if deleted:
        storage.cache.drop(session.key)
        await _remove_belongings(storage, session.key, session.incarnation)
    return deleted


async def _remove_belongings(storage: SessionStorage, session_key: str, incarnation: str) -> None:
    store, tag = storage.store, belongs_tag(incarnation)
    async for child in store.scan(SESSIONS, tag):
        await _remove_graph_checkpoints(storage, child.incarnation)
        await store.delete(SESSIONS, child.key)
        storage.cache.drop(child.key)
    async for record in store.scan(RUNS, tag):
        # Its run id is free again, and may have been taken since the scan.
        await store.delete(RUNS, record.key, expected=record.version)
    async for value in store.scan(KEPT, tag):
        await store.delete(KEPT, value.key)
    async for thread in store.scan(GRAPH_THREADS, tag):
        await _remove_graph_thread(storage, thread.key)
    await store.delete(DETAILS, incarnation)
    await _remove_graph_checkpoints(storage, incarnation)
    await clear_leftovers(storage.lines, session_key)
    await store.delete(_REMINDERS, incarnation)


def thread_tag(thread: str) -> str:
    """Lists the records of the sessions that agents have as nodes in a graph's thread."""
    return make_key("thread", thread)


async def _remove_graph_thread(storage: SessionStorage, thread: str) -> None:
    async for node in storage.store.scan(KEPT, thread_tag(thread)):
        await delete_session(storage, Address(**json.loads(node.body)["address"]), None)
    await storage.checkpoint.saver.adelete_thread(thread)
    await storage.store.delete(GRAPH_THREADS, thread)


async def _remove_graph_checkpoints(storage: SessionStorage, incarnation: str) -> None:
    """0.5.0 stored one at each pause."""
    await storage.checkpoint.saver.adelete_thread(f"agentdock:{incarnation}")

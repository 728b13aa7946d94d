"""Deleting a session with all that belongs to it: listings, children, kept values and graph checkpoints.

The session itself goes in one step. A reminder, written first, lets a later sweep remove the rest after a
crash, or after the database expired the session on its own.
"""

import asyncio
import time
from typing import TYPE_CHECKING

from agentdock_checkpoint import Content, Document, time_key
from agentdock_contracts import SessionBusyError

from .catalog import ALL_IDLE, RUNS, SESSIONS, Address, list_tag, open_run_of, owner_tag
from .kept import KEPT
from .leases import ADMISSION_PATIENCE, RETRY_INTERVAL, Hold

if TYPE_CHECKING:
    from ..runtime import Runtime

_REMINDERS = "reminders"


async def delete_session(runtime: "Runtime", address: Address) -> bool:
    deadline = time.monotonic() + ADMISSION_PATIENCE
    while not isinstance(hold := await runtime.leases.acquire(address.key), Hold):
        run = open_run_of(hold)
        if (run and run.status == "running") or time.monotonic() > deadline:
            raise SessionBusyError(f"Session {address.session_id!r} has a run in progress. Stop it first.")
        await asyncio.sleep(RETRY_INTERVAL)
    return await _delete(runtime, hold, wanted=hold.document.length > 0)


async def delete_idle_sessions(
    runtime: "Runtime", idle_for: float, namespace: str | None, *, everywhere: bool
) -> int:
    cutoff = time_key(max(await runtime.store.now() - idle_for, 0))
    deleted = 0
    async for document in runtime.store.scan(
        SESSIONS, ALL_IDLE if everywhere else list_tag(namespace, "idle")
    ):
        if document.sort > cutoff:
            break
        hold = await runtime.leases.acquire(document.key)
        if isinstance(hold, Hold):
            deleted += await _delete(runtime, hold, wanted=hold.document.version == document.version)
    await sweep(runtime)
    return deleted


async def remind(runtime: "Runtime", session: Document, due: float, *, expected: str | None = None) -> None:
    """Have a sweep look at the session after `due`."""
    content = Content(body=session.key.encode(), tags=(_REMINDERS,), sort=time_key(due))
    await runtime.store.put(_REMINDERS, session.incarnation, content, expected=expected)


async def sweep(runtime: "Runtime") -> None:
    """Remove what sessions that are gone have left behind."""
    store = runtime.store
    now = await store.now()
    async for reminder in store.scan(_REMINDERS, _REMINDERS):
        if reminder.sort > time_key(now):
            break
        session = await store.get(SESSIONS, reminder.body.decode())
        if session is None or session.incarnation != reminder.key:
            await _remove_belongings(runtime, reminder.key)
        elif not session.leased:  # Its holder may be about to delete it.
            await remind(runtime, session, now + (runtime.session_ttl or 3600), expected=reminder.version)
    await store.purge()


async def _delete(runtime: "Runtime", hold: Hold, *, wanted: bool) -> bool:
    session, deleted = hold.document, False
    try:
        if wanted:
            earlier = await runtime.store.get(_REMINDERS, session.incarnation)
            await remind(runtime, session, hold.now(), expected=earlier.version if earlier else None)
            deleted = await runtime.store.delete(SESSIONS, session.key, lease=hold.lease)
    finally:
        if deleted:
            hold.forget()
        else:
            await hold.release()
    if deleted:
        runtime.cache.drop(session.key)
        await _remove_belongings(runtime, session.incarnation)
    return deleted


async def _remove_belongings(runtime: "Runtime", incarnation: str) -> None:
    store = runtime.store
    async for child in store.scan(SESSIONS, owner_tag(incarnation)):
        await runtime.graph.forget(child.incarnation)
        await store.delete(SESSIONS, child.key)
        runtime.cache.drop(child.key)
    async for listing in store.scan(RUNS, owner_tag(incarnation)):
        # Its run id is free again, and may have been taken since the scan.
        await store.delete(RUNS, listing.key, expected=listing.version)
    async for value in store.scan(KEPT, owner_tag(incarnation)):
        await store.delete(KEPT, value.key)
    await runtime.graph.forget(incarnation)
    await store.delete(_REMINDERS, incarnation)
